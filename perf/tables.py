"""Tables, for the terminal and for Markdown pages."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import rich.box
import rich.console
import rich.table

MISSING = "-"
UNBOUNDED_WIDTH = 1000


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def number(value: float | None) -> str:
    """Three significant digits, and every digit before the point."""
    if value is None:
        return MISSING
    decimals = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.0%}"


def show(tables: Iterable[Table]) -> None:
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = UNBOUNDED_WIDTH
    for table in tables:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for heading in table.header:
            grid.add_column(heading, overflow="fold")
        for row in table.rows:
            grid.add_row(*row)
        console.print(f"\n{table.title}", style="bold")
        console.print(grid)
        for note in table.notes:
            console.print(note, soft_wrap=True)


def markdown(tables: Iterable[Table]) -> str:
    blocks = []
    for table in tables:
        lines = [_markdown_row(row) for row in (table.header, ["---"] * len(table.header), *table.rows)]
        blocks += [f"### {table.title}", "\n".join(lines), *table.notes]
    return "\n\n".join(blocks)


def _markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
