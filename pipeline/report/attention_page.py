"""Draws attention maps as one HTML page."""

import base64
import io
from pathlib import Path

from matplotlib.image import imsave
from torch import Tensor

from pipeline.evaluate.attention import Map
from pipeline.report.writing import require_replaceable, write_page

ATTENTION_FILE = "attention.html"


def picture(weights: Tensor) -> str:
    """A pixel for each weight. The root keeps small ones visible."""
    imsave(file := io.BytesIO(), weights.sqrt().numpy(), vmin=0, vmax=1, cmap="Blues", format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def write_maps(maps: list[Map], text: str, out: Path) -> None:
    require_replaceable(out)
    write_page(out, "attention.html", text=text, maps=maps, kinds={each.kind: each for each in maps}, picture=picture)
