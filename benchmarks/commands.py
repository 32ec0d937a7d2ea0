"""One table of every command beside its peer: whole processes, on a small input and on ten times as much.

python -m benchmarks.commands [COMMAND]...
"""

import json
import shutil
import sys
from compileall import compile_dir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.cases import CASES, INSTANT, Case, Inputs
from benchmarks.common import FROMZERO, Timing, timed

HEADER = ["command", "input", "seconds", "by make", "peer", "its seconds", "ratio", "MB, ours and theirs"]
# A time is the median of these rounds, unless one takes long. make is timed once.
ROUNDS = 3
ONCE_PAST_SECONDS = 6


def measure(case: Case, out: Path) -> dict[str, list[Timing]]:
    """The sides take turns, so that a drift in the machine's speed falls on all of them."""
    sides = {"ours": [*FROMZERO, *case.ours], "theirs": case.theirs, "make": case.make}
    timings = {side: [] for side, command in sides.items() if command}
    for _ in range(ROUNDS):
        for side, measured in timings.items():
            if not measured or (side != "make" and measured[0].seconds < ONCE_PAST_SECONDS):
                case.reset()
                measured.append(timed(*sides[side], exit_code=case.exit_code))
                shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
    if case.alike:
        ours, theirs = (json.loads(timings[side][0].stdout)[case.alike] for side in ("ours", "theirs"))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    return timings


def print_row(name: str, case: Case, out: Path) -> None:
    timings = measure(case, out)
    seconds = {side: median(each.seconds for each in measured) for side, measured in timings.items()}
    ours, by_make, theirs = (f"{seconds[side]:.2f}" if side in seconds else "" for side in ("ours", "make", "theirs"))
    ratio = f"{seconds['theirs'] / seconds['ours']:.2f}" if theirs else ""
    peaks = (max(each.peak_bytes for each in measured) for side, measured in timings.items() if side != "make")
    command, comma, note = name.partition(",")
    cells = f"`{command}`{comma}{note}", case.size, ours, by_make, case.peer, theirs, ratio
    print("|", " | ".join([*cells, " and ".join(f"{peak / 1e6:.0f}" for peak in peaks)]), "|", flush=True)


def main(wanted: list[str]) -> None:
    for package in ("models", "pipeline"):  # as pip does for the peers
        compile_dir(package, quiet=1)
    print("|", " | ".join(HEADER), "|\n" + "|---" * len(HEADER) + "|", flush=True)
    with TemporaryDirectory() as scratch:
        large = Inputs(Path(scratch), 10)
        for name in filter(lambda name: not wanted or name.startswith(tuple(wanted)), CASES | INSTANT):
            for inputs in [large.small, large] if name in CASES else [large]:
                print_row(name, CASES[name](inputs) if name in CASES else INSTANT[name], large.out)


if __name__ == "__main__":
    main(sys.argv[1:])
