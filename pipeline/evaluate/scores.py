"""What has been measured on a run's checkpoints, kept in the run for `eval --all`, the report and the model card."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from pipeline.system.files import kind_of, read_json, write_json
from pipeline.train.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from pipeline.formats.stored import StoredModel

SCORES = "scores"


class Scorecard(NamedTuple):
    """One model's scores in a run: those of a checkpoint, or of an imported model that it was compared with."""

    run: Path
    label: str
    digest: str
    step: int | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Scorecard":
        return cls(checkpoint.run, checkpoint.folder.name, checkpoint.digest, checkpoint.position.step)

    @classmethod
    def of_model(cls, stored: "StoredModel", host: Path) -> "Scorecard":
        """One that is no run is kept in its host, where its files' sizes and times tell it from another."""
        if stored.checkpoint:
            return cls.of(stored.checkpoint)
        assert stored.folder
        weights = sorted(stored.folder.glob("*.safetensors"))
        files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
        return cls(host, f"model-{xxh3_64_hexdigest(repr(files).encode())}", "")

    def file(self, question: object) -> Path:
        """`question` is all that decides the result, besides the weights."""
        return (
            self.run / SCORES / f"{self.label}-{xxh3_64_hexdigest(json.dumps([self.digest, question]).encode())}.json"
        )

    def answer(self, question: object, kind: str, work: Callable[[], Any], note: str = "", anew: bool = False) -> Any:
        """What was recorded, or else what `work` gives. `note` says how a task was run, if not as usual."""
        if not anew and self.file(question).is_file():
            return read_json(self.file(question))["result"]
        result = work()
        if kind_of(self.run) == "run":
            with suppress(OSError):  # Someone else's run, perhaps. The result is printed all the same.
                (self.run / SCORES).mkdir(exist_ok=True)
                write_json(self.file(question), {"step": self.step, "kind": kind, "note": note, "result": result})
        return result


def task_scores(run: Path, label: str = "step") -> list[dict[str, Any]]:
    """A row for each step, task and metric."""
    entries = sorted(map(read_json, (run / SCORES).glob(f"{label}-*.json")), key=lambda entry: entry["step"] or 0)
    return [
        {"step": entry["step"], "task": task + entry["note"], "metric": metric, "value": value}
        for entry in entries
        if entry["kind"] == "tasks"
        for task, metrics in entry["result"].items()
        for metric, value in metrics.items()
        if "_stderr" not in metric
    ]
