"""What `clean` is asked to do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.data.reading.inputs import find_inputs
from pipeline.data.reading.model import InputFile, Reading
from pipeline.data.reading.reader import EVERY_STRING
from pipeline.errors import UserError


class Cleaning(NamedTuple):
    dedup: str  # near (and exact), exact, or none
    quality: bool
    repetition: bool
    mask: bool
    languages: tuple[str, ...]
    against: tuple[InputFile, ...]

    @classmethod
    def of(cls, languages: Sequence[str], against: Sequence[str], **switches: Any) -> "Cleaning":
        codes = tuple(sorted({code.strip().lower() for given in languages for code in given.split(",")}))
        # Whatever an evaluation set calls its questions and answers, they are all to be kept out.
        evaluation = find_inputs(against, Reading(EVERY_STRING))
        if evaluation.shard_folders:
            raise UserError(f"{evaluation.shard_folders[0]} holds shards. Name the evaluation set's text instead.")
        return cls(languages=codes, against=tuple(evaluation.files), **switches)
