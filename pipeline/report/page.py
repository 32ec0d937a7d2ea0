"""The `report` command."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from models.traits import traits_of
from pipeline.console import amount, duration
from pipeline.errors import UserError
from pipeline.evaluate.scores import task_scores
from pipeline.recipe.frozen import LAYOUT
from pipeline.recipe.load import folder_of
from pipeline.recipe.schema import all_keys, short_names
from pipeline.report import REPORT_FILE
from pipeline.report.history import History, read_history
from pipeline.report.samples import samples_of
from pipeline.report.writing import require_replaceable, write_page
from pipeline.system.files import kind_of
from pipeline.train.checkpoints.checkpoint import result_of

if TYPE_CHECKING:
    from pipeline.report.baseline import Baseline

# A larger model is loaded for samples only if a prompt is given.
MOST_UNASKED_PARAMETERS = 500_000_000
# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = ("out", "seed", "sample", "trackers", "checkpoint.", "slurm.", *(f"train.{name}" for name in LAYOUT))


def write_report(names: Sequence[str], out: Path | None, prompts: Sequence[str]) -> Path:
    guests = [name for name in names[1:] if kind_of(folder_of(name)) != "run"]
    folders = list(dict.fromkeys(folder_of(name).absolute() for name in names if name not in guests))
    with ThreadPoolExecutor(1) as reader:  # A long run is read while Matplotlib is imported.
        histories = reader.map(read_history, folders, short_names(list(map(str, folders))))
        from pipeline.report import plots

        runs = list(histories)
    out = out or (folders[0] / REPORT_FILE if len(runs) == 1 else Path(REPORT_FILE))
    require_replaceable(out)
    baselines = []
    for name in guests:
        from pipeline.report.baseline import measure_baseline

        baselines.append(measure_baseline(name, runs[0], prompts_for(runs[0], prompts)))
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
    summaries = [summary_of(group, heldouts) for group in groups]
    summaries += [dict.fromkeys(summaries[0], "") | summary_of_baseline(each) for each in baselines]
    levels = [each.levels for each in baselines]
    samples: list[tuple[Any, ...]] = [(run, *sample) for run in runs for sample in samples_for(run, prompts)]
    write_page(
        out,
        "page.html",
        runs=runs,
        baselines=baselines,
        summaries=summaries,
        has_repeats=len(groups) < len(runs),
        colours=plots.COLOURS,
        is_comparable=len(heldouts) == 1,
        plots=[(plot.title, plots.svg_of(plot, groups, levels)) for plot in plots.plots_for(runs)],
        tasks=task_table([task_scores(run.folder) for run in runs] + [each.tasks for each in baselines]),
        differences=differences(runs),
        samples=samples + [(each, *sample) for each in baselines for sample in each.samples],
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


def summary_of_baseline(baseline: "Baseline") -> dict[str, str]:
    figures = {"held-out loss": "val_loss", "bits per byte": "val_bpb"}
    summary = {name: f"{baseline.levels[column]:.4f}" for name, column in figures.items() if column in baseline.levels}
    return summary | {"run": baseline.name, "parameters": amount(baseline.parameters)}


def task_table(scores: list[list[dict[str, Any]]]) -> dict[tuple[str, str], list[list[dict[str, Any]]]]:
    """For each task and metric, each model's scores by step."""
    table: dict[tuple[str, str], list[list[dict[str, Any]]]] = defaultdict(lambda: [[] for _ in scores])
    for index, rows in enumerate(scores):
        for row in rows:
            table[row["task"], row["metric"]][index].append(row)
    return dict(table)


def differences(runs: list[History]) -> dict[str, list[Any]]:
    """Of one run, its whole recipe."""
    recipes = [run.recipe.flat() for run in runs]
    rows = {name: [recipe.get(name, "") for recipe in recipes] for name in all_keys() if name != "out"}
    if len(runs) == 1:
        return {name: row for name, row in rows.items() if row[0] != "" and not name.startswith("slurm.")}
    return {name: row for name, row in rows.items() if any(value != row[0] for value in row)}


def prompts_for(run: History, given: Sequence[str]) -> list[str]:
    if given or run.description.parameters > MOST_UNASKED_PARAMETERS:
        return list(given)
    continues_text = "next_token" in traits_of(run.recipe.model.family).objectives.values()
    return [run.recipe.sample or ""] * bool(run.recipe.sample or continues_text)


def samples_for(run: History, given: Sequence[str]) -> list[tuple[str, str]]:
    if prompts := prompts_for(run, given):
        with suppress(UserError):  # It has no checkpoint yet, or has just replaced it.
            return list(zip(prompts, samples_of(result_of(run.folder), prompts), strict=True))
    return []
