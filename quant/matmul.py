"""Matrix products over weights as stored, for dense layers and experts alike.

A few tokens decode the weights in registers as they stream past. More tokens unpack a panel into the first-level
cache and sweep it with register tiles. The choice is made for each matrix, and each expert, in each step.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pillion.quant.definition import CodedFormat
from pillion.quant.formats import FORMATS
from pillion.quant.rows import Rows, row_at
from pillion.quant.simd.functions import zeros
from pillion.quant.simd.isa import TARGET, Isa
from pillion.quant.simd.kernel import Body, float_at, int32_at, kernel, traced
from pillion.quant.simd.values import (
    F32,
    I8,
    I32,
    I64,
    Cell,
    Integer,
    Value,
    cases,
    load,
    load_one,
    loop,
    prefetch,
    select,
    store,
    when,
)
from pillion.quant.tiles import Product, Weights, product

PANEL_VECTORS = 2
PANEL_BYTES = 24 * 1024
STREAMED_TOKENS = 3
LINE = 64


class Places(NamedTuple):
    """Where the inputs or the results are: a token's row has a part for each of its experts."""

    base: int
    row_stride: int
    part_stride: int


class Matrix(NamedTuple):
    base: int
    rows: int
    row_bytes: int
    expert_bytes: int


class MatmulArguments(NamedTuple):
    """A unit of work is one panel of rows of one job."""

    outputs: Rows
    inputs: Rows
    jobs: Rows  # int32: their number, then (expert, first entry, entries) for each
    entries: Rows  # int32: (row of the batch, part of that row) for each
    expert_scales: Rows
    scratch: Rows
    matrix: Matrix
    input_part_bytes: int  # 0 if a token's experts share one input


class Unit(NamedTuple):
    weights: int
    upcoming: int  # the weights that this thread will probably need next
    row_bytes: int
    entries: int
    inputs: Places
    totals: int  # (entries, panel rows) floats
    panel: int


def panel_rows(isa: Isa) -> int:
    return PANEL_VECTORS * isa.lanes


