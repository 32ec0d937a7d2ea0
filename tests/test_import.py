"""Other people's models, in and out again."""

import json
import os
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from jobs import train_all
from mock_hub import serving
from safetensors.torch import load_file
from stock_models import CONFIGS, save_stock_model
from support import (
    ROOT,
    documents,
    fromzero,
    hub_file,
    invoke,
    metrics,
    read_jsonl,
    refusal,
    report,
    shared_file,
    snapshot,
    spawn,
    stock,
    write_jsonl,
)

from pipeline.data.sharding.shards import Shards
from pipeline.formats.locate import open_model
from pipeline.objectives.next_token import NextTokenBatches
from pipeline.system import tensor_files
from pipeline.train.checkpoints.checkpoint import Origin, newest
from pipeline.train.ranks.world import World

pytestmark = pytest.mark.xdist_group("import")

PROMPT = "Ada paints 12 boats, says Ada.\nBo sells 345 lamps, says"
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]


@pytest.fixture(scope="module")
def folders(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return {name: save_stock_model(name, folder / name, tokenizer, torch.bfloat16) for name in CONFIGS}


def tensors_of(folder):
    """With GPT-2's names as transformers reads them, and without its stored masks."""
    tensors = {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}
    return {key.removeprefix("transformer."): tensors[key] for key in tensors if not key.endswith(".attn.bias")}


def assert_same_model(name, original, tolerance, out):
    theirs, tokenizer = stock(original)
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    torch.testing.assert_close(open_model(name).load()(ids), theirs(ids).logits, atol=tolerance, rtol=0)
    unused = list(range(len(tokenizer), theirs.config.vocab_size)) or None
    new = theirs.generate(ids, max_new_tokens=20, do_sample=False, suppress_tokens=unused)[0, ids.shape[1] :].tolist()
    result = report("generate", name, "--prompt", PROMPT, "--temperature", 0, "--max-tokens", 20)
    assert result == {"ids": new, "text": tokenizer.decode(new)}

    invoke("export", name, "--out", out)
    torch.testing.assert_close(tensors_of(out), tensors_of(original), atol=0, rtol=0)
    again, its_tokenizer = stock(out)
    assert its_tokenizer(PROMPT).input_ids == ids[0].tolist()
    torch.testing.assert_close(again(ids).logits, theirs(ids).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_gives_transformers_logits_and_text_and_exports_unchanged(folders, name, tmp_path):
    assert_same_model(str(folders[name]), folders[name], 1e-4, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_so_does_a_published_model(name, tmp_path):
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = hub_file(name, file).parent
    assert_same_model(name, folder, 1e-3, tmp_path)
    assert f"base_model: {name}" in (tmp_path / "README.md").read_text()


def test_a_large_model_goes_into_several_files_and_replaces_a_smaller(folders, tmp_path, monkeypatch):
    invoke("export", folders["gpt2"], "--out", tmp_path)
    monkeypatch.setattr(tensor_files, "MOST_FILE_BYTES", 60_000)
    assert_same_model(str(folders["qwen3"]), folders["qwen3"], 1e-4, tmp_path)
    assert len(list(tmp_path.glob("model-*"))) > 2
    assert max(path.stat().st_size for path in tmp_path.glob("model*")) < 65_000
    before = snapshot(tmp_path)
    assert "the model itself" in refusal("export", tmp_path, "--out", tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_exports_load_in_transformers_4(folders, tmp_path):
    site = ROOT / ".peers" / "transformers4"
    if not site.is_dir():
        pytest.skip("needs the copy of transformers 4 that `make test-slow` installs")
    for name, folder in folders.items():
        invoke("export", folder, "--out", tmp_path / name)
    script = (
        "import json, sys, torch, transformers as t\nassert t.__version__[0] == '4'\nfor folder in sys.argv[2:]:\n"
        "    ids = t.AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors='pt').input_ids\n"
        "    model = t.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)\n"
        "    print(json.dumps(model(ids).logits.tolist()))"
    )
    exports = [tmp_path / name for name in folders]
    printed = spawn(sys.executable, "-c", script, PROMPT, *exports, env=os.environ | {"PYTHONPATH": str(site)}).stdout
    for line, folder in zip(printed.splitlines(), folders.values(), strict=True):
        model, tokenizer = stock(folder)
        expected = model(tokenizer(PROMPT, return_tensors="pt").input_ids).logits
        torch.testing.assert_close(torch.tensor(json.loads(line)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("llama3", {"model_type": "mistral"}, "'mistral'"),
        ("llama3", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("llama3", {"attention_bias": True}, "attention_bias=true"),
        ("llama3", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ("llama3", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama3", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama3", {"num_hidden_layers": 1}, "model.layers.1."),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window=true"),
        ("qwen3", {"hidden_size": None}, "whole shape"),
        ("gpt2", {"activation_function": "relu"}, "relu"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folders, tmp_path, name, change, named):
    folder = shutil.copytree(folders[name], tmp_path / name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    assert named in refusal("generate", folder)


def test_saved_padding_is_not_taken_for_a_start_token(folders, tmp_path):
    folder = shutil.copytree(folders["gpt2"], tmp_path / "model")
    theirs = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    theirs(["Ada"], padding="max_length", max_length=16)
    theirs.save_pretrained(folder)
    assert open_model(str(folder)).config.start_id is None


def test_cut_off_and_pickled_weights_are_refused(folders, tmp_path):
    folder = shutil.copytree(folders["gpt2"], tmp_path / "model")
    os.truncate(cut := min(folder.glob("*.safetensors")), 5000)
    assert f"{cut} is missing, cut off or damaged" in refusal("eval", folder, "--text", "python:stdlib")
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_text("never opened")
    assert "Pickled weights" in refusal("generate", folder)


def test_an_unknown_hub_name_is_refused(tmp_path):
    with serving("lab/corpus", tmp_path) as endpoint:
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path)}
        assert "hub gave none" in fromzero("generate", "lab/absent", env=environment, exit_code=2).stderr


def loss_before_training(run, model):
    recipe = newest(run).recipe
    batch = NextTokenBatches(Shards(run / "shards"), recipe, World(0, 1, 0, 1), Origin()).at(1)
    inputs, targets = map(torch.cat, zip(*(each[:2] for each in batch.passes), strict=True))
    return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten()).item()


def test_training_starts_from_an_imported_model_and_keeps_its_shape(folders, corpus, tmp_path):
    brief = "train.steps=8", "model.context=32", "train.eval_tokens=200"
    jobs = [
        [f"model.init_from={folder}", f"data.train={corpus}", f"out={tmp_path / name}", f"train.zero={zero}", *brief]
        for zero, (name, folder) in enumerate(folders.items(), 1)
    ]
    train_all([[*job, "train.stop_at=4"] for job in jobs] + jobs, ranks=2)
    for name, folder in folders.items():
        theirs, log = stock(folder)[0], metrics(tmp_path / name)
        assert log[0]["loss"] == pytest.approx(loss_before_training(tmp_path / name, theirs), abs=1e-4)
        assert log[-1]["loss"] < log[0]["loss"]
        invoke("export", tmp_path / name, "--out", tmp_path / name / "export")
        config = stock(tmp_path / name / "export")[0].config
        for key in ("max_position_embeddings", "vocab_size", "rope_parameters"):
            assert getattr(config, key, None) == getattr(theirs.config, key, None)
    fresh = *jobs[0], f"out={tmp_path / 'other'}"
    assert "model.width was 64" in refusal("run", *fresh, "model.width=128")
    assert "tokenizer of its own" in refusal("run", *fresh, "tokenizer.vocab_size=999")


@pytest.mark.slow
def test_smollm2_goes_on_from_its_own_loss_on_the_telugu_poems(tmp_path):
    """Only the length is given."""
    poems, name = shared_file("telugu/poems.jsonl"), PUBLISHED[1]
    folder = hub_file(name, "model.safetensors").parent
    val = write_jsonl(tmp_path / "val.jsonl", [record["text"] for record in read_jsonl(poems)[::3000]])
    run = tmp_path / "run"
    fromzero(
        "train", f"model.init_from={name}", f"data.train={poems}", f"data.val={val}", f"out={run}", "train.tokens=6144"
    )
    assert metrics(run)[0]["loss"] == pytest.approx(loss_before_training(run, stock(folder)[0]), abs=0.02)
    assert metrics(run)[-1]["val_loss"] < report("eval", name, "--text", val, "--context", 512)["loss"] - 0.01


def test_prompts_in_a_batch_go_on_as_each_does_alone(folders, tmp_path):
    prompts = [text.split("\n")[0][:length] for text, length in zip(documents(5), (3, 30, 9, 18, 5), strict=True)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    for name, temperature in (("gpt2", 0), ("llama3", 0), ("qwen3", 3)):
        # Long enough to pass the context and, when sampling, for some texts to end before others.
        command = "generate", folders[name], "--temperature", temperature, "--max-tokens", 130, "--seed", 1
        batched, alone = (report(*command, "--prompts", tmp_path / "prompts.txt", "--batch-size", n) for n in (4, 1))
        assert batched == alone
        first = report(*command, "--prompt", prompts[0])
        assert batched["generations"][0] == {"prompt": prompts[0]} | first
        assert first["text"] == open_model(str(folders[name])).tokenizer.decode(first["ids"])
        assert invoke(*command, "--prompt", prompts[0]).stdout_bytes == f"{prompts[0]}{first['text']}\n".encode()
    assert len({len(each["ids"]) for each in batched["generations"]}) > 1
