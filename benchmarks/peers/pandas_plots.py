"""A notebook's look at a run: its metrics through pandas, and a plot of each."""

import sys

import pandas as pd
from matplotlib.figure import Figure

POINTS = 300
PLOTS = [(x, y) for y in ("loss", "val_bpb") for x in ("tokens", "seconds")]
PLOTS += [("step", y) for y in ("lr", "grad_norm", "mfu")]


def main(metrics: str, out: str) -> None:
    table = pd.read_json(metrics, lines=True, engine="pyarrow")
    means = table.groupby(table.index * POINTS // len(table)).mean()
    figure = Figure((10, 12))
    for axes, (x, y) in zip(figure.subplots(4, 2).flat, PLOTS, strict=False):
        axes.plot(*means[[x, y]].dropna().to_numpy(float).T)
        axes.set(xlabel=x, title=y)
    figure.savefig(out, format="svg")


if __name__ == "__main__":
    main(*sys.argv[1:])
