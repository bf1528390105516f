"""The arithmetic of a matrix product, written once for every format, batch size and instruction set.

Each lane is a row and sums along it in order, and integer sums are exact before they become floats. So a result
has the same bits whether its weights come straight from the file or from an unpacked panel, beside any other tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from pillion.quant.definition import GROUP, CodedFormat, FloatFormat, Format
from pillion.quant.lanes import LaneBlock
from pillion.quant.operand import Operand
from pillion.quant.simd.functions import fma, zeros
from pillion.quant.simd.isa import TARGET
from pillion.quant.simd.values import F32, I8, I32, Cell, Integer, Value, constant, load_one


class Weights(Protocol):
    """One vector of rows, a run at a time. A run's fields are its words of codes, its scale and its minimum if it
    has one; or, in a float format, its values."""

    def __call__(self, run: Any, field: int) -> Value: ...


class Product:
    """Multiplies one step of columns: a block, or 32 values of a float format."""

    def __init__(self, weights: Format) -> None:
        self.format, self.isa = weights, TARGET.get()
        self.step_values = max(GROUP, weights.block_values)
        self.step_bytes = self.step_values // weights.block_values * weights.block_bytes
        self.runs, self.fields = 1, GROUP
        self.input_bytes = 4 * GROUP  # of a token's operand, for one step

    def stored(self, address: Value, row_bytes: Value | int) -> Weights:
        assert isinstance(self.format, FloatFormat)
        block, value = LaneBlock(address, row_bytes, self.step_bytes), self.format.value
        return lambda run, field: value(block, field)

    def accumulate(
        self,
        totals: Sequence[Sequence[Cell]],
        weights: Sequence[Weights],
        inputs: Sequence[Value],
        runs: Callable[[int, int], Iterable[Integer]],
    ) -> None:
        """Adds to `totals[token][vector]`. `runs` is `range` to unroll the step, or `loop` to keep the code small."""
        for run in runs(0, 1):
            for field in range(GROUP):
                vectors = [source(run, field) for source in weights]
                for address, cells in zip(inputs, totals, strict=True):
                    x = load_one(address + 4 * field)
                    for vector, total in zip(vectors, cells, strict=True):
                        total.value = fma(vector, x, total.value)


class CodedProduct(Product):
    format: CodedFormat

    def __init__(self, weights: CodedFormat) -> None:
        super().__init__(weights)
        self.operand = Operand.of(weights, self.isa)
        self.words = weights.run_values // 4
        self.runs, self.fields = self.step_values // weights.run_values, self.words + 1 + self.operand.minimums
        self.input_bytes = self.operand.row_bytes(self.step_values)

    def stored(self, address: Value, row_bytes: Value | int) -> Weights:
        block, weights = LaneBlock(address, row_bytes, self.step_bytes), self.format

        def decode(run: int, field: int) -> Value:
            if field < self.words:
                codes: Value = weights.codes(block, *divmod(run * self.words + field, 8))
                signed = self.isa.signed_codes(weights.largest_code)
                return (codes.view(I8) - weights.zero_point).view(I32) if signed else codes
            factor: Value = (weights.minimum if weights.minimum and field > self.words else weights.scale)(block, run)
            return factor.view(I32)

        return decode

    def accumulate(
        self,
        totals: Sequence[Sequence[Cell]],
        weights: Sequence[Weights],
        inputs: Sequence[Value],
        runs: Callable[[int, int], Iterable[Integer]],
    ) -> None:
        operand = self.operand
        for span in range(self.step_values // operand.span_values):
            starts = [address + span * operand.span_bytes for address in inputs]
            # Adding to minus zero changes nothing, so LLVM turns a span's first fused step into a multiplication.
            parts = [[Cell(zeros(self.isa.lanes) * -1.0) for _ in weights] for _ in inputs]
            for run in runs(span * operand.runs, (span + 1) * operand.runs):
                self._add_run(parts, weights, starts, run, run - span * operand.runs)
            for start, token_parts, token_totals in zip(starts, parts, totals, strict=True):
                scale = load_one(start + operand.scale_offset)
                for part, total in zip(token_parts, token_totals, strict=True):
                    total.value = fma(part.value, scale, total.value)

    def _add_run(
        self,
        parts: Sequence[Sequence[Cell]],
        weights: Sequence[Weights],
        spans: Sequence[Value],
        run: Integer,
        run_in_span: Integer,
    ) -> None:
        operand, lanes = self.operand, self.isa.lanes
        corrections = [span + operand.span_values + 4 * run_in_span for span in spans]
        sums = [
            [self.isa.dot_product(start, self.format.largest_code) for _ in weights]
            for start in (
                load_one(address, I32).spread(lanes) if operand.zero_point else constant(0, I32, lanes)
                for address in corrections
            )
        ]
        for word in range(self.words):
            codes = [source(run, word) for source in weights]
            for span, token_sums in zip(spans, sums, strict=True):
                x = load_one(span + operand.run_values * run_in_span + 4 * word, I32).spread(lanes)
                for vector, dot_product in zip(codes, token_sums, strict=True):
                    dot_product.add(vector, x)
        for number, source in enumerate(weights):
            scale = source(run, self.words).view(F32)
            for token_parts, token_sums in zip(parts, sums, strict=True):
                token_parts[number].value = fma(token_sums[number].total().to(F32), scale, token_parts[number].value)
        if operand.minimums:
            minimums = [source(run, self.words + 1).view(F32) for source in weights]
            for address, token_parts in zip(corrections, parts, strict=True):
                negated_sum = load_one(address)
                for minimum, part in zip(minimums, token_parts, strict=True):
                    part.value = fma(minimum, negated_sum, part.value)


def product(weights: Format) -> Product:
    return CodedProduct(weights) if isinstance(weights, CodedFormat) else Product(weights)
