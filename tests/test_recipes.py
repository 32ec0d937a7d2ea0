"""Reading recipes, and what is derived from them."""

import json
import os
import re
from dataclasses import replace

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import BIN, ROOT, invoke, refusal, report, snapshot, spawn, write_jsonl

import models
from pipeline.errors import UserError
from pipeline.recipe.derive import derive
from pipeline.recipe.load import load_recipe, shipped_recipes
from pipeline.recipe.sizing import Supply, vocab_size_for
from pipeline.system.hardware import Hardware
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.schedule import Schedule

LAPTOP = Hardware("CPU", gpus=0, cores=4, gpu_memory=0, has_bf16=False, can_compile=True)
H100 = Hardware("NVIDIA H100 80GB HBM3", gpus=1, cores=16, gpu_memory=80 << 30, has_bf16=True, can_compile=True)
T4 = Hardware("Tesla T4", gpus=1, cores=2, gpu_memory=15 << 30, has_bf16=False, can_compile=True)


def load(*arguments):
    return load_recipe([str(argument) for argument in arguments], complete=False)


def paths(recipe):
    return [entry.path for entry in recipe.data.train]


def derived(tokens, hardware, *arguments):
    recipe = load(*arguments)
    vocab_size = recipe.tokenizer.vocab_size or vocab_size_for(recipe, 4 * tokens, hardware)
    recipe = derive(recipe, Supply([tokens], min(tokens // 20, 500_000), tokens), vocab_size, hardware)
    return recipe, models.outline(recipe.model.config(vocab_size)).parameter_count()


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


def test_a_small_corpus_is_regularised_and_its_repeats_capped():
    for hardware in (LAPTOP, H100):
        recipe, parameters = derived(300_000, hardware)
        assert 4 < recipe.train.steps * recipe.train.batch_tokens / 300_000 < 1.01 * recipe.train.max_epochs
        assert recipe.model.dropout > 0
        assert parameters < 3e6
    assert derived(10**10, LAPTOP)[0].model.dropout == 0


def test_a_brief_run_of_a_large_model_is_not_mostly_evaluation():
    large = "model.layers=30", "model.width=576", "train.tokens=24000"
    assert derived(10**7, LAPTOP, *large)[0].train.eval_tokens < 50_000
    assert derived(10**7, H100, *large)[0].train.eval_tokens == 1 << 20


def test_a_gpu_is_known_by_its_whole_name():
    known = {
        name: replace(H100, name=name).peak_flops for name in ("NVIDIA A40", "NVIDIA RTX A4000", "NVIDIA A100-SXM4")
    }
    assert list(known.values()) == [150e12, None, 312e12]


def test_the_model_grows_with_the_text_the_hardware_and_the_time():
    cases = [
        (10**6, LAPTOP),
        (10**11, LAPTOP),
        (10**11, LAPTOP, "train.minutes=3000"),
        (10**11, H100),
        (10**11, replace(H100, gpus=64)),
    ]
    sizes = [derived(*case)[1] for case in cases]
    assert sizes == sorted(set(sizes))


def test_a_small_new_qwen3_is_primed_and_no_other_model():
    assert derived(10**8, LAPTOP, "train.minutes=2")[0].train.prime
    assert not derived(10**11, H100)[0].train.prime
    for setting in ("model.family=llama", "model.tie_embeddings=true", "model.width=64", "model.kv_heads=1"):
        assert not derived(10**8, LAPTOP, "train.minutes=2", setting)[0].train.prime
        with pytest.raises(UserError, match=r"train\.prime needs"):
            derived(10**8, LAPTOP, "train.minutes=2", setting, "train.prime=true")


def test_shampoo_is_the_default_only_where_its_roots_are_cheap():
    cases = [
        (10**8, LAPTOP, "train.minutes=2"),
        (300_000, H100, "model.width=128"),
        (10**11, LAPTOP, "model.width=256"),
    ]
    assert [derived(*case)[0].train.optimizer for case in cases] == ["shampoo", "muon", "muon"]


def test_the_loss_has_a_shortlist_only_where_time_is_the_limit_and_the_step_is_small():
    def size(tokens, machine, *more):
        return derived(tokens, machine, "tokenizer.vocab_size=4096", *more)[0].train.shortlist

    assert 1024 < size(10**8, LAPTOP, "train.minutes=2") < 2048
    assert size(300_000, LAPTOP) == size(10**11, H100) == size(10**8, LAPTOP, "train.batch_tokens=16384") == 0
    with pytest.raises(UserError, match="less than the vocabulary"):
        size(10**8, LAPTOP, "train.shortlist=4096")


def test_precision_compiling_and_layout_suit_the_machine():
    assert [derived(10**10, machine)[0].train.precision for machine in (LAPTOP, H100, T4)] == ["fp32", "bf16", "fp16"]
    assert derived(10**10, LAPTOP)[0].train.compile
    assert not derived(10**10, LAPTOP, "train.steps=20")[0].train.compile
    assert not derived(10**10, replace(LAPTOP, can_compile=False))[0].train.compile
    assert derived(10**12, H100, "llama-1b")[0].train.zero == 1
    assert derived(10**12, replace(H100, gpus=8), "llama-8b")[0].train.zero > 1
    assert derived(10**12, H100, "llama-8b")[0].train.offload


@given(
    st.integers(300, 10**12),
    st.sampled_from([LAPTOP, H100, T4]),
    st.sampled_from(
        [
            "seed=1",
            "train.steps=30",
            "train.epochs=2",
            "train.minutes=5",
            "model.heads=3",
            "model.kv_heads=3",
            "model.family=gpt",
            "train.batch_tokens=1000",
        ]
    ),
)
def test_a_derived_recipe_derives_nothing_more_on_another_machine(tmp_path_factory, tokens, hardware, setting):
    recipe, _ = derived(tokens, hardware, "tokenizer.vocab_size=4096", setting)
    path = tmp_path_factory.getbasetemp() / "derived.yaml"
    path.write_text(recipe.to_yaml())
    assert derived(tokens, LAPTOP, path)[0].flat() == recipe.flat()


def test_the_rate_warms_up_holds_and_decays():
    for warmup, decay in ((2, 0.4), (0.2, 4)):
        schedule = Schedule(load("train.steps=10", f"train.warmup={warmup}", f"train.decay={decay}").train, 1, Origin())
        assert [schedule.rate(done, 0) for done in range(10)] == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def test_a_budget_in_minutes_ends_by_the_clock_or_at_the_cap_on_repeats():
    train = load("train.minutes=1", "train.batch_tokens=10", "train.warmup=0", "train.decay=0.5").train
    schedule = Schedule(train, 2000, Origin())
    assert [schedule.rate(5, seconds) for seconds in (0, 30, 45)] == [1, 1, 0.5]
    assert schedule.progress(5, 60) == schedule.progress(200, 1) == 1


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
