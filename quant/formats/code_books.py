"""The `gguf` package's code books, in the shapes that the definitions read. Only compiling needs them."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Where a grid point's level numbers go in its 16 bits, so that one shift and mask spread them over a word's bytes.
BIT_POSITIONS = {4: (0, 8, 4, 12), 8: (0, 8, 2, 10, 4, 12, 6, 14)}


def _gguf_type(name: str) -> Any:
    from gguf import quants

    return getattr(quants, name)


@cache
def levels(name: str, zero_point: int) -> tuple[int, ...]:
    return tuple(level + zero_point for level in _gguf_type(name).kvalues)


@cache
def signed_levels(name: str, zero_point: int) -> tuple[int, ...]:
    """A grid's codes by level number, and from entry 8 on their negatives."""
    magnitudes = (*_gguf_type(name).grid_map, 0, 0, 0, 0, 0)[:8]
    return tuple(zero_point + sign * magnitude for sign in (1, -1) for magnitude in magnitudes)


@cache
def grid(name: str) -> NDArray[np.uint32]:
    book = _gguf_type(name)
    book.init_grid()
    numbers = np.searchsorted(book.grid_map, book.grid.reshape(book.grid_shape))
    packed: NDArray[np.uint32] = (numbers << BIT_POSITIONS[numbers.shape[1]]).sum(axis=1).astype(np.uint32)
    return packed
