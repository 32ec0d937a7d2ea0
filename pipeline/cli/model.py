"""Commands that take a trained model."""

import json
from pathlib import Path

import click

from pipeline.cli.data import out_option, reading_options
from pipeline.cli.output import json_option, show
from pipeline.data.reading.model import Reading

MODEL_HELP = "MODEL is a run's folder or recipe, one of its checkpoints, or an export."


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@out_option
@click.option(
    "--format",
    type=click.Choice(["hf"]),
    default="hf",
    expose_value=False,
    help="hf: a folder for transformers.",
)
@click.option("--dtype", type=click.Choice(["f32", "bf16", "f16"]), help="[default: what it was trained in]")
@json_option
def export(model: str, out: Path, dtype: str | None, as_json: bool) -> None:
    """Write a folder that stock transformers loads."""
    from pipeline.formats import huggingface
    from pipeline.formats.locate import open_model

    stored = open_model(model)
    huggingface.export(stored, out, dtype)
    show({"out": str(out), "dtype": dtype or stored.dtype}, as_json)


@click.command("eval", epilog=MODEL_HELP)
@click.argument("model")
@click.option(
    "--text",
    "texts",
    multiple=True,
    metavar="INPUT",
    help="Text to score.  [default: the run's held-out text]",
)
@reading_options
@json_option
def evaluate(model: str, texts: tuple[str, ...], reading: Reading, as_json: bool) -> None:
    """Measure loss, perplexity and bits per byte on text."""
    from pipeline.evaluate import text
    from pipeline.formats.locate import open_model

    show(text.evaluate(open_model(model), texts, reading), as_json)


@click.command(epilog=MODEL_HELP)
@click.argument("model")
@click.option("--prompt", default="", help="Text to continue.  [default: start a new document]")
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
@json_option
def generate(
    model: str,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float,
    seed: int | None,
    as_json: bool,
) -> None:
    """Continue a prompt. With --json, `text` and `ids` are the new part only."""
    from pipeline.evaluate.generate import Sampling, continue_text
    from pipeline.formats.locate import open_model

    new = continue_text(open_model(model), prompt, max_tokens, Sampling(temperature, top_k, top_p, seed))
    click.echo(json.dumps(new._asdict()) if as_json else prompt + new.text)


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
