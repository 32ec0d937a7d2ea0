"""`eval` for a pretrained encoder: masked tokens and the next sentence."""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from numpy.typing import NDArray

from models import bert
from models.layers.head import UNSCORED
from pipeline.console import amount, progress
from pipeline.data.account import account, tell
from pipeline.data.reading.inputs import Inputs
from pipeline.data.reading.reader import Reader, spans_of
from pipeline.errors import UserError
from pipeline.evaluate.text import BATCH_TOKENS, shards_to_score
from pipeline.formats.stored import StoredModel
from pipeline.objectives.heldout import moved
from pipeline.objectives.masked import Masking
from pipeline.recipe.conflicts import LEAST_BERT_CONTEXT


def parts_of(stored: StoredModel, found: Inputs) -> Iterator[list[NDArray]]:
    """Documents, a few megabytes at a time."""
    for shards in shards_to_score(stored, found, "text"):
        yield from (list(shards.heldout_documents(source)) for source in shards.scored_sources)
    reader = Reader(list(spans_of(found.files)))
    for passages in reader:
        yield stored.tokenizer.encode_each(passages.texts)
    if found.files:
        tell(account(reader.counts, found.left_out))


@torch.inference_mode()
def evaluate(stored: StoredModel, found: Inputs, context: int) -> dict[str, Any]:
    if context < LEAST_BERT_CONTEXT:
        raise UserError(f"--context must be at least {LEAST_BERT_CONTEXT} for this model.")
    model, masking = cast(bert.Model, stored.load()), Masking(stored.tokenizer, context)
    nats, right, masks, right_answers, sequences = 0.0, 0, 0, 0, 0
    with progress("eval") as show:
        for part in map(masking.heldout, parts_of(stored, found)):
            first = masks
            for batch in part.batches(BATCH_TOKENS[model.device.type]) if part.tokens else ():
                *inputs, places, ids, answers, _ = moved(batch, model.device)
                hidden, scored = model.hidden(*inputs), ids != UNSCORED
                losses, are_best = model.head.judge(model.at_masks(hidden, places)[scored], ids[scored])
                nats, right, masks = nats + losses.sum().item(), right + int(are_best.sum()), masks + len(losses)
                right_answers += int((model.classify(hidden).argmax(dim=1) == answers).sum())
                sequences += len(answers)
                show((masks - first) / part.tokens, f"{amount(masks)} masks")
    if not masks:
        raise UserError("There is no text to score: it is empty. Name an input with text in it.")
    return {
        "loss": nats / masks,
        "perplexity": math.exp(nats / masks),
        "accuracy": right / masks,
        "next_sentence_accuracy": right_answers / sequences,
        "masks": masks,
        "sequences": sequences,
    }
