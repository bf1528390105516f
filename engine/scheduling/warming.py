"""Commits the memory that the next request will take, while nobody is waiting.

The first write to fresh memory can cost twenty times a later one, which would dominate a short turn.
"""

from collections.abc import Iterator

import numpy as np

from pillion.engine.backend import StateStore
from pillion.engine.cache.prefix_cache import PrefixCache

_SLOTS = 3  # a turn runs in one, and takes up to two checkpoints
_PAGES = 32
_MOST_PAGE_BYTES = 256 << 20


def warm_up(cache: PrefixCache, state: StateStore) -> Iterator[None]:
    """Yields after each page or slot, so that a request can cut it short."""
    while cache.is_recurrent and (slot := cache.slots.touch_ahead(_SLOTS)) is not None:
        state.write_slot(slot, np.zeros(cache.slots.size.unit_bytes, np.uint8))
        yield
    for number, pool in enumerate(cache.pools):
        size = pool.size.unit_bytes
        while size and (page := pool.touch_ahead(min(_PAGES, _MOST_PAGE_BYTES // size))) is not None:
            state.write_page(number, page, np.zeros(size, np.uint8))
            yield
