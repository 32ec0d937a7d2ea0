"""Text from a run's model, kept with the run so that the next report need not load it."""

from collections.abc import Sequence

from models.traits import USUAL_BEAMS
from pipeline.evaluate import scores
from pipeline.train.checkpoints.checkpoint import Checkpoint

SAMPLE_TOKENS = 120


def samples_of(checkpoint: Checkpoint, prompts: Sequence[str]) -> list[str]:
    """What follows each prompt."""
    question = ["samples", *prompts]
    if (known := scores.recall(checkpoint, question)) is not None:
        return known

    from pipeline.evaluate.generate import Sampling, Writer
    from pipeline.evaluate.predict import Predictor, in_brief
    from pipeline.evaluate.translate import Translator
    from pipeline.formats.stored import from_checkpoint

    stored, asked = from_checkpoint(checkpoint), list(prompts)
    if stored.config.objective == "next_token":
        sampling = Sampling(temperature=0.7, top_p=0.95, seed=checkpoint.recipe.seed, max_tokens=SAMPLE_TOKENS)
        texts = [new.text for new in Writer(stored).write_all(asked, sampling, 8)]
    elif stored.config.objective == "pairs":
        texts = [f"\n{new.text}" for new in Translator(stored).write_all(asked, Sampling(beams=USUAL_BEAMS), 8)]
    else:
        texts = [f"\n{in_brief(each)}" for each in Predictor(stored).predict(asked, ["The sample"] * len(asked), top=3)]
    scores.remember(checkpoint, question, "samples", texts)
    return texts
