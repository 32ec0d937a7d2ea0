"""The usual way to tokenize a corpus: load it with datasets, map tiktoken over it, and write out the ids."""

import json
import sys
from pathlib import Path

import datasets
import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from pipeline.system.cores import usable_cores


def main(corpus: str, ranks_file: str, out: str) -> None:
    *tokens, _ = json.loads(Path(ranks_file).read_text())
    ranks = {bytes.fromhex(token): rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

    def encode(batch: dict) -> dict:
        return {"ids": [np.array([*encoding.encode_ordinary(text), len(tokens)], np.uint16) for text in batch["text"]]}

    records = datasets.load_dataset("json", data_files=corpus, split="train", cache_dir=out)
    encoded = records.map(encode, batched=True, remove_columns=records.column_names, num_proc=usable_cores())
    with Path(out, "ids.bin").open("wb") as file:
        for chunk in encoded.data.column("ids").chunks:
            file.write(chunk.flatten().to_numpy().astype(np.uint16, copy=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
