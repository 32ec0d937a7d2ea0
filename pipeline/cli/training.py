"""Commands that take a recipe."""

import click

from pipeline.cli.output import json_option, show

recipe_arguments = click.argument("arguments", metavar="[RECIPE] [KEY=VALUE]...", nargs=-1)


@click.command()
@recipe_arguments
@click.option(
    "--until",
    type=click.Choice(["clean", "tokenizer", "shard", "train", "export"]),
    default="export",
    help="The last stage to run.",
)
@json_option
def run(arguments: tuple[str, ...], until: str, as_json: bool) -> None:
    """Run every stage that is missing or out of date.

    RECIPE is a YAML file or the name of a shipped one, such as demo. KEY=VALUE sets a dotted key.
    Only `out` and `data.train` are needed. Run the same command again to resume.
    """
    from pipeline import run as stages

    show(stages.run(arguments, until), as_json)


@click.command()
@recipe_arguments
@click.option("--local_rank", hidden=True, expose_value=False)
def train(arguments: tuple[str, ...]) -> None:
    """Train, alone or as one rank under a launcher. Resumes by itself.

    \b
    torchrun --nproc-per-node 8 --no-python fromzero train RECIPE
    deepspeed --no_python "$(which fromzero)" train RECIPE
    """
    from pipeline.recipe.load import load_recipe
    from pipeline.run import checked_inputs

    recipe = load_recipe(arguments)
    checked_inputs(recipe)

    from pipeline.train import job

    job.train(recipe)
