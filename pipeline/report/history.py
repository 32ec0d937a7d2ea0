"""A run's metrics, read quickly however long it is, and while it is still being written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from models.traits import traits_of
from pipeline.errors import UserError
from pipeline.recipe.load import RECIPE_FILE, load_recipe
from pipeline.recipe.schema import Recipe
from pipeline.train.description import DESCRIPTION_FILE, METRICS_FILE, Description, read_description

NUMBERS = ("step", "tokens", "seconds", "loss", "lr", "grad_norm", "val_loss", "val_bpb", "mfu", "data_wait")
EVENTS = ("skipped", "resumed")
SOURCE = "source "


@dataclass
class History:
    name: str
    folder: Path
    recipe: Recipe
    description: Description
    columns: dict[str, NDArray]  # NaN where a step has no such number

    @property
    def has_bytes(self) -> bool:
        """An encoder's loss is not that of a whole text."""
        return not traits_of(self.recipe.model.family).is_encoder

    def last(self, name: str) -> float:
        values = self.columns[name][~np.isnan(self.columns[name])]
        return float(values[-1]) if len(values) else float("nan")


def read_history(folder: Path, name: str) -> History:
    if not (folder / DESCRIPTION_FILE).is_file():
        raise UserError(f"{folder} is not a run that has begun training. Name a run's `out` folder first.")
    data = (folder / METRICS_FILE).read_bytes() if (folder / METRICS_FILE).is_file() else b""
    whole_lines = pa.py_buffer(data)[: data.rfind(b"\n") + 1]
    schema = pa.schema(dict.fromkeys(NUMBERS, pa.float64()) | dict.fromkeys(EVENTS, pa.bool_()))
    options = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table = arrow_json.read_json(whole_lines, parse_options=options) if len(whole_lines) else schema.empty_table()
    except pa.ArrowInvalid as error:
        raise UserError(f"{folder / METRICS_FILE} is damaged ({error}). Delete the broken line.") from None
    columns = {each: numbers_in(table[each]) for each in schema.names}
    columns["speed"] = np.diff(columns["tokens"], prepend=np.nan) / np.diff(columns["seconds"], prepend=np.nan).clip(
        1e-9
    )
    recipe = load_recipe([str(folder / RECIPE_FILE)])
    for line in lines_with(b'"sources"', data, len(whole_lines)) if recipe.data.is_mixture else ():
        row = int(columns["step"].searchsorted(line["step"]))
        for column, value in by_source(line).items():
            if column not in columns:
                columns[column] = np.full(len(table), np.nan)
            columns[column][row] = value
    return History(name, folder, recipe, read_description(folder), columns)


def by_source(line: dict[str, Any]) -> dict[str, float]:
    """Each source's held-out figure, by the name of its column."""
    return {f"{SOURCE}{name}": own.get("val_bpb", own["val_loss"]) for name, own in line.get("sources", {}).items()}


def numbers_in(column: pa.ChunkedArray) -> NDArray:
    """Arrow's own conversion would import pandas, which takes as long as reading a long run."""

    def bits(buffer: pa.Buffer) -> NDArray:
        return np.unpackbits(np.frombuffer(buffer, np.uint8), count=len(column), bitorder="little")

    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    is_known, data = column.combine_chunks().buffers()
    values = bits(data).astype(float) if column.type == pa.bool_() else np.frombuffer(data, float, len(column))
    return np.where(bits(is_known), values, np.nan) if column.null_count else values


def lines_with(word: bytes, data: bytes, length: int) -> list[dict[str, Any]]:
    lines, stop = [], 0
    while (found := data.find(word, stop, length)) >= 0:
        stop = data.index(b"\n", found)
        lines.append(orjson.loads(data[data.rfind(b"\n", 0, found) + 1 : stop]))
    return lines
