"""An encoder-decoder's output for each source: by beam search, or by sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models import transformer
from models.layers.cache import Cache
from pipeline.console import progress
from pipeline.data.sharding.examples import Example
from pipeline.evaluate.generate import Continuation, Sampling, next_ids
from pipeline.formats.stored import StoredModel
from pipeline.objectives.framing import PairFraming
from pipeline.objectives.heldout import lengths_of, moved, stacked


def beam_search(
    model: transformer.Model, source: tuple[Tensor, ...], beams: int, most: int, end_id: int, vocab_size: int
) -> list[list[int]]:
    """For each source, the output with the best mean log-probability, as transformers searches by default."""
    memory, count = source[0], len(source[0])
    ids = torch.full((count * beams, 1), end_id, device=memory.device)
    cache = Cache(len(model.blocks), most, 1, torch.zeros_like(ids[:, 0]), memory.dtype)
    cache.source = tuple(each.repeat_interleave(beams, dim=0) for each in source)
    # The beams start alike, so only one of them counts.
    scores = torch.tensor([0.0] + [-torch.inf] * (beams - 1), device=ids.device).expand(count, -1)
    going = list(range(count))
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in going]
    for length in range(1, most + 1):
        logits = model.head(model.hidden(ids[:, -1:], cache)[:, -1])[:, :vocab_size].float()
        # Twice as many, so that enough go on even if every beam may end here.
        scores, places = (scores.reshape(-1, 1) + logits.log_softmax(dim=1)).view(len(going), -1).topk(2 * beams)
        rows = places // vocab_size + beams * torch.arange(len(going), device=ids.device)[:, None]
        tokens = places % vocab_size
        ends = (tokens == end_id) | (length == most)
        for group, rank in ends[:, :beams].nonzero().tolist():
            output = [*ids[rows[group, rank], 1:].tolist(), int(tokens[group, rank])]
            own = finished[going[group]]
            own[:] = sorted([*own, (float(scores[group, rank]) / length, output)], reverse=True)[:beams]
        chosen = ends.int().argsort(dim=1, stable=True)[:, :beams]
        scores, rows, tokens = (each.gather(1, chosen) for each in (scores, rows, tokens))
        kept = [
            group
            for group, (index, best) in enumerate(zip(going, scores[:, 0].tolist(), strict=True))
            if len(finished[index]) < beams or best / length > finished[index][-1][0]
        ]
        if not kept or length == most:
            break
        going, scores, rows = [going[group] for group in kept], scores[kept], rows[kept].flatten()
        ids = torch.cat([ids[rows], tokens[kept].reshape(-1, 1)], dim=1)
        cache.keep(rows)
        cache.advance()
    return [[token for token in own[0][1] if token != end_id] for own in finished]


class Translator:
    def __init__(self, stored: StoredModel) -> None:
        self.tokenizer, self.model = stored.tokenizer, cast(transformer.Model, stored.load())
        self.framing = PairFraming(stored.tokenizer, stored.config)

    def source_of(self, text: str) -> NDArray:
        return self.framing.frame(Example(np.array(self.tokenizer.encode(text), np.int64))).source

    @torch.inference_mode()
    def outputs(self, sources: list[NDArray], sampling: Sampling, first: int) -> list[list[int]]:
        end_id, vocab_size, most = self.tokenizer.end_id, self.tokenizer.vocab_size, sampling.max_tokens
        source = self.model.encode(*moved((stacked(sources), lengths_of(sources)), self.model.device))
        if most and sampling.beams > 1:
            return beam_search(self.model, source, sampling.beams, most, end_id, vocab_size)
        outputs: list[list[int]] = [[] for _ in sources]
        wanted = set(range(len(sources)))
        for row, token in next_ids(self.model, [[end_id]] * len(sources), sampling, vocab_size, wanted, first, source):
            wanted.discard(row) if token == end_id else outputs[row].append(token)
        return outputs

    def translate(self, sources: Sequence[NDArray], sampling: Sampling, batch_size: int) -> list[Continuation]:
        """Sources of like length go together. An empty one gets no output."""
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self.model.config.context))
        order = sorted((row for row, ids in enumerate(sources) if len(ids) > 1), key=lambda row: -len(sources[row]))
        results = [Continuation("", []) for _ in sources]
        with progress("translate") as show:
            for first in range(0, len(order), batch_size):
                rows = order[first : first + batch_size]
                for row, ids in zip(rows, self.outputs([sources[row] for row in rows], sampling, first), strict=True):
                    results[row] = Continuation(self.tokenizer.decode(ids), ids)
                show((first + len(rows)) / len(order), f"{first + len(rows):,} of {len(order):,} texts")
        return results

    def write_all(self, prompts: list[str], sampling: Sampling, batch_size: int) -> Iterator[Continuation]:
        sources = list(map(self.source_of, prompts))
        self.framing.tell_cuts()
        return iter(self.translate(sources, sampling, batch_size))
