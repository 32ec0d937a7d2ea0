"""Commands that take a trained model."""

import json
from pathlib import Path
from typing import Any

import click

from pipeline.cli.data import NAME, PATH, reading_options
from pipeline.cli.output import json_option, show
from pipeline.data.reading.model import Reading

MODEL_HELP = "MODEL is a run's folder or recipe, one of its checkpoints, a Hugging Face folder, or a hub name."

beams_option = click.option("--beams", type=click.IntRange(1, 128), help="An encoder-decoder's beams.  [default: 4]")


@click.command(epilog=MODEL_HELP)
@click.argument("model", type=NAME)
@click.option("--out", required=True, type=PATH, help="A new or empty folder or, for gguf, a file.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["hf", "gguf", "peft"]),
    help="For transformers; for llama.cpp and Ollama; or a LoRA adapter alone.  [default: gguf for a .gguf, else hf]",
)
@click.option("--dtype", type=click.Choice(["f32", "bf16", "f16", "q8_0"]), help="[default: what it was trained in]")
@json_option
def export(model: str, out: Path, form: str | None, dtype: str | None, as_json: bool) -> None:
    """Write a model for transformers, peft, llama.cpp or Ollama."""
    from pipeline.formats.locate import open_model

    stored, written = open_model(model), {"out": str(out)}
    if (form or out.suffix.removeprefix(".")) == "gguf":
        from pipeline.formats import gguf_file

        written = gguf_file.export(stored, out, dtype)
    elif form == "peft":
        from pipeline.formats import adapter

        written = adapter.export(stored, out, dtype := dtype or "f32")
    else:
        from pipeline.formats import huggingface

        huggingface.export(stored, out, dtype)
    show(written | {"dtype": dtype or stored.dtype}, as_json)


@click.command("eval", epilog=MODEL_HELP)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=NAME)
@click.option("--text", "texts", multiple=True, metavar="INPUT", type=NAME, help="[default: the run's held-out text]")
@click.option("--source", help="For a translator: a file of sources or, with --text, their field.")
@click.option("--target", help="Likewise, their right translations.")
@click.option("--label", help="For a classifier: the field of --text that has the labels.  [default: the run's]")
@beams_option
@click.option("--context", type=click.IntRange(1), help="Tokens in a window.  [default: the model's, up to 8192]")
@click.option("--stride", type=click.IntRange(1), help="Tokens from one window to the next.  [default: the context]")
@click.option(
    "--tasks", multiple=True, metavar="NAME,...", help="lm-evaluation-harness tasks, or .yaml or .jsonl files."
)
@click.option("--limit", type=click.IntRange(1), help="Score only this many questions of each task.")
@click.option("--shots", type=click.IntRange(0), help="Examples before each question.  [default: the task's]")
@click.option("--all", "every_checkpoint", is_flag=True, help="Score each checkpoint of a run that is not yet scored.")
@reading_options
@json_option
def evaluate(
    models: tuple[str, ...], tasks: tuple[str, ...], every_checkpoint: bool, as_json: bool, **settings: Any
) -> None:
    """Measure loss on text, BLEU on pairs, or accuracy on labels and tasks. Several models are put side by side."""
    if every_checkpoint and len(models) > 1:
        raise click.UsageError("--all takes one run.")
    if bool(settings["source"]) != bool(settings["target"]):
        raise click.UsageError("Give both --source and --target.")

    from pipeline.evaluate import command

    names = tuple(name for given in tasks for name in ([given] if Path(given).is_file() else given.split(",")) if name)
    result = command.evaluate(models, command.Exam(tasks=names, **settings), every_checkpoint)
    show(result if as_json else with_tasks_spread(result), as_json)


def with_tasks_spread(result: dict[str, Any]) -> dict[str, Any]:
    """For a table."""
    if listing := result.get("checkpoints") or result.get("models"):
        rows = [with_tasks_spread({n: row[n] for n in row if n not in ("labels", "signature")}) for row in listing]
        if "checkpoints" in result:
            return {"checkpoints": rows}
        figures = dict.fromkeys(name for row in rows for name in row if name != "model")
        return {"models": [{"": name} | {row["model"]: row.get(name, "") for row in rows} for name in figures]}
    tasks = result.pop("tasks", {})
    return result | {f"{task} {name}": tasks[task][name] for task in tasks for name in tasks[task]}


@click.command()
@click.argument("runs", metavar="RUN... [MODEL]...", nargs=-1, required=True, type=NAME)
@click.option("--out", type=PATH, help="[default: report.html in the run or, for several, here]")
@click.option("--prompt", "prompts", multiple=True, help="For the samples.  [default: the recipe's `sample`]")
@json_option
def report(runs: tuple[str, ...], out: Path | None, prompts: tuple[str, ...], as_json: bool) -> None:
    """Write one HTML page of plots, scores and samples, with runs side by side.

    A MODEL that is no run, such as the one that a run started from, is scored on the first run's held-out text.
    """
    from pipeline.report.page import write_report

    show({"out": str(write_report(runs, out, prompts))}, as_json)


@click.command()
@click.argument("arguments", metavar="THING [KEY=VALUE]...", nargs=-1, required=True, type=NAME)
@click.option(
    "--text", "texts", multiple=True, metavar="INPUT", type=NAME, help="Compare one or more tokenizers on this text."
)
@click.option("--dump", is_flag=True, help="Print each document of the shards as a JSON line with `text` and `ids`.")
@click.option("--verify", is_flag=True, help="Read all of the shards, and compare their checksums.")
@click.option("--attention", metavar="TEXT", help="Draw each head's attention on this text. --json gives the weights.")
@click.option("--target", metavar="TEXT", help="With --attention, an encoder-decoder's output.  [default: its own]")
@click.option("--out", type=PATH, help="With --attention, the page.  [default: attention.html, unless --json]")
@reading_options
@json_option
def inspect(
    arguments: tuple[str, ...],
    reading: Reading,
    texts: tuple[str, ...],
    dump: bool,
    verify: bool,
    attention: str | None,
    target: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Describe shards, a tokenizer, a model or a recipe."""
    from pipeline import inspection

    if attention is not None:
        show(inspection.attention(arguments[0], attention, target, out, as_json), as_json)
    elif out or target is not None:
        raise click.UsageError("--out and --target go with --attention.")
    elif dump:
        for document in inspection.dump(Path(arguments[0])):
            click.echo(json.dumps(document))
    else:
        show(inspection.inspect(arguments, texts, reading, verify), as_json)
