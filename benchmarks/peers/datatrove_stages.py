"""datatrove's tokenizer, its four MinHash stages, or its Gopher filters. Runs in the `.peers` environment."""

import json
import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader

CORES = len(os.sched_getaffinity(0))


def run(out: str, name: str, steps: list, tasks: int = CORES) -> None:
    LocalPipelineExecutor(steps, tasks=tasks, workers=CORES, logging_dir=f"{out}/logs/{name}").run()


def shard(corpus: str, out: str, tokenizer: str) -> None:
    from datatrove.pipeline.tokens import DocumentTokenizer

    step = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=1000)
    run(out, "tokens", [JsonlReader(corpus), step])


def clean(corpus: str, out: str) -> None:
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.writers import JsonlWriter

    run(out, "signatures", [JsonlReader(corpus), minhash.MinhashDedupSignature(f"{out}/signatures")])
    buckets = minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")
    run(out, "buckets", [buckets], minhash.MinhashConfig().num_buckets)
    run(out, "clusters", [minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/ids")], 1)
    writer = JsonlWriter(f"{out}/kept", compression=None)
    run(out, "filter", [JsonlReader(corpus), minhash.MinhashDedupFilter(f"{out}/ids"), writer])


def gopher(corpus: str) -> None:
    """Prints, for each rule on its own, whether each document passes."""
    from datatrove.data import Document
    from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
    from datatrove.pipeline.filters.gopher_quality_filter import split_into_words

    documents = [Document(json.loads(line)["text"], "") for line in Path(corpus).read_bytes().splitlines()]
    # Every rule would otherwise split each document again.
    words = {document.text: split_into_words(document.text, "en") for document in documents}
    for kind in (GopherQualityFilter, GopherRepetitionFilter):
        sys.modules[kind.__module__].split_into_words = lambda text, _: words[text]

    quality = {
        "too_short": "min_doc_words",
        "too_long": "max_doc_words",
        "short_words": "min_avg_word_length",
        "long_words": "max_avg_word_length",
        "symbols": "max_symbol_word_ratio",
        "bullet_lines": "max_bullet_lines_ratio",
        "ellipsis_lines": "max_ellipsis_lines_ratio",
        "few_letters": "max_non_alpha_words_ratio",
        "few_stop_words": "min_stop_words",
    }
    repetition = {
        "repeated_paragraphs": "dup_para_frac",
        "text_in_repeated_paragraphs": "dup_para_char_frac",
        "repeated_lines": "dup_line_frac",
        "text_in_repeated_lines": "dup_line_char_frac",
    }
    filters = {}
    for name, setting in quality.items():
        filters[name] = GopherQualityFilter(**{other: None for other in quality.values() if other != setting})
    off = dict.fromkeys(repetition.values()) | {"top_n_grams": (), "dup_n_grams": ()}
    for name, setting in repetition.items():
        filters[name] = GopherRepetitionFilter(**{other: off[other] for other in off if other != setting})
    for name, setting in (("commonest", "top_n_grams"), ("repeated", "dup_n_grams")):
        for rule in getattr(GopherRepetitionFilter(), setting):
            filters[f"{name}_{rule[0]}_words"] = GopherRepetitionFilter(**off | {setting: [rule]})
    print(json.dumps({name: [rule.filter(each) is True for each in documents] for name, rule in filters.items()}))


if __name__ == "__main__":
    {"shard": shard, "clean": clean, "gopher": gopher}[sys.argv[1]](*sys.argv[2:])
