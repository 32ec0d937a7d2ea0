"""GGUF files in real llama.cpp and Ollama."""

import json
import os
from contextlib import closing, suppress
from http.client import HTTPConnection

import numpy as np
import pytest
import torch
from jobs import free_port, running, train_all
from stock_models import CONFIGS, save_stock_model
from support import (
    AWKWARD_TEXTS,
    TINY,
    documents,
    hub_file,
    invoke,
    program,
    refusal,
    report,
    settings,
    snapshot,
    spawn,
    write_jsonl,
)

from pipeline.formats.locate import open_model

pytestmark = pytest.mark.xdist_group("gguf")

TEXTS = [*(text.replace("\0", "") for text in AWKWARD_TEXTS), " \t\n\n  a \u3000 b\n \n", "x=12345678;  // ΑΒΓ'S"]
PROMPT = "Ada paints 12 boats, says Ada.\nBo sells"
SHAPE = TINY | {"model.width": 64, "model.context": 64, "train.batch_tokens": 512, "train.steps": 40}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    program("llama-debug")
    folder = tmp_path_factory.mktemp("gguf")
    english = {"data.train": write_jsonl(folder / "a.jsonl", documents(300)), "tokenizer.vocab_size": 340}
    mixed = write_jsonl(
        folder / "b.jsonl", [f"{text} {TEXTS[n % len(TEXTS)]}" for n, text in enumerate(documents(300))]
    )
    jobs = {
        "gpt": english | {"model.family": "gpt"},
        "llama": english | {"model.family": "llama", "model.kv_heads": 2, "model.rope_theta": 500},
        "qwen3": english | {"model.kv_heads": 2, "model.tie_embeddings": "true"},
        "mixed": {"data.train": mixed, "tokenizer.vocab_size": 480},
        "bytes": english | {"tokenizer.vocab_size": 257, "model.ffn_width": 80},
    }
    with suppress(pytest.skip.Exception):
        named = {"tokenizer.vocab_size": "null", "tokenizer.name": hub_file("openai-community/gpt2"), "train.steps": 2}
        jobs["gpt2-tokenizer"] = english | named
    train_all([settings(SHAPE, job, {"out": folder / name}) for name, job in jobs.items()])
    return folder


def llama_cpp_ids(file, text):
    (prompt := file.with_name("prompt.txt")).write_bytes(text.encode())
    options = "--ids", "--log-disable", "--no-escape", "--no-parse-special"
    return json.loads(spawn(program("llama-tokenize"), "-m", file, "-f", prompt, *options).stdout)


def llama_cpp_logits(file):
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1
    saving = "--save-logits", "--logits-output-dir", file.with_suffix("")
    spawn(program("llama-debug"), "-m", file, "-p", PROMPT, *exact, *saving)
    return torch.from_numpy(np.fromfile(file.with_suffix("") / f"llamacpp-{file.stem}.bin", np.float32))


def assert_llama_cpp_agrees(model, file, dtype="f32", tolerance=1e-3):
    invoke("export", model, "--format", "gguf", "--out", file, "--dtype", dtype)
    stored = open_model(str(model))
    start = [stored.lead_id] * (stored.config.start_id is not None)
    for text in TEXTS if dtype == "f32" else ():
        assert llama_cpp_ids(file, text) == start + stored.tokenizer.encode(text), text
    expected = stored.load()(torch.tensor([start + stored.tokenizer.encode(PROMPT)]))[0, -1]
    torch.testing.assert_close(llama_cpp_logits(file), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["gpt", "llama", "qwen3", "mixed", "bytes", "gpt2-tokenizer"])
def test_llama_cpp_gives_our_ids_and_logits(runs, tmp_path, name):
    if not (runs / name).exists():
        pytest.skip("needs a download of openai-community/gpt2")
    assert_llama_cpp_agrees(runs / name, tmp_path / "model.gguf")
    assert ("REQUIRES" in (tmp_path / "Modelfile").read_text()) == (name in ("mixed", "gpt2-tokenizer"))


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_so_it_does_for_rope_scaling_wide_heads_and_spare_rows(tokenizer, tmp_path, name):
    assert_llama_cpp_agrees(save_stock_model(name, tmp_path / name, tokenizer), tmp_path / "model.gguf")


def test_so_it_does_for_a_file_that_is_named_like_another_model(runs, tmp_path):
    assert_llama_cpp_agrees(runs / "llama", tmp_path / "delphi3.gguf", "f16", 0.02)


@pytest.mark.slow
def test_so_it_does_for_smollm2(tmp_path):
    hub_file("HuggingFaceTB/SmolLM2-135M", "model.safetensors")
    assert_llama_cpp_agrees("HuggingFaceTB/SmolLM2-135M", tmp_path / "model.gguf")


@pytest.mark.parametrize("name", ["gpt", "bytes"])
def test_smaller_types_stay_close(runs, tmp_path, name):
    for dtype, tolerance in (("f16", 0.02), ("bf16", 0.1), ("q8_0", 0.2)):
        assert_llama_cpp_agrees(runs / name, tmp_path / f"{dtype}.gguf", dtype, tolerance)
    assert (tmp_path / "q8_0.gguf").stat().st_size < 0.75 * (tmp_path / "f16.gguf").stat().st_size
    assert {path.name for path in tmp_path.glob("*Modelfile")} == {"Modelfile", "bf16.Modelfile", "q8_0.Modelfile"}


def test_ollama_gives_our_greedy_text(runs, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    variables = {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    with running(program("ollama"), "serve", **variables) as server:
        server.reach(lambda: "Listening on" in server.printed)
        for name in ("gpt", "llama", "qwen3"):
            invoke("export", runs / name, "--out", tmp_path / name / "my model.gguf")
            spawn(program("ollama"), "create", name, cwd=tmp_path / name, env=os.environ | variables)
            request = {
                "model": name,
                "prompt": PROMPT,
                "stream": False,
                "options": {"temperature": 0, "num_predict": 20},
            }
            with closing(HTTPConnection(address)) as connection:
                connection.request("POST", "/api/generate", json.dumps(request))
                theirs = json.load(connection.getresponse()).get("response")
            ours = report("generate", runs / name, "--prompt", PROMPT, "--temperature", 0, "--max-tokens", 20)["text"]
            assert theirs == ours != "", server.printed
        assert "unrecognized pre-tokenizer" not in server.printed


def test_what_gguf_cannot_express_is_refused_and_others_files_are_spared(tokenizer, tmp_path):
    folder, out = save_stock_model("qwen3", tmp_path / "model", tokenizer), tmp_path / "out"
    out.mkdir()
    for name in ("theirs.gguf", "Modelfile"):
        (out / name).write_text("mine")
    before = snapshot(out)
    assert "did not write it" in refusal("export", folder, "--out", out / "theirs.gguf")
    assert "needs --format gguf" in refusal("export", folder, "--out", tmp_path / "hf", "--dtype", "q8_0")
    for _ in range(2):
        assert report("export", folder, "--out", out / "a.gguf")["modelfile"] == str(out / "a.Modelfile")
    assert before.items() < snapshot(out).items()

    definition = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(definition.replace("'ll|", ""))
    assert "cannot express this tokenizer" in refusal("export", folder, "--out", out / "b.gguf")
    scaled = json.loads((folder / "config.json").read_text()) | {"rope_parameters": CONFIGS["llama3"]().rope_parameters}
    (folder / "config.json").write_text(json.dumps(scaled))
    assert "only for llama" in refusal("export", folder, "--out", out / "b.gguf")
