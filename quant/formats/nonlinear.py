"""Four-bit indices into sixteen unevenly spaced levels."""

from pillion.quant.definition import Block, CodedFormat, Index, Real, Word
from pillion.quant.formats.code_books import levels
from pillion.quant.formats.fields import byte_fields, half, half_at, packed_field, split_nibbles

IQ4_ZERO = 128
FP4_ZERO = 12


def iq4_nl_codes(block: Block, group: Index, i: Index) -> Word:
    return block.translate(levels("IQ4_NL", IQ4_ZERO), split_nibbles(block, 2, i))


# IQ4_XS: the unit, the scales' top bits (2 bytes) and nibbles (4 bytes), 128 bytes of indices.
def iq4_xs_codes(block: Block, group: Index, i: Index) -> Word:
    return block.translate(levels("IQ4_NL", IQ4_ZERO), split_nibbles(block, 8 + 16 * group, i))


def iq4_xs_scale(block: Block, run: Index) -> Real:
    return half(block, 0) * block.real((packed_field(block, 4, run, 4) | (packed_field(block, 2, run, 2) << 4)) - 32)


def mxfp4_codes(block: Block, group: Index, i: Index) -> Word:
    return block.translate(levels("MXFP4", FP4_ZERO), split_nibbles(block, 1, i))


def mxfp4_scale(block: Block, run: Index) -> Real:
    """2^(byte - 128), as two factors because the smallest scales are subnormal."""
    exponent = block.byte(0)
    return block.from_bits(((exponent >> 1) + 63) << 23) * block.from_bits((((exponent + 1) >> 1) + 63) << 23)


# NVFP4: four scales, then 8 bytes for each run of 16 values, its first half in the low nibbles.
def nvfp4_codes(block: Block, group: Index, i: Index) -> Word:
    indices = byte_fields(block.word(4 + 16 * group + i // 4 * 8 + i % 2 * 4), i // 2 % 2 * 4, 4)
    return block.translate(levels("NVFP4", FP4_ZERO), indices)


def nvfp4_scale(block: Block, run: Index) -> Real:
    """Half of an unsigned E4M3 number, whose fields shift into a float16's. Its NaN, 0x7F, counts as zero."""
    byte = block.byte(run)
    is_nan = ((byte ^ 0x7F) - 1) >> 31
    return block.from_half((byte & 0x7F & (is_nan - 1)) << 7) * 128.0


FORMATS = (
    CodedFormat("IQ4_NL", 32, 18, iq4_nl_codes, largest_code=241, zero_point=IQ4_ZERO, scale=half_at(0)),
    CodedFormat("IQ4_XS", 256, 136, iq4_xs_codes, largest_code=241, zero_point=IQ4_ZERO, scale=iq4_xs_scale),
    CodedFormat("MXFP4", 32, 17, mxfp4_codes, largest_code=24, zero_point=FP4_ZERO, scale=mxfp4_scale),
    CodedFormat("NVFP4", 64, 36, nvfp4_codes, largest_code=24, zero_point=FP4_ZERO, scale=nvfp4_scale, run_values=16),
)
