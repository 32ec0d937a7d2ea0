"""The `eval` command: text, tasks or both, on one model or on each checkpoint of a run."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from models.traits import USUAL_BEAMS
from pipeline.console import say
from pipeline.data.reading.inputs import Inputs, find_aligned, find_inputs
from pipeline.data.reading.model import Reading
from pipeline.errors import UserError
from pipeline.evaluate import examples, masked, scores, text
from pipeline.evaluate.task_files import is_task_file
from pipeline.formats.locate import open_model
from pipeline.formats.stored import StoredModel, from_checkpoint
from pipeline.recipe.load import folder_of
from pipeline.system.extras import require_extra
from pipeline.train.checkpoints.checkpoint import Damaged, measure, newest_first

FOR_SOME_MODELS = {
    "source": ["pairs"],
    "beams": ["pairs"],
    "label": ["labels"],
    "context": ["next_token", "masked"],
    "stride": ["next_token"],
}


class Exam(NamedTuple):
    texts: tuple[str, ...]
    reading: Reading
    source: str | None
    target: str | None
    label: str | None
    beams: int | None
    context: int | None
    stride: int | None
    tasks: tuple[str, ...]
    limit: int | None
    shots: int | None


def inputs_of(exam: Exam) -> Inputs:
    if exam.source and exam.target and not exam.texts:
        return find_aligned(exam.source, exam.target, exam.reading._replace(field="source", target="target"))
    field = exam.source or exam.reading.field
    return find_inputs(exam.texts, exam.reading._replace(field=field, target=exam.target, label=exam.label))


def score_inputs(exam: Exam, found: Inputs, stored: StoredModel) -> dict[str, Any]:
    """Each kind of model has figures of its own."""
    for option, objectives in FOR_SOME_MODELS.items():
        if getattr(exam, option):
            stored.require(f"--{option}", *objectives)
    if stored.config.reads_examples:
        return examples.evaluate(stored, found, exam.beams or USUAL_BEAMS)
    context = text.context_for(stored, exam.context, exam.stride)
    if stored.config.objective == "masked":
        return masked.evaluate(stored, found, context)
    return text.evaluate(stored, found, context, exam.stride)


def parts_of(exam: Exam) -> Iterator[tuple[str, object, Callable[[StoredModel], dict[str, Any]]]]:
    """Each part's kind, what decides its result, and the way to get that."""
    if exam.texts or exam.source or not exam.tasks:
        found = inputs_of(exam)
        yield "text", (repr(found), exam.context, exam.stride, exam.beams), partial(score_inputs, exam, found)
    if exam.tasks:
        require_extra("eval", "lm_eval", "--tasks")
        from pipeline.evaluate.tasks import run_tasks

        files = [measure(Path(name)) for name in exam.tasks if is_task_file(name) and Path(name).is_file()]
        options: dict[str, Any] = {"names": exam.tasks, "limit": exam.limit, "shots": exam.shots}
        yield "tasks", (options, files), partial(run_tasks, **options)


def evaluate(model: str, exam: Exam, every_checkpoint: bool) -> dict[str, Any]:
    parts = list(parts_of(exam))
    note = f" (first {exam.limit})" * bool(exam.limit) + f" ({exam.shots} shots)" * (exam.shots is not None)

    def sit(stored: StoredModel) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        for kind, question, answer in parts:
            result = scores.recall(stored.checkpoint, question) if every_checkpoint and stored.checkpoint else None
            if result is None:
                scores.remember(stored.checkpoint, question, kind, result := answer(stored), note)
            figures |= result if kind == "text" else {"tasks": result}
        return figures

    if not every_checkpoint:
        return sit(open_model(model))
    checkpoints = list(newest_first(folder_of(model)))[::-1]
    if not checkpoints:
        raise UserError(f"--all needs a run with checkpoints, and {model} has none.")
    rows = []
    for checkpoint in checkpoints:
        try:
            rows.append({"step": checkpoint.position.step} | sit(from_checkpoint(checkpoint)))
        except Damaged as damage:
            say(f"Passing over {checkpoint.folder}: {damage.problem}.")
    return {"checkpoints": rows}
