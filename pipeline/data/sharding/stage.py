"""The `shard` stage: tokenizes every document into a folder of shards, unless it is already there."""

import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.data.account import account, tell
from pipeline.data.corpus import VAL, Corpus, what_changed
from pipeline.data.pieces import bad_records, inputs_seen, pieces_of, require_text, total_counts, write_bad_records
from pipeline.data.sharding.columns import Column, ColumnWriter, describe_group
from pipeline.data.sharding.encoding import encode_piece
from pipeline.data.sharding.labels import check_labels
from pipeline.data.sharding.shards import MANIFEST, Manifest, Shard, Shards, TokenSequence
from pipeline.data.sharding.split import split
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.data.work import Share, Work
from pipeline.errors import UserError
from pipeline.system.files import WORK, claim, write_text

KIND_NAMES = {"text": "plain text", "pairs": "pairs", "labels": "labelled text"}
ARRAY_FOLDER = re.compile(r"shard-\d{5,}|heldout|skipped|dropped")


def shard(corpus: Corpus, tokenizer: Tokenizer, out: Path, share: Share) -> dict[str, Any]:
    """A part only tokenizes its own pieces. Without one, this does whatever is left, and writes the manifest."""
    if out.resolve() in corpus.shard_folders:
        raise UserError(f"{out} is both an input and the output. Name another folder for the output.")
    kind_of_data(corpus)
    for folder in corpus.shard_folders:
        Shards(folder).require_tokenizer(tokenizer)
        Shards(folder).check(contents=False)
    done = finished(out)
    if done and done.manifest.tokenizer == tokenizer.digest and not difference(done, corpus):
        return done.summary()
    with claim(out, "shards", alone=share.part is None):
        corpus.hint_at_split()
        # The pieces are made aside, so that bad input costs nothing that was here before.
        work = Work(out / WORK / "shard", pieces_of(corpus), tokenizer.digest)
        work.do(partial(encode_piece, tokenizer), share, "shard")
        if share.part:
            return work.report_part(share)
        assemble(work, corpus, tokenizer, out)
    summary = Shards(out).summary()
    tell(summary)
    say(f"Sharded into {summary['tokens']:,} tokens, {summary['heldout_tokens']:,} of them held out.")
    return summary


def kind_of_data(corpus: Corpus) -> str:
    """Text, pairs or labels. All of the inputs must be of one kind."""
    kinds = {file.reading.kind: file.path for _, file in corpus.files()}
    kinds |= {Shards(folder).kind: str(folder) for folder in corpus.shard_folders}
    if len(kinds) > 1:
        listing = " and ".join(f"{path} as {KIND_NAMES[kind]}" for kind, path in kinds.items())
        raise UserError(f"One run has one kind of data, but it would read {listing}. Give them all the same keys.")
    return next(iter(kinds), "text")


def finished(folder: Path) -> Shards | None:
    """The shards in this folder, if they are all there."""
    try:
        shards = Shards(folder)
        shards.check_if_quick()
    except UserError:
        return None
    return shards


def difference(shards: Shards, corpus: Corpus) -> str | None:
    """How the corpus differs from the one that was sharded."""
    if change := what_changed(shards.manifest.inputs, corpus.files()):
        return change
    if shards.manifest.linked != links(corpus):
        return f"the shards in {', '.join(map(str, corpus.shard_folders)) or 'another folder'} have changed"
    return None


def links(corpus: Corpus) -> list[tuple[int, str, str]]:
    labelled = corpus.labelled()
    return [(source, str(folder), Shards(folder).digest) for source, each in labelled for folder in each.shard_folders]


def assemble(work: Work, corpus: Corpus, tokenizer: Tokenizer, out: Path) -> None:
    """The manifest goes first and comes last, so that no reader takes a half-changed folder for whole."""
    results = work.results()
    require_text(work.pieces, results)
    linked = linked_shards(corpus)
    check_labels(work.pieces, results, [label for each in linked if each.source != VAL for label in each.labels])
    made = [
        Shard(
            str(folder.absolute() / str(number)),
            piece.source,
            each["text_bytes"],
            columns_of(each),
            tuple(each["labels"]),
        )
        for piece, folder, result in zip(work.pieces, work.folders, results, strict=True)
        for number, each in enumerate(result["shards"])
    ]
    shards = sorted(linked + made, key=lambda shard: (shard.source == VAL, shard.source))
    for each in made:
        each.check(out, contents=False)
    chosen = split(TokenSequence(out, shards), tokenizer)

    (out / MANIFEST).unlink(missing_ok=True)
    for entry in out.iterdir():
        if ARRAY_FOLDER.fullmatch(entry.name):
            shutil.rmtree(entry)
    tokenizer.save(out)
    describe_group(out)
    ranges: dict[str, Column] = {}
    for name, rows in chosen.ranges.items():
        writer = ColumnWriter(out / name, "<i8", 2)
        writer.append(rows)
        ranges[name] = writer.close()
        ranges[name].describe_to_zarr(out / name)
    for each in made:
        describe_group(Path(each.path))
        for name, column in each.columns.items():
            column.describe_to_zarr(Path(each.path, name))
    write_bad_records(list(bad_records(work.pieces, results)), out)

    counts = total_counts(results)
    counts["also_in_val"] = len(chosen.ranges["dropped"])
    counts["kept"] += sum(shard.documents for shard in linked) - counts["also_in_val"]
    names = {shard.path: f"shard-{index:05d}" for index, shard in enumerate(made)}
    manifest = Manifest(
        tokenizer=tokenizer.digest,
        vocab_size=tokenizer.vocab_size,
        end_id=tokenizer.end_id,
        shards=[replace(shard, path=names.get(shard.path, shard.path)) for shard in shards],
        ranges=ranges,
        heldout_bytes=chosen.heldout_bytes,
        heldout_digest=chosen.digest,
        account=account(counts, corpus.left_out),
        inputs=inputs_seen(corpus, work.pieces, results),
        linked=links(corpus),
    )
    handed = dict(zip((folder.name for folder in work.folders), work.hand_over(), strict=True))
    for path, name in names.items():
        (handed[Path(path).parent.name] / Path(path).name).rename(out / name)
    write_text(out / MANIFEST, manifest.model_dump_json())
    shutil.rmtree(out / WORK, ignore_errors=True)


def columns_of(result: dict[str, Any]) -> dict[str, Column]:
    return {name: Column(**column) for name, column in result["columns"].items()}


def linked_shards(corpus: Corpus) -> list[Shard]:
    """The shards of folders among the inputs. They are read where they stand, not copied."""
    return [
        replace(shard, path=str(folder / shard.path), source=VAL if shard.source == VAL else source)
        for source, inputs in corpus.labelled()
        for folder in inputs.shard_folders
        for shard in Shards(folder).manifest.shards
    ]
