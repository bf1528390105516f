"""Blocks of 32 evenly spaced codes under one float16 scale, some with an offset."""

from pillion.quant.definition import Block, CodedFormat, Codes, Index, Real, Word
from pillion.quant.formats.fields import half, half_at, split_nibbles


def four_bits(offset: int) -> Codes:
    return lambda block, group, i: split_nibbles(block, offset, i)


def five_bits(offset: int) -> Codes:
    """A word with every value's top bit, then the nibbles."""

    def codes(block: Block, group: Index, i: Index) -> Word:
        top_bits = (block.word(offset) >> (4 * i)) & 15
        # The product holds copies of the four bits seven apart, which puts bit j at bit 4 of byte j.
        return split_nibbles(block, offset + 4, i) | ((top_bits * 0x02040810) & 0x10101010)

    return codes


def eight_bits(block: Block, group: Index, i: Index) -> Word:
    return block.word(2 + 4 * i) ^ 0x80808080


def negated_offset(block: Block, run: Index) -> Real:
    return half(block, 2) * -1.0


FORMATS = (
    CodedFormat("Q4_0", 32, 18, four_bits(2), largest_code=15, zero_point=8, scale=half_at(0)),
    CodedFormat("Q4_1", 32, 20, four_bits(4), largest_code=15, zero_point=0, scale=half_at(0), minimum=negated_offset),
    CodedFormat("Q5_0", 32, 22, five_bits(2), largest_code=31, zero_point=16, scale=half_at(0)),
    CodedFormat("Q5_1", 32, 24, five_bits(4), largest_code=31, zero_point=0, scale=half_at(0), minimum=negated_offset),
    CodedFormat("Q8_0", 32, 34, eight_bits, largest_code=255, zero_point=128, scale=half_at(0)),
)
