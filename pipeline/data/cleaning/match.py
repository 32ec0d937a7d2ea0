"""The one step that needs every piece: finding the duplicates. DuckDB does the joins, and spills them to disk."""

import glob
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from pipeline.data.cleaning.minhash import BANDS, MOST_DIFFERENCES
from pipeline.data.cleaning.scan import PLACE_BITS, SCAN_FILE
from pipeline.data.pieces import Piece, first_lines
from pipeline.data.work import Work
from pipeline.errors import Failure
from pipeline.system.files import flush

VERDICTS_FILE = "verdicts.parquet"
MEMORY_LIMIT = "500MB"
# Each thread needs about a quarter of that.
MOST_THREADS = 4

# Every document that has the same key as an earlier one, with the earliest.
LATER_COPIES = """
    select id, earliest from {table}
    join (select {key}, min(id) as earliest from {table} where {key} is not null group by all having count(*) > 1)
    using ({key}) where id <> earliest
"""
# Sharing a band only makes a candidate. The whole signatures decide.
CONFIRMED = f"""
    select id, min(earliest) as earliest from (select distinct * from candidates)
    join (select id, signature from scanned) as later using (id)
    join (select id as earliest, signature from scanned) as first using (earliest)
    where hamming(later.signature, first.signature) <= {MOST_DIFFERENCES} group by id
"""
VERDICTS = f"""
    with places as not materialized (
        select id, path, first_line + line as line from scanned
        join spans on spans.piece = id >> {PLACE_BITS} and spans.span = scanned.span
    ), verdicts as (
        select id, reason, null as earliest from scanned where reason is not null
        union all select id, 'exact_duplicate', earliest from exact
        union all select id, 'near_duplicate', earliest from near
    )
    select verdicts.id, reason, own.line, other.path as other_file, other.line as other_line from verdicts
    join places as own using (id) left join places as other on other.id = earliest order by verdicts.id
"""


def match(scan: Work, dedup: str, cores: int, _: Piece, folder: Path, threads: int) -> dict[str, Any]:
    """Writes a verdict for each document that is dropped, in order. Of copies, the first is kept."""
    spans = pa.Table.from_pylist(
        [
            {"piece": piece.number, "span": index, "path": span.file.path, "first_line": lines[index]}
            for piece, lines in zip(scan.pieces, first_lines(scan.pieces, scan.results()), strict=True)
            for index, span in enumerate(piece.spans)
        ]
    )
    files = [glob.escape(str(path)) for each in scan.folders if (path := each.absolute() / SCAN_FILE).exists()]
    config: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "threads": min(cores, MOST_THREADS),
        "temp_directory": str(folder / "spill"),
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=config) as database:
            database.execute("set enable_progress_bar = false")
            database.register("spans", spans)
            database.read_parquet(files, hive_partitioning=False).create_view("scanned")
            find_duplicates(database, dedup)
            database.sql(VERDICTS).write_parquet(str(folder / VERDICTS_FILE))
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise Failure(
            f"Duplicates could not be matched ({error}). Make room in {folder}, and run this again."
        ) from None
    flush(folder / VERDICTS_FILE)
    return {}


def find_duplicates(database: duckdb.DuckDBPyConnection, dedup: str) -> None:
    for table in ("exact", "candidates", "near"):
        database.execute(f"create table {table} (id bigint, earliest bigint)")
    database.execute("create view passed as select * from scanned where reason is null")
    database.execute("create view distinct_texts as select * from passed anti join exact using (id)")
    if dedup != "none":
        database.execute("insert into exact " + LATER_COPIES.format(table="passed", key="hash"))
    if dedup == "near":
        for band in range(BANDS):
            database.execute("insert into candidates " + LATER_COPIES.format(table="distinct_texts", key=f"band{band}"))
        database.execute("insert into near " + CONFIRMED)
