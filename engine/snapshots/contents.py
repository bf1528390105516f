"""Looks inside pages and slots: to blank what belongs to others, and to find values that are not numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.engine.graph import KeyValues
from pillion.engine.state_layout import KEY_LANES, PAGE_TOKENS, StateLayout

_POSITIONS = np.arange(PAGE_TOKENS)
_OF_KEYS = _POSITIONS.reshape(-1, 1, KEY_LANES)
_OF_VALUES = _POSITIONS.reshape(-1, 1)
_OF_SCALES = _POSITIONS


def only_first(layout: StateLayout, pool: int, page: NDArray[np.uint8], tokens: int) -> NDArray[np.uint8]:
    """A copy of the page with zeros after its first `tokens`, where another client's state may linger."""
    page = page.copy()
    for part, positions in _parts(layout, pool, page):
        np.copyto(part, 0, where=positions >= tokens)
    return page


def is_finite(layout: StateLayout, pool: int | None, data: NDArray[np.uint8]) -> bool:
    """`data` is a page of `pool`, or a slot."""
    parts = [data.view(np.float32)] if pool is None else [part for part, _ in _parts(layout, pool, data)]
    return all(np.isfinite(part).all() for part in parts)


def _parts(layout: StateLayout, pool: int, page: NDArray[np.uint8]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Views that cover the page, each with its elements' positions in a shape that broadcasts to it."""
    element = np.dtype(np.float16 if layout.cache_type == "f16" else np.int8)
    for node, offset in layout.offsets.items():
        if isinstance(node, KeyValues) and layout.pool_of(node) == pool:
            heads, size = node.heads, node.head_size
            planes = page[offset : offset + 2 * heads * layout.plane_bytes(node)].reshape(heads, 2, -1)
            numbers, scales = np.split(planes, [PAGE_TOKENS * size * element.itemsize], axis=2)
            yield numbers[:, 0].view(element).reshape(heads, -1, size, KEY_LANES), _OF_KEYS
            yield numbers[:, 1].view(element).reshape(heads, PAGE_TOKENS, size), _OF_VALUES
            if scales.size:
                yield scales.view(np.float16).reshape(heads, 2, -1, PAGE_TOKENS), _OF_SCALES
