"""The text that a command works on, and whether it is still the text that an earlier one saw."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipeline.console import amount, say
from pipeline.data.reading.inputs import Inputs, find_inputs, identity
from pipeline.data.reading.model import InputFile, Reading
from pipeline.data.reading.reader import measure, spans_of
from pipeline.errors import UserError

# In the place of a source's number: the validation text.
VAL = -1
NO_INPUTS = Inputs([], [])
HUGE_DOCUMENT_BYTES = 32 << 20


class Corpus(NamedTuple):
    sources: list[Inputs]  # one, unless it is a mixture
    val: Inputs

    @classmethod
    def of(cls, sources: list[Inputs], val: Inputs = NO_INPUTS) -> "Corpus":
        """A file that is named as validation text is not training text, even if a folder or glob takes it in."""
        if taken := set(map(identity, val.files)):
            sources = [each._replace(files=[f for f in each.files if identity(f) not in taken]) for each in sources]
        if not all(each.files or each.shard_folders for each in sources):
            raise UserError("The validation text is all of the training text. Name other files, or leave it out.")
        return cls(sources, val)

    @classmethod
    def find(cls, names: Iterable[str], reading: Reading, val_names: Iterable[str] = ()) -> "Corpus":
        return cls.of([find_inputs(names, reading)], find_inputs(val_names, reading))

    def labelled(self) -> list[tuple[int, Inputs]]:
        return [*enumerate(self.sources), (VAL, self.val)]

    def files(self) -> list[tuple[int, InputFile]]:
        return [(source, file) for source, inputs in self.labelled() for file in inputs.files]

    @property
    def shard_folders(self) -> list[Path]:
        return [folder for _, inputs in self.labelled() for folder in inputs.shard_folders]

    @property
    def left_out(self) -> int:
        return sum(inputs.left_out for _, inputs in self.labelled())

    def hint_at_split(self) -> None:
        for _, file in self.files():
            if file.size > HUGE_DOCUMENT_BYTES and file.format == "text" and not file.reading.split:
                say(
                    f"{file.path} ({amount(file.size)} bytes) is read as one document. If it holds many, "
                    "give --split (in a recipe, data.split) as line, paragraph or their separator."
                )
                return


@dataclass(frozen=True)
class Seen:
    """An input as it was when it was read."""

    source: int
    file: InputFile
    checksum: str


def file_checksum(span_checksums: Iterable[int]) -> str:
    return f"{sum(span_checksums) % 2**64:016x}"


def what_changed(before: list[Seen], now: list[tuple[int, InputFile]]) -> str | None:
    """A local file that was only touched or moved has not changed."""
    if len(before) != len(now):
        paths_before, paths_now = {seen.file.path for seen in before}, {file.path for _, file in now}
        if added := paths_now - paths_before:
            return f"{min(added)} is new"
        return f"{min(paths_before - paths_now or paths_before)} is no longer read as often"
    for seen, (source, file) in zip(before, now, strict=True):
        if source != seen.source:
            return f"{file.path} has moved to another source, or between training and validation"
        if file.reading != seen.file.reading:
            return f"{file.path} is now read with another field, label, split, encoding or skip_bad"
        if file != seen.file and not has_same_contents(file, seen):
            if file.partner and file[:-1] == seen.file[:-1]:
                return f"{file.partner.path} has changed"
            is_same_path = file.path == seen.file.path
            return f"{file.path} has changed" if is_same_path else f"{file.path} stands where {seen.file.path} did"
    return None


def has_same_contents(file: InputFile, seen: Seen) -> bool:
    if (file.size, file.format) != (seen.file.size, seen.file.format):
        return False
    if any(each and each.is_remote for each in (file, file.partner, seen.file, seen.file.partner)):
        return bool(file.stamp) and (file.stamp, file.partner) == (seen.file.stamp, seen.file.partner)
    return file_checksum(measure(span)[0] for span in spans_of([file])) == seen.checksum
