"""Commands that prepare text."""

import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from pipeline.cli.output import json_option, show
from pipeline.data.reading.model import Reading
from pipeline.system.signals import resumable

INPUT_HELP = (
    "INPUT is a file, a folder, a glob, a URL or an hf:// data set: text, Markdown, JSON Lines, JSON, CSV, TSV, "
    "Parquet or Arrow, plain or packed with gzip, zstd, xz or bzip2."
)

# A shell completes these as files. A name may also be a glob, a URL or something on the hub.
NAME = click.Path(readable=False)
PATH = click.Path(readable=False, path_type=Path)

inputs_argument = click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=NAME)
out_option = click.option("--out", required=True, type=PATH, help="A new or empty folder, or this command's own.")
skip_bad_option = click.option("--skip-bad", is_flag=True, help="List bad records in bad-records.jsonl, and go on.")
workers_option = click.option("--workers", type=click.IntRange(1), help="Cores to use.  [default: all]")


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the reader's options, and passes them on as one `reading`."""

    @click.option("--field", default="text", show_default=True, help="A record's text. Dots reach into nested records.")
    @click.option("--split", help="Cut text files into documents: line, paragraph, or a separator.")
    @click.option("--encoding", default="utf-8", show_default=True, help="How the files' text is encoded.")
    @wraps(command)
    def with_reading(field: str, split: str | None, encoding: str, skip_bad: bool = False, **others: Any) -> None:
        command(reading=Reading(field, split or None, encoding, skip_bad), **others)

    return with_reading


def parse_part(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+)/([1-9]\d*)", text)) or int(found[1]) > int(found[2]):
        raise click.BadParameter("write it as I/N, such as 2/8, with I from 1 to N or from 0 to N - 1.")
    return int(found[1]), int(found[2])


part_option = click.option(
    "--part", metavar="I/N", callback=parse_part, help="Do one of N shares. Afterwards, run once more without it."
)
match_option = click.option(
    "--match", "only_match", is_flag=True, help="Stop once duplicates are matched, so that parts can write."
)


@click.command(epilog=INPUT_HELP)
@inputs_argument
@out_option
@click.option(
    "--dedup",
    type=click.Choice(["near", "exact", "none"]),
    default="near",
    show_default=True,
    help="Which copies to drop. near includes exact.",
)
@click.option("--quality", is_flag=True, help="Apply Gopher's quality rules, which suit English prose.")
@click.option("--repetition", is_flag=True, help="Apply Gopher's repetition rules.")
@click.option(
    "--language", "languages", multiple=True, metavar="CODE", help="Keep only these languages, such as en or te."
)
@click.option("--mask", is_flag=True, help="Replace e-mail and IP addresses.")
@click.option(
    "--against", multiple=True, metavar="INPUT", type=NAME, help="Drop documents that overlap this evaluation set."
)
@reading_options
@skip_bad_option
@workers_option
@part_option
@match_option
@json_option
@resumable()
def clean(
    inputs: tuple[str, ...],
    out: Path,
    reading: Reading,
    workers: int | None,
    part: tuple[int, int] | None,
    only_match: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Drop duplicates and unwanted documents. The other commands read the result."""
    from pipeline.data.cleaning import stage
    from pipeline.data.cleaning.settings import Cleaning
    from pipeline.data.corpus import Corpus
    from pipeline.data.work import Share

    if part and only_match:
        raise click.UsageError("--match needs every piece, so it runs once, without --part.")
    corpus = Corpus.find(inputs, reading)
    show(stage.clean(corpus, Cleaning.of(**filters), out, Share(part, workers), only_match), as_json)


@click.command(epilog=INPUT_HELP)
@inputs_argument
@out_option
@click.option("--vocab-size", type=click.IntRange(257), default=32_768, show_default=True, help="Tokens in all.")
@click.option(
    "--special", "specials", multiple=True, metavar="TOKEN", help="A special token. They take the first ids, in order."
)
@reading_options
@skip_bad_option
@json_option
def tokenizer(
    inputs: tuple[str, ...], out: Path, vocab_size: int, specials: tuple[str, ...], reading: Reading, as_json: bool
) -> None:
    """Train a byte-level BPE tokenizer."""
    from pipeline.data.corpus import Corpus
    from pipeline.data.tokenizing.bpe import train_tokenizer

    tokens = [token for given in specials for token in given.split()]
    show(train_tokenizer(Corpus.find(inputs, reading), out, vocab_size, tokens), as_json)


@click.command(epilog=INPUT_HELP)
@inputs_argument
@click.option(
    "--tokenizer",
    "name",
    required=True,
    metavar="DIR|NAME",
    type=NAME,
    help="A tokenizer.json or its folder, a hub name, or a tiktoken encoding.",
)
@out_option
@click.option("--val", multiple=True, metavar="INPUT", type=NAME, help="Hold out this text, not a share of the inputs.")
@reading_options
@skip_bad_option
@workers_option
@part_option
@json_option
@resumable()
def shard(
    inputs: tuple[str, ...],
    name: str,
    out: Path,
    val: tuple[str, ...],
    reading: Reading,
    workers: int | None,
    part: tuple[int, int] | None,
    as_json: bool,
) -> None:
    """Tokenize every document into memory-mapped shards."""
    from pipeline.data.corpus import Corpus
    from pipeline.data.sharding import stage as sharding
    from pipeline.data.tokenizing.sources import load_tokenizer
    from pipeline.data.work import Share

    corpus = Corpus.find(inputs, reading, val)
    show(sharding.shard(corpus, load_tokenizer(name), out, Share(part, workers)), as_json)
