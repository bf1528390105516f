"""Blocks of 256 values stored as indices of grid points, each point giving four or eight values at once.

An octet is eight consecutive values, so word i of a group is half `i % 2` of octet `4 * group + i // 2`.
"""

from collections.abc import Callable

from pillion.quant.definition import Block, CodedFormat, Codes, Index, Real, Scale, Word
from pillion.quant.formats.code_books import grid, signed_levels
from pillion.quant.formats.fields import EACH_BYTE, byte_fields, half, packed_field

IQ2_ZERO, IQ3_XXS_ZERO, IQ3_S_ZERO = 43, 62, 15


def octet_levels(block: Block, book: str, indices: Callable[[Index], Word], group: Index, i: Index) -> Word:
    point = block.look_up(grid(book), indices, 4 * group + i // 2)
    return byte_fields(point | (point << 14), i % 2 * 4, 2)


def quartet_levels(block: Block, book: str, indices: Callable[[Index], Word], group: Index, i: Index) -> Word:
    point = block.look_up(grid(book), indices, 8 * group + i)
    return byte_fields(point | (point << 12), 0, 3)


def spread_signs(bits: Word) -> Word:
    """Moves seven sign bits to the bytes of their values: bits 0 to 3 to bit 0 of each, 4 to 6 to bit 4."""
    return ((bits & 127) * 0x00204081) & 0x01111111


def stored_signs(byte: Word) -> Word:
    return spread_signs(byte) | ((byte & 128) << 21)


def even_signs(bits: Word) -> Word:
    """The eighth sign makes the number of negative values even. The product's top nibble counts the other seven."""
    signs = spread_signs(bits)
    return signs | ((signs * 0x11111111) & 0x10000000)


def with_signs(block: Block, book: str, zero_point: int, numbers: Word, signs: Word, i: Index) -> Word:
    return block.translate(signed_levels(book, zero_point), numbers | (byte_fields(signs, i % 2 * 4, 1) << 3))


def odd_multiple(block: Block, unit: Real, number: Word) -> Real:
    return unit * block.real((number << 1) | 1)


# IQ2_XXS: the unit, then for each group four indices and a word of 4 x 7 signs and a scale.
def iq2_xxs_codes(block: Block, group: Index, i: Index) -> Word:
    numbers = octet_levels(block, "IQ2_XXS", lambda n: (block.word(2 + n // 4 * 8) >> (n % 4 * 8)) & 255, group, i)
    return with_signs(block, "IQ2_XXS", IQ2_ZERO, numbers, even_signs(block.word(6 + 8 * group) >> (i // 2 * 7)), i)


def iq2_xxs_scale(block: Block, run: Index) -> Real:
    return odd_multiple(block, half(block, 0) * 0.125, block.word(6 + 8 * run) >> 28)


# IQ2_XS: the unit, a 9-bit index and 7 signs for each octet, 8 bytes of scales.
def iq2_xs_codes(block: Block, group: Index, i: Index) -> Word:
    numbers = octet_levels(block, "IQ2_XS", lambda n: block.short(2 + 2 * n) & 511, group, i)
    return with_signs(block, "IQ2_XS", IQ2_ZERO, numbers, even_signs(block.short(2 + 8 * group + i // 2 * 2) >> 9), i)


def iq2_xs_scale(block: Block, run: Index) -> Real:
    return odd_multiple(block, half(block, 0) * 0.125, packed_field(block, 66, run, 4))


# IQ2_S: the unit, 32 bytes of indices, 32 of signs, 8 of the indices' top bits, 8 of scales.
def iq2_s_codes(block: Block, group: Index, i: Index) -> Word:
    numbers = octet_levels(block, "IQ2_S", lambda n: block.byte(2 + n) | (packed_field(block, 66, n, 2) << 8), group, i)
    return with_signs(block, "IQ2_S", IQ2_ZERO, numbers, stored_signs(block.byte(34 + 4 * group + i // 2)), i)


def iq2_s_scale(block: Block, run: Index) -> Real:
    return odd_multiple(block, half(block, 0) * 0.125, packed_field(block, 74, run, 4))


# IQ3_XXS: the unit, 64 bytes of indices, then for each group a word of 4 x 7 signs and a scale.
def iq3_xxs_codes(block: Block, group: Index, i: Index) -> Word:
    numbers = quartet_levels(block, "IQ3_XXS", lambda n: block.byte(2 + n), group, i)
    signs = even_signs(block.word(66 + 4 * group) >> (i // 2 * 7))
    return with_signs(block, "IQ3_XXS", IQ3_XXS_ZERO, numbers, signs, i)


def iq3_xxs_scale(block: Block, run: Index) -> Real:
    return odd_multiple(block, half(block, 0) * 0.25, block.word(66 + 4 * run) >> 28)


# IQ3_S: the unit, 64 bytes of indices, 8 of their top bits, 32 of signs, 4 of scales.
def iq3_s_codes(block: Block, group: Index, i: Index) -> Word:
    numbers = quartet_levels(
        block, "IQ3_S", lambda n: block.byte(2 + n) | (packed_field(block, 66, n, 1) << 8), group, i
    )
    return with_signs(block, "IQ3_S", IQ3_S_ZERO, numbers, stored_signs(block.byte(74 + 4 * group + i // 2)), i)


def iq3_s_scale(block: Block, run: Index) -> Real:
    return odd_multiple(block, half(block, 0), packed_field(block, 106, run, 4))


def iq1_codes(block: Block, indices: Callable[[Index], Word], lowered: Word, group: Index, i: Index) -> Word:
    """Values are -1, 0 or 1, raised or lowered by an eighth. Codes count eighths from -9."""
    return (octet_levels(block, "IQ1_S", indices, group, i) << 3) | ((lowered ^ 1) * (2 * EACH_BYTE))


# IQ1_S: the unit, 32 bytes of indices, then for each group 4 x 3 top bits, a 3-bit scale and the lowering bit.
def iq1_s_codes(block: Block, group: Index, i: Index) -> Word:
    def index(octet: Index) -> Word:
        return block.byte(2 + octet) | (((block.short(34 + octet // 4 * 2) >> (octet % 4 * 3)) & 7) << 8)

    return iq1_codes(block, index, block.short(34 + 2 * group) >> 15, group, i)


def iq1_s_scale(block: Block, run: Index) -> Real:
    return odd_multiple(block, half(block, 0) * 0.125, (block.short(34 + 2 * run) >> 12) & 7)


# IQ1_M: 32 bytes of indices, a nibble of 3 top bits and the lowering bit for each octet, then four shorts,
# each with 4 x 3 bits of scales and a nibble of the unit.
def iq1_m_codes(block: Block, group: Index, i: Index) -> Word:
    def index(octet: Index) -> Word:
        return block.byte(octet) | ((packed_field(block, 32, octet, 4) & 7) << 8)

    return iq1_codes(block, index, packed_field(block, 32, 4 * group + i // 2, 4) >> 3, group, i)


def iq1_m_scale(block: Block, run: Index) -> Real:
    a, b, c, d = ((block.short(48 + 2 * part) >> 12) << (4 * part) for part in range(4))
    number = (block.short(48 + run // 4 * 2) >> (run % 4 * 3)) & 7
    return odd_multiple(block, block.from_half(a | b | c | d) * 0.125, number)


def symmetric(name: str, size: int, codes: Codes, zero_point: int, scale: Scale, run_values: int = 32) -> CodedFormat:
    return CodedFormat(name, 256, size, codes, 2 * zero_point, zero_point, scale, run_values=run_values)


FORMATS = (
    symmetric("IQ2_XXS", 66, iq2_xxs_codes, IQ2_ZERO, iq2_xxs_scale),
    symmetric("IQ2_XS", 74, iq2_xs_codes, IQ2_ZERO, iq2_xs_scale, run_values=16),
    symmetric("IQ2_S", 82, iq2_s_codes, IQ2_ZERO, iq2_s_scale, run_values=16),
    symmetric("IQ3_XXS", 98, iq3_xxs_codes, IQ3_XXS_ZERO, iq3_xxs_scale),
    symmetric("IQ3_S", 110, iq3_s_codes, IQ3_S_ZERO, iq3_s_scale),
    symmetric("IQ1_S", 50, iq1_s_codes, 9, iq1_s_scale),
    symmetric("IQ1_M", 56, iq1_m_codes, 9, iq1_m_scale, run_values=16),
)
