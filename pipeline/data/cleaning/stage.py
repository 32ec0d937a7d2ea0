"""`clean` in its steps: scan each piece, match duplicates once, rewrite each piece, and put the parts in place."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from xxhash import xxh3_128_hexdigest

from pipeline.console import say
from pipeline.data import pieces as planning
from pipeline.data.account import account, tell
from pipeline.data.cleaning.settings import Cleaning
from pipeline.data.corpus import Corpus, Seen, what_changed
from pipeline.data.pieces import Piece
from pipeline.data.reading.inputs import CLEAN_MANIFEST
from pipeline.data.work import Share, Work
from pipeline.errors import UserError
from pipeline.system.cores import usable_cores
from pipeline.system.files import WORK, claim, write_text

DROPPED = "dropped"
PART_NAMES = "part-[0-9][0-9][0-9][0-9][0-9]*.jsonl"


class Part(BaseModel):
    name: str
    size: int
    source: int
    field: str


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    account: dict[str, Any]
    settings: Cleaning
    parts: list[Part]
    inputs: list[Seen]


def finished(folder: Path) -> Manifest | None:
    try:
        manifest = Manifest.model_validate_json((folder / CLEAN_MANIFEST).read_bytes())
        return manifest if all((folder / part.name).stat().st_size == part.size for part in manifest.parts) else None
    except (ValidationError, FileNotFoundError):
        return None


def difference(manifest: Manifest, corpus: Corpus, cleaning: Cleaning) -> str | None:
    for name, before, now in zip(Cleaning._fields, manifest.settings, cleaning, strict=True):
        if before != now:
            return f"clean.{name} has changed"
    return what_changed(manifest.inputs, corpus.files())


def clean(corpus: Corpus, cleaning: Cleaning, out: Path, share: Share, only_match: bool = False) -> dict[str, Any]:
    """A part scans its own pieces or, once the duplicates are matched, rewrites them."""
    check(corpus, cleaning, out)
    if (done := finished(out)) and not difference(done, corpus, cleaning):
        return done.account
    with claim(out, "clean", alone=share.part is None):
        from pipeline.data.cleaning.match import VERDICTS_FILE, match
        from pipeline.data.cleaning.rewrite import rewrite_piece
        from pipeline.data.cleaning.scan import scan_piece

        corpus.hint_at_split()
        pieces = planning.pieces_of(corpus, whole_documents=True)
        scan = Work(out / WORK / "scan", pieces, repr(cleaning))
        everything = xxh3_128_hexdigest(repr([folder.name for folder in scan.folders]).encode())
        # All of the matching counts as one piece.
        matching = Work(out / WORK / "match", [Piece(0, [], 0)], everything)
        if not matching.folders[0].is_dir():
            scan.do(partial(scan_piece, cleaning), share, "scan")
            if share.part:
                return scan.report_part(share)
            planning.require_text(pieces, scan.results())
            cores = share.workers or usable_cores()
            matching.do(partial(match, scan, cleaning.dedup, cores), share, "match")
        rewrite = Work(out / WORK / "rewrite", pieces, everything)
        if only_match:
            return rewrite.standing()
        rewrite.do(partial(rewrite_piece, matching.folders[0] / VERDICTS_FILE, cleaning.mask), share, "write")
        if share.part:
            return rewrite.report_part(share)
        figures = assemble(scan, rewrite, corpus, cleaning, out)
    tell(figures)
    if figures["kept"] < figures["read"]:
        say(f"What the filters dropped, and why, is in {out / DROPPED}.")
    return figures


def check(corpus: Corpus, cleaning: Cleaning, out: Path) -> None:
    if corpus.shard_folders:
        raise UserError(f"{corpus.shard_folders[0]} holds shards, which cannot be cleaned. Name the text instead.")
    inside = (f"{out.absolute()}/", f"{out.resolve()}/")
    if own := next((file for _, file in corpus.files() if file.path.startswith(inside)), None):
        raise UserError(f"{own.path} is an input, but it is inside the output. Name another folder for the output.")
    if cleaning.languages:
        from pipeline.data.cleaning.scan import language_identifier

        known = language_identifier().labels
        if unknown := set(cleaning.languages) - set(known):
            raise UserError(f"{min(unknown)!r} is not a known language. Use one of: {' '.join(sorted(known))}.")


def assemble(scan: Work, rewrite: Work, corpus: Corpus, cleaning: Cleaning, out: Path) -> dict[str, Any]:
    from pipeline.data.cleaning.rewrite import DROPPED_FILE, KEPT_FILE

    scanned, rewritten = scan.results(), rewrite.results()
    counts = planning.total_counts(scanned)
    del counts["kept"]
    figures = account(counts + planning.total_counts(rewritten), corpus.left_out)
    figures["masked"] = sum(result["masked"] for result in rewritten)

    (out / CLEAN_MANIFEST).unlink(missing_ok=True)
    (out / DROPPED).mkdir(exist_ok=True)
    for old in [*out.glob(PART_NAMES), *(out / DROPPED).glob(PART_NAMES)]:
        old.unlink()
    planning.write_bad_records(list(planning.bad_records(scan.pieces, scanned)), out)
    parts = []
    for piece, folder in zip(rewrite.pieces, rewrite.hand_over(), strict=True):
        name = f"part-{piece.number:05d}.jsonl"
        if size := (folder / KEPT_FILE).stat().st_size:
            (folder / KEPT_FILE).rename(out / name)
            parts.append(Part(name=name, size=size, source=piece.source, field=piece.spans[0].file.reading.field))
        if (folder / DROPPED_FILE).stat().st_size:
            (folder / DROPPED_FILE).rename(out / DROPPED / name)
    inputs = planning.inputs_seen(corpus, scan.pieces, scanned)
    manifest = Manifest(account=figures, settings=cleaning, parts=parts, inputs=inputs)
    write_text(out / CLEAN_MANIFEST, manifest.model_dump_json())
    shutil.rmtree(out / WORK, ignore_errors=True)
    return figures
