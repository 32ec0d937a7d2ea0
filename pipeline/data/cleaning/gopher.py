"""The quality and repetition rules of Rae et al. (2021), appendix A. They were made for English web pages."""

import re
from collections import Counter
from collections.abc import Sequence

STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}
# The rules count punctuation, and the endings of contractions, as words of their own.
WORD = re.compile(
    r"""https?://\S+ | \w+(?=n['’]t\b) | n['’]t\b | ['’](?:s|re|ve|ll|d|m)\b
    | (?:[^\W\d_]\.){2,} | (?:Mrs?|Ms|Dr|St|Inc)\.
    | \w+ (?: (?:[.@&] | (?<=\d)[,:/](?=\d) | ['’](?!(?:s|re|ve|ll|d|m)\b)) \w+ )* | \.{2,} | -{2,} | \S""",
    re.VERBOSE,
)
LETTER = re.compile(r"[^\W\d_]")
LETTER_OR_DIGIT = re.compile(r"[^\W_]")
# For each length of a run of words: the most of the text that the commonest one, or all repeated ones, may cover.
MOST_IN_COMMONEST = {2: 0.20, 3: 0.18, 4: 0.16}
MOST_IN_REPEATED = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}


def quality_faults(text: str) -> list[str]:
    """The names of the rules that the text breaks."""
    tokens, lines = WORD.findall(text), text.splitlines()
    words = list(filter(LETTER_OR_DIGIT.search, tokens))
    broken = {
        "too_short": len(words) < 50,
        "too_long": len(words) > 100_000,
        "short_words": sum(map(len, words)) < 3 * len(words),
        "long_words": sum(map(len, words)) > 10 * len(words),
        "hash_signs": text.count("#") > 0.1 * len(tokens),
        "ellipses": text.count("...") + text.count("…") > 0.1 * len(tokens),
        "bullet_lines": sum(line.lstrip().startswith(("•", "-")) for line in lines) > 0.9 * len(lines),
        "ellipsis_lines": sum(line.rstrip().endswith(("...", "…")) for line in lines) > 0.3 * len(lines),
        "few_letters": sum(1 for word in words if LETTER.search(word)) < 0.8 * len(tokens),
        "few_stop_words": len(STOP_WORDS.intersection(words)) < 2,
    }
    return [rule for rule, is_broken in broken.items() if is_broken]


def repetition_faults(text: str) -> list[str]:
    broken = {}
    for name, parts in (("paragraphs", re.split(r"\n{2,}", text.strip())), ("lines", re.split(r"\n+", text))):
        distinct = set(parts)
        broken[f"repeated_{name}"] = len(parts) - len(distinct) > 0.3 * len(parts)
        broken[f"text_in_repeated_{name}"] = sum(map(len, parts)) - sum(map(len, distinct)) > 0.2 * len(text)
    words = WORD.findall(text)
    for length, most in MOST_IN_COMMONEST.items():
        commonest = Counter(runs_of(words, length)).most_common(1)
        broken[f"commonest_{length}_words"] = any(n * len(" ".join(run)) > most * len(text) for run, n in commonest)
    for length, most in MOST_IN_REPEATED.items():
        broken[f"repeated_{length}_words"] = characters_in_repeats(words, length) > most * len(text)
    return [rule for rule, is_broken in broken.items() if is_broken]


def runs_of(words: Sequence[str], length: int) -> "zip[tuple[str, ...]]":
    return zip(*(words[offset:] for offset in range(length)), strict=False)


def characters_in_repeats(words: list[str], length: int) -> int:
    """A word that stands in two overlapping repeats is counted once."""
    seen = set()
    characters = counted_up_to = 0
    for position, run in enumerate(runs_of(words, length)):
        if position < counted_up_to:
            continue
        if hash(run) in seen:
            characters += sum(map(len, run))
            counted_up_to = position + length
        seen.add(hash(run))
    return characters
