"""Commands that take a trained model."""

import json
from itertools import chain
from pathlib import Path
from typing import Any

import click

from pipeline.cli.data import reading_options
from pipeline.cli.output import json_option, show
from pipeline.data.reading.model import Reading

MODEL_HELP = "MODEL is a run's folder or recipe, one of its checkpoints, a Hugging Face folder, or a hub name."


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.option("--out", required=True, type=Path, help="A new or empty folder or, for gguf, a file.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["hf", "gguf"]),
    help="A folder for transformers, or one file for llama.cpp and Ollama.  [default: gguf for a .gguf, else hf]",
)
@click.option("--dtype", type=click.Choice(["f32", "bf16", "f16", "q8_0"]), help="[default: what it was trained in]")
@json_option
def export(model: str, out: Path, form: str | None, dtype: str | None, as_json: bool) -> None:
    """Write a model for transformers, llama.cpp or Ollama."""
    from pipeline.formats.locate import open_model

    stored, written = open_model(model), {"out": str(out)}
    if (form or out.suffix.removeprefix(".")) == "gguf":
        from pipeline.formats import gguf_file

        written = gguf_file.export(stored, out, dtype)
    else:
        from pipeline.formats import huggingface

        huggingface.export(stored, out, dtype)
    show(written | {"dtype": dtype or stored.dtype}, as_json)


@click.command("eval", epilog=MODEL_HELP)
@click.argument("model")
@click.option("--text", "texts", multiple=True, metavar="INPUT", help="[default: the run's held-out text]")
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
def evaluate(model: str, tasks: tuple[str, ...], every_checkpoint: bool, as_json: bool, **settings: Any) -> None:
    """Measure loss and bits per byte on text, or accuracy on tasks."""
    from pipeline.evaluate import command

    names = tuple(name for given in tasks for name in ([given] if Path(given).is_file() else given.split(",")) if name)
    result = command.evaluate(model, command.Exam(tasks=names, **settings), every_checkpoint)
    show(result if as_json else with_tasks_spread(result), as_json)


def with_tasks_spread(result: dict[str, Any]) -> dict[str, Any]:
    """For a table."""
    if "checkpoints" in result:
        return {"checkpoints": list(map(with_tasks_spread, result["checkpoints"]))}
    tasks = result.pop("tasks", {})
    return result | {f"{task} {name}": tasks[task][name] for task in tasks for name in tasks[task]}


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.option("--prompt", help="Text to continue.  [default: start a new document]")
@click.option("--prompts", "prompts_file", metavar="INPUT", help="Continue each line of a text file, or each record.")
@click.option("--batch-size", type=click.IntRange(1), default=32, show_default=True, help="Prompts at a time.")
@click.option("--max-tokens", type=click.IntRange(0), default=200, show_default=True, help="Most tokens to add.")
@click.option("--temperature", type=click.FloatRange(0), default=0.8, show_default=True, help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(1), help="Sample among this many likeliest tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Sample among the likeliest tokens that make up this probability.",
)
@click.option("--seed", type=click.IntRange(0, 2**63), help="Makes sampling repeatable.")
@reading_options
@json_option
def generate(
    model: str,
    prompt: str | None,
    prompts_file: str | None,
    batch_size: int,
    reading: Reading,
    as_json: bool,
    **settings: Any,
) -> None:
    """Continue a prompt, or a file of them. With --json, `text` and `ids` are the new part only."""
    if prompt is not None and prompts_file:
        raise click.UsageError("Give --prompt or --prompts, not both.")

    from pipeline.data.reading.reader import read_texts
    from pipeline.evaluate.generate import Sampling, Writer
    from pipeline.formats.locate import open_model

    by_line = reading._replace(split=reading.split or "line")
    prompts = read_texts(prompts_file, by_line) if prompts_file else [prompt or ""]
    writer, sampling = Writer(open_model(model)), Sampling(**settings)
    results = zip(prompts, writer.write_all(prompts, sampling, batch_size), strict=True)
    if as_json:
        rows = [({"prompt": given} if prompts_file else {}) | new._asdict() for given, new in results]
        show({"generations": rows} if prompts_file else rows[0], as_json)
    elif prompts_file:
        for given, new in results:
            click.echo(f"{given}{new.text}\n")
    else:
        for text in chain(prompts, writer.stream(prompts[0], sampling), "\n"):
            click.echo(text, nl=False)


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", type=Path, help="[default: report.html in the run or, for several, here]")
@click.option("--prompt", "prompts", multiple=True, help="For the samples.  [default: the recipe's `sample`]")
@json_option
def report(runs: tuple[str, ...], out: Path | None, prompts: tuple[str, ...], as_json: bool) -> None:
    """Write one HTML page of plots, scores and samples, with runs side by side."""
    from pipeline.report.page import write_report

    show({"out": str(write_report(runs, out, prompts))}, as_json)


@click.command()
@click.argument("arguments", metavar="THING [KEY=VALUE]...", nargs=-1, required=True)
@click.option("--text", "texts", multiple=True, metavar="INPUT", help="Compare one or more tokenizers on this text.")
@click.option("--dump", is_flag=True, help="Print each document of the shards as a JSON line with `text` and `ids`.")
@click.option("--verify", is_flag=True, help="Read all of the shards, and compare their checksums.")
@reading_options
@json_option
def inspect(
    arguments: tuple[str, ...], reading: Reading, texts: tuple[str, ...], dump: bool, verify: bool, as_json: bool
) -> None:
    """Describe shards, a tokenizer, a model or a recipe."""
    from pipeline import inspection

    if dump:
        for document in inspection.dump(Path(arguments[0])):
            click.echo(json.dumps(document))
    else:
        show(inspection.inspect(arguments, texts, reading, verify), as_json)
