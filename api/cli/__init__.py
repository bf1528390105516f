"""The `pillion` command. Each subcommand imports what it needs when it runs, so that all of them start quickly."""

import gc
import os
import sys
from typing import Annotated

import typer

from pillion.api.cli import reports, run, serve
from pillion.api.cli.groups import expand_groups
from pillion.api.cli.terminal import note, prepare_streams
from pillion.engine import PillionError

INTERRUPTED = 130

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (run.run, serve.serve, reports.inspect, reports.tokenize):
    app.command(context_settings={"auto_envvar_prefix": "PILLION"})(expand_groups(command))


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def pillion(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Run GGUF language models on this machine."""
    if version:
        from importlib import metadata

        print(f"pillion {metadata.version('pillion')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    prepare_streams()
    # Start-up makes many objects and little garbage; `load_engine` turns collection back on.
    gc.disable()
    try:
        # Expanding wildcards, as typer does on Windows, would replace a prompt such as "*" by file names.
        status = app(prog_name="pillion", standalone_mode=False, windows_expand_args=False)
    except typer.TyperException as error:
        status = _fail(error.format_message(), error.exit_code)
    except (PillionError, OSError) as error:
        status = _fail(str(error), 1)
    if status == INTERRUPTED:
        os._exit(status)  # a download's threads would keep the process waiting
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    note(f"pillion: {' '.join(message.splitlines())}")
    return status
