"""Commands that prepare text."""

from pathlib import Path

import click

from pipeline.cli.output import json_option, show

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
out_option = click.option("--out", required=True, type=Path, help="A new or empty folder, or this command's own.")


@click.command()
@inputs_argument
@out_option
@click.option("--vocab-size", type=click.IntRange(257), default=32_768, show_default=True, help="Tokens to learn.")
@json_option
def tokenizer(inputs: tuple[str, ...], out: Path, vocab_size: int, as_json: bool) -> None:
    """Train a byte-level BPE tokenizer.

    INPUT is a .txt or .jsonl file, a folder or a glob.
    """
    from pipeline.data.bpe import train_tokenizer

    show({"out": str(out), "vocab_size": train_tokenizer(inputs, out, vocab_size).vocab_size}, as_json)


@click.command()
@inputs_argument
@click.option(
    "--tokenizer",
    "name",
    required=True,
    metavar="DIR|NAME",
    help="A tokenizer.json or its folder, a hub name, or a tiktoken encoding.",
)
@out_option
@click.option("--val", multiple=True, metavar="INPUT", help="Hold out this text, not a share of the inputs.")
@click.option("--workers", type=click.IntRange(1), help="Processes to use.  [default: one per core]")
@json_option
def shard(
    inputs: tuple[str, ...], name: str, out: Path, val: tuple[str, ...], workers: int | None, as_json: bool
) -> None:
    """Tokenize every document into memory-mapped shards.

    INPUT is a .txt or .jsonl file, a folder or a glob.
    """
    from pipeline.data import sharding
    from pipeline.data.tokenizer_sources import load_tokenizer

    corpus = sharding.Corpus.find(inputs, val)
    show(sharding.shard(corpus, load_tokenizer(name), out, workers).summary(), as_json)
