"""Reading recipes, and completing them in an editor or a shell."""

import json
import os
import re

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import BIN, ROOT, invoke, load, refusal, report, snapshot, spawn, write_jsonl

from pipeline.errors import UserError
from pipeline.recipe.load import load_recipe, shipped_recipes


def paths(recipe):
    return [entry.path for entry in recipe.data.train]


def test_all_mistakes_are_reported_together_with_their_lines(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "seed: 1\nmodel:\n  widht: 64\n  width: 100\n  heads: 6\ntrain:\n  zero: 4\n  steps: 5\n  tokens: 9\nseed: 2\n"
    )
    message = refusal("run", tmp_path / "r.yaml", "lr=0.1")
    for expected in (
        "line 3: model.widht is not a key. Did you mean model.width?",
        "line 5: model.heads: 6 does not divide model.width (100). Use one of 1, 2, 4, 5,",
        "line 7: train.zero cannot be '4'",
        "train.tokens and train.steps are alternatives",
        "line 10: seed is given twice",
        "command line: lr is not a key. Did you mean train.lr?",
        "out is missing",
        "data.train is missing",
    ):
        assert expected in message


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (["train.step=5"], "Did you mean train.steps?"),
        (["data.train=absent.txt"], "No file or folder matches 'absent.txt'"),
        (["data.train=*.absent"], "No file or folder matches"),
        (["data.train=empty.txt"], "empty.txt is empty"),
        (["data.train=[good.jsonl, hollow]"], "hollow is empty"),
        (["data.train=blank.jsonl"], "blank.jsonl holds no text"),
        (["data.val=blank.jsonl"], "blank.jsonl holds no text"),
        (["data.val=good.jsonl"], "validation text is all of the training text"),
        (["data.train=hello.txt"], "too small to train on"),
        (["data.train=book.pdf"], "cannot be read"),
        (["data.train=[{path: good.jsonl, wieght: 1}]"], "See its `wieght`"),
        (["data.train=[{path: good.jsonl, weight: 1}, hello.txt]"], "on every entry"),
        (["model.context=100000"], "lower model.context"),
        (["model.width=100", "model.heads=3"], "does not divide model.width"),
        (["model.width=33"], "even width per head"),
        (["model.context=64", "train.batch_tokens=100"], "Use 128"),
        (["out=theirs"], "already holds files"),
        (["out=hello.txt"], "is a file"),
        (["out=hello.txt/below"], "Not a directory"),
    ],
)
@pytest.mark.parametrize("command", ["run", "train"])
def test_a_mistake_exits_2_and_loses_nothing(command, mistake, cause, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("hollow", "theirs"):
        (tmp_path / folder).mkdir()
    files = {"empty.txt": "", "hello.txt": "Hello, world.", "theirs/recipe.yaml": "mine", "book.pdf": "%PDF"}
    for name, text in (files | {"good.jsonl": corpus.read_text()}).items():
        (tmp_path / name).write_text(text)
    write_jsonl(tmp_path / "blank.jsonl", ["", None])
    before = snapshot(tmp_path)
    assert cause in refusal(command, "data.train=good.jsonl", "out=run", *mistake)
    assert {path: data for path, data in snapshot(tmp_path).items() if tmp_path / "run" not in path.parents} == before


def test_values_mean_what_a_person_means(tmp_path):
    text = "out: 010\r\ndata:\r\n  train: no\r\n  val:\r\ntokenizer:\r\n"
    text += "train:\r\n  tokens: 2.5e9\r\n  lr: 3e-4\r\n  batch_tokens: 524_288\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode("utf-8-sig"))
    recipe = load(tmp_path / "r.yaml")
    assert (recipe.out, paths(recipe), recipe.data.val) == ("010", ["no"], [])
    assert (recipe.train.tokens, recipe.train.lr, recipe.train.batch_tokens) == (2_500_000_000, 3e-4, 524_288)
    assert paths(load("data.train=*/a #1: b.txt")) == ["*/a #1: b.txt"]
    assert paths(load("data.train=[a.txt, b c.txt]")) == ["a.txt", "b c.txt"]


def test_an_override_replaces_its_alternative():
    recipe = load("demo", "train.steps=5", "tokenizer.name=gpt2", "model.width=null")
    assert (recipe.train.steps, recipe.train.tokens) == (5, None)
    assert (recipe.tokenizer.name, recipe.tokenizer.vocab_size, recipe.model.width) == ("gpt2", None, None)


@given(
    st.lists(
        st.sampled_from(
            [
                "out",
                "train",
                "data",
                "steps",
                ": ",
                "\n",
                "  ",
                "- ",
                "[",
                "]",
                "{",
                "}",
                "&a ",
                "*a",
                "5",
                "'",
                "\t",
                "? ",
            ]
        ),
        max_size=14,
    )
)
def test_any_recipe_is_read_or_refused(tmp_path_factory, parts):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("".join(parts))
    try:
        assert load(path).seed == 0
    except UserError as error:
        assert "any.yaml" in str(error)


@pytest.mark.parametrize(("name", "size"), [("llama-150m", 150e6), ("llama-1b", 1e9), ("llama-8b", 8e9)])
def test_the_shipped_llamas_have_their_sizes(name, size):
    described = report("inspect", name)
    assert (described["family"], described["parameters"]) == ("llama", pytest.approx(size, rel=0.1))


def test_the_manual_has_the_table_that_the_types_give():
    """`make docs` renews it."""
    assert (ROOT / "docs" / "recipes.md").read_text().endswith(invoke("schema", "--markdown").stdout)


def test_the_json_schema_accepts_what_we_do_and_catches_mistakes():
    schema = json.loads(invoke("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    is_valid = jsonschema.Draft7Validator(schema).is_valid

    def as_an_editor_reads(text):
        """In YAML 1.2, unlike PyYAML's 1.1, 2.5e9 is a number."""
        return yaml.safe_load(re.sub(r"\b[\d.]+e\d+$", lambda found: str(float(found[0])), text, flags=re.MULTILINE))

    for name, path in shipped_recipes().items():
        assert is_valid(as_an_editor_reads(path.read_text())), name
        assert is_valid(yaml.safe_load(load_recipe([name], complete=False).to_yaml())), name
    good = "clean: true", "lora: {targets: c_attn}", "data: {train: {source: a, target: b}, field: 0}", "seed: null"
    bad = (
        "model: {widht: 1}",
        "model: {family: lama}",
        "train: {zero: 4}",
        "train: {steps: 0}",
        "data: {train: [{pth: a}]}",
    )
    assert [is_valid(yaml.safe_load(text)) for text in good + bad] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("fromzero gen", "plain,generate"),
        ("fromzero run llama-8", "plain,llama-8b"),
        ("fromzero run demo train.minu", "plain,train.minutes="),
        ("fromzero run my", "file,my"),
        ("fromzero eval ru", "file,ru"),
    ],
)
def test_a_shell_completes_commands_recipes_keys_and_files(typed, offered):
    variables = {"_FROMZERO_COMPLETE": "bash_complete", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert spawn(BIN / "fromzero", env=os.environ | variables).stdout.split() == [offered]
