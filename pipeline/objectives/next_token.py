"""Predicting the next token."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.layers.head import UNSCORED
from pipeline.objectives.heldout import HeldOut, Windowing
from pipeline.objectives.shortlist import shortlist
from pipeline.objectives.source import Batch
from pipeline.objectives.windows import WindowSource


class NextTokenBatches(WindowSource):
    def at(self, step: int) -> Batch:
        samples = self.samples_at(step)
        # A shortlist comes from the whole step's text, so that it is the same in every layout.
        read = self.windows(samples if self.train.shortlist else samples[self.own])
        windows = read[self.own] if self.train.shortlist else read
        targets, listing = windows[:, 1:], []
        size, seed = self.train.shortlist, [self.seed, step]
        if size and (listed := shortlist(read[:, 1:], self.config.vocab_size, size, seed)):
            targets, listing = listed.places[self.own], [torch.from_numpy(listed.ids), torch.from_numpy(listed.counts)]
        passes = [
            (tokens, own, tokens == self.shards.manifest.end_id if self.train.within_documents else None, *listing)
            for tokens, own in zip(self.split(windows[:, :-1], 0), self.split(targets, UNSCORED), strict=True)
        ]
        return Batch(passes, self.sequences * self.context)

    def split(self, rows: NDArray[np.int64], filler: int) -> tuple[Tensor, ...]:
        """Into passes of one shape. Unscored rows fill the gaps."""
        filled = np.pad(rows, ((0, self.passes * self.rows - len(rows)), (0, 0)), constant_values=filler)
        return torch.from_numpy(filled).split(self.rows)

    def heldout(self, source: int, most_tokens: int) -> HeldOut:
        lead_id = self.shards.manifest.end_id if self.config.start_id is None else self.config.start_id
        return HeldOut.of_shards(self.shards, source, Windowing(lead_id, self.context, self.context), most_tokens)
