"""The `eval` command: text, tasks or both, on one model or on each checkpoint of a run."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.console import say
from pipeline.data.reading.inputs import find_inputs
from pipeline.data.reading.model import Reading
from pipeline.errors import UserError
from pipeline.evaluate import scores, text
from pipeline.evaluate.task_files import is_task_file
from pipeline.extras import require_extra
from pipeline.formats.locate import open_model
from pipeline.formats.stored import StoredModel, from_checkpoint
from pipeline.recipe.load import folder_of
from pipeline.train.checkpoint import Damaged, measure, newest_first


class Exam(NamedTuple):
    texts: tuple[str, ...]
    reading: Reading
    context: int | None
    stride: int | None
    tasks: tuple[str, ...]
    limit: int | None
    shots: int | None


def parts_of(exam: Exam) -> Iterator[tuple[str, object, Callable[[StoredModel], dict[str, Any]]]]:
    """Each part's kind, what decides its result, and the way to get that."""
    if exam.texts or not exam.tasks:
        question = repr(find_inputs(exam.texts, exam.reading)), exam.context, exam.stride
        settings = {name: getattr(exam, name) for name in ("texts", "reading", "context", "stride")}
        yield "text", question, partial(text.evaluate, **settings)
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
