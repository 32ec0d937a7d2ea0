import json
import random
import re
import shutil

import pytest
from support import documents, dumped, invoke, read_jsonl, refusal, report, shared_file, snapshot, write_jsonl

from pipeline.data.reading.inputs import standard_library
from pipeline.data.sharding.shards import Shards


@pytest.fixture
def clean(tmp_path):
    """Returns the texts that are kept, and the entries for those that are dropped."""

    def run(texts, *options):
        path = write_jsonl(tmp_path / "input.jsonl", texts)
        figures = report("clean", path, "--out", tmp_path / "out", "--workers", 1, *options)
        kept, dropped = (read_jsonl(*sorted(tmp_path.glob(f"{each}/part-*"))) for each in ("out", "out/dropped"))
        assert (figures["read"], figures["kept"]) == (len(texts), len(kept))
        assert sum(figures["dropped"].values()) == len(dropped) == len(texts) - len(kept)
        return [record["text"] for record in kept], dropped

    return run


def public_texts(name):
    return [record["text"] for record in read_jsonl(shared_file(name))]


def jaccard(first, second):
    one, other = ({tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in (first, second))
    return len(one & other) / len(one | other)


def altered(words, reached, spare_words, chance):
    """Changes words at random until the similarity meets `reached`. Returns the last two versions."""
    before, after = list(words), list(words)
    while not reached(jaccard(words, after)):
        before = list(after)
        for _ in range(1 + len(words) // 500):
            after[chance.randrange(len(after))] = chance.choice(spare_words)
    return before, after


@pytest.mark.parametrize("script", ["spaced", "unspaced"])
def test_planted_copies_are_removed_by_their_similarity(clean, script, small_pieces):
    pages = [re.findall(r"[a-z]+", text.lower())[:400] for text in public_texts("web/c4_sample.jsonl")]
    pages = [words for words in pages if len(words) == 400]
    spare, chance, joint = sorted({word for words in pages for word in words}), random.Random(0), " "
    if script == "unspaced":
        ideograph = {word: chr(0x4E00 + index % 20_000) for index, word in enumerate(spare)}
        pages, spare, joint = [list(map(ideograph.get, words)) for words in pages], list(ideograph.values()), ""
    originals = list(map(joint.join, pages))
    near = [joint.join(altered(words, lambda share: share < 0.9, spare, chance)[0]) for words in pages]
    far = [joint.join(altered(words, lambda share: share <= 0.5, spare, chance)[1]) for words in pages]
    kept, dropped = clean([*originals, *near, *far, *originals])
    assert len(originals) > 200 and kept[: len(originals)] == originals
    assert sum(entry["reason"] == "exact_duplicate" for entry in dropped) == len(originals)
    assert len(set(near) - set(kept)) >= 0.95 * len(near)
    assert len(set(far) - set(kept)) < 0.01 * len(far)


@pytest.mark.parametrize("kind", ["poems", "code"])
def test_the_defaults_keep_poems_and_code(clean, kind):
    texts = public_texts("telugu/poems.jsonl") if kind == "poems" else [p.read_text() for p in standard_library()]
    distinct = list(dict.fromkeys(filter(None, texts)))
    assert len(clean(distinct)[0]) >= 0.99 * len(distinct)


def test_what_is_dropped_is_explained_and_the_rest_keeps_its_fields(shard, tmp_path, small_pieces):
    texts = documents(300, sentences=20)
    longest = max(texts, key=len)
    records = [{"page": {"body": text}, "url": f"/{index}", "size": 10**30} for index, text in enumerate(texts)]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    (tmp_path / "b.csv").write_text(f'page.body,id\n"{texts[-1]}",7\nShort.,8\n"{longest.upper()} More.",9\n')
    inputs = tmp_path / "a.jsonl", tmp_path / "b.csv", "--field", "page.body"
    invoke("clean", *inputs, "--out", tmp_path / "out", "--workers", 1)
    assert read_jsonl(*sorted(tmp_path.glob("out/part-*"))) == [*records, {"page.body": "Short.", "id": "8"}]
    exact, near = read_jsonl(*tmp_path.glob("out/dropped/*"))
    assert (exact["reason"], exact["file"], exact["line"]) == ("exact_duplicate", str(inputs[1]), 2)
    assert (exact["record"]["id"], exact["copy_of"]) == ("7", {"file": str(inputs[0]), "line": 599})
    assert (near["reason"], near["copy_of"]["line"]) == ("near_duplicate", 2 * texts.index(longest) + 1)
    assert [document["text"] for document in dumped(shard(tmp_path / "out"))] == [*texts, "Short."]


def test_changed_settings_and_inputs_are_redone(clean, tmp_path):
    text = documents(1, sentences=90)[0]
    texts = [text, text, f"{text} More."]
    assert [len(clean(texts, "--dedup", dedup)[0]) for dedup in ("none", "exact", "near")] == [3, 2, 1]
    assert clean(["other", "other"])[0] == ["other"]
    before = snapshot(tmp_path)
    assert "inside the output" in refusal("clean", tmp_path / "out", "--out", tmp_path / "out")
    assert snapshot(tmp_path) == before


def test_the_quality_and_repetition_rules_name_what_they_drop(clean):
    prose = " ".join(f"{sentence} That is the way of it." for sentence in "\n".join(documents(9)).split("\n")[:6])
    prose = re.sub(r"\d+", "some", prose) + " Nobody with any sense would have wanted things to be otherwise here."
    _, dropped = clean([prose, "Too short.", prose.replace(" ", " #")], "--quality", "--dedup", "none")
    assert [entry["reason"] for entry in dropped] == ["quality:too_short", "quality:hash_signs"]
    _, dropped = clean([documents(1, 1, 40)[0], "Buy now\n" * 9], "--repetition")
    assert [(entry["line"], entry["reason"]) for entry in dropped] == [(2, "repetition:repeated_lines")]


def test_only_the_chosen_languages_are_kept(clean, tmp_path):
    texts = ["The weather is lovely this morning.", "Das Wetter ist heute Morgen sehr schön.", "తెలుగు భాష తియ్యదనం"]
    kept, dropped = clean(texts, "--language", "en,te")
    assert (kept, dropped[0]["reason"]) == (texts[::2], "language:de")
    assert "not a known" in refusal("clean", tmp_path / "input.jsonl", "--out", tmp_path / "out", "--language", "xx")


def test_addresses_are_masked_and_their_lookalikes_are_not(clean):
    lookalikes = "v1.2.3.4.5, 999.1.1.1, 127.0.0.1, 12:30:45, a[1::2], @property, std::vector, a @ b.T"
    kept, _ = clean(["Ask a.b+c@mail.co.uk, at 10.20.30.40 or 2a00:1450:4009::200e.", lookalikes], "--mask")
    assert kept == ["Ask email@example.com, at 192.0.2.1 or 2001:db8::1.", lookalikes]


def test_documents_that_overlap_an_evaluation_set_are_dropped(clean, tmp_path):
    question = "Which of these would let the most heat travel through it in a minute on a cold day in March?"
    answer = "A steel spoon that was left standing in the cafeteria"
    (tmp_path / "eval.jsonl").write_text(json.dumps({"query": question, "choices": [answer, "yes"], "gold": 0}))
    innocent = [*documents(20), "yes, which of these would let the most"]
    guilty = [f"Quiz: {question[9:].upper()} Guess.", f"It is {answer.lower()}, of course."]
    kept, dropped = clean([*innocent, *guilty], "--against", tmp_path / "eval.jsonl")
    assert (kept, {entry["reason"] for entry in dropped}) == (innocent, {"overlaps_evaluation"})


def test_a_recipe_cleans_as_a_stage_of_run(corpus, tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        shutil.copy(corpus, tmp_path / name)
    recipe = f"data.train={tmp_path}/*.jsonl", f"out={tmp_path / 'run'}", "tokenizer.vocab_size=280"
    for section, count in (("clean=true", 300), ("clean.dedup=none", 600), ("clean.mask=true", 300), ("seed=0", 600)):
        invoke("run", *recipe, section, "--until", "shard")
        assert Shards(tmp_path / "run" / "shards").summary()["documents"] == count
