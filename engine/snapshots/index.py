"""Finds the snapshot that covers the most of a prompt, without looking at each one."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable

from pillion.engine.cache.tree import common_length
from pillion.engine.snapshots.folder import Entry


def _tokens(entry: Entry) -> array[int]:
    return entry.header.tokens


class Index:
    """In sorted order, the sequence that shares the most with another is its neighbour."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = sorted(entries, key=_tokens)

    def nearest(self, tokens: array[int]) -> Entry | None:
        place = bisect_right(self._entries, tokens, key=_tokens)
        neighbours = self._entries[max(0, place - 1) : place + 1]
        return max(neighbours, key=lambda entry: common_length(_tokens(entry), tokens), default=None)

    def longest_within(self, tokens: array[int]) -> Entry | None:
        """The longest that `tokens` begin with."""
        while place := bisect_right(self._entries, tokens, key=_tokens):
            before = self._entries[place - 1]
            shared = common_length(_tokens(before), tokens)
            if shared == len(_tokens(before)):
                return before
            tokens = tokens[:shared]  # a longer beginning would have sorted between the two
        return None
