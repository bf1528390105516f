"""Command-line options that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from pydantic import TypeAdapter

from perf.errors import BenchmarkError

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, a hub name or a safetensors folder.")]
Threads = Annotated[int | None, typer.Option("--threads", "-t", min=1, max=1024, help="Default: the physical cores.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Plot = Annotated[Path | None, typer.Option(metavar="PNG", help="Draw the result into this file.")]
LARGEST_NUMBER = 1 << 20


def numbers(text: str, option: str, least: int = 1, most: int = LARGEST_NUMBER) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and least <= int(word) <= most for word in words):
        raise BenchmarkError(f"{option} takes numbers from {least} to {most}, with commas between them, not {text!r}")
    return list(dict.fromkeys(map(int, words)))


def choices[Choice: str](text: str, option: str, known: Sequence[Choice]) -> list[Choice]:
    by_name = {choice.lower(): choice for choice in known}
    words = [word.strip().lower() for word in text.split(",")]
    if unknown := [word for word in words if word not in by_name]:
        raise BenchmarkError(f"{option} takes some of {','.join(known)}, not {unknown[0]!r}")
    return [by_name[word] for word in dict.fromkeys(words)]


def print_json(report: object) -> None:
    typer.echo(to_json(report))


def to_json(report: object) -> bytes:
    return TypeAdapter(type(report)).dump_json(report, indent=1)
