import json
from itertools import product

import pytest
from support import ROOT, read_jsonl, shared_file, spawn

from pipeline.data.cleaning.gopher import quality_faults, repetition_faults

WORDS = ["".join(letters) for letters in product("bdfglmprst", "aeiou", "klmnp", "aeiou")]


def page(words=200, line=10, each="{}", before="", after=""):
    """Of words that never come twice, so that as it stands it breaks no rule."""
    chosen = ["the", "and", *map(each.format, WORDS[: words - 2])]
    return "\n".join(before + " ".join(chosen[at : at + line]) + after for at in range(0, words, line))


BREAKING = {
    "too_short": page(49),
    "too_long": page(1000) * 101,
    "short_words": page(each="{0[0]}{0[1]}"),
    "long_words": page(each="{0}{0}{0}"),
    "hash_signs": page(line=8, before="# "),
    "ellipses": page(line=8, before="... "),
    "bullet_lines": page(before="• "),
    "ellipsis_lines": page(after="…"),
    "few_letters": page(line=3, after=" 12"),
    "few_stop_words": page().replace("the ", ""),
    "repeated_lines": page() + "\nyes" * 11,
    "repeated_paragraphs": page() + "\n\nyes" * 2,
    "text_in_repeated_lines": page() + f"\n{page(100, line=100)}" * 2,
    "text_in_repeated_paragraphs": page() + f"\n\n{page(100)}" * 2,
    **{f"commonest_{n}_words": page(line=5, after=" " + " ".join(WORDS[-n:])) for n in (2, 3, 4)},
    **{f"repeated_{n}_words": page(line=10, after=" " + " ".join(WORDS[-n:])) for n in range(5, 11)},
}


def faults_of(text):
    return {*quality_faults(text), *repetition_faults(text)}


@pytest.mark.parametrize("rule", BREAKING)
def test_each_rule_catches_a_page_made_for_it(rule):
    """Real pages break some rules too seldom to show."""
    assert not faults_of(page()) and rule in faults_of(BREAKING[rule])


@pytest.mark.slow
def test_each_rule_agrees_with_datatroves():
    pages, python = shared_file("web/c4_sample.jsonl"), ROOT / ".peers" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs the environment that `make test-slow` installs datatrove in")
    passes = json.loads(spawn(python, "-m", "benchmarks.peers.datatrove_stages", "gopher", pages, cwd=ROOT).stdout)
    faults = [faults_of(each["text"]) for each in read_jsonl(pages)]
    # datatrove has one setting for these two.
    faults = [{"symbols" if name in ("hash_signs", "ellipses") else name for name in names} for names in faults]
    assert set().union(*faults) <= passes.keys()
    for rule, theirs in passes.items():
        agreed = sum((rule not in names) == passed for names, passed in zip(faults, theirs, strict=True))
        print(rule, agreed, theirs.count(False))
        assert agreed >= 0.98 * len(faults), rule
