"""The classic models on real text, and the published BERT."""

import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
import transformers
from jobs import finished
from support import hub_file, metrics, read_jsonl, report, settings, shared_file, write_jsonl

from pipeline.data.sharding.shards import Shards
from pipeline.formats.locate import open_model

pytestmark = pytest.mark.slow

BERT = "google-bert/bert-base-uncased"


def is_telugu(character):
    return "\u0c00" <= character <= "\u0c7f"


def test_the_decoder_overfits_one_batch_of_ten_poems(tokenizer_of_poems, tmp_path):
    poems = [record["text"] for record in read_jsonl(shared_file("telugu/poems.jsonl"))[:11]]
    data = {
        "data.train": write_jsonl(tmp_path / "ten.jsonl", poems[:10]),
        "data.val": write_jsonl(tmp_path / "val.jsonl", poems[10:]),
    }
    shape = {"model.width": 512, "model.layers": 6, "model.heads": 8, "model.ffn_width": 512, "model.context": 32}
    steps = {"train.batch_tokens": 320, "train.steps": 50, "train.stop_at": 16}
    finished(
        "train", "poems", *settings(data, shape, steps, {"tokenizer.name": tokenizer_of_poems, "out": tmp_path / "run"})
    )
    losses = [line["loss"] for line in metrics(tmp_path / "run")]
    assert losses[0] == pytest.approx(math.log(1000), abs=0.2)
    assert losses[-1] < losses[0] / 2


@pytest.fixture(scope="module")
def tokenizer_of_poems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    report("tokenizer", shared_file("telugu/poems.jsonl"), "--out", folder, "--vocab-size", 1000)
    return folder


def bigram_loss(shards):
    """With absolute discounting, backed off to unigrams."""
    ids = shards.training[0].read(0, shards.train_tokens).tolist()
    singles, doubles = Counter(ids), Counter(pairwise(ids))
    followers = Counter(first for first, _ in doubles)

    def chance(first, second):
        alone = (singles[second] + 1) / (len(ids) + shards.manifest.vocab_size)
        return (
            (max(doubles[first, second] - 0.75, 0) + 0.75 * followers[first] * alone) / singles[first]
            if singles[first]
            else alone
        )

    held = [pair for each in shards.heldout_documents(0) for pair in pairwise([shards.manifest.end_id, *each.tolist()])]
    return -sum(math.log(chance(*pair)) for pair in held) / len(held)


def test_the_poem_recipe_writes_telugu_verse_and_beats_bigrams(tmp_path):
    finished("train", "poems", f"data.train={shared_file('telugu/poems.jsonl')}", f"out={tmp_path}", "train.tokens=7e5")
    assert metrics(tmp_path)[-1]["val_loss"] < bigram_loss(Shards(tmp_path / "shards"))
    verse = report("generate", tmp_path, "--seed", 0, "--max-tokens", 120)["text"]
    assert "\n" in verse and sum(map(is_telugu, verse)) > 0.75 * len(verse)


def test_a_small_bert_beats_chance_and_unigrams(tmp_path):
    finished("train", "bert-small", f"data.train={shared_file('wikitext-2')}", f"out={tmp_path}", "train.tokens=1.5e6")
    shards, figures = Shards(tmp_path / "shards"), report("eval", tmp_path)
    counts = Counter(shards.training[0].read(0, shards.train_tokens).tolist())
    held = [each for ids in shards.heldout_documents(0) for each in ids.tolist()]
    unigram = -sum(math.log((counts[each] + 1) / (shards.train_tokens + 2048)) for each in held) / len(held)
    assert figures["loss"] < unigram - 2
    assert figures["next_sentence_accuracy"] > 0.5 + 3 * 0.5 / math.sqrt(figures["sequences"])


def test_the_published_bert_gives_transformers_logits():
    hub_file(BERT, "model.safetensors")
    theirs, tokenizer = (
        transformers.BertForPreTraining.from_pretrained(BERT).eval(),
        transformers.AutoTokenizer.from_pretrained(BERT),
    )
    inputs = tokenizer(
        ["Paris is the [MASK] of France.", "Café!"], ["It is large.", "Yes"], padding=True, return_tensors="pt"
    )
    ours, is_real = open_model(BERT).load(), inputs.attention_mask.bool()
    with torch.no_grad():
        expected = theirs(**inputs)
    hidden = ours.hidden(inputs.input_ids, is_real.sum(dim=1), inputs.token_type_ids)
    logits = ours.head(ours.at_masks(hidden, torch.arange(hidden.shape[1]).repeat(2, 1)))
    torch.testing.assert_close(logits[is_real], expected.prediction_logits[is_real], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.classify(hidden), expected.seq_relationship_logits, atol=1e-4, rtol=0)
    assert (
        report("predict", BERT, "Paris is the [MASK] of France.")["predictions"][0]["masks"][0][0]["word"] == "capital"
    )
