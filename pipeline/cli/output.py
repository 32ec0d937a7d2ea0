"""Prints a command's result: one JSON object for a program, or a table for a person."""

import json
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report))
        return
    for row in report.get("tensors", []):
        click.echo(f"{row['name']:<44}{' x '.join(map(str, row['shape'])):>16}{row['parameters']:>16,}")
    for name, value in report.items():
        if name == "sample":
            click.echo(f"sample:\n{value}")
        elif name != "tensors":
            click.echo(f"{name:<17}{readable(value)}")


def readable(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else str(value)
