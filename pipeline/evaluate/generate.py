"""Continues prompts, greedily or by sampling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from models.layers.cache import Cache
from models.layers.decoder import Decoder
from pipeline.data.tokenizing.text_stream import TextStream
from pipeline.evaluate.replay import Replay
from pipeline.formats.stored import StoredModel

# The likeliest tokens nearly always hold top_p, and sorting all of them would take longer than a small model's pass.
LIKELIEST = 1024


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    max_tokens: int = 200
    beams: int = 1  # for an encoder-decoder, which then does not sample


class Continuation(NamedTuple):
    text: str
    ids: list[int]


def pick(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ids = None
    if sampling.top_k:
        logits, ids = logits.topk(min(sampling.top_k, len(logits)))
    weights = ((logits - logits.max()) / max(sampling.temperature, 1e-30)).exp_()
    if sampling.top_p < 1:
        wanted = sampling.top_p * weights.sum()
        likeliest = weights.topk(min(LIKELIEST, len(weights)))
        weights, order = likeliest if likeliest.values.sum() >= wanted else weights.sort(descending=True)
        # Up to and including the token that reaches top_p.
        weights = weights[weights.cumsum(0) - weights < wanted]
        ids = order if ids is None else ids[order]
    reached = weights.cumsum(0, dtype=torch.float64)
    chosen = int(torch.searchsorted(reached, float(torch.rand((), generator=generator)) * reached[-1], right=True))
    return chosen if ids is None else int(ids[chosen])


@torch.inference_mode()
def next_ids(
    model: Decoder,
    prompts: list[list[int]],
    sampling: Sampling,
    vocab_size: int,
    wanted: set[int],
    first: int = 0,
    source: tuple[Tensor, ...] = (),
) -> Iterator[tuple[int, int]]:
    """Yields a prompt's index and its next id, for as long as the caller leaves that index in `wanted`.

    Past the context, each token is predicted afresh from the latest that fit. `first` numbers the prompts, each of
    which has a random stream of its own. With an encoder's `source`, the text must stay within the context.
    """
    context, device = model.config.max_context, model.device
    seed = torch.Generator().seed() >> 1 if sampling.seed is None else sampling.seed
    generators = [torch.Generator().manual_seed((seed + 1_000_003 * (first + n)) % 2**63) for n in range(len(prompts))]
    texts, rows = list(map(list, prompts)), sorted(wanted)
    cache = replay = None
    tokens = torch.zeros(())

    def predict() -> Tensor:
        return model.head(model.hidden(tokens, cache)[:, -1])

    for done in range(sampling.max_tokens):
        if cache is None or cache.length == context:
            tails = [texts[row][-context:] for row in rows]
            longest = max(map(len, tails))
            tokens = torch.tensor([[0] * (longest - len(tail)) + tail for tail in tails], device=device)
            padding = torch.tensor([longest - len(tail) for tail in tails], device=device)
            capacity = min(longest + sampling.max_tokens - done, context)
            cache = Cache(len(model.blocks), capacity, longest, padding, model.head.weight.dtype)
            cache.source = source
            logits = predict()
        else:
            latest = torch.tensor([texts[row][-1:] for row in rows], device=device)
            if cache.advance() and replay:
                tokens.copy_(latest)
                logits = replay.again()
            else:
                tokens = latest
                logits = (replay := Replay(predict)).result
        # An imported model may have more rows than its tokenizer has tokens.
        logits = logits[:, :vocab_size]
        for row, row_logits in zip(rows, logits.float(), strict=True):
            texts[row].append(pick(row_logits, sampling, generators[row]))
            yield row, texts[row][-1]
        if not wanted:
            return
        if len(wanted) < len(rows):
            cache.keep([place for place, row in enumerate(rows) if row in wanted])
            rows = sorted(wanted)


class Writer:
    """A loaded model that continues text."""

    def __init__(self, stored: StoredModel, model: Decoder | None = None) -> None:
        self.stored, self.tokenizer, self.model = stored, stored.tokenizer, model or cast(Decoder, stored.load())

    def ids_of(self, prompt: str) -> list[int]:
        ids = self.tokenizer.encode(prompt)
        return [self.stored.lead_id, *ids] if self.stored.config.start_id is not None or not ids else ids

    def pieces(
        self, prompts: list[list[int]], sampling: Sampling, wanted: set[int], first: int = 0
    ) -> Iterator[tuple[int, list[int], str]]:
        """A prompt's index, its new ids, and the text that they complete. A text ends at the end-of-text id."""
        tokenizer = self.tokenizer
        streams = [TextStream(tokenizer, ids) for ids in prompts]
        for row, token in next_ids(self.model, prompts, sampling, tokenizer.vocab_size, wanted, first):
            if token == tokenizer.end_id:
                wanted.discard(row)
            else:
                yield row, [token], streams[row].add(token)
        yield from ((row, [], stream.rest()) for row, stream in enumerate(streams) if stream.waiting)

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        return (text for _, _, text in self.pieces([self.ids_of(prompt)], sampling, {0}))

    def write(
        self, prompts: list[list[int]], sampling: Sampling, first: int = 0, stops: Sequence[str] = ()
    ) -> list[Continuation]:
        """The new parts only, as one batch. Each ends before the first of `stops` in it."""
        results, wanted = [Continuation("", []) for _ in prompts], set(range(len(prompts)))
        stopped = set()
        for row, ids, piece in self.pieces(prompts, sampling, wanted, first):
            text = results[row].text + piece * (row not in stopped)
            if cuts := [text.index(stop) for stop in stops if stop and stop in text]:
                text = text[: min(cuts)]
                stopped.add(row)
                wanted.discard(row)
            results[row] = Continuation(text, results[row].ids + ids)
        return results

    def write_all(self, prompts: list[str], sampling: Sampling, batch_size: int) -> Iterator[Continuation]:
        for first in range(0, len(prompts), batch_size):
            yield from self.write(list(map(self.ids_of, prompts[first : first + batch_size])), sampling, first)
