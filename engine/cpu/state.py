"""Pages and slots in the process's own memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pillion.engine import portable
from pillion.engine.backend import Capacity
from pillion.engine.state_layout import StateLayout


class HostState:
    def __init__(self, layout: StateLayout, capacity: Capacity) -> None:
        self.layout = layout
        self.pools = [_table(count, pool.page_bytes) for count, pool in zip(capacity.pages, layout.pools, strict=True)]
        self.slots = _table(capacity.slots, layout.slot_bytes)

    def copy_page(self, pool: int, source: int, target: int) -> None:
        self.write_page(pool, target, self.read_page(pool, source))

    def copy_slot(self, source: int, target: int) -> None:
        self.write_slot(target, self.read_slot(source))

    def read_page(self, pool: int, page: int) -> NDArray[np.uint8]:
        view: NDArray[np.uint8] = self.pools[pool][page]
        return view

    def read_pages(self, pool: int, pages: Sequence[int]) -> Sequence[NDArray[np.uint8]]:
        return [self.read_page(pool, page) for page in pages]

    def write_page(self, pool: int, page: int, data: NDArray[np.uint8]) -> None:
        self.pools[pool][page] = data

    def read_slot(self, slot: int) -> NDArray[np.uint8]:
        view: NDArray[np.uint8] = self.slots[slot]
        return view

    def write_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        self.slots[slot] = data


def _table(rows: int, row_bytes: int) -> NDArray[np.uint8]:
    return portable.allocate(rows * row_bytes).reshape(rows, row_bytes)
