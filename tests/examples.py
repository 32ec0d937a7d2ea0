"""Made-up pairs and labelled text, and a tiny recipe for each family."""

import random

from support import TINY, documents, write_jsonl

WORDS = {"red": "rot", "boat": "Boot", "two": "zwei", "sings": "singt", "old": "alt", "lamp": "Lampe", "far": "fern"}
MOODS = {"glad": ["fine", "merry"], "sad": ["grey", "weary"], "10": ["ten", "tens"]}


def pairs(count, seed=0):
    chance = random.Random(seed)
    sources = {" ".join(chance.choices(list(WORDS), k=chance.randint(1, 7))): None for _ in range(2 * count)}
    return [(source, " ".join(WORDS[word] for word in source.split())) for source in list(sources)[:count]]


def labelled(count, seed=0):
    chance = random.Random(seed)
    labels = chance.choices(list(MOODS), k=count)
    return [
        (f"{source} {chance.choice(MOODS[label])}", label)
        for (source, _), label in zip(pairs(count, seed), labels, strict=True)
    ]


def write_aligned(folder, rows, name="pairs"):
    """Returns the entry for a recipe."""
    for side, lines in zip(("en", "de"), zip(*rows, strict=True), strict=True):
        (folder / f"{name}.{side}").write_text("".join(f"{line}\n" for line in lines))
    return f"{{source: {folder / name}.en, target: {folder / name}.de}}"


def write_table(path, rows, header=("text", "label")):
    path.write_text("".join("\t".join(row) + "\n" for row in [*filter(None, [header]), *rows]))
    return path


def family_recipes(folder):
    text = {"data.train": write_jsonl(folder / "text.jsonl", documents(150))}
    shared = TINY | {"tokenizer.vocab_size": 301, "train.eval_tokens": 100_000}
    return {
        "decoder": shared | text | {"model.family": "decoder"},
        "transformer": shared | {"data.train": write_aligned(folder, pairs(400)), "model.context": 32},
        "bert": shared | text | {"model.family": "bert", "model.context": 28},
        "classifier": shared | {"data.train": write_table(folder / "moods.tsv", labelled(300)), "data.label": "label"},
    }
