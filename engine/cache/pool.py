"""Numbered pages or slots, shared between running sequences and the cache."""

from collections import Counter
from dataclasses import dataclass

from pillion.engine.state_layout import PAGE_TOKENS, pages_for


def first_page(window: int | None, position: int) -> int:
    """The first page that the token at `position` reads."""
    return 0 if window is None else max(0, position - window + 1) // PAGE_TOKENS


def pages_held(window: int | None, tokens: int, batch_tokens: int) -> int:
    """The most pages that a sequence of `tokens` holds at one time. A window need not start on a page's edge."""
    return pages_for(tokens) if window is None else min(pages_for(tokens), pages_for(window + batch_tokens) + 1)


@dataclass(frozen=True)
class PoolSize:
    """A pool of empty units stands in for a kind of state that the model lacks, so all models take one path."""

    count: int
    unit_bytes: int
    cache_limit: int  # with more units than this merely cached, they are evicted before fresh memory is touched
    window: int | None = None


class Pool:
    """A unit is pinned by the sequences that use it, kept by cache entries, and free once neither holds it."""

    def __init__(self, size: PoolSize) -> None:
        self.size = size
        self.pins: Counter[int] = Counter()
        self.keeps: Counter[int] = Counter()
        self.promised = 0  # to running sequences
        # Memory is committed when first written, so the latest unit freed is the next one used.
        self._recycled: list[int] = []
        self._touched = 0

    @property
    def cached(self) -> int:
        """The units that eviction could free."""
        return self._touched - len(self._recycled) - len(self.pins)

    @property
    def unpromised(self) -> int:
        """A window moves on from shared pages to private ones, so its promise also covers the pages it holds."""
        return self.size.count - self.promised - (len(self.pins) if self.size.window is None else 0)

    @property
    def needs_eviction(self) -> bool:
        return not self._recycled and self._is_grown

    @property
    def has_recycled(self) -> bool:
        return bool(self._recycled)

    def next_fresh(self, wanted: int) -> int | None:
        """A fresh unit for the caller to write to, if fewer than `wanted` are free and already written."""
        return None if len(self._recycled) >= wanted or self._is_grown else self._touched

    def note_written(self) -> None:
        """The unit that `next_fresh` gave is ready for use."""
        self._recycled.insert(0, self._touched)
        self._touched += 1

    def take(self) -> int:
        """A free unit, pinned."""
        if self._recycled:
            unit = self._recycled.pop()
        else:
            assert self._touched < self.size.count, "a unit was taken without a reservation"
            unit, self._touched = self._touched, self._touched + 1
        self.pin(unit)
        return unit

    def pin(self, unit: int) -> None:
        self.pins[unit] += 1

    def unpin(self, unit: int) -> None:
        self._let_go(self.pins, unit)

    def keep(self, unit: int) -> None:
        self.keeps[unit] += 1

    def drop(self, unit: int) -> None:
        self._let_go(self.keeps, unit)

    @property
    def _is_grown(self) -> bool:
        return self._touched == self.size.count or self.cached > self.size.cache_limit

    def _let_go(self, holders: Counter[int], unit: int) -> None:
        holders[unit] -= 1
        if not holders[unit]:
            del holders[unit]
            if unit not in self.pins and unit not in self.keeps:
                self._recycled.append(unit)
