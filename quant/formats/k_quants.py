"""Blocks of 256 values whose runs have small integer scales under one float16."""

from pillion.quant.definition import Block, CodedFormat, Index, Real, Word
from pillion.quant.formats.fields import byte_fields, crumbs, half


# Q2_K: 16 bytes of scale and minimum nibbles, 64 of codes, the scales' unit, the minimums' unit.
def q2_codes(block: Block, group: Index, i: Index) -> Word:
    return crumbs(block, 16, group, i)


def q2_scale(block: Block, run: Index) -> Real:
    return half(block, 80) * block.real(block.byte(run) & 15)


def q2_minimum(block: Block, run: Index) -> Real:
    return half(block, 82) * block.real(block.byte(run) >> 4)


# Q3_K: 32 bytes of top bits, 64 of low bits, 12 of six-bit scales, the unit.
def q3_codes(block: Block, group: Index, i: Index) -> Word:
    return crumbs(block, 32, group, i) | (byte_fields(block.word(4 * i), group, 1) << 2)


def q3_scale(block: Block, run: Index) -> Real:
    low = byte_fields(block.word(96 + run // 4 % 2 * 4), run // 8 * 4, 4)
    four_scales = low | (byte_fields(block.word(104), run // 4 * 2, 2) << 4)
    return half(block, 108) * block.real(((four_scales >> (run % 4 * 8)) & 63) - 32)


# Q4_K: the scales' unit, the minimums' unit, 12 bytes of six-bit scales and minimums, 128 of codes.
# Q5_K has 32 bytes of top bits before the codes.
def six_bit_field(block: Block, run: Index, which: int) -> Real:
    """Runs 0 to 3 fill the low bits of a word; runs 4 to 7 take its top bits and a nibble of the third word."""
    own = block.word(4 + 4 * which)
    later = byte_fields(block.word(12), 4 * which, 4) | ((own >> 2) & 0x30303030)
    return block.real((block.select(run < 4, own, later) >> (run % 4 * 8)) & 63)


def q4_scale(block: Block, run: Index) -> Real:
    return half(block, 0) * six_bit_field(block, run, 0)


def q4_minimum(block: Block, run: Index) -> Real:
    return half(block, 2) * six_bit_field(block, run, 1)


def q4_codes(block: Block, group: Index, i: Index, offset: int = 16) -> Word:
    return byte_fields(block.word(offset + group // 2 * 32 + 4 * i), group % 2 * 4, 4)


def q5_codes(block: Block, group: Index, i: Index) -> Word:
    return q4_codes(block, group, i, 48) | (byte_fields(block.word(16 + 4 * i), group, 1) << 4)


# Q6_K: 128 bytes of low nibbles, 64 of top bits, 16 signed scales, the unit.
def q6_codes(block: Block, group: Index, i: Index) -> Word:
    low = byte_fields(block.word(group // 4 * 64 + group % 2 * 32 + 4 * i), group // 2 % 2 * 4, 4)
    return low | (crumbs(block, 128, group, i) << 4)


def q6_scale(block: Block, run: Index) -> Real:
    # A signed byte in the top of a word is 2^24 times its value.
    top_byte = (block.word(192 + run // 4 * 4) << (24 - run % 4 * 8)) & 0xFF000000
    return half(block, 208) * 2.0**-24 * block.real(top_byte)


FORMATS = (
    CodedFormat(
        "Q2_K", 256, 84, q2_codes, largest_code=3, zero_point=0, scale=q2_scale, minimum=q2_minimum, run_values=16
    ),
    CodedFormat("Q3_K", 256, 110, q3_codes, largest_code=7, zero_point=4, scale=q3_scale, run_values=16),
    CodedFormat("Q4_K", 256, 144, q4_codes, largest_code=15, zero_point=0, scale=q4_scale, minimum=q4_minimum),
    CodedFormat("Q5_K", 256, 176, q5_codes, largest_code=31, zero_point=0, scale=q4_scale, minimum=q4_minimum),
    CodedFormat("Q6_K", 256, 210, q6_codes, largest_code=63, zero_point=32, scale=q6_scale, run_values=16),
)
