"""Prints a command's result: one JSON object for a program, or a table for a person."""

import json
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def show(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report))
        return
    for rows in report.values():
        if isinstance(rows, list) and rows:
            show_table(rows)
    width = max(map(len, report)) + 2
    for name, value in report.items():
        if name == "sample":
            click.echo(f"sample:\n{value}")
        elif not isinstance(value, list) and value is not None:
            click.echo(f"{name:<{width}}{readable(value)}")


def show_table(rows: list[dict[str, Any]]) -> None:
    lines = [list(rows[0]), *([cell(name, value) for name, value in row.items()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *others in lines:
        click.echo("  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]))


def cell(name: str, value: Any) -> str:
    return f"{value:.2%}" if name == "share" else f"{value:.2f}" if name.endswith("_gib") else readable(value)


def readable(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {readable(each)}" for name, each in value.items()) or "none"
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    if isinstance(value, list):
        return " x ".join(map(readable, value))
    if isinstance(value, float):
        return f"{value:.5g}"
    return f"{value:,}" if type(value) is int else str(value)
