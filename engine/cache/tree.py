"""The tree of cached prompts, in blocks of one page of full attention."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING

from pillion.engine.cache.pool import Pool
from pillion.engine.state_layout import PAGE_TOKENS

if TYPE_CHECKING:
    from pillion.engine.cache.checkpoints import Checkpoint

Tokens = tuple[int, ...]

RECOMPUTE_WEIGHT = 4
"""An entry that saves n tokens ranks as if it had been used this many times n tokens of traffic later."""

_EVICTIONS_REMEMBERED = 16


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Both must be of one type, since whole pages are compared as slices."""
    length, most = 0, min(len(first), len(second))
    while (
        length + PAGE_TOKENS <= most and first[length : length + PAGE_TOKENS] == second[length : length + PAGE_TOKENS]
    ):
        length += PAGE_TOKENS
    while length < most and first[length] == second[length]:
        length += 1
    return length


@dataclass(eq=False, slots=True)
class Block:
    """Up to a page of tokens after those of `parent`. Only a whole one has children, and none begins its sibling."""

    parent: Block | None = None
    tokens: Tokens = ()
    page: int = -1
    prompt_tokens: int = 0  # of the sequence that computed it; later tokens were generated
    used: int = 0
    children: dict[Tokens, Block] = field(default_factory=dict)
    sorted_keys: list[Tokens] = field(default_factory=list)
    checkpoints: dict[Tokens, Checkpoint] = field(default_factory=dict)  # by their tokens after this block
    evicted: tuple[int, ...] = ()  # hashes of former children, only to explain a miss
    ticket: int = -1  # its latest entry in the eviction queue

    def nearest_child(self, tokens: Tokens) -> tuple[Block | None, int]:
        """The child that shares the most tokens, and how many. In sorted order, it is a neighbour."""
        index = bisect_left(self.sorted_keys, tokens)
        neighbours = self.sorted_keys[max(0, index - 1) : index + 1]
        if not neighbours:
            return None, 0
        shared, key = max((common_length(key, tokens), key) for key in neighbours)
        return self.children[key], shared


@dataclass(frozen=True)
class Lookup:
    path: list[Block]  # the root, then each block that matched whole
    nearest: Block | None  # the best continuation
    shared: int  # tokens, those in `nearest` included


class Tree:
    """Sequences of one scope never meet those of another."""

    def __init__(self, pool: Pool) -> None:
        self.tokens = 0
        self.roots: dict[str, Block] = {}
        self._pool = pool
        self._blocks = 0
        self._queue: list[tuple[int, int, Block]] = []
        self._tickets = count()

    def lookup(self, tokens: Sequence[int], scope: str) -> Lookup:
        path = [self.roots.setdefault(scope, Block())]
        while True:
            start = (len(path) - 1) * PAGE_TOKENS
            key = tuple(tokens[start : start + PAGE_TOKENS])
            if len(key) < PAGE_TOKENS or key not in path[-1].children:
                nearest, shared = path[-1].nearest_child(key)
                return Lookup(path, nearest, start + shared)
            path.append(path[-1].children[key])

    def forget_empty_scopes(self, in_use: Container[str]) -> None:
        self.roots = {
            scope: root for scope, root in self.roots.items() if root.children or root.checkpoints or scope in in_use
        }

    def insert(self, parent: Block, tokens: Tokens, page: int, prompt_tokens: int) -> Block:
        """The child that starts with `tokens`. If there was one already, it keeps its own page."""
        block, shared = parent.nearest_child(tokens)
        if block and shared == len(tokens):
            return block
        self._pool.keep(page)
        if block and shared == len(block.tokens):
            self._detach(block)
        self.branch_off(parent)
        parent.children[tokens] = block = Block(parent, tokens, page, prompt_tokens)
        insort(parent.sorted_keys, tokens)
        self.tokens += len(tokens)
        self._blocks += 1
        return block

    def offer(self, block: Block, used: int) -> None:
        """Records a use of the block and its ancestors, and lets it be evicted if it is a leaf."""
        block.used = max(block.used, used)
        if block.parent and not block.children:
            # Its true rank is worked out when it reaches the front; this one is never too high.
            self._enqueue(block, block.used)

    def least_valuable(self) -> Block | None:
        """Takes the leaf to evict next from the queue."""
        while self._queue:
            queued_rank, ticket, block = heapq.heappop(self._queue)
            if ticket != block.ticket or block.children or self._is_in_use(block):
                continue
            rank = block.used + RECOMPUTE_WEIGHT * sum(len(each.tokens) for each in self.branch(block))
            if rank <= queued_rank or not self._queue or rank <= self._queue[0][0]:
                return block
            self._enqueue(block, rank)
        return None

    def branch(self, leaf: Block) -> Iterator[Block]:
        """The leaf and its ancestors, as far as no other sequence needs them."""
        block = leaf
        while block.parent and len(block.children) <= 1 and not self._is_in_use(block):
            yield block
            block = block.parent

    def branch_off(self, fork: Block) -> None:
        """Another sequence goes on from `fork`, which leaves the old branch worth only its own tokens."""
        block = fork
        while len(block.children) == 1:
            block = next(iter(block.children.values()))
        if block is not fork:
            self.offer(block, block.used)

    def remove(self, leaf: Block) -> None:
        assert leaf.parent
        self._detach(leaf)
        leaf.parent.evicted = (hash(leaf.tokens), *leaf.parent.evicted[: _EVICTIONS_REMEMBERED - 1])
        self.offer(leaf.parent, leaf.used)

    def _detach(self, leaf: Block) -> None:
        assert leaf.parent
        del leaf.parent.children[leaf.tokens]
        del leaf.parent.sorted_keys[bisect_left(leaf.parent.sorted_keys, leaf.tokens)]
        leaf.ticket = -1
        self._pool.drop(leaf.page)
        self.tokens -= len(leaf.tokens)
        self._blocks -= 1

    def _is_in_use(self, block: Block) -> bool:
        """Sequences run through whole blocks only."""
        return len(block.tokens) == PAGE_TOKENS and block.page in self._pool.pins

    def _enqueue(self, block: Block, rank: int) -> None:
        block.ticket = next(self._tickets)
        heapq.heappush(self._queue, (rank, block.ticket, block))
        if len(self._queue) > 2 * self._blocks:
            self._queue = sorted(entry for entry in self._queue if entry[1] == entry[2].ticket)
