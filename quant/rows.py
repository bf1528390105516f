"""How a kernel finds a token's row."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

from pillion.quant.simd.kernel import Body, traced
from pillion.quant.simd.values import Value


class Rows(NamedTuple):
    """A value that one thread makes and uses up at once has a row per thread, not per token, and stays in cache."""

    base: int
    row_stride: int = 0
    thread_stride: int = 0


def row_address(rows: Rows, row: Any, thread: Any) -> Any:
    return rows.base + row * rows.row_stride + thread * rows.thread_stride


row_at = traced(row_address, int)
"""`row_address` for Numba code."""


def each_row(function: Callable[[Any, Value, Value], None]) -> Body:
    """The kernel that runs vector code of (arguments, row, thread) on each row of its range."""
    one_row = traced(function)

    def body(args: Any, start: int, stop: int, thread: int) -> None:
        for row in range(start, stop):
            one_row(args, row, thread)

    body.__annotations__["args"] = get_type_hints(function)["args"]
    return body
