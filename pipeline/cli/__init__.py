"""The commands. Each parses, calls one function and prints, and imports its stage only when it runs."""

import atexit
import gc
import os
import sys
from typing import Any

import click

from pipeline.cli import data, model, training, writing
from pipeline.errors import Failure, Signalled, Stopped, as_failure


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly, as `| head` expects.
        except (Failure, OSError, Signalled) as error:
            failure = as_failure(error)
        assert failure
        click.echo(str(failure) if isinstance(failure, Stopped) else f"Error: {failure}", err=True)
        sys.exit(failure.exit_code)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fromzero")
# The deepspeed launcher may add this. The environment says the same.
@click.option("--local_rank", hidden=True, expose_value=False)
def main() -> None:
    """From your own text to a language model that transformers and llama.cpp load.

    \b
    Try it:       fromzero run demo
    A whole job:  fromzero run data.train=book.txt out=mine
    """
    # PyTorch's C++ warns with a page of stack frames whenever a peer has gone, which we report ourselves.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Importing torch makes a million lasting objects. Searching them for garbage, then and at exit, takes seconds.
    gc.set_threshold(200_000)
    # Triton, though, would list all that was left of it as leaks.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


for command in (
    training.run,
    data.clean,
    data.tokenizer,
    data.shard,
    training.train,
    training.plan,
    training.submit,
    model.export,
    model.evaluate,
    writing.generate,
    writing.predict,
    model.report,
    model.inspect,
    training.schema,
):
    main.add_command(command)
