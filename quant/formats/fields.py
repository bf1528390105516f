"""Ways of packing bits that several formats share."""

from pillion.quant.definition import Block, Index, Real, Scale, Word

EACH_BYTE = 0x01010101


def byte_fields(word: Word, shift: Index, bits: int) -> Word:
    """The field at bit `shift` of each of the word's bytes."""
    return (word >> shift) & (((1 << bits) - 1) * EACH_BYTE)


def packed_field(block: Block, offset: int, index: Index, bits: int) -> Word:
    """Entry `index` of an array of 1, 2 or 4-bit fields, low bits first."""
    per_byte = 8 // bits
    return (block.byte(offset + index // per_byte) >> (index % per_byte * bits)) & ((1 << bits) - 1)


def split_nibbles(block: Block, offset: Index, i: Index) -> Word:
    """Word i of 32 values in 16 bytes: the first half in the low nibbles, the second in the high ones."""
    return byte_fields(block.word(offset + i % 4 * 4), i // 4 * 4, 4)


def crumbs(block: Block, offset: int, group: Index, i: Index) -> Word:
    """Word i of a group, where each 32 bytes hold two bits of four groups."""
    return byte_fields(block.word(offset + group // 4 * 32 + 4 * i), group % 4 * 2, 2)


def half(block: Block, offset: int) -> Real:
    return block.from_half(block.short(offset))


def half_at(offset: int) -> Scale:
    """One float16 scale for the whole block."""
    return lambda block, run: half(block, offset)
