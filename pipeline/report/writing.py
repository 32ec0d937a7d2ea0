"""Fills a page's template, and writes it where nothing of the user's stands."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.errors import UserError
from pipeline.system.files import SIGNATURE, is_replaceable, write_text


def require_replaceable(out: Path) -> None:
    if not is_replaceable(out):
        raise UserError(f"{out} exists, and fromzero did not write it. Nothing was changed. Name another with --out.")


def write_page(out: Path, template: str, **values: Any) -> None:
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    page = templates.get_template(template).render(signature=SIGNATURE, **values)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, page)
