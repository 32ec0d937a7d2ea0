"""Text from a run's model, kept with the run so that the next report need not load it."""

from collections.abc import Sequence

from pipeline.evaluate import scores
from pipeline.train.checkpoint import Checkpoint

SAMPLE_TOKENS = 120


def samples_of(checkpoint: Checkpoint, prompts: Sequence[str]) -> list[str]:
    """What follows each prompt."""
    question = ["samples", *prompts]
    if (known := scores.recall(checkpoint, question)) is not None:
        return known

    from pipeline.evaluate.generate import Sampling, Writer
    from pipeline.formats.stored import from_checkpoint

    sampling = Sampling(temperature=0.7, top_p=0.95, seed=checkpoint.recipe.seed, max_tokens=SAMPLE_TOKENS)
    texts = [new.text for new in Writer(from_checkpoint(checkpoint)).write_all(list(prompts), sampling, 8)]
    scores.remember(checkpoint, question, "samples", texts)
    return texts
