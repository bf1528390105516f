"""Positions from which recurrent and window state can resume."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from pillion.engine.cache.tree import RECOMPUTE_WEIGHT, Block, Tokens
from pillion.engine.state_layout import PAGE_TOKENS

SPARE_SPACING = 512


class Worth(IntEnum):
    SPARE = 0  # of use only if the history is edited
    NEXT_TURN = 1  # its conversation is expected to resume here
    SHARED = 2  # other conversations are too


@dataclass(eq=False)
class Checkpoint:
    """The state after the whole blocks up to `block` and then `tail`. It keeps what those blocks do not."""

    block: Block
    tail: Tokens
    position: int
    pages: list[dict[int, int]]  # for each pool, by index in the sequence
    previous: Checkpoint | None
    used: int
    worth: Worth
    slot: int = -1

    @property
    def is_cached(self) -> bool:
        return self.block.checkpoints.get(self.tail) is self

    @property
    def saved(self) -> int:
        """The tokens since the checkpoint before it."""
        fallback = next(self.earlier(), None)
        return self.position - (fallback.position if fallback else 0)

    @property
    def rank(self) -> int:
        """The lowest is evicted first."""
        return self.used + (RECOMPUTE_WEIGHT * self.saved if self.worth else 0)

    @property
    def is_crowded(self) -> bool:
        return self.worth == Worth.SPARE and self.saved < SPARE_SPACING

    def earlier(self) -> Iterator[Checkpoint]:
        while self.previous and not self.previous.is_cached:
            self.previous = self.previous.previous
        checkpoint = self.previous
        while checkpoint:
            if checkpoint.is_cached:
                yield checkpoint
            checkpoint = checkpoint.previous

    def touch(self, now: int, worth: Worth = Worth.NEXT_TURN) -> None:
        self.used, self.worth = now, max(self.worth, worth)

    def resume(self, now: int, wanted: Container[int]) -> None:
        """Its conversation goes on from here, and has no more use for earlier ones that are not `wanted`."""
        self.touch(now)
        for earlier in self.earlier():
            if earlier.position in wanted:
                earlier.touch(now)
            elif earlier.worth == Worth.NEXT_TURN:
                earlier.worth = Worth.SPARE

    def abandon_sequels(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Its conversation goes on differently, as when a reply comes back reformatted."""
        if self.worth == Worth.NEXT_TURN:
            for sequel in checkpoints:
                if sequel.previous is self and sequel.worth == Worth.NEXT_TURN:
                    sequel.worth = Worth.SPARE


def last_checkpoint(path: Sequence[Block], tokens: Sequence[int], limit: int) -> Checkpoint | None:
    """The deepest checkpoint on `path` that agrees with `tokens` and lies at or before `limit`."""
    for index in range(min(len(path) - 1, limit // PAGE_TOKENS), -1, -1):
        if checkpoints := path[index].checkpoints:
            start = index * PAGE_TOKENS
            following = tuple(tokens[start : min(limit, start + PAGE_TOKENS - 1)])
            for length in range(len(following), -1, -1):
                if checkpoint := checkpoints.get(following[:length]):
                    return checkpoint
    return None
