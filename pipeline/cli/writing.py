"""Commands that put a model to work on new text."""

from itertools import chain
from typing import Any

import click

from models.traits import USUAL_BEAMS
from pipeline.cli.data import NAME, reading_options
from pipeline.cli.model import MODEL_HELP, beams_option
from pipeline.cli.output import json_option, show
from pipeline.data.reading.model import Reading

USUAL_TEMPERATURE = 0.8


@click.command(epilog=MODEL_HELP)
@click.argument("model", type=NAME)
@click.option("--prompt", help="Text to continue, or to translate.  [default: start a new document]")
@click.option(
    "--prompts", "prompts_file", metavar="INPUT", type=NAME, help="Take each line of a text file, or each record."
)
@click.option("--batch-size", type=click.IntRange(1), default=32, show_default=True, help="Prompts at a time.")
@click.option(
    "--max-tokens", type=click.IntRange(0), help="Most tokens to add.  [default: 200, or a translator's context]"
)
@click.option("--temperature", type=click.FloatRange(0), help=f"0 is greedy.  [default: {USUAL_TEMPERATURE}]")
@click.option("--top-k", type=click.IntRange(1), help="Sample among this many likeliest tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    help="Sample among the likeliest tokens that make up this probability.",
)
@click.option("--seed", type=click.IntRange(0, 2**63), help="Makes sampling repeatable.")
@beams_option
@reading_options
@json_option
def generate(
    model: str,
    prompt: str | None,
    prompts_file: str | None,
    batch_size: int,
    reading: Reading,
    as_json: bool,
    **given: Any,
) -> None:
    """Continue or translate a prompt, or a file of them. With --json, `text` and `ids` are the new part only."""
    given = {name: value for name, value in given.items() if value is not None}
    is_sampled = any(given.get(name) for name in ("temperature", "top_k", "top_p"))
    if prompt is not None and prompts_file:
        raise click.UsageError("Give --prompt or --prompts, not both.")
    if is_sampled and given.get("beams", 1) > 1:
        raise click.UsageError("Beam search does not sample. Give --beams, or --temperature, --top-k and --top-p.")

    from pipeline.data.reading.reader import read_texts
    from pipeline.evaluate.generate import Sampling, Writer
    from pipeline.evaluate.translate import Translator
    from pipeline.formats.locate import open_model

    stored = open_model(model)
    stored.require("generate", "next_token", "pairs")
    usual: dict[str, Any] = {"temperature": USUAL_TEMPERATURE}
    if translates := stored.config.objective == "pairs":
        if not (prompt or prompts_file):
            raise click.UsageError("An encoder-decoder needs a source. Give --prompt or --prompts.")
        usual["max_tokens"] = stored.config.context
        usual |= {} if is_sampled or "temperature" in given else {"temperature": 0, "beams": USUAL_BEAMS}
    elif given.get("beams", 1) > 1:
        stored.require("--beams", "pairs")
    by_line = reading._replace(split=reading.split or "line")
    prompts = read_texts(prompts_file, by_line, blank_lines=translates) if prompts_file else [prompt or ""]
    writer, sampling = Translator(stored) if translates else Writer(stored), Sampling(**usual | given)
    results = zip(prompts, writer.write_all(prompts, sampling, batch_size), strict=True)
    if as_json:
        rows = [({"prompt": old} if prompts_file else {}) | new._asdict() for old, new in results]
        show({"generations": rows} if prompts_file else rows[0], as_json)
    elif isinstance(writer, Writer) and not prompts_file:
        for text in chain(prompts, writer.stream(prompts[0], sampling), "\n"):
            click.echo(text, nl=False)
    else:
        for old, new in results:
            # Translations are as aligned as their sources.
            click.echo((on_one_line(new.text) if prompts_file else new.text) if translates else f"{old}{new.text}\n")


def on_one_line(text: str) -> str:
    return " ".join(text.splitlines())


@click.command(epilog=MODEL_HELP)
@click.argument("model", type=NAME)
@click.argument("given", metavar="INPUT", type=NAME)
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="How many labels or words to give.")
@reading_options
@json_option
def predict(model: str, given: str, top: int, reading: Reading, as_json: bool) -> None:
    """Label text with a classifier, or fill each [MASK] with an encoder's likeliest words.

    INPUT has a text on each line or in each record. It may also be a phrase, in quotes.
    """
    from pipeline.evaluate.predict import in_brief, predictions
    from pipeline.formats.locate import open_model

    results = predictions(open_model(model), given, reading, top)
    if as_json:
        show({"predictions": list(results)}, as_json)
    for result in results:
        click.echo(f"{in_brief(result)}\t{on_one_line(result['text'])}")
