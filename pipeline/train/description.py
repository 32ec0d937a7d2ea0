"""run.json: what a reader of a run needs to know, and cannot get from its recipe or its metrics."""

from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import BaseModel

from pipeline.system.files import read_json, write_json

DESCRIPTION_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"


class Description(BaseModel):
    id: str
    parameters: int
    heldout: str  # the digest of its held-out text
    examples_cut: int | None = None


def read_description(run: Path) -> Description:
    return Description.model_validate(read_json(run / DESCRIPTION_FILE))


def describe_run(run: Path, is_new: bool, **facts: Any) -> None:
    """A run that starts over gets a new id, and so a new curve in a tracker."""
    if is_new or not (run / DESCRIPTION_FILE).is_file():
        write_json(run / DESCRIPTION_FILE, Description(id=uuid4().hex, **facts).model_dump(exclude_none=True))
