"""The labels of labelled text: which there are, and in what order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.data.corpus import VAL
from pipeline.data.pieces import Piece, first_lines
from pipeline.data.reading.model import InputFile
from pipeline.data.reading.reader import unit_of
from pipeline.errors import UserError

MOST_LABELS = 50_000


def in_order(labels: Iterable[str]) -> list[str]:
    """Whole numbers by their value, so that the labels 0, 1, 2 and so on are their own ids."""
    return sorted(
        set(labels), key=lambda label: (0, int(label), label) if re.fullmatch(r"-?\d{1,9}", label) else (1, 0, label)
    )


def folded(label: str) -> str:
    """Equal for spellings that are surely one label. A single letter's case may tell two apart."""
    return unicodedata.normalize("NFKC", label.casefold() if len(label) > 1 else label)


def unseen(label: str, known: list[str], where: str) -> UserError:
    listing = ", ".join(map(repr, known[:10])) + ", ..." * (len(known) > 10)
    return UserError(
        f"{where}: the label {label!r} is not one that the model is trained on ({listing}). Mend it, or drop the row."
    )


def too_many(file: InputFile) -> UserError:
    return UserError(f"{file.path} has over {MOST_LABELS:,} labels. Check that `{file.reading.label}` is their column.")


def first_uses(pieces: list[Piece], results: list[dict[str, Any]]) -> Iterator[tuple[int, str, int, InputFile, int]]:
    """For each label of each piece: the source, the label, its uses, and the file and line of the first."""
    for piece, result, lines in zip(pieces, results, first_lines(pieces, results), strict=True):
        for label, (uses, index, line) in result["labels"].items():
            yield piece.source, label, uses, piece.spans[index].file, lines[index] + line


def check_labels(pieces: list[Piece], results: list[dict[str, Any]], linked: list[str]) -> None:
    """`linked` has the labels of ready shards among the training inputs."""
    found = list(first_uses(pieces, results))
    uses: dict[str, int] = defaultdict(int)
    for source, label, count, _, _ in found:
        uses[label] += count * (source != VAL)
    known = in_order([*linked, *(label for label, count in uses.items() if count)])
    spellings = {folded(label): label for label in sorted(known, key=lambda label: uses.get(label, 0))}
    for source, label, _, file, line in found:
        where = f"{file.path}, {unit_of(file)} {line}"
        if line == 1 and file.reading.has_numbered_columns and uses[label] <= (source != VAL) and label not in linked:
            raise UserError(
                f"{where} looks like a header: no other row has the label {label!r}. Mend it, or name the columns."
            )
        if not uses[label] and label not in linked:
            raise unseen(label, known, where)
        if (usual := spellings[folded(label)]) != label:
            raise UserError(f"{where}: the label {label!r} is also spelled {usual!r}. Use one spelling.")
        if len(known) == 1:
            raise UserError(f"{where}: every row has the label {label!r}, and a classifier needs two or more.")
