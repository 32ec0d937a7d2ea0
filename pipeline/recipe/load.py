"""Reads a recipe and its KEY=VALUE overrides, and reports all of its mistakes together."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pipeline.errors import UserError
from pipeline.recipe.conflicts import conflicts
from pipeline.recipe.schema import ALTERNATIVES, Input, Recipe, all_keys
from pipeline.system.files import shipped_folder

RECIPE_FILE = "recipe.yaml"
NULLS = ("", "~", "null")
SECTIONS = {name.rpartition(".")[0] for name in all_keys()} - {""}
# To name one of these sections is to turn it on.
SWITCHES = {"clean", "lora"}
REQUIRED = {"out": "out=runs/mine", "data.train": "data.train=corpus/"}

# A dotted key, its value, and where the user wrote it.
Entry = tuple[str, Any, str]


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").glob("*.yaml"))}


def is_recipe(name: str) -> bool:
    return Path(name).suffix.lower() in (".yaml", ".yml") or (name in shipped_recipes() and not Path(name).exists())


def folder_of(name: str) -> Path:
    """A recipe stands for its run."""
    return Path((is_recipe(name) and load_recipe([name], complete=False).out) or name).expanduser()


def load_recipe(arguments: Sequence[str], complete: bool = True) -> Recipe:
    """`arguments` is [RECIPE] [KEY=VALUE]... A complete recipe has `out` and `data.train`."""
    entries: dict[str, Entry] = {}
    problems: list[str] = []
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        for name, value, where in file_entries(arguments[0]):
            if name in entries:
                problems.append(f"{where}: {name} is given twice. Keep one.")
            entries[name] = name, value, where
        arguments = arguments[1:]
    overrides = [entry for argument in arguments for entry in override_entries(argument)]
    for name, value, _ in overrides:
        section, _, leaf = name.partition(".")
        if value is not None and leaf in ALTERNATIVES.get(section, ()):
            for other in ALTERNATIVES[section]:
                entries.pop(f"{section}.{other}", None)
    entries |= {entry[0]: entry for entry in overrides}

    known = all_keys()
    for section in SWITCHES & {name.partition(".")[0] for name in entries}:
        _, switch, where = entries.pop(section, ("", None, "command line"))
        if switch or f"{section}.enabled" not in entries:
            entries[f"{section}.enabled"] = f"{section}.enabled", switch or "true", where
    values: dict[str, Any] = {}
    for name, value, where in entries.values():
        if name in known and value is not None:
            values[name] = value
        elif name not in known and not (value in (None, {}) and name in SECTIONS):
            problems.append(f"{where}: {unknown_key(name, list(known))}")
    if complete:
        required = ["out"] if "train.continue_from" in values else REQUIRED
        problems += [f"{name} is missing. Give it, as in {REQUIRED[name]}" for name in required if not values.get(name)]
    try:
        recipe = Recipe.model_validate(nested(values))
    except ValidationError as invalid:
        for error in invalid.errors():
            name = next(filter(known.__contains__, accumulate(map(str, error["loc"]), "{}.{}".format)))
            problems.append(f"{entries[name][2]}: {explain(name, error)}")
            values.pop(name, None)
        recipe = Recipe.model_validate(nested(values))
    problems += [f"{entries[name][2]}: {name}: {problem}" for name, problem in conflicts(recipe)]
    if problems:
        raise UserError("\n  ".join(["The recipe cannot be used:", *problems]))
    return recipe


def explain(name: str, error: Any) -> str:
    if error["type"] in ("extra_forbidden", "missing"):
        others = ", ".join(each for each in Input.model_fields if not each.endswith("path"))
        return (
            f"an entry of {name} has a path, or a source and a target, and may have: {others}. "
            f"See its `{error['loc'][-1]}`."
        )
    return f"{name} cannot be {error['input']!r}. {error['msg']}."


def unknown_key(name: str, known: list[str]) -> str:
    if inside := [key for key in known if key.startswith(f"{name}.")]:
        return f"{name} is a section, not a value. Set its keys, such as {inside[0]}."
    leaf = name.rpartition(".")[2]
    nearest = get_close_matches(name, known, 1, 0.8) or [key for key in known if key.endswith(f".{leaf}")]
    return f"{name} is not a key. Did you mean {(nearest or get_close_matches(name, known, 1, 0))[0]}?"


def nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *sections, leaf = name.split(".")
        reduce(lambda branch, section: branch.setdefault(section, {}), sections, tree)[leaf] = value
    return tree


def file_entries(name: str) -> Iterator[Entry]:
    shipped = shipped_recipes()
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in shipped:
            raise UserError(f"There is no recipe {name!r}. Name a YAML file, or one of: {', '.join(shipped)}.")
        path = shipped[name]
    root = parse(path.read_bytes(), name)
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"{name} is not a recipe, which has lines of `key: value`. For text, use data.train={name}")
    for key, value in root.value if root else ():
        for dotted, node, line in leaves(str(key.value), value, key.start_mark.line):
            yield dotted, plain(node), f"{name}, line {line + 1}"


def override_entries(argument: str) -> Iterator[Entry]:
    name, equals, text = argument.partition("=")
    if not equals:
        raise UserError(f"{argument!r} is not KEY=VALUE. Several inputs are written as 'data.train=[a.txt, b.txt]'.")
    # Only lists and mappings are YAML. Anything else, such as a path with a # or a * in it, stays as typed.
    if text[:1] + text[-1:] in ("[]", "{}") and name != "sample" and (root := parse(text, argument)):
        yield from ((dotted, plain(node), "command line") for dotted, node, _ in leaves(name, root, 0))
    else:
        yield name, None if text in NULLS else text, "command line"


def parse(source: str | bytes, name: str) -> yaml.Node | None:
    try:
        return yaml.compose(source, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise UserError(
            f"{where}: not valid YAML ({getattr(error, 'problem', None) or str(error).splitlines()[0]}). "
            "Save it as UTF-8, indent with spaces, and quote a value that has a colon or starts with *."
        ) from None


def leaves(name: str, node: yaml.Node, line: int) -> list[tuple[str, yaml.Node, int]]:
    if isinstance(node, yaml.MappingNode) and (name in SECTIONS or "." not in name) and node.value:
        return [leaf for key, value in node.value for leaf in leaves(f"{name}.{key.value}", value, key.start_mark.line)]
    return [(name, node, line)]


def plain(node: yaml.Node, depth: int = 0) -> Any:
    """Scalars stay text until their key's type reads them, so `out: 010` and `out: no` name those folders."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in NULLS else node.value
    # No key takes more than a list of mappings, and an alias may contain itself.
    if isinstance(node, yaml.SequenceNode):
        return [] if depth else [plain(item, 1) for item in node.value]
    return {} if depth > 1 else {str(key.value): plain(value, 2) for key, value in node.value}
