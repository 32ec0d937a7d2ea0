"""`inspect --attention`: the weights of every head of every layer, on one text."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from models.layers.attention import Attention
from models.layers.network import Network
from models.traits import USUAL_BEAMS
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.evaluate.generate import Sampling, Writer
from pipeline.evaluate.predict import Predictor
from pipeline.evaluate.translate import Translator
from pipeline.formats.stored import StoredModel

# The maps grow with the square of this.
MOST_TOKENS = 256


class Map(NamedTuple):
    kind: str  # self or, in an encoder-decoder, encoder, decoder or cross
    layer: int
    queries: list[str]
    keys: list[str]
    weights: Tensor  # (heads, queries, keys)


class Watching(TorchFunctionMode):
    """The kernel keeps no weights, so each call is repeated with the identity for its values."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.seen: dict[str, Tensor] = {}
        self.names = {module: name for name, module in model.named_modules() if isinstance(module, Attention)}
        for module in self.names:
            module.register_forward_pre_hook(self.enter)

    def enter(self, module: nn.Module, _: object) -> None:
        self.current = self.names[module]  # type: ignore[index]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            q, k, _, *rest = args
            identity = torch.eye(k.shape[2]).to(k).expand(*k.shape[:2], -1, -1)
            self.seen[self.current] = function(q, k, identity, *rest, **kwargs or {})[0].float().cpu()
        return function(*args, **kwargs or {})


def spelled(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Part of a character is shown as the vocabulary writes it."""
    texts = [tokenizer.decode([each]) for each in ids]
    return [
        str(tokenizer.reference.id_to_token(each)) if "\ufffd" in text else text
        for each, text in zip(ids, texts, strict=True)
    ]


@torch.inference_mode()
def attention_maps(stored: StoredModel, text: str, target: str | None) -> list[Map]:
    tokenizer, objective = stored.tokenizer, stored.config.objective
    if target is not None:
        stored.require("--target", "pairs")
    special = {"next_token": int(stored.config.start_id is not None), "pairs": 1}.get(objective, 2)
    most = min(MOST_TOKENS, stored.config.max_context if objective == "next_token" else stored.config.context)
    if (longest := special + max(len(tokenizer.encode(each)) for each in (text, target or ""))) > most:
        raise UserError(f"The text has {longest:,} tokens, and this model's maps can have {most}. Shorten it.")
    model: Any
    if objective == "pairs":
        translator = Translator(stored)
        model, source = translator.model, translator.source_of(text)
        sampling = Sampling(max_tokens=most - 1, beams=USUAL_BEAMS)
        own = translator.translate([source], sampling, 1)[0].ids if target is None else tokenizer.encode(target)
        sides = {"source": source.tolist(), "own": [tokenizer.end_id, *own]}
    elif objective == "next_token":
        model, sides = (writer := Writer(stored)).model, {"own": writer.ids_of(text)}
    else:
        model, sides = (predictor := Predictor(stored)).model, {"own": predictor.tokens_of(text).tolist()}
    ids = {side: torch.tensor([each], device=model.device) for side, each in sides.items()}
    with Watching(model) as watching:
        if "source" in ids:
            model(ids["source"], ids["source"].new_tensor(len(sides["source"])), ids["own"])
        else:
            model.hidden(ids["own"])
    words = {side: spelled(tokenizer, each) for side, each in sides.items()}
    maps = []
    for name, weights in watching.seen.items():
        stack, layer, module = name.split(".")[:3]
        kind = "encoder" if stack != "blocks" else "cross" if module == "cross_attention" else "decoder"
        queries, keys = words["source" if kind == "encoder" else "own"], words["own" if kind == "decoder" else "source"]
        maps.append(Map(kind if "source" in ids else "self", int(layer), queries, keys, weights))
    return maps
