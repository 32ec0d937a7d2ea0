"""The `shard` stage: tokenizes every document into a folder of shards, unless it is already there."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipeline.console import amount, progress, say
from pipeline.data.columns import Column, ColumnWriter
from pipeline.data.inputs import InputFile, Inputs, find_inputs
from pipeline.data.pieces import Piece, encode_pieces, group_spans, span_checksum
from pipeline.data.reader import spans_of
from pipeline.data.shards import MANIFEST, Manifest, Shard, Shards, Source, TokenSequence
from pipeline.data.split import split
from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.files import claim, write_text

ARRAY_FOLDER = re.compile(r"shard-\d{5,}|heldout|skipped")


class Corpus(NamedTuple):
    train: Inputs
    val: Inputs

    @classmethod
    def find(cls, train: Sequence[str], val: Sequence[str] = ()) -> "Corpus":
        """A file that is named as validation text is not training text, even if a folder or glob takes it in."""
        found, found_val = find_inputs(train), find_inputs(val)
        taken = {Path(file.path).resolve() for file in found_val.files}
        files = [file for file in found.files if not taken or Path(file.path).resolve() not in taken]
        if not files and not found.shard_folders:
            raise UserError("The validation text is all of the training text. Name other files, or leave it out.")
        return cls(found._replace(files=files), found_val)

    @property
    def shard_folders(self) -> list[Path]:
        return self.train.shard_folders + self.val.shard_folders

    def sides(self) -> list[tuple[Inputs, bool]]:
        """Each side, and whether it is the validation text."""
        return [(self.train, False), (self.val, True)]

    def labelled_files(self) -> list[tuple[InputFile, bool]]:
        return [(file, is_val) for inputs, is_val in self.sides() for file in inputs.files]


def what_changed(shards: Shards, corpus: Corpus) -> str | None:
    """How the corpus differs from the one that was sharded. A file that was only touched or moved does not."""
    before, now = shards.manifest.sources, corpus.labelled_files()
    paths_before, paths_now = {source.file.path for source in before}, {file.path for file, _ in now}
    if len(before) != len(now):
        added, gone = sorted(paths_now - paths_before), sorted(paths_before - paths_now)
        return f"{added[0]} is new" if added else f"{gone[0]} is no longer among the inputs"
    for source, (file, is_val) in zip(before, now, strict=True):
        if is_val != source.is_val:
            return f"{file.path} has moved between the training and the validation text"
        if file != source.file and (file.size != source.file.size or file_checksum(file) != source.checksum):
            same_path = file.path == source.file.path
            return f"{file.path} has changed" if same_path else f"{file.path} stands where {source.file.path} did"
    if list(shards.manifest.linked.items()) != list(digests(corpus.shard_folders).items()):
        return f"the shards in {', '.join(map(str, corpus.shard_folders or shards.manifest.linked))} have changed"
    return None


def digests(folders: list[Path]) -> dict[str, str]:
    return {str(folder): Shards(folder).digest for folder in folders}


def file_checksum(file: InputFile) -> str:
    return hexadecimal(sum(map(span_checksum, spans_of([file]))))


def hexadecimal(total: int) -> str:
    return f"{total % 2**64:016x}"


def shard(corpus: Corpus, tokenizer: Tokenizer, out: Path, workers: int | None = None) -> Shards:
    if out.resolve() in corpus.shard_folders:
        raise UserError(f"{out} is both an input and the output. Name another folder for the output.")
    for folder in corpus.shard_folders:
        Shards(folder).require_tokenizer(tokenizer)
    with claim(out, "shards"):
        if (done := finished(out)) and done.manifest.tokenizer == tokenizer.digest and not what_changed(done, corpus):
            return done
        # Built aside, so that bad input costs nothing that was here before.
        staging = out / ".partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            write_shards(corpus, tokenizer, staging, workers)
            move_in(staging, out)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    shards = Shards(out)
    say(account(shards, corpus))
    return shards


def finished(folder: Path) -> Shards | None:
    """The shards in this folder, if they are all there."""
    try:
        shards = Shards(folder)
        shards.check_if_quick()
    except UserError:
        return None
    return shards


def write_shards(corpus: Corpus, tokenizer: Tokenizer, folder: Path, workers: int | None) -> None:
    import zarr

    tokenizer.save(folder)
    zarr.create_group(folder)
    groups = [(spans, is_val) for inputs, is_val in corpus.sides() for spans in group_spans(inputs.files)]
    pieces = [Piece(folder / f"shard-{index:05d}", spans) for index, (spans, _) in enumerate(groups)]
    shards = linked_shards(corpus)
    checksums: Counter[str] = Counter()
    empty = 0
    with progress("shard") as show:
        for index, encoded in enumerate(encode_pieces(pieces, tokenizer, workers)):
            piece, is_val = pieces[index], groups[index][1]
            zarr.create_group(piece.folder)
            for name, column in encoded.columns.items():
                column.describe_to_zarr(piece.folder / name)
            shards.append(Shard(piece.folder.name, is_val, encoded.text_bytes, encoded.columns))
            for span, checksum in zip(piece.spans, encoded.span_checksums, strict=True):
                checksums[span.path] += checksum
            empty += encoded.empty_documents
            show((index + 1) / len(pieces), f"{amount(sum(shard.tokens for shard in shards))} tokens")
    shards.sort(key=lambda shard: shard.is_val)
    for inputs, is_val in corpus.sides():
        if inputs.files and not any(shard.tokens for shard in shards if shard.is_val == is_val):
            raise UserError(f"{inputs.files[0].path} holds no text: it is empty. Name an input with text in it.")

    chosen = split(TokenSequence(folder, shards), tokenizer)
    ranges: dict[str, Column] = {}
    for name, rows in (("heldout", chosen.heldout), ("skipped", chosen.skipped)):
        writer = ColumnWriter(folder / name, "<i8", 2)
        writer.append(rows)
        ranges[name] = writer.close()
        ranges[name].describe_to_zarr(folder / name)
    manifest = Manifest(
        tokenizer=tokenizer.digest,
        vocab_size=tokenizer.vocab_size,
        end_id=tokenizer.end_id,
        shards=shards,
        ranges=ranges,
        heldout_bytes=chosen.heldout_bytes,
        empty_documents=empty,
        copies_of_val=chosen.copies_of_val,
        sources=[Source(file, is_val, hexadecimal(checksums[file.path])) for file, is_val in corpus.labelled_files()],
        linked=digests(corpus.shard_folders),
    )
    write_text(folder / MANIFEST, manifest.model_dump_json())


def linked_shards(corpus: Corpus) -> list[Shard]:
    """The shards of folders among the inputs. They are read where they stand, not copied."""
    return [
        replace(shard, path=str(folder / shard.path), is_val=shard.is_val or is_val)
        for inputs, is_val in corpus.sides()
        for folder in inputs.shard_folders
        for shard in Shards(folder).manifest.shards
    ]


def move_in(staging: Path, out: Path) -> None:
    """The manifest goes first and comes last, so that no reader takes a half-changed folder for whole."""
    (out / MANIFEST).unlink(missing_ok=True)
    for entry in out.iterdir():
        if ARRAY_FOLDER.fullmatch(entry.name):
            shutil.rmtree(entry)
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == MANIFEST):
        entry.replace(out / entry.name)


def account(shards: Shards, corpus: Corpus) -> str:
    summary = shards.summary()
    left_out = {
        "empty documents": summary["empty_documents"],
        "documents or blocks that are also in the validation text": summary["copies_of_val"],
        "files of other kinds": corpus.train.left_out + corpus.val.left_out,
    }
    return (
        f"Sharded {summary['documents']:,} documents into {summary['tokens']:,} tokens, "
        f"{summary['heldout_tokens']:,} of them held out."
    ) + "".join(f" Left out {count:,} {what}." for what, count in left_out.items() if count)
