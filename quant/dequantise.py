"""Decodes chosen rows of a matrix, as an embedding needs."""

from typing import NamedTuple

from pillion.quant.definition import GROUP, CodedFormat, FloatFormat
from pillion.quant.formats import FORMATS
from pillion.quant.lanes import LaneBlock
from pillion.quant.rows import Rows, each_row, row_address
from pillion.quant.simd.kernel import Body, kernel
from pillion.quant.simd.values import F32, I8, I32, I64, Value, load_one, loop, store
from pillion.quant.tiles import product


class DequantiseArguments(NamedTuple):
    target: Rows
    table: int
    row_bytes: int
    indices: int  # an int32 for each row of the target


@kernel
def dequantise(format_name: str) -> Body:
    stored = FORMATS[format_name]
    steps = product(stored)

    def decode(source: Value, target: Value) -> None:
        # Every lane gets the same row. That wastes the others, on a sliver of a step's work.
        block = LaneBlock(source, 0, steps.step_bytes)
        if isinstance(stored, FloatFormat):
            for i in range(GROUP):
                store(target + 4 * i, stored.value(block, i)[0])
            return
        assert isinstance(stored, CodedFormat)
        for word in range(stored.block_values // 4):
            codes = stored.codes(block, *divmod(word, 8)).view(I8).pick(range(4)).to(I32, signed=False)
            run = 4 * word // stored.run_values
            scaled = (codes - stored.zero_point).to(F32) * stored.scale(block, run)[0]
            store(target + 16 * word, scaled - stored.minimum(block, run)[0] if stored.minimum else scaled)

    def decode_row(args: DequantiseArguments, row: Value, thread: Value) -> None:
        source = load_one(row * 4 + args.indices, I32).to(I64) * args.row_bytes + args.table
        target = row_address(args.target, row, thread)
        for step in loop(0, args.row_bytes // steps.step_bytes):
            decode(source + step * steps.step_bytes, target + step * (4 * steps.step_values))

    return each_row(decode_row)
