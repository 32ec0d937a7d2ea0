"""Continues a prompt, greedily or by sampling."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from models.layers.attention import KeyValueCache
from models.layers.decoder import Decoder
from pipeline.formats.stored import StoredModel


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None


class Continuation(NamedTuple):
    text: str
    ids: list[int]


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    logits = logits.cpu().double()
    logits, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = ((logits - logits[0]) / sampling.temperature).softmax(dim=0)
    # The likeliest tokens, up to and including the one that reaches top_p.
    kept = int((probabilities.cumsum(dim=0) - probabilities < sampling.top_p).sum())
    return int(ids[torch.multinomial(probabilities[:kept], 1, generator=generator)])


@torch.inference_mode()
def next_ids(model: Decoder, prompt: list[int], sampling: Sampling) -> Iterator[int]:
    """An endless stream. Past the context, each token is predicted afresh from the latest that fit."""
    context, device = model.config.context, model.head.weight.device
    generator = torch.Generator()
    if sampling.seed is None:
        generator.seed()
    else:
        generator.manual_seed(sampling.seed)
    ids = list(prompt)
    caches = [KeyValueCache(context) for _ in model.blocks]
    while True:
        if len(ids) <= context:
            hidden = model.hidden(torch.tensor([ids[caches[0].length :]], device=device), caches)
        else:
            hidden = model.hidden(torch.tensor([ids[-context:]], device=device))
        ids.append(pick(model.head(hidden[0, -1]), sampling, generator))
        yield ids[-1]


def continue_text(stored: StoredModel, prompt: str, max_tokens: int, sampling: Sampling) -> Continuation:
    """The new part only, up to the end of the document."""
    tokenizer = stored.tokenizer
    prompt_ids = tokenizer.encode(prompt)
    stream = next_ids(stored.load(), prompt_ids or [tokenizer.end_id], sampling)
    ids = list(takewhile(lambda token: token != tokenizer.end_id, islice(stream, max_tokens)))
    # Decoded after the prompt, since some tokenizers drop the space that begins a text.
    return Continuation(tokenizer.decode(prompt_ids + ids).removeprefix(tokenizer.decode(prompt_ids)), ids)
