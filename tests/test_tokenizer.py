import json
import os

import pytest
import rustbpe
import tiktoken
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from mock_hub import serving
from support import (
    AWKWARD_TEXTS,
    documents,
    fromzero,
    heldout_texts,
    hub_file,
    invoke,
    read_jsonl,
    refusal,
    report,
    shared_file,
    write_jsonl,
)
from tiktoken_ext import openai_public

from pipeline.data.corpus import Corpus
from pipeline.data.reading.model import Reading
from pipeline.data.sharding.shards import Shards
from pipeline.data.tokenizing import bpe, sampling
from pipeline.data.tokenizing.bpe import merges_of
from pipeline.data.tokenizing.sources import adopt, from_tiktoken, load_tokenizer, spell
from pipeline.data.tokenizing.text_stream import TextStream

any_text = st.lists(st.text(st.characters(codec="utf-8")) | st.sampled_from(AWKWARD_TEXTS), max_size=4).map("".join)


def sample_of(path):
    return sampling.draw_sample(Corpus.find([str(path)], Reading())).blocks


def reference_ids(path, texts):
    reference = tokenizers.Tokenizer.from_file(str(path))
    reference.encode_special_tokens = True
    return [reference.encode(text, add_special_tokens=False).ids for text in texts]


@given(text=any_text)
def test_any_text_round_trips_with_the_references_ids_and_no_control_id(tokenizer, tokenizer_folder, text):
    ids = tokenizer.encode(text)
    assert tokenizer.fast is not None
    assert tokenizer.decode(ids) == text
    assert [ids] == reference_ids(tokenizer_folder / "tokenizer.json", [text])
    assert tokenizer.end_id not in ids


