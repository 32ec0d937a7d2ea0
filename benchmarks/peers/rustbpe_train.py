"""Trains rustbpe on JSON Lines, and writes its tokens in hex."""

import fileinput
import json
import sys
from pathlib import Path

import orjson
import rustbpe


def main(corpus: str, out: str, vocab_size: str, pattern: str) -> None:
    trainer = rustbpe.Tokenizer()
    with fileinput.input(sorted(Path(corpus).parent.glob(Path(corpus).name)), mode="rb") as lines:
        trainer.train_from_iterator((orjson.loads(line)["text"] for line in lines), int(vocab_size), pattern=pattern)
    Path(out).mkdir()
    ranks = {bytes(token).hex(): rank for token, rank in trainer.get_mergeable_ranks()}
    Path(out, "ranks.json").write_text(json.dumps(ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
