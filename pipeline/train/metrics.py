"""metrics.jsonl, and the progress that a person sees."""

import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson

from pipeline.console import amount, duration, say

METRICS_FILE = "metrics.jsonl"
# Speed and time left come from this many recent steps, so that compiling soon drops out of them.
RECENT_STEPS = 30


class Metrics:
    def __init__(self, run: Path, keep_bytes: int, show: Callable[[float, str], None]) -> None:
        """Lines past `keep_bytes` are from steps after the checkpoint, which are about to be done again."""
        self.file = (run / METRICS_FILE).open("ab", buffering=0)
        self.file.truncate(min(keep_bytes, self.file.tell()))
        self.show = show
        self.recent: deque[tuple[float, int, float]] = deque(maxlen=RECENT_STEPS)

    def record(self, line: dict[str, Any], progress: float) -> None:
        self.file.write(orjson.dumps(line) + b"\n")  # What is not finite becomes null.
        self.recent.append((line["seconds"], line["tokens"], progress))
        seconds, tokens, gained = (now - then for now, then in zip(self.recent[-1], self.recent[0], strict=True))
        if seconds and gained:
            left = duration((1 - progress) * seconds / gained)
            self.show(
                progress,
                f"step {line['step']:,}  loss {line['loss']:.3f}  {amount(tokens / seconds)} tokens/s  {left} left",
            )
        if line.get("skipped"):
            say(f"step {line['step']:,} was skipped: its gradient was not finite.")
        if "val_loss" in line:
            say(f"step {line['step']:,}  held-out loss {line['val_loss']:.4f}  ({line['val_bpb']:.4f} bits per byte)")
        for name, figures in line.get("sources", {}).items():
            say(f"  {figures['val_loss']:.4f}  ({figures['val_bpb']:.4f} bits per byte)  {name}")

    def secure(self) -> int:
        """Puts the lines so far on the disk, and returns their length."""
        os.fsync(self.file.fileno())
        return os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        self.file.close()
