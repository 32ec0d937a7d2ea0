"""`fromzero train` beside transformers' `Trainer`: tokens a second on the same Llama, batch and machine.

Each side runs with and without torch.compile, in the precision that is faster here. The ratio is best to best.
"""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common import make_shards, steady_rate, timed, train
from pipeline.system import hardware

ROUNDS = 2
STEPS = 24
BATCH_TOKENS = 8192
MICRO_BATCH = 16
SHAPE = {"family": "llama", "layers": 4, "width": 256, "heads": 4, "kv_heads": 2, "ffn_width": 704, "context": 256}


def main() -> None:
    precision = "bf16" if hardware.detect().has_bf16 else "fp32"
    rates: dict[tuple[str, bool], list[float]] = {}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shards = make_shards(folder, 8192)
        recipe = [f"model.{name}={value}" for name, value in SHAPE.items()]
        recipe += [f"data.train={shards}", f"train.steps={STEPS}", f"train.precision={precision}"]
        recipe += [f"train.batch_tokens={BATCH_TOKENS}", f"train.micro_batch={MICRO_BATCH}"]
        for number in range(ROUNDS):
            for compiled in (False, True):
                run = folder / f"run-{number}-{compiled}"
                rates.setdefault(("fromzero", compiled), []).append(train(run, *recipe, f"train.compile={compiled}")[0])
                peer = timed(sys.executable, "-m", "benchmarks.peers.trainer", run)
                step_ends = json.loads(peer.stdout.splitlines()[-1])
                rates.setdefault(("Trainer", compiled), []).append(steady_rate(step_ends, BATCH_TOKENS))
    print(f"{SHAPE}, {precision}, {BATCH_TOKENS} tokens a step, median of {ROUNDS}")
    for (side, compiled), measured in sorted(rates.items()):
        print(f"{side:<10}{'compiled' if compiled else 'eager':<10}{median(measured):8,.0f} tokens/s")
    ours, peer = (max(median(rates[side, compiled]) for compiled in (False, True)) for side in ("fromzero", "Trainer"))
    print(f"ratio {ours / peer:.2f}")


if __name__ == "__main__":
    main()