@pytest.mark.parametrize("pattern", [bpe.SPLIT_PATTERN, bpe.MARKLESS_PATTERN], ids=["marks", "markless"])
def test_every_character_splits_as_in_the_reference(tmp_path, pattern):
    """Two regular-expression engines must agree on what is a letter, a mark, a number and a space."""
    characters = [chr(code) for code in range(0x32000) if not 0xD800 <= code < 0xE000]
    # With a merge from `a`, `!` and a space to every byte, any difference in the split shows in the ids.
    alphabet = [spell(bytes([byte])) for byte in range(256)]
    merges = [(spell(first), second) for first in (b"a", b"!", b" ") for second in alphabet]
    vocabulary = {token: index for index, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    bpe.byte_level(tokenizers.models.BPE(vocabulary, merges), pattern).save(str(tmp_path / "tokenizer.json"))
    texts = [
        "".join(f"a{each}\n!{each}\n {each}\n" for each in characters[at : at + 64])
        for at in range(0, len(characters), 64)
    ]
    tokenizer = load_tokenizer(tmp_path)
    expected = reference_ids(tmp_path / "tokenizer.json", texts)
    assert [text[1] for text, ids in zip(texts, expected, strict=True) if tokenizer.encode(text) != ids] == []


def test_a_text_that_the_fast_encoder_fails_on_gets_the_references_ids(tokenizer, tmp_path):
    (path := tmp_path / "tokenizer.json").write_text(tokenizer.definition.replace(spell(b"\x1d"), "gone"))
    lacking, texts = load_tokenizer(path), ["Ada", "Ada\x1dBo"]
    with pytest.raises(ValueError, match="no token"):
        lacking.fast.encode(texts[1])
    assert [ids.tolist() for ids in lacking.encode_each(texts)] == reference_ids(path, texts)


def with_byte_fallback():
    """As Llama 2's."""
    pieces = ["</s>", "▁", *"abc", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    reference, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    reference.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    reference.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return adopt(reference, "</s>")


def streamed(tokenizer, prompt, ids):
    stream = TextStream(tokenizer, tokenizer.encode(prompt))
    return "".join(map(stream.add, ids)) + stream.rest()


@given(prompt=st.sampled_from(["a", "a ", "భాష", "a \ufffd"]), text=st.text("ab é\nభ👩\ufffd"))
def test_ids_streamed_after_a_prompt_give_their_text(tokenizer, prompt, text):
    for each in (tokenizer, with_byte_fallback()):
        assert streamed(each, prompt, each.encode(text)) == text


def test_a_stray_byte_in_a_stream_spoils_nothing_else():
    tokenizer = with_byte_fallback()
    ids = [*tokenizer.encode(" é"), tokenizer.reference.token_to_id("<0x80>"), *tokenizer.encode(" b")]
    assert streamed(tokenizer, "a", ids) == " é\ufffd b"


def test_indic_marks_stay_with_their_letters(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [f"తెలుగు భాష {number}" for number in range(100)])
    invoke("tokenizer", tmp_path / "a.jsonl", "--out", tmp_path / "out", "--vocab-size", 400)
    assert len(load_tokenizer(tmp_path / "out").encode("తెలుగు భాష")) == 2


def test_a_small_vocabulary_with_chosen_special_tokens_round_trips_every_poem(tmp_path):
    poems, specials = shared_file("telugu/poems.jsonl"), ["<s>", "<pad>", "</s>", "<unk>"]
    invoke("tokenizer", poems, "--out", tmp_path / "tokenizer", "--vocab-size", 1000, "--special", " ".join(specials))
    invoke("shard", poems, "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "shards")
    shards = Shards(tmp_path / "shards")
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer" / "tokenizer.json"))
    assert (reference.get_vocab_size(), list(map(reference.token_to_id, specials))) == (1000, [0, 1, 2, 3])
    assert (shards.manifest.end_id, min(shards.tokenizer.encode(" ".join(specials))) > 3) == (2, True)
    assert [reference.decode(ids.tolist()) for ids in shards.documents()] == [r["text"] for r in read_jsonl(poems)]


def test_unseen_telugu_poems_need_under_a_fifth_of_gpt2s_tokens(tmp_path):
    poems = [record["text"] for record in read_jsonl(shared_file("telugu/poems.jsonl"))]
    seen = write_jsonl(tmp_path / "seen.jsonl", [poem for index, poem in enumerate(poems) if index % 10])
    invoke("tokenizer", seen, "--out", tmp_path / "ours", "--vocab-size", 8000)
    unseen = write_jsonl(tmp_path / "unseen.jsonl", poems[::10])
    ours, gpt2 = report("inspect", tmp_path / "ours", hub_file("openai-community/gpt2"), "--text", unseen)["tokenizers"]
    assert ours["tokens"] < gpt2["tokens"] / 5


def test_the_merges_are_as_good_as_those_of_the_tokenizers_trainer(tmp_path):
    texts = [block.decode() for block in sample_of(shared_file("web/c4_sample.jsonl"))]
    invoke("tokenizer", shared_file("web/c4_sample.jsonl"), "--out", tmp_path, "--vocab-size", 3000)
    reference = bpe.byte_level(tokenizers.models.BPE(), bpe.SPLIT_PATTERN)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    reference.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=2999, initial_alphabet=alphabet))
    expected = sum(map(len, reference.encode_batch(texts)))
    assert len(load_tokenizer(tmp_path).encode_all(texts)[0]) == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize(("special", "cause"), [("end", "ordinary text"), ("<a> <b> <c>", "Use 260 or more")])
def test_special_tokens_that_cannot_work_are_refused(corpus, tmp_path, special, cause):
    assert cause in refusal("tokenizer", corpus, "--out", tmp_path, "--vocab-size", 258, "--special", special)


def test_the_vocabulary_has_the_size_asked_for_and_repeats(corpus, tokenizer, tmp_path):
    assert report("tokenizer", corpus, "--out", tmp_path, "--vocab-size", 301)["vocab_size"] == 301
    assert load_tokenizer(tmp_path).definition == tokenizer.definition


def test_inspect_gives_bytes_per_token(tokenizer_folder, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", AWKWARD_TEXTS)
    tokens = sum(map(len, reference_ids(tokenizer_folder / "tokenizer.json", AWKWARD_TEXTS)))
    expected = len("".join(AWKWARD_TEXTS).encode()) / tokens
    assert report("inspect", tokenizer_folder, "--text", path)["bytes_per_token"] == pytest.approx(expected)


def test_the_sample_is_bounded_and_drawn_from_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(sampling, "WINDOW_BYTES", 1000)
    for name in "abc":
        write_jsonl(tmp_path / f"{name}.jsonl", [f"{name} {text}" for text in documents(500)])
    sample = sample_of(tmp_path)
    assert 12_000 < sum(map(len, sample)) < 24_000
    assert {block[:1] for block in sample} == {b"a", b"b", b"c"}


def test_text_without_spaces_is_thinned_since_its_words_are_all_new(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_DISTINCT_BYTES", 20_000)
    assert sampling.thinned([("日本語" * 100).encode()] * 100).sum() == 20_000 // 900
    assert sampling.thinned([b"word " * 180] * 100).all()


def test_the_tokenizer_never_sees_held_out_text(corpus, shards_folder):
    held_out = set(map(str.encode, heldout_texts(Shards(shards_folder))))
    sample = set(sample_of(corpus))
    assert held_out and not held_out & sample
    assert len(held_out | sample) == 300


@pytest.mark.parametrize(
    ("repository", "end_of_text"),
    [
        ("openai-community/gpt2", "<|endoftext|>"),
        ("HuggingFaceTB/SmolLM2-135M", "<|endoftext|>"),
        ("google-bert/bert-base-uncased", "[SEP]"),
        ("FacebookAI/xlm-roberta-base", "</s>"),
    ],
)
def test_hub_tokenizers_give_their_own_ids_and_no_control_id(repository, end_of_text):
    path = hub_file(repository)
    tokenizer = load_tokenizer(repository)
    assert tokenizer.end_of_text == end_of_text
    plain = AWKWARD_TEXTS[:4]
    assert [tokenizer.encode(text) for text in plain] == reference_ids(path, plain)
    spelled = " and ".join(tokenizer.controls.values())
    ids = tokenizer.encode(spelled)
    assert tokenizer.controls.keys().isdisjoint(ids)
    assert "".join(tokenizer.decode(ids).lower().split()) == "".join(spelled.lower().split())


@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base", "p50k_base"])
def test_a_tiktoken_encoding_keeps_its_ids(name, monkeypatch):
    """tiktoken's own patterns and special tokens, around GPT-2's ranks."""
    byte_of = {spell(bytes([byte])): byte for byte in range(256)}
    vocabulary = json.loads(hub_file("openai-community/gpt2").read_text())["model"]["vocab"]
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocabulary.items() if rank < 50_256}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    encoding = tiktoken.Encoding(**getattr(openai_public, name)() | {"explicit_n_vocab": None})
    tokenizer = from_tiktoken(encoding)
    for text in [*AWKWARD_TEXTS, *documents(5), "1234567890 x  \n  \n y camelCaseWord  \n"]:
        assert tokenizer.encode(text) == encoding.encode_ordinary(text)
    assert (tokenizer.end_id, tokenizer.vocab_size) == (encoding.eot_token, encoding.n_vocab)


def test_a_tokenizer_file_loses_its_truncation_and_gains_an_end_token(tmp_path):
    reference = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    reference.enable_truncation(3)
    reference.enable_padding(length=9)
    reference.save(str(tmp_path / "mine.json"))
    tokenizer = load_tokenizer(tmp_path / "mine.json")
    assert (tokenizer.encode("abbab"), tokenizer.end_id) == ([0, 1, 1, 0, 1], 2)


def test_a_missing_or_broken_tokenizer_is_named(corpus, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    for name, cause in ((tmp_path, "no tokenizer.json"), (tmp_path / "broken.json", "is not a tokenizer.json")):
        assert cause in refusal("shard", corpus, "--tokenizer", name, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("has_config", [True, False])
def test_a_hub_file_that_cannot_be_fetched_is_not_taken_for_absent(corpus, tmp_path, has_config):
    invoke("tokenizer", corpus, "--out", tmp_path / "hub", "--vocab-size", 300, "--special", "<eos> </s>")
    (config := tmp_path / "hub" / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    if not has_config:
        config.unlink()
    with serving("lab/words", tmp_path / "hub") as endpoint:
        online = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache")}
        first = fromzero("inspect", "lab/words", "--text", corpus, env=online).stdout
    assert ("<eos>" if has_config else "</s>") in first
    for cached in tmp_path.glob("cache/hub/*/snapshots/*/tokenizer_config.json"):
        cached.unlink()
    offline = online | {"HF_HUB_OFFLINE": "1"}
    again = fromzero("inspect", "lab/words", "--text", corpus, env=offline, exit_code=2 * has_config)
    assert "Check the name, the network" in again.stderr if has_config else again.stdout == first


@given(st.lists(st.text("ab ", min_size=1, max_size=30), min_size=1, max_size=30))
def test_the_merges_give_the_trainers_own_ids(texts):
    (trainer := rustbpe.Tokenizer()).train_from_iterator(iter(texts), 400, pattern=".+")
    tokens = [spell(bytes(token)) for token, _ in trainer.get_mergeable_ranks()]
    model = tokenizers.models.BPE({token: rank for rank, token in enumerate(tokens)}, merges_of(tokens))
    for text in texts:
        assert [each.id for each in model.tokenize(spell(text.encode()))] == trainer.encode(text)
