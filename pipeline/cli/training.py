"""Commands that take a recipe."""

import json
from typing import Any

import click
from click.shell_completion import CompletionItem

from pipeline.cli.data import match_option, part_option
from pipeline.cli.output import json_option, show
from pipeline.system.signals import resumable


def complete_recipe(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    """Shipped recipes and keys. Where none fits, the shell offers files."""
    from pipeline.recipe.load import shipped_recipes
    from pipeline.recipe.schema import all_keys

    words = [CompletionItem(name) for name in shipped_recipes() if not context.params.get("arguments")]
    words += [CompletionItem(f"{name}=", help=field.description) for name, field in all_keys().items()]
    return [word for word in words if word.value.startswith(typed)] or [CompletionItem(typed, type="file")]


recipe_arguments = click.argument(
    "arguments", metavar="[RECIPE] [KEY=VALUE]...", nargs=-1, shell_complete=complete_recipe
)


@click.command()
@recipe_arguments
@click.option(
    "--until",
    type=click.Choice(["clean", "tokenizer", "shard", "train", "export"]),
    default="export",
    help="The last stage to run.",
)
@part_option
@match_option
@json_option
@resumable()
def run(arguments: tuple[str, ...], until: str, part: tuple[int, int] | None, only_match: bool, as_json: bool) -> None:
    """Run every stage that is missing or out of date.

    RECIPE is a YAML file or the name of a shipped one, such as demo. KEY=VALUE sets a dotted key.
    Only `out` and `data.train` are needed. Run the same command again to resume.
    """
    from pipeline.data.work import Share
    from pipeline.run import command as stages

    if (part and until not in ("clean", "shard")) or (only_match and (part or until != "clean")):
        raise click.UsageError("--part goes with --until clean or shard, and --match with --until clean alone.")
    show(stages.run(arguments, until, Share(part), only_match), as_json)


@click.command()
@recipe_arguments
@click.option("--local_rank", hidden=True, expose_value=False)
@resumable()
def train(arguments: tuple[str, ...]) -> None:
    """Train, alone or as one rank under a launcher. Resumes by itself.

    \b
    torchrun --nproc-per-node 8 --no-python fromzero train RECIPE
    deepspeed --no_python "$(which fromzero)" train RECIPE
    srun fromzero train RECIPE
    """
    from pipeline.run.command import checked_inputs, recipe_of

    recipe = recipe_of(arguments)
    checked_inputs(recipe)

    from pipeline.train import job

    job.train(recipe)


@click.command()
@recipe_arguments
@click.option("--gpus", type=click.IntRange(1), help="How many.  [default: the recipe's, else those here, else 1]")
@click.option("--gpu", metavar="NAME", help="Which kind, such as A100, or cpu.  [default: the one here, else H100]")
@click.option("--gpu-memory", "gpu_gib", type=click.FloatRange(0.1), metavar="GIB", help="[default: that kind's]")
@click.option(
    "--mfu", type=click.FloatRange(0.001, 1), default=0.35, show_default=True, help="Share of the peak speed."
)
@json_option
def plan(arguments: tuple[str, ...], as_json: bool, **machine: Any) -> None:
    """Estimate tokens, hours, disk, and memory at each ZeRO stage. Trains nothing."""
    from pipeline.run.command import recipe_of

    recipe = recipe_of(arguments, complete=False)

    from pipeline.cluster.forecast import forecast

    show(forecast(recipe, **machine), as_json)


@click.command()
@recipe_arguments
@click.option("--dry-run", is_flag=True, help="Print the scripts, and change nothing.")
@json_option
def submit(arguments: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Queue the whole run on Slurm: the data stages, training and export."""
    from pipeline.run.command import recipe_of

    recipe = recipe_of(arguments)

    from pipeline.cluster import submit as submitting

    result = submitting.submit(recipe, dry_run)
    if dry_run and not as_json:
        click.echo("\n".join(result["scripts"].values()))
    else:
        show(result, as_json)


@click.command()
@click.option("--markdown", is_flag=True, help="Print a table of the keys instead.")
def schema(markdown: bool) -> None:
    """Print the JSON Schema of recipes, for an editor to complete and check them."""
    from pipeline.recipe import reference

    click.echo(reference.key_table() if markdown else json.dumps(reference.json_schema(), indent=1))
