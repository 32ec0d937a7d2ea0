"""Text from a model, kept with a run so that the next report need not load it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from models.traits import USUAL_BEAMS
from pipeline.evaluate.scores import Scorecard
from pipeline.train.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from pipeline.formats.stored import StoredModel

SAMPLE_TOKENS = 120


def samples_of(checkpoint: Checkpoint, prompts: Sequence[str]) -> list[str]:
    def write() -> list[str]:
        from pipeline.formats.stored import from_checkpoint

        return write_samples(from_checkpoint(checkpoint), list(prompts), checkpoint.recipe.seed)

    return Scorecard.of(checkpoint).answer(["samples", *prompts], "samples", write)


def write_samples(stored: "StoredModel", prompts: list[str], seed: int) -> list[str]:
    """What follows each prompt."""
    from pipeline.evaluate.generate import Sampling, Writer
    from pipeline.evaluate.predict import Predictor, in_brief
    from pipeline.evaluate.translate import Translator

    if stored.config.objective == "next_token":
        sampling = Sampling(temperature=0.7, top_p=0.95, seed=seed, max_tokens=SAMPLE_TOKENS)
        return [new.text for new in Writer(stored).write_all(prompts, sampling, 8)]
    if stored.config.objective == "pairs":
        return [f"\n{new.text}" for new in Translator(stored).write_all(prompts, Sampling(beams=USUAL_BEAMS), 8)]
    return [f"\n{in_brief(each)}" for each in Predictor(stored).predict(prompts, ["The sample"] * len(prompts), top=3)]
