"""The plots, as SVG."""

import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from numpy.typing import NDArray

from pipeline.console import amount
from pipeline.report.history import SOURCE, History

# A curve is the means of this many stretches.
POINTS = 300
MOST_MARKS = 200
COLOURS = ["#1f6fb4", "#d9541e", "#2a9154", "#8a4fbf", "#b8860b", "#c2347e", "#159aa8", "#666666"]
STYLE = {
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}
AXES = {"tokens": "tokens", "seconds": "minutes", "step": "step"}


class Plot(NamedTuple):
    title: str
    x: str
    y: str
    is_loss: bool = False


def plots_for(runs: list[History]) -> Iterator[Plot]:
    yield Plot("Training loss, by tokens", "tokens", "loss", is_loss=True)
    yield Plot("Training loss, by time", "seconds", "loss", is_loss=True)
    figure, column = ("bits per byte", "val_bpb") if all(run.has_bytes for run in runs) else ("loss", "val_loss")
    yield Plot(f"Held-out {figure}, by tokens", "tokens", column, is_loss=True)
    yield Plot(f"Held-out {figure}, by time", "seconds", column, is_loss=True)
    for name in dict.fromkeys(name for run in runs for name in run.columns if name.startswith(SOURCE)):
        yield Plot(f"Held-out {figure} of {name}", "tokens", name, is_loss=True)
    yield Plot("Learning rate", "step", "lr")
    yield Plot("Gradient norm (× skipped step)", "step", "grad_norm")
    yield Plot("Tokens a second (▲ resume)", "step", "speed")


def curve(run: History, plot: Plot) -> tuple[NDArray, NDArray]:
    x, y = run.columns[plot.x] / (60 if plot.x == "seconds" else 1), run.columns.get(plot.y)
    if y is None or not (known := np.isfinite(y)).any():
        return x[:0], x[:0]
    x, y = (x, y) if known.all() else (x[known], y[known])
    starts = np.arange(0, len(x), -(-len(x) // POINTS))
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes


def draw_group(axes: Axes, group: list[History], plot: Plot, colour: str) -> NDArray:
    """Runs that differ only by seed are one line, their mean, in a band from the least to the greatest."""
    curves = [each for each in (curve(run, plot) for run in group) if len(each[0])]
    if not curves:
        return np.zeros(0)
    x = max((own for own, _ in curves), key=lambda own: own[-1])
    values = np.array([np.interp(x, own_x, own_y, right=np.nan) for own_x, own_y in curves])
    axes.plot(x, np.nanmean(values, axis=0), color=colour, linewidth=1.2, marker="." if len(x) < 50 else "")
    if len(curves) > 1:
        axes.fill_between(x, np.nanmin(values, axis=0), np.nanmax(values, axis=0), color=colour, alpha=0.2, linewidth=0)
    if event := {"grad_norm": ("skipped", "x"), "speed": ("resumed", "^")}.get(plot.y):
        steps = np.concatenate([run.columns["step"][run.columns[event[0]] == 1] for run in group])
        steps = steps[:: len(steps) // MOST_MARKS + 1]
        axes.plot(steps, np.full(len(steps), 0.03), event[1], color=colour, transform=axes.get_xaxis_transform())
    return np.nanmean(values, axis=0)


def svg_of(plot: Plot, groups: list[list[History]], baselines: list[dict[str, float]]) -> str:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.2, 2.9))
        axes = figure.add_axes((0.13, 0.16, 0.84, 0.81), xlabel=AXES[plot.x])
        drawn = [draw_group(axes, group, plot, COLOURS[n % len(COLOURS)]) for n, group in enumerate(groups)]
        for n, levels in enumerate(baselines, len(groups)):
            if plot.y in levels:
                axes.axhline(levels[plot.y], color=COLOURS[n % len(COLOURS)], linewidth=1.2, linestyle="--")
                drawn.append(np.array([levels[plot.y]]))
        axes.set_xlim(left=0)
        # The first steps would flatten the rest.
        late = np.concatenate([values[len(values) // 20 :] for values in drawn])
        if plot.is_loss and len(late) > 40 and np.ptp(late):
            axes.set_ylim(late.min() - 0.08 * np.ptp(late), late.max() + 0.3 * np.ptp(late))
        elif not plot.is_loss:
            axes.set_ylim(bottom=0)
        for axis in [axes.xaxis, *[axes.yaxis] * (plot.y == "speed")]:
            axis.set_major_formatter(FuncFormatter(lambda value, _: amount(value)))
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return text.getvalue()[text.getvalue().index("<svg") :]
