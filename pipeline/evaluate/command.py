"""The `eval` command: text, tasks or both, on one model, on several side by side, or on each checkpoint of a run."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from models.traits import USUAL_BEAMS
from pipeline.console import say
from pipeline.data.reading.inputs import Inputs, find_aligned, find_inputs
from pipeline.data.reading.model import Reading
from pipeline.errors import UserError
from pipeline.evaluate import examples, masked, text
from pipeline.evaluate.scores import Scorecard
from pipeline.evaluate.task_files import is_task_file
from pipeline.formats.locate import open_model
from pipeline.formats.stored import StoredModel, from_checkpoint
from pipeline.recipe.load import folder_of
from pipeline.system.extras import require_extra
from pipeline.system.files import size_and_checksum
from pipeline.train.checkpoints.checkpoint import Damaged, newest_first

FOR_SOME_MODELS = {
    "source": ["pairs"],
    "beams": ["pairs"],
    "label": ["labels"],
    "context": ["next_token", "masked"],
    "stride": ["next_token"],
}

# Of an exam: its kind, what decides its result, and the way to get that from a model and its host.
Part = tuple[str, object, Callable[[StoredModel, StoredModel], dict[str, Any]]]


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


def prepare(exam: Exam) -> Inputs | None:
    """The text to score, if any. This comes before a model is opened, which may take minutes."""
    if exam.tasks:
        require_extra("eval", "lm_eval", "--tasks")
    if exam.tasks and not (exam.texts or exam.source):
        return None
    if exam.source and exam.target and not exam.texts:
        return find_aligned(exam.source, exam.target, exam.reading._replace(field="source", target="target"))
    field = exam.source or exam.reading.field
    return find_inputs(exam.texts, exam.reading._replace(field=field, target=exam.target, label=exam.label))


def score_inputs(exam: Exam, found: Inputs, stored: StoredModel, host: StoredModel) -> dict[str, Any]:
    """Each kind of model has figures of its own. With no inputs, one that is no run gets its host's held-out text."""
    if not (found.files or found.shard_folders):
        found = Inputs([], [text.own_shards(stored if stored.checkpoint else host)])
    for option, objectives in FOR_SOME_MODELS.items():
        if getattr(exam, option):
            stored.require(f"--{option}", *objectives)
    if stored.config.reads_examples:
        return examples.evaluate(stored, found, exam.beams or USUAL_BEAMS)
    context = text.context_for(stored, exam.context, exam.stride)
    if stored.config.objective == "masked":
        return masked.evaluate(stored, found, context)
    return text.evaluate(stored, found, context, exam.stride)


def parts_of(exam: Exam, found: Inputs | None) -> Iterator[Part]:
    if found:
        yield "text", (repr(found), exam.context, exam.stride, exam.beams), partial(score_inputs, exam, found)
    if exam.tasks:
        from pipeline.evaluate.tasks import run_tasks

        files = [size_and_checksum(Path(name)) for name in exam.tasks if is_task_file(name) and Path(name).is_file()]
        options: dict[str, Any] = {"names": exam.tasks, "limit": exam.limit, "shots": exam.shots}
        yield "tasks", (options, files), lambda stored, _: run_tasks(stored, **options)


def evaluate(names: Sequence[str], exam: Exam, every_checkpoint: bool) -> dict[str, Any]:
    if every_checkpoint:
        return evaluate_checkpoints(names[0], exam)
    found, models = prepare(exam), list(map(open_model, names))
    if len(models) > 1 and not exam.context and not any(each.config.reads_examples for each in models):
        exam = exam._replace(context=min(text.context_for(each, None, exam.stride) for each in models))
    parts, host = list(parts_of(exam, found)), next((each for each in models if each.checkpoint), models[0])
    scores = [sit(exam, parts, each, host, anew=True) for each in models]
    if len(models) == 1:
        return scores[0]
    return {"models": [{"model": name} | figures for name, figures in zip(names, scores, strict=True)]}


def sit(exam: Exam, parts: list[Part], stored: StoredModel, host: StoredModel, anew: bool) -> dict[str, Any]:
    card = host.checkpoint and Scorecard.of_model(stored, host.checkpoint.run)
    note = f" (first {exam.limit})" * bool(exam.limit) + f" ({exam.shots} shots)" * (exam.shots is not None)
    figures: dict[str, Any] = {}
    for kind, question, answer in parts:
        work = partial(answer, stored, host)
        result = card.answer(question, kind, work, note, anew) if card else work()
        figures |= result if kind == "text" else {"tasks": result}
    return figures


def evaluate_checkpoints(model: str, exam: Exam) -> dict[str, Any]:
    parts = list(parts_of(exam, prepare(exam)))
    checkpoints = list(newest_first(folder_of(model)))[::-1]
    if not checkpoints:
        raise UserError(f"--all needs a run with checkpoints, and {model} has none.")
    rows = []
    for checkpoint in checkpoints:
        try:
            stored = from_checkpoint(checkpoint)
            rows.append({"step": checkpoint.position.step} | sit(exam, parts, stored, stored, anew=False))
        except Damaged as damage:
            say(f"Passing over {checkpoint.folder}: {damage.problem}.")
    return {"checkpoints": rows}
