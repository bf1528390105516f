"""Operators that turn one token's row into another. Rows are padded, so a last vector may run past the width."""

import math
import operator
from typing import NamedTuple

from pillion.quant.rows import Rows, each_row, row_address
from pillion.quant.simd import functions
from pillion.quant.simd.functions import across, fma, polynomial, square_root, zeros
from pillion.quant.simd.kernel import Body, kernel
from pillion.quant.simd.values import F32, I32, I64, LANES, VECTOR_BYTES, Cell, Value, load, load_one, loop, store


class MapArguments(NamedTuple):
    target: Rows
    source: Rows
    width: int


@kernel
def activation(name: str) -> Body:
    def apply(args: MapArguments, row: Value, thread: Value) -> None:
        source, target = row_address(args.source, row, thread), row_address(args.target, row, thread)
        for offset in loop(0, 4 * args.width, VECTOR_BYTES):
            store(target + offset, getattr(functions, name)(load(source + offset)))

    return each_row(apply)


class PairArguments(NamedTuple):
    target: Rows
    source: Rows
    other: Rows
    width: int


@kernel
def arithmetic(name: str, other_is_scalar: bool) -> Body:
    def apply(args: PairArguments, row: Value, thread: Value) -> None:
        target, source, other = (row_address(rows, row, thread) for rows in args[:3])
        for offset in loop(0, 4 * args.width, VECTOR_BYTES):
            second = load_one(other) if other_is_scalar else load(other + offset)
            store(target + offset, getattr(operator, name)(load(source + offset), second))

    return each_row(apply)


class ColumnsArguments(NamedTuple):
    target: Rows
    source: Rows
    start: int
    size: int
    runs: int
    stride: int


@kernel
def columns() -> Body:
    def apply(args: ColumnsArguments, row: Value, thread: Value) -> None:
        whole = args.size // LANES * VECTOR_BYTES
        for run in loop(0, args.runs):
            source = row_address(args.source, row, thread) + 4 * (run * args.stride + args.start)
            target = row_address(args.target, row, thread) + 4 * run * args.size
            for offset in loop(0, whole, VECTOR_BYTES):
                store(target + offset, load(source + offset))
            for offset in loop(whole, 4 * args.size, 4):
                store(target + offset, load_one(source + offset))

    return each_row(apply)


class NormArguments(NamedTuple):
    target: Rows
    source: Rows
    weight: Rows
    width: int
    size: int
    inverse_size: float
    epsilon: float


@kernel
def norm() -> Body:
    def apply(args: NormArguments, row: Value, thread: Value) -> None:
        for first in loop(0, 4 * args.width, 4 * args.size):
            target, source = (row_address(rows, row, thread) + first for rows in args[:2])
            squares = Cell(zeros())
            for offset in loop(0, 4 * args.size, VECTOR_BYTES):
                x = load(source + offset)
                squares.value += x * x
            factor = 1.0 / square_root(across(squares.value) * args.inverse_size + args.epsilon)
            for offset in loop(0, 4 * args.size, VECTOR_BYTES):
                store(target + offset, load(source + offset) * factor * load(offset + args.weight.base))

    return each_row(apply)


class AnglesArguments(NamedTuple):
    """For each rotated dimension, the target row gets a cosine, and after all those a sine."""

    target: Rows
    turns: Rows  # per position, in units of 2^-64, so that whole turns fall off the top of a product
    positions: int
    dimensions: int  # padded to whole vectors
    magnitude: float


@kernel
def angles() -> Body:
    def apply(args: AnglesArguments, row: Value, thread: Value) -> None:
        target, position = row_address(args.target, row, thread), load_one(row * 4 + args.positions, I32).to(I64)
        for first in loop(0, args.dimensions, LANES):
            phase = (load(first * 8 + args.turns.base, I64) * position >> 32).to(I32)
            half = phase.to(F32) * (math.pi / 2**32)
            sine = half * polynomial(half * half, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
            cosine = polynomial(half * half, [(-1) ** n / math.factorial(2 * n) for n in range(7)])
            store(target + 4 * first, fma(sine * -2.0, sine, 1.0) * args.magnitude)
            store(target + 4 * (first + args.dimensions), sine * cosine * 2.0 * args.magnitude)

    return each_row(apply)


@kernel
def rotary(head_size: int, pairs: int, adjacent: bool) -> Body:
    """`other` holds the angles, negated for the first of each pair, so both turn by x cos + partner sin."""
    lanes = math.gcd(LANES, 2 * pairs if adjacent else pairs)
    sines = -(-2 * pairs // LANES) * VECTOR_BYTES

    def apply(args: PairArguments, row: Value, thread: Value) -> None:
        target, source, table = (row_address(rows, row, thread) for rows in args[:3])
        for head in loop(0, 4 * args.width, 4 * head_size):
            for first in range(0, head_size, lanes):
                x = load(source + head + 4 * first, F32, lanes)
                if first < 2 * pairs:
                    if adjacent:
                        partner = x.pick(lane ^ 1 for lane in range(lanes))
                    else:
                        partner = load(source + head + 4 * ((first + pairs) % (2 * pairs)), F32, lanes)
                    cosine, sine = (load(table + offset + 4 * first, F32, lanes) for offset in (0, sines))
                    x = fma(x, cosine, partner * sine)
                store(target + head + 4 * first, x)

    return each_row(apply)
