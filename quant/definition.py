"""The vocabulary in which a block format is written once, for every device.

A definition reads one block of one row as scalar code. Each device evaluates it with its own `Block`: the CPU with
a row in each vector lane and plain integers as indices, a shader with symbolic indices. So a definition never
branches on an index; it uses `Block.select`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Word = Any
"""An unsigned 32-bit integer of the device, with + - * & | ^ << >> between words and Python integers."""
Real = Any
"""A float32 of the device, with + - * between reals and Python floats."""
Index = Any
"""A Python integer or the device's symbolic one, with the operators of a word and // % < ==."""

GROUP = 32


class Block(Protocol):
    """One block's bytes. Offsets are in bytes, need no alignment, and stay inside the block."""

    def word(self, offset: Index) -> Word: ...

    def short(self, offset: Index) -> Word: ...

    def byte(self, offset: Index) -> Word: ...

    def select(self, condition: Index, chosen: Word, otherwise: Word) -> Word:
        """Chooses between two words, or two indices, by a comparison of indices."""

    def real(self, word: Word) -> Real:
        """The value of the word as a signed integer."""

    def from_half(self, word: Word) -> Real:
        """The float16 in the word's low half, whatever the high half holds."""

    def from_bits(self, word: Word) -> Real:
        """The float32 with the word's bits."""

    def translate(self, table: tuple[int, ...], word: Word) -> Word:
        """Replaces each of the word's bytes, which are below 16, by that entry of a table of bytes."""

    def look_up(self, table: NDArray[np.uint32], indices: Callable[[Index], Word], number: Index) -> Word:
        """Entry `indices(number)` of a table of 16-bit numbers, whose length is a power of two.

        A block has an even count of such indices, and a device may look up a number's neighbour along with it.
        """


Codes = Callable[[Block, Index, Index], Word]
Scale = Callable[[Block, Index], Real]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    block_values: int
    block_bytes: int


@dataclass(frozen=True, eq=False)
class FloatFormat(Format):
    """`value(block, i)` is value i of a run of `GROUP` values; the `Block` it gets covers that whole run."""

    value: Callable[[Block, Index], Real]


@dataclass(frozen=True, eq=False)
class CodedFormat(Format):
    """A value is scale * (code - zero_point) - minimum, with codes from 0 to `largest_code`.

    `codes(block, group, i)` is word i of 8 in a group of 32 values: the codes of values 4i to 4i + 3, a byte each.
    `scale(block, run)` and `minimum(block, run)` hold for run number `run` of `run_values` (16 or 32) values.
    """

    codes: Codes
    largest_code: int
    zero_point: int
    scale: Scale
    minimum: Scale | None = None
    run_values: int = GROUP
