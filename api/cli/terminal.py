"""Standard input, output and error. Text from a model or its file is shown, and never acts on the terminal."""

import io
import json
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pillion.engine import RequestError

if TYPE_CHECKING:
    from rich.table import Table

MAX_INPUT_CHARACTERS = 16 << 20
QUIET_WAIT_SECONDS = 2.0

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_CONTROLS[ord("\r")] = ""


def harmless(text: str) -> str:
    """Spells out control characters, with which text could move the cursor, retitle the window or set the clipboard."""
    return text.translate(_CONTROLS)


def prepare_streams() -> None:
    """Output is UTF-8 whatever the locale says, as on Windows it says otherwise for a pipe."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # the process was started with it closed, or by pythonw
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def show(text: str) -> None:
    if text:
        sys.stdout.write(harmless(text))
        sys.stdout.flush()


def show_json(value: object) -> None:
    show(json.dumps(value, indent=2) + "\n")


def show_tables(first: Table, *others: Table) -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    console.print(first)
    for table in others:
        console.print("", table)


def show_aside(text: str) -> None:
    """For what accompanies an answer, such as reasoning and statistics."""
    if text:
        click.secho(harmless(text), err=True, nl=False, dim=True)


def note(line: str) -> None:
    print(harmless(line), file=sys.stderr, flush=True)


def read_input(newline: str | None) -> str:
    """All of standard input. `newline` is that of `open`."""
    reminder = threading.Timer(QUIET_WAIT_SECONDS, note, ["Waiting for standard input to end..."])
    reminder.start()
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", newline=newline, closefd=False) as stream:
            text = stream.read(MAX_INPUT_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise RequestError("standard input is not UTF-8 text") from None
    finally:
        reminder.cancel()
    if len(text) > MAX_INPUT_CHARACTERS:
        raise RequestError(f"standard input is longer than {MAX_INPUT_CHARACTERS:,} characters")
    return text


def as_typed(text: str) -> str:
    """An argument such as "$(cat file)" brings along the byte-order mark and line ends that the file was saved with."""
    try:
        text = text.encode(errors="surrogateescape").decode("utf-8-sig")
    except UnicodeError:
        raise RequestError(f"the argument {text!r:.40} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").removesuffix("\r")
