"""The `report` command."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from models.traits import traits_of
from pipeline.console import amount, duration
from pipeline.errors import UserError
from pipeline.evaluate.scores import task_scores
from pipeline.recipe.frozen import LAYOUT
from pipeline.recipe.load import folder_of
from pipeline.recipe.schema import all_keys, short_names
from pipeline.report import REPORT_FILE, plots
from pipeline.report.history import History, read_history
from pipeline.report.samples import samples_of
from pipeline.report.writing import require_replaceable, write_page
from pipeline.train.checkpoints.checkpoint import result_of

# A larger model is loaded for samples only if a prompt is given.
MOST_UNASKED_PARAMETERS = 500_000_000
# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = ("out", "seed", "sample", "trackers", "checkpoint.", "slurm.", *(f"train.{name}" for name in LAYOUT))


def write_report(names: Sequence[str], out: Path | None, prompts: Sequence[str]) -> Path:
    folders = list(dict.fromkeys(folder_of(name).absolute() for name in names))
    runs = list(map(read_history, folders, short_names(list(map(str, folders)))))
    out = out or (folders[0] / REPORT_FILE if len(runs) == 1 else Path(REPORT_FILE))
    require_replaceable(out)
    repeats = defaultdict(list)
    for run in runs:
        settings = {name: value for name, value in run.recipe.flat().items() if not name.startswith(INCIDENTAL)}
        repeats[repr((settings, run.description.heldout))].append(run)
    # Runs with one seed are no sample of the spread. They are being compared for their speed.
    groups = [
        part
        for group in repeats.values()
        for part in ([group] if len({run.recipe.seed for run in group}) == len(group) else [[run] for run in group])
    ]
    heldouts = list(dict.fromkeys(run.description.heldout for run in runs))
    write_page(
        out,
        "page.html",
        runs=runs,
        summaries=[summary_of(group, heldouts) for group in groups],
        colours=plots.COLOURS,
        is_comparable=len(heldouts) == 1,
        plots=[(plot.title, plots.svg_of(plot, groups)) for plot in plots.plots_for(runs)],
        tasks=task_table(runs),
        differences=differences(runs),
        samples=[(run, *sample) for run in runs for sample in samples_for(run, prompts)],
    )
    return out


def summary_of(group: list[History], heldouts: list[str]) -> dict[str, str]:
    def mean(name: str) -> float:
        return float(np.nan_to_num(np.mean([run.last(name) for run in group])))

    def with_spread(name: str) -> str:
        values = [value for run in group if not np.isnan(value := run.last(name))]
        spread = f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else ""
        return f"{np.mean(values):.4f}{spread}" if values else "not yet"

    def total(name: str) -> float:
        return sum(float(np.nansum(run.columns[name])) for run in group)

    steps, planned = mean("step"), group[0].recipe.train.steps
    summary = {
        "run": ", ".join(run.name for run in group),
        "parameters": amount(group[0].description.parameters),
        "steps": f"{steps:,.0f}" + (f" of {planned:,}" if planned and steps < planned else ""),
        "tokens": amount(mean("tokens")),
        "time": duration(mean("seconds")),
        "held-out loss": with_spread("val_loss"),
        "bits per byte": with_spread("val_bpb") if group[0].has_bytes else "",
        "waiting for data": f"{total('data_wait') / max(len(group) * mean('seconds'), 1e-9):.1%}",
        "skipped": f"{total('skipped'):,.0f}",
        "resumes": f"{total('resumed'):,.0f}",
    }
    if len(heldouts) > 1:
        summary["held-out text"] = f"set {heldouts.index(group[0].description.heldout) + 1}"
    return summary


def task_table(runs: list[History]) -> dict[tuple[str, str], list[list[dict[str, Any]]]]:
    """For each task and metric, each run's scores by step."""
    table: dict[tuple[str, str], list[list[dict[str, Any]]]] = defaultdict(lambda: [[] for _ in runs])
    for index, run in enumerate(runs):
        for row in task_scores(run.folder):
            table[row["task"], row["metric"]][index].append(row)
    return dict(table)


def differences(runs: list[History]) -> dict[str, list[Any]]:
    """Of one run, its whole recipe."""
    recipes = [run.recipe.flat() for run in runs]
    rows = {name: [recipe.get(name, "") for recipe in recipes] for name in all_keys() if name != "out"}
    if len(runs) == 1:
        return {name: row for name, row in rows.items() if row[0] != "" and not name.startswith("slurm.")}
    return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}


def samples_for(run: History, prompts: Sequence[str]) -> list[tuple[str, str]]:
    if prompts or run.description.parameters <= MOST_UNASKED_PARAMETERS:
        continues_text = "next_token" in traits_of(run.recipe.model.family).objectives.values()
        prompts = prompts or [run.recipe.sample or ""] * bool(run.recipe.sample or continues_text)
        with suppress(UserError):  # It has no checkpoint yet, or has just replaced it.
            return list(zip(prompts, samples_of(result_of(run.folder), prompts), strict=True)) if prompts else []
    return []