def scratch_bytes(isa: Isa, row_bytes: int, entries: int) -> int:
    """For each thread: the panel, a copy of a last panel's rows, and the totals."""
    return PANEL_BYTES + panel_rows(isa) * (-(-row_bytes // LINE) * LINE + 4 * entries)


def _place(places: Places, entry: Any) -> Value:
    row, part = (load_one(entry + offset, I32).to(I64) for offset in (0, 4))
    return row * places.row_stride + part * places.part_stride + places.base


def _fetching(runs: Callable[[int, int], Any], cursor: Cell, advance: Integer, lines: int) -> Callable[[int, int], Any]:
    """`runs`, asking for the lines at a cursor in each. Spread out like this, the requests overlap the arithmetic."""

    def each_run(start: int, stop: int) -> Iterator[Integer]:
        for run in runs(start, stop):
            for line in range(lines):
                prefetch(cursor.value + line * LINE, 2)
            cursor.value += advance
            yield run

    return each_run


def _streamed(multiply: Product) -> Any:
    lanes = multiply.isa.lanes
    # One chain of float sums would wait on its own latency.
    vectors = 1 if isinstance(multiply.format, CodedFormat) else PANEL_VECTORS
    run_bytes = -(-vectors * lanes * multiply.step_bytes // multiply.runs)

    def stream(unit: Unit, steps: Any, tokens: int) -> None:
        inputs = [_place(unit.inputs, unit.entries + 8 * token) for token in range(tokens)]
        for first in loop(0, PANEL_VECTORS * lanes, vectors * lanes):
            rows = unit.weights + first * unit.row_bytes
            last = first.equals((PANEL_VECTORS - vectors) * lanes)
            cursor = Cell(select(last, unit.upcoming, rows + vectors * lanes * unit.row_bytes))
            runs = _fetching(range, cursor, run_bytes, -(-run_bytes // LINE))
            totals = [[Cell(zeros(lanes)) for _ in range(vectors)] for _ in inputs]
            for step in loop(0, steps):
                address = rows + step * multiply.step_bytes
                weights = [
                    multiply.stored(address + v * lanes * unit.row_bytes, unit.row_bytes) for v in range(vectors)
                ]
                multiply.accumulate(totals, weights, [each + step * multiply.input_bytes for each in inputs], runs)
            for token, cells in enumerate(totals):
                for vector, total in enumerate(cells):
                    store(unit.totals + 4 * (first + (token * PANEL_VECTORS + vector) * lanes), total.value)

    def any_count(unit: Unit, steps: Value, tokens: Value) -> None:
        for count in cases(tokens, STREAMED_TOKENS):
            stream(unit, steps, count)

    return traced(any_count)


def _panelled(multiply: Product) -> tuple[int, Any, Any]:
    """How many steps a panel holds, the function that unpacks them, and the one that sweeps them with a tile."""
    lanes = multiply.isa.lanes
    field_bytes = 4 * lanes * PANEL_VECTORS
    run_bytes = multiply.fields * field_bytes
    step_bytes = multiply.runs * run_bytes
    stored_run_bytes = PANEL_VECTORS * lanes * multiply.step_bytes // multiply.runs
    element = I32 if isinstance(multiply.format, CodedFormat) else F32
    lines = -(-stored_run_bytes // (2 * LINE))

    def unpack(unit: Unit, first: Value, steps: Value, upcoming: Value, advance: Value) -> Value:
        cursor = Cell(upcoming)
        for vector in loop(0, PANEL_VECTORS):
            for step in loop(0, steps):
                address = (first + step) * multiply.step_bytes + vector * lanes * unit.row_bytes + unit.weights
                weights = multiply.stored(address, unit.row_bytes)
                target = step * step_bytes + vector * (4 * lanes) + unit.panel
                for run in _fetching(range, cursor, advance // PANEL_VECTORS, -(-lines // PANEL_VECTORS))(
                    0, multiply.runs
                ):
                    for field in range(multiply.fields):
                        store(target + (run * run_bytes + field * field_bytes), weights(run, field))
        return cursor.value

    def unpacked(address: Value) -> Weights:
        return lambda run, field: load(address + run * run_bytes + field * field_bytes, element, lanes)

    def sweep(unit: Unit, first: Value, steps: Value, entry: Value, tokens: int, cursor: Cell, advance: Value) -> None:
        inputs = [
            _place(unit.inputs, (entry + token) * 8 + unit.entries) + first * multiply.input_bytes
            for token in range(tokens)
        ]
        places = [
            [(entry + token) * field_bytes + 4 * lanes * vector + unit.totals for vector in range(PANEL_VECTORS)]
            for token in range(tokens)
        ]
        totals = [[Cell(select(first > 0, load(at, F32, lanes), 0.0)) for at in row] for row in places]
        for step in loop(0, steps):
            weights = [unpacked(step * step_bytes + 4 * lanes * v + unit.panel) for v in range(PANEL_VECTORS)]
            runs = _fetching(loop, cursor, advance, lines)
            multiply.accumulate(totals, weights, [each + step * multiply.input_bytes for each in inputs], runs)
        for row, cells in zip(places, totals, strict=True):
            for at, total in zip(row, cells, strict=True):
                store(at, total.value)

    def tile(
        unit: Unit, first: Value, steps: Value, entry: Value, tokens: Value, upcoming: Value, advance: Value
    ) -> Value:
        cursor = Cell(upcoming)
        for count in cases(tokens, multiply.isa.tile_tokens):
            sweep(unit, first, steps, entry, count, cursor, advance)
        return cursor.value

    return PANEL_BYTES // step_bytes, traced(unpack, int), traced(tile, int)


@kernel
def matmul(format_name: str) -> Body:
    multiply, isa = product(FORMATS[format_name]), TARGET.get()
    height, tile_tokens, step_bytes, runs = panel_rows(isa), isa.tile_tokens, multiply.step_bytes, multiply.runs
    stream = _streamed(multiply)
    panel_steps, unpack, tile = _panelled(multiply)

    @traced
    def copy(target: Value, source: Value, size: Value) -> None:
        for offset in loop(0, size - 15, 16):
            store(target + offset, load(source + offset, I8, 16))
        store(target + size - 16, load(source + size - 16, I8, 16))

    @traced
    def deliver(unit: Unit, outputs: Places, start: Value, stop: Value, rows: Value, scale: Value) -> None:
        for entry in loop(start, stop):
            source, target = entry * (4 * height) + unit.totals, _place(outputs, entry * 8 + unit.entries)
            with when(rows.equals(height)):
                store(target, load(source, F32, height) * scale)
            with when(rows < height):
                for offset in loop(0, 4 * rows, 4):
                    store(target + offset, load_one(source + offset) * scale)

    def body(args: MatmulArguments, start: int, stop: int, thread: int) -> None:
        matrix, panel = args.matrix, row_at(args.scratch, 0, thread)
        panels, steps = -(-matrix.rows // height), matrix.row_bytes // step_bytes
        inputs = Places(args.inputs.base, args.inputs.row_stride, args.input_part_bytes)
        spare = panel + PANEL_BYTES
        totals = spare + height * (-(-matrix.row_bytes // LINE) * LINE)
        for number in range(start, stop):
            job, first_row = args.jobs.base + 4 + number // panels * 12, number % panels * height
            expert, entries, count = int32_at(job, 0), args.entries.base + 8 * int32_at(job, 1), int32_at(job, 2)
            rows = min(height, matrix.rows - first_row)
            weights = matrix.base + expert * matrix.expert_bytes + first_row * matrix.row_bytes
            upcoming = weights + rows * matrix.row_bytes
            if first_row + rows == matrix.rows and number + 1 < stop:
                upcoming = matrix.base + int32_at(job, 3) * matrix.expert_bytes
            if rows < height:  # the lanes past the last row must not read past the file
                copy(spare, weights, rows * matrix.row_bytes)
                weights = spare
            unit = Unit(weights, upcoming, matrix.row_bytes, entries, inputs, totals, panel)
            outputs = Places(args.outputs.base + 4 * first_row, args.outputs.row_stride, 4 * matrix.rows)
            scale = float_at(args.expert_scales.base, expert)
            if count <= STREAMED_TOKENS:
                stream(unit, steps, count)
                deliver(unit, outputs, 0, count, rows, scale)
                continue
            tiles = -(-count // tile_tokens)
            advance = -(-height * step_bytes // (runs * (tiles + 1)))
            for first in range(0, steps, panel_steps):
                length = min(panel_steps, steps - first)
                upcoming = unpack(unit, first, length, upcoming, advance)
                entry = 0
                for left in range(tiles, 0, -1):
                    tokens = tile_tokens if left > 2 else (count - entry) // left
                    upcoming = tile(unit, first, length, entry, tokens, upcoming, advance)
                    if first + length == steps:
                        deliver(unit, outputs, entry, entry + tokens, rows, scale)
                    entry += tokens

    return body
