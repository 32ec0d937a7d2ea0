"""One table of every command beside its peer: whole processes, on a small input and on ten times as much.

python -m benchmarks.commands [COMMAND]...
"""

import json
import shutil
import sys
from compileall import compile_dir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.cases import CASES, INSTANT, Case, Inputs
from benchmarks.common import FROMZERO, Timing, in_turns, timed

HEADER = ["command", "input", "seconds", "by make", "peer", "its seconds", "ratio", "MB, ours and theirs"]
ONCE_PAST_SECONDS = 6


def measure(case: Case, out: Path) -> dict[str, Timing]:
    def afresh(command: list) -> Timing:
        case.reset()
        timing = timed(*command, exit_code=case.exit_code)
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        return timing

    sides = {"ours": [*FROMZERO, *case.ours], "theirs": case.theirs}
    timings = in_turns({side: partial(afresh, each) for side, each in sides.items() if each}, ONCE_PAST_SECONDS)
    if case.alike:
        ours, theirs = (json.loads(timings[side].stdout)[case.alike] for side in sides)
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    return timings | ({"make": afresh(case.make)} if case.make else {})


def print_row(name: str, case: Case, out: Path) -> None:
    timings = measure(case, out)
    seconds = {side: timing.seconds for side, timing in timings.items()}
    ours, by_make, theirs = (f"{seconds[side]:.2f}" if side in seconds else "" for side in ("ours", "make", "theirs"))
    ratio = f"{seconds['theirs'] / seconds['ours']:.2f}" if theirs else ""
    peaks = (timing.peak_bytes for side, timing in timings.items() if side != "make")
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
