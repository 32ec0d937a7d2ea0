"""Time and memory of the data stages on a corpus and on ten times that: as one file, and as many small ones."""

import shutil
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import FROMZERO, source_texts, timed, write_corpus
from pipeline.data.tokenizing.sources import load_tokenizer

SMALL_FILE_CHARACTERS = 2000


def one_file(folder: Path, scale: int) -> None:
    write_corpus(folder / "corpus.jsonl", source_texts(), scale * 200_000_000)


def small_files(folder: Path, scale: int) -> None:
    for number, page in enumerate(islice(source_texts(SMALL_FILE_CHARACTERS), scale * 20_000)):
        (folder / f"{number}.txt").write_text(page)


def main() -> None:
    for write in (one_file, small_files):
        timings = {"clean": [], "tokenizer": [], "shard": []}
        for scale in (1, 10):
            with TemporaryDirectory() as scratch:
                (corpus := Path(scratch, "corpus")).mkdir()
                write(corpus, scale)
                load_tokenizer("gpt2").save(Path(scratch))
                for stage, measured in timings.items():
                    options = ["--tokenizer", scratch] if stage == "shard" else []
                    measured.append(timed(*FROMZERO, stage, corpus, "--out", Path(scratch, "out"), *options))
                    shutil.rmtree(Path(scratch, "out"))
        for stage, (small, large) in timings.items():
            print(
                f"{write.__name__:<13}{stage:<11}{small.seconds:6.1f} s{large.seconds:7.1f} s"
                f"{large.seconds / small.seconds:6.1f} x{large.peak_bytes / 1e6:6.0f} MB in one process",
                flush=True,
            )


if __name__ == "__main__":
    main()
