"""The forms in which a token's activations meet the weights, where that is not float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from pillion.quant.definition import GROUP, CodedFormat, Format
from pillion.quant.rows import Rows, each_row, row_address
from pillion.quant.simd.functions import absolute, across, nearest
from pillion.quant.simd.isa import Isa
from pillion.quant.simd.kernel import Body, Kernel, kernel
from pillion.quant.simd.values import F32, I8, I16, I32, LANES, Value, load, loop, maximum, select, store


@dataclass(frozen=True)
class Operand:
    """For coded weights: a series of spans of 8-bit integers, each with its own scale. A span holds its bytes,
    then a correction for each run of values that share a weight scale, then its scale.

    With `minimums`, a correction is minus the run's sum, as a float for the weights' minimum to multiply.
    Otherwise it is that times `zero_point`, as the integer from which the run's dot product starts.
    """

    span_values: int
    run_values: int
    zero_point: int
    minimums: bool

    @staticmethod
    def of(weights: CodedFormat, isa: Isa) -> Operand:
        zero_point = 0 if isa.signed_codes(weights.largest_code) else weights.zero_point
        span_values = 256 if weights.block_values == 256 else GROUP
        return Operand(span_values, weights.run_values, zero_point, weights.minimum is not None)

    @property
    def runs(self) -> int:
        return self.span_values // self.run_values

    @property
    def scale_offset(self) -> int:
        return self.span_values + (4 * self.runs if self.zero_point or self.minimums else 0)

    @property
    def span_bytes(self) -> int:
        return self.scale_offset + 4

    def row_bytes(self, values: int) -> int:
        return values // self.span_values * self.span_bytes

    def kernel(self) -> Kernel:
        return quantise(self)


@dataclass(frozen=True)
class Bfloat16Operand:
    """For bfloat16 weights, on a processor that multiplies pairs of them at twice the rate of float32."""

    def row_bytes(self, values: int) -> int:
        return 2 * values

    def kernel(self) -> Kernel:
        return round_to_bfloat16()


def operand_for(weights: Format, isa: Isa) -> Operand | Bfloat16Operand | None:
    if isinstance(weights, CodedFormat):
        return Operand.of(weights, isa)
    return Bfloat16Operand() if weights.name == "BF16" and isa.pairs_bfloat16 else None


class OperandArguments(NamedTuple):
    target: Rows
    source: Rows
    values: int


@kernel
def quantise(operand: Operand) -> Body:
    def quantise_span(source: Value, target: Value) -> None:
        values = [load(source + 4 * first) for first in range(0, operand.span_values, LANES)]
        # Sizes order like their bits, and as integers a NaN is the largest, so it reaches the scale.
        largest = across(reduce(maximum, [absolute(each).view(I32) for each in values]), maximum).view(F32)
        factor = select(largest > 1e-30, 127.0 / largest, 0.0)
        codes = [nearest(each * factor) for each in values]
        for number, each in enumerate(codes):
            store(target + LANES * number, each.to(I8))
        if operand.zero_point or operand.minimums:
            step = operand.run_values // LANES
            sums = _sums([reduce(Value.__add__, codes[first : first + step]) for first in range(0, len(codes), step)])
            store(target + operand.span_values, (0 - sums).to(F32) if operand.minimums else sums * -operand.zero_point)
        store(target + operand.scale_offset, largest * (1 / 127))

    def quantise_row(args: OperandArguments, row: Value, thread: Value) -> None:
        source, target = row_address(args.source, row, thread), row_address(args.target, row, thread)
        for span in loop(0, args.values // operand.span_values):
            quantise_span(source + span * (4 * operand.span_values), target + span * operand.span_bytes)

    return each_row(quantise_row)


@kernel
def round_to_bfloat16() -> Body:
    def round_row(args: OperandArguments, row: Value, thread: Value) -> None:
        source, target = row_address(args.source, row, thread), row_address(args.target, row, thread)
        for first in loop(0, args.values, LANES):
            bits = load(source + 4 * first, I32)
            is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
            store(target + 2 * first, select(is_nan, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16))

    return each_row(round_row)


def _sums(vectors: Sequence[Value]) -> Value:
    """A vector of each vector's sum. Folding two at a time shares the shuffles between them."""
    width = LANES
    while width > 1:
        half = width // 2
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True)) if len(vectors) > 1 else [(vectors[0], None)]
        lanes = (vectors[0].lanes or 1) * min(2, len(vectors))
        low = [first + lane for first in range(0, lanes, width) for lane in range(half)]
        vectors = [a.pick(low, b) + a.pick([lane + half for lane in low], b) for a, b in pairs]
        width = half
    return vectors[0]
