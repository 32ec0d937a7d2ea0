"""Training loss against time, from the lines that `benchmarks.race --log` writes: a panel for each corpus.

python -m benchmarks.race_plot LOG PICTURE
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

POINTS = 24


def main(log: Path, picture: Path) -> None:
    results = [result for result in map(json.loads, log.read_text().splitlines()) if result["seed"] == 0]
    corpora, sides = (list(dict.fromkeys(result[key] for result in results)) for key in ("corpus", "side"))
    figure = Figure((5 * len(corpora), 3.6), layout="constrained")
    for axes, corpus in zip(figure.subplots(1, len(corpora), squeeze=False)[0], corpora, strict=True):
        lines = {}
        for result in (result for result in results if result["corpus"] == corpus):
            parts = np.array_split(np.array(result["curve"]), min(POINTS, len(result["curve"])))
            seconds, losses = np.array([part.mean(axis=0) for part in parts]).T
            (lines[result["side"]],) = axes.plot(seconds, losses, color=f"C{sides.index(result['side'])}")
        axes.set(title=corpus, xlabel="seconds", ylabel="training loss, nats a token", xlim=0)
        axes.legend(lines.values(), lines.keys())
        axes.grid(alpha=0.3)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
