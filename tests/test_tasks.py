"""`eval --tasks`, against the harness's own back end for transformers."""

import json

import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from stock_models import save_stock_model
from support import documents, hub_file, refusal, report, shared_file, stock

from pipeline.evaluate.tasks import HarnessModel
from pipeline.formats.locate import open_model
from pipeline.system import extras

pytestmark = pytest.mark.xdist_group("tasks")

CHOICE = {"output_type": "multiple_choice"}
# The files' tasks, written out as a user of the harness would.
FILE_TASKS = {
    "lambada_openai": {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": " {{continuation}}"},
    "piqa": CHOICE | {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "arc_easy": CHOICE | {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "hellaswag_subset": CHOICE | {"doc_to_text": "ctx", "doc_to_choice": "endings", "doc_to_target": "label"},
}


def task_file(folder, name, data, settings):
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)}}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "test_split": "test"} | source | settings))
    return str(folder / f"{name}.yaml")


def harness(model, tasks, **options):
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


def their_back_end(folder):
    model, tokenizer = stock(folder)
    return HFLM(model, tokenizer=tokenizer, batch_size=8)


def assert_same_scores(ours, theirs):
    assert ours.keys() == theirs["results"].keys()
    for task, metrics in ours.items():
        scores = {name: value for name, value in metrics.items() if "stderr" not in name}
        expected = {name: theirs["results"][task][f"{name},none"] for name in scores}
        assert scores and scores == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_every_kind_of_request_is_answered_as_transformers_answers_it(tokenizer, tmp_path, name):
    folder = save_stock_model(name, tmp_path / "model", tokenizer)
    records = [
        {"text": text, "start": text[:-9], "end": text[-9:], "options": ["a", "b", " maps and kettles"], "gold": n % 3}
        for n, text in enumerate(documents(6))
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    generation = {"until": ["a", "\n"], "max_gen_toks": 12, "do_sample": False}
    kinds = {
        "last": {"output_type": "loglikelihood", "doc_to_text": "start", "doc_to_target": "end"},
        "choice": CHOICE | {"doc_to_text": "start", "doc_to_choice": "options", "doc_to_target": "gold"},
        "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "free": {"doc_to_text": "{{start[:40]}}", "doc_to_target": "end", "generation_kwargs": generation},
    }
    tasks = [task_file(tmp_path, kind, tmp_path / "data.jsonl", settings) for kind, settings in kinds.items()]
    ours, theirs = harness(HarnessModel(open_model(str(folder))), tasks), harness(their_back_end(folder), tasks)
    for kind in kinds:
        for own, other in zip(ours["samples"][kind], theirs["samples"][kind], strict=True):
            for answer, expected in zip(own["filtered_resps"], other["filtered_resps"], strict=True):
                assert answer == (expected if kind == "free" else pytest.approx(expected, rel=1e-4)), kind
    assert_same_scores(report("eval", folder, "--tasks", ",".join(tasks))["tasks"], theirs)


@pytest.mark.slow
def test_gpt2_scores_on_the_public_sets_what_the_harness_scores(tmp_path):
    files = {name: shared_file(f"eval/{name}.jsonl") for name in FILE_TASKS}
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        folder = hub_file("openai-community/gpt2", file).parent
    tasks = [task_file(tmp_path, name, files[name], settings) for name, settings in FILE_TASKS.items()]
    ours = report("eval", "gpt2", "--tasks", ",".join(map(str, files.values())), "--limit", 12)["tasks"]
    assert_same_scores(ours, harness(their_back_end(folder), tasks, limit=12))


def test_a_missing_extra_and_a_bad_task_file_are_named(tokenizer, tmp_path, monkeypatch):
    folder = save_stock_model("gpt2", tmp_path / "model", tokenizer)
    (tmp_path / "a.jsonl").write_text('{"context": "a", "continuation": "b"}\n{"query": "a", "choices": [], "gold": 0}')
    assert "a.jsonl, line 2" in refusal("eval", folder, "--tasks", tmp_path / "a.jsonl")
    assert "no task file" in refusal("eval", folder, "--tasks", tmp_path / "b.yaml")
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    assert "pip install '.[eval]'" in refusal("eval", folder, "--tasks", "piqa")
    assert "pip install '.[wandb]'" in refusal("run", "demo", "trackers=wandb", f"out={tmp_path / 'run'}")
