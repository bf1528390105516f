"""Matrix products over weights as stored, for dense layers and experts alike.

A few tokens decode the weights in registers as they stream past. More tokens unpack a panel into the first-level
cache and sweep it with register tiles. The choice is made for each matrix, and each expert, in each step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from pillion.quant.formats import FORMATS
from pillion.quant.rows import Rows, row_at
from pillion.quant.simd.functions import zeros
from pillion.quant.simd.isa import TARGET, Isa
from pillion.quant.simd.kernel import Body, float_at, int32_at, int64_at, kernel, set_int64, traced
from pillion.quant.simd.values import (
    F32,
    I8,
    I32,
    I64,
    Cell,
    Integer,
    Value,
    cases,
    fence,
    load,
    load_one,
    loop,
    minimum,
    prefetch,
    select,
    store,
    when,
)
from pillion.quant.tiles import Product, Weights, product

PANEL_VECTORS = 2
PANEL_BYTES = 24 * 1024
STREAMED_TOKENS = 8
LEAD_BYTES = 8 * 1024  # with short rows, fetching one vector of them ahead would not cover the latency of memory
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
    return PANEL_BYTES + LINE + panel_rows(isa) * (-(-row_bytes // LINE) * LINE + 4 * (entries + 1))


def _place(places: Places, entry: Any) -> Value:
    row, part = (load_one(entry + offset, I32).to(I64) for offset in (0, 4))
    return row * places.row_stride + part * places.part_stride + places.base


def _fetching(
    weights: Weights, fields: int, cursor: Cell, advance: Integer, lines: int, ask: Callable[[Value], None] = prefetch
) -> Weights:
    """`weights`, asking for `lines` lines at a cursor in the course of each run."""

    def read(run: Integer, field: int) -> Value:
        for line in range(-(-field * lines // fields), -(-(field + 1) * lines // fields)):
            ask(cursor.value + line * LINE)
        if field == fields - 1:
            cursor.value += advance
        return weights(run, field)

    return read


def _streamed(multiply: Product) -> Any:
    lanes = multiply.isa.lanes
    run_bytes = -(-lanes * multiply.step_bytes // multiply.runs)
    cheap_to_decode = multiply.step_bytes > 3 * multiply.runs * multiply.fields
    idles = 2 if multiply.step_bytes == 4 * multiply.step_values else int(cheap_to_decode)  # F32 needs no decoding

    def stream(unit: Unit, steps: Any, count: Value, tokens: int) -> None:
        def ask(address: Value) -> None:
            # Requests that outrun memory are dropped, and each lost line is a stall later. So a line is asked for
            # again, into the first level, and requests are kept apart: LLVM would gather those of an unrolled step.
            for lead, level in ((LEAD_BYTES, multiply.isa.fetch_level), (0, 1)):
                prefetch(address + lead, level)
                fence()
            for _ in range(idles if tokens <= 2 else 0):
                multiply.isa.space_requests()

        inputs = [_place(unit.inputs, unit.entries + 8 * minimum(count - 1, token)) for token in range(tokens)]
        for vector in loop(0, PANEL_VECTORS):
            rows = vector * lanes * unit.row_bytes + unit.weights
            cursor = Cell(select(vector < PANEL_VECTORS - 1, rows + lanes * unit.row_bytes, unit.upcoming))
            totals = [[Cell(zeros(lanes))] for _ in inputs]
            for step in loop(0, steps):
                weights = multiply.stored(rows + step * multiply.step_bytes, unit.row_bytes)
                weights = _fetching(weights, multiply.fields, cursor, run_bytes, -(-run_bytes // LINE), ask)
                multiply.accumulate(totals, [weights], [each + step * multiply.input_bytes for each in inputs], range)
            for token, (total,) in enumerate(totals):
                store((vector + token * PANEL_VECTORS) * (4 * lanes) + unit.totals, total.value)

    def any_count(unit: Unit, steps: Value, tokens: Value) -> None:
        # An odd count repeats its last token, which halves the variants to compile.
        for variant in cases(select(tokens > 1, (tokens + 3) // 2, 1), STREAMED_TOKENS // 2 + 1):
            stream(unit, steps, tokens, max(1, 2 * variant - 2))

    return traced(any_count)


def _panelled(multiply: Product) -> tuple[int, Any, Any]:
    """How many steps a panel holds, the function that unpacks them, and the one that sweeps them with a tile."""
    lanes = multiply.isa.lanes
    field_bytes = 4 * lanes * PANEL_VECTORS
    run_bytes = multiply.fields * field_bytes
    step_bytes = multiply.runs * run_bytes
    stored_run_bytes = PANEL_VECTORS * lanes * multiply.step_bytes // multiply.runs
    lines = -(-stored_run_bytes // (2 * LINE))

    def unpack(unit: Unit, first: Value, steps: Value, upcoming: Value, advance: Value) -> Value:
        cursor = Cell(upcoming)
        for vector in loop(0, PANEL_VECTORS):
            for step in loop(0, steps):
                address = (first + step) * multiply.step_bytes + vector * lanes * unit.row_bytes + unit.weights
                weights = multiply.stored(address, unit.row_bytes)
                target = step * step_bytes + vector * (4 * lanes) + unit.panel
                weights = _fetching(
                    weights, multiply.fields, cursor, advance // PANEL_VECTORS, -(-lines // PANEL_VECTORS)
                )
                for run in range(multiply.runs):
                    for field in range(multiply.fields):
                        store(target + (run * run_bytes + field * field_bytes), weights(run, field))
        return cursor.value

    def unpacked(address: Value) -> Weights:
        return lambda run, field: load(address + run * run_bytes + field * field_bytes, I32, lanes)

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
            weights[0] = _fetching(weights[0], multiply.fields, cursor, advance, lines)
            multiply.accumulate(totals, weights, [each + step * multiply.input_bytes for each in inputs], loop)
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
    lanes, stream = isa.lanes, _streamed(multiply)
    panel_steps, unpack, tile = _panelled(multiply)

    @traced
    def fetch(address: Value, size: Value) -> None:
        for offset in loop(0, size, LINE):
            prefetch(address + offset, isa.fetch_level)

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
        expected = panel + PANEL_BYTES
        spare = expected + LINE
        totals = spare + height * (-(-matrix.row_bytes // LINE) * LINE)
        for number in range(start, stop):
            job, first_row = args.jobs.base + 4 + number // panels * 12, number % panels * height
            expert, entries, count = int32_at(job, 0), args.entries.base + 8 * int32_at(job, 1), int32_at(job, 2)
            rows = min(height, matrix.rows - first_row)
            weights = matrix.base + expert * matrix.expert_bytes + first_row * matrix.row_bytes
            upcoming = weights + rows * matrix.row_bytes
            if first_row + rows == matrix.rows:
                more = number + 1 < int32_at(args.jobs.base, 0) * panels
                upcoming = matrix.base + int32_at(job, 3) * matrix.expert_bytes if more else weights
            if weights != int64_at(expected, 0):  # a stream starts here, so nothing has been asked for yet
                fetch(weights, lanes * matrix.row_bytes + LEAD_BYTES)
            elif first_row == 0:
                fetch(weights, LEAD_BYTES)
            set_int64(expected, 0, upcoming)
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
