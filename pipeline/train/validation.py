"""The held-out loss during a run, with the work shared among the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from models.layers.network import Network
from pipeline.data.corpus import VAL
from pipeline.objectives.heldout import HeldOut, Score
from pipeline.objectives.source import Source
from pipeline.recipe.schema import Recipe


class Validation:
    def __init__(self, model: Network, loss: Callable[..., Tensor], source: Source, recipe: Recipe) -> None:
        shards = source.shards
        self.model, self.loss, self.world = model, loss, source.world
        self.batch_tokens = source.rows * source.context
        self.scored_sources = shards.scored_sources
        self.names = recipe.data.source_names() if len(shards.training) > 1 else []
        most_tokens = max(recipe.train.eval_tokens // len(shards.manifest.heldout_bytes), 1)
        self.parts = {each: source.heldout(each, most_tokens) for each in shards.manifest.heldout_bytes}

    def __call__(self) -> dict[str, Any]:
        """The fields that this step's metrics gain."""
        self.model.eval()
        # Its batches come in many shapes, each of which would be compiled anew.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            scores = {source: self.score(part) for source, part in self.parts.items()}
        self.model.train()
        figures = fields_of(Score.pooled([scores[source] for source in self.scored_sources]))
        by_source = {self.names[source]: fields_of(scores[source]) for source in scores if self.names and source != VAL}
        return figures | {"sources": by_source} if by_source else figures

    def score(self, part: HeldOut) -> Score:
        world = self.world
        losses = [self.loss(*batch).double() for batch in part.batches(self.batch_tokens, world.rank, world.size)]
        return part.score(sum(world.gather(torch.stack(losses).sum())[0]))


def fields_of(score: Score) -> dict[str, Any]:
    return {"val_loss": score.loss} | ({"val_bpb": score.bpb} if score.text_bytes else {})
