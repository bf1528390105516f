"""Weights stored as floating-point numbers."""

from pillion.quant.definition import Block, FloatFormat, Index, Real


def f32(block: Block, i: Index) -> Real:
    return block.from_bits(block.word(4 * i))


def f16(block: Block, i: Index) -> Real:
    return block.from_half(block.word(i // 2 * 4) >> (i % 2 * 16))


def bf16(block: Block, i: Index) -> Real:
    return block.from_bits((block.word(i // 2 * 4) >> (i % 2 * 16)) << 16)


FORMATS = (FloatFormat("F32", 1, 4, f32), FloatFormat("F16", 1, 2, f16), FloatFormat("BF16", 1, 2, bf16))
