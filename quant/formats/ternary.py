"""Blocks of 256 values that are -1, 0 or 1 times one float16."""

from pillion.quant.definition import Block, CodedFormat, Index, Word
from pillion.quant.formats.fields import crumbs, half_at


def tq1_codes(block: Block, group: Index, i: Index) -> Word:
    """A byte is a base-3 fraction. Runs of 32, 16 and 4 bytes give their first digits, then their second ones..."""
    word = 8 * group + i
    offset = block.select(word < 40, word % 8 * 4, block.select(word < 60, 32 + word % 4 * 4, 48))
    digit = block.select(word < 40, word // 8, block.select(word < 60, (word - 40) // 4, word % 4))
    power = block.select(digit < 4, (0x1B090301 >> (digit % 4 * 8)) & 255, 81)
    # Alternate bytes are multiplied apart, to leave room for the carries.
    even, odd = ((((block.word(offset) >> shift) & 0x00FF00FF) * power & 0x00FF00FF) * 3 for shift in (0, 8))
    return ((even >> 8) & 0x00030003) | (odd & 0x03000300)


def tq2_codes(block: Block, group: Index, i: Index) -> Word:
    return crumbs(block, 0, group, i)


FORMATS = (
    CodedFormat("TQ1_0", 256, 54, tq1_codes, largest_code=2, zero_point=1, scale=half_at(52)),
    CodedFormat("TQ2_0", 256, 66, tq2_codes, largest_code=3, zero_point=1, scale=half_at(64)),
)
