"""The recipe's keys for others to read: as a JSON Schema for editors, and as the manual's table."""

from typing import Any

from pydantic import TypeAdapter

from pipeline.recipe.load import SWITCHES
from pipeline.recipe.schema import Input, all_keys

NULL = {"type": "null"}


def schema_of_key(field: Any) -> dict[str, Any]:
    """As a recipe may write it: a list of one can be that one, and null clears a key."""
    schema = TypeAdapter(field.rebuild_annotation()).json_schema()
    schema.pop("$defs", None)
    forms = [form for form in schema.pop("anyOf", [schema]) if form != NULL]
    for form in list(forms):
        if "$ref" in form.get("items", ()):
            names = {name: {"type": ["string", "number"]} for name in Input.model_fields if name != "target_path"}
            form["items"] = {"type": ["string", "object"], "properties": names, "additionalProperties": False}
        if "items" in form:
            forms.append(form["items"])
        elif form.get("type") == "string" and "enum" not in form:
            form["type"] = ["string", "number"]
    default = {} if field.default in (None, []) else {"default": field.default}
    return {"description": field.description, "anyOf": [*forms, NULL]} | default


def json_schema() -> dict[str, Any]:
    def section(*types: str) -> dict[str, Any]:
        return {"type": ["object", *types], "properties": {}, "additionalProperties": False}

    root = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A fromzero recipe"} | section()
    for name, field in all_keys().items():
        *parents, leaf = name.split(".")
        properties: Any = root["properties"]
        for parent in parents:
            types = ("null", "boolean") if parent in SWITCHES else ("null",)
            properties = properties.setdefault(parent, section(*types))["properties"]
        properties[leaf] = schema_of_key(field)
    return root


def key_table() -> str:
    def default(value: Any) -> str:
        return "" if value in (None, []) else f" Default: {str(value).lower() if type(value) is bool else value}."

    rows = (f"| `{name}` | {field.description}{default(field.default)} |" for name, field in all_keys().items())
    return "\n".join(["| key | meaning |", "|---|---|", *rows])
