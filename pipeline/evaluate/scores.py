"""What has been measured on a run's checkpoints, kept in the run for `eval --all`, the report and the model card."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from pipeline.system.files import kind_of, read_json, write_json
from pipeline.train.checkpoints.checkpoint import Checkpoint

SCORES = "scores"


def score_file(checkpoint: Checkpoint, question: object) -> Path:
    """`question` is all that decides the result, besides the weights."""
    key = xxh3_64_hexdigest(json.dumps([checkpoint.digest, question]).encode())
    return checkpoint.run / SCORES / f"{checkpoint.folder.name}-{key}.json"


def recall(checkpoint: Checkpoint, question: object) -> Any:
    path = score_file(checkpoint, question)
    return read_json(path)["result"] if path.is_file() else None


def remember(checkpoint: Checkpoint | None, question: object, kind: str, result: Any, note: str = "") -> None:
    """`note` says how a task was run, if not as usual."""
    if checkpoint and kind_of(checkpoint.run) == "run":
        with suppress(OSError):  # Someone else's run, perhaps. The result is printed all the same.
            (checkpoint.run / SCORES).mkdir(exist_ok=True)
            entry = {"step": checkpoint.position.step, "kind": kind, "note": note, "result": result}
            write_json(score_file(checkpoint, question), entry)


def task_scores(run: Path) -> list[dict[str, Any]]:
    """A row for each step, task and metric."""
    entries = sorted(map(read_json, (run / SCORES).glob("step-*.json")), key=lambda entry: entry["step"])
    return [
        {"step": entry["step"], "task": task + entry["note"], "metric": metric, "value": value}
        for entry in entries
        if entry["kind"] == "tasks"
        for task, metrics in entry["result"].items()
        for metric, value in metrics.items()
        if "_stderr" not in metric
    ]
