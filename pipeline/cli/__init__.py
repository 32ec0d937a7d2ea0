"""The commands. Each parses, calls one function and prints, and imports its stage only when it runs."""

import errno
import sys
from typing import Any

import click

from pipeline.cli import data, model, training
from pipeline.errors import Failure, UserError

# Errors that come from a path which the user gave.
PATH_MISTAKES = {errno.EACCES, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EROFS, errno.ENAMETOOLONG}


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Failure as failure:
            message, exit_code = str(failure), failure.exit_code
        except BrokenPipeError:
            raise  # Click ends quietly, as `| head` expects.
        except OSError as error:
            is_mistake = error.errno in PATH_MISTAKES
            message = f"{error}. " + (
                "Check the path and its permissions." if is_mistake else "Mend that, and run this again."
            )
            exit_code = (UserError if is_mistake else Failure).exit_code
        click.echo(f"Error: {message}", err=True)
        sys.exit(exit_code)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fromzero")
# The deepspeed launcher may add this. The environment says the same.
@click.option("--local_rank", hidden=True, expose_value=False)
def main() -> None:
    """From your own text to a language model that transformers loads.

    \b
    Try it:       fromzero run demo
    A whole job:  fromzero run data.train=book.txt out=mine
    """


for command in (
    training.run,
    data.clean,
    data.tokenizer,
    data.shard,
    training.train,
    model.export,
    model.evaluate,
    model.generate,
    model.inspect,
):
    main.add_command(command)
