"""The commands that read a model's file and do not run it."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

import click

from pillion import engine
from pillion.api.cli.loading import with_progress
from pillion.api.cli.options import CACHE_TYPE, JSON
from pillion.api.cli.terminal import harmless, read_input, show, show_json, show_tables
from pillion.engine import format_size

if TYPE_CHECKING:
    from pillion.engine import ModelSummary


@click.command(params=[CACHE_TYPE, JSON])
@click.argument("model")
def inspect(model: str, cache_type: Literal["f16", "q8_0"], as_json: bool) -> None:
    """Show a model's tensor types and what one token costs."""
    summary = with_progress(lambda progress: engine.inspect_model(model, cache_type=cache_type, progress=progress))
    if as_json:
        show_json(asdict(summary))
    else:
        _print_summary(summary)


@click.command()
@click.argument("model")
@click.option("--no-bos", is_flag=True, help="Add no beginning-of-text token.")
@click.option("--no-special", is_flag=True, help="Treat the spellings of special tokens as text.")
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it does anyway.")
def tokenize(model: str, no_bos: bool, no_special: bool) -> None:
    """Print the token ids of standard input as a JSON list."""
    text = read_input(newline="")
    tokens = with_progress(
        lambda progress: engine.tokenize(model, text, bos=not no_bos, special=not no_special, progress=progress)
    )
    show(json.dumps(tokens) + "\n")


def _print_summary(summary: ModelSummary) -> None:
    from rich.table import Column, Table

    facts = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    facts.add_row("Model", harmless(summary.name))
    facts.add_row("File", harmless(f"{summary.path} ({format_size(summary.file_bytes)})"))
    facts.add_row("Architecture", harmless(summary.architecture))
    facts.add_row("Parameters", f"{summary.parameters:,}")
    facts.add_row("Vocabulary", f"{summary.vocabulary_size:,} tokens")
    facts.add_row("Trained context", f"{summary.trained_context:,} tokens")
    facts.add_row("Weights read per token", format_size(summary.weight_bytes_per_token))
    facts.add_row("State per token", format_size(summary.state_bytes_per_token))
    if summary.window_state_bytes:
        facts.add_row("Window state per request", format_size(summary.window_state_bytes))
    if summary.recurrent_state_bytes:
        facts.add_row("Recurrent state per request", format_size(summary.recurrent_state_bytes))

    roles = Table("Tensor role", "Types (tensors)", Column("Size", justify="right"), box=None, pad_edge=False)
    for role in summary.roles:
        types = ", ".join(f"{name} ({count})" for name, count in role.types.items())
        roles.add_row(harmless(role.role), types, format_size(role.bytes))
    show_tables(facts, roles)
