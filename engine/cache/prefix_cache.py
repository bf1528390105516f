"""Lends pages and slots to sequences, and keeps what they computed for later ones.

A sequence only ever appends to a page, so the cache may share one that is still being filled. Whoever resumes in the
middle of a page goes on in a copy of it.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from pillion.engine.cache.checkpoints import Checkpoint, Worth, last_checkpoint
from pillion.engine.cache.pool import Pool, PoolSize, first_page, pages_held
from pillion.engine.cache.tree import Block, Lookup, Tree
from pillion.engine.state_layout import PAGE_TOKENS, pages_for

_RANK = attrgetter("rank")
_CHECKPOINTS_BEFORE_DRAFTS = 2
_LARGE_SLOT = 6 << 20  # its first write can take over 15 ms
_CROWD = 3  # sequences
_WORTH_A_STALL = 256  # tokens saved


class Copier(Protocol):
    def copy_page(self, pool: int, source: int, target: int) -> None: ...

    def copy_slot(self, source: int, target: int) -> None: ...


@dataclass(frozen=True)
class Match:
    """How much of a prompt is cached. It holds until the cache next changes."""

    lookup: Lookup
    position: int  # where the prompt can resume
    checkpoint: Checkpoint | None


@dataclass(eq=False, slots=True)
class Lease:
    """The state of one sequence after `position` of its `tokens`, with room promised for `reserved` of them."""

    tokens: list[int]
    prompt_tokens: int
    position: int
    path: list[Block]
    pages: list[list[int]]
    promised: list[int]
    checkpoint: Checkpoint | None
    slot: int = -1
    backup: int = -1  # a slot with the state at `position`, while a draft runs in `slot`
    reserved: int = 0


class PrefixCache:
    """Exactly one of `pools` has no window."""

    def __init__(self, pools: Sequence[PoolSize], slots: PoolSize, batch_tokens: int, copier: Copier) -> None:
        self.is_recurrent = slots.unit_bytes > 0
        self.needs_checkpoints = self.is_recurrent or len(pools) > 1
        self.clock = 0  # tokens computed so far
        self.checkpoints_taken = self.evicted_tokens = 0
        self._full = [size.window for size in pools].index(None)
        self._sizes = pools, slots
        self._batch_tokens = batch_tokens
        self._copier = copier
        self.clear()

    def clear(self) -> None:
        """Forgets everything, and makes every lease void."""
        pools, slots = self._sizes
        self.pools, self.slots = [Pool(size) for size in pools], Pool(slots)
        self.tree = Tree(self.pools[self._full])
        self.checkpoints: dict[Checkpoint, None] = {}

    def match(self, tokens: Sequence[int], limit: int, scope: str = "") -> Match:
        lookup = self.tree.lookup(tokens, scope)
        if not self.needs_checkpoints:
            return Match(lookup, min(lookup.shared, limit), None)
        checkpoint = last_checkpoint(lookup.path, tokens, limit)
        return Match(lookup, checkpoint.position if checkpoint else 0, checkpoint)

    def acquire(
        self, tokens: list[int], prompt_tokens: int, match: Match, reserve: int, wanted: Container[int] = ()
    ) -> Lease | None:
        """Resumes at the match with room for `reserve` tokens, or returns None if running sequences leave too little.

        The conversation has moved on from its earlier checkpoints, except those at the `wanted` positions.
        """
        if len(self.slots.pins) == self.slots.size.count:
            return None
        whole = match.position // PAGE_TOKENS
        sources = self._pages_at(match)
        pages = [[source.get(index, -1) for index in range(whole)] for source in sources]
        path = match.lookup.path[: whole + 1]
        lease = Lease(tokens, prompt_tokens, match.position, path, pages, [0] * len(pages), match.checkpoint)
        self._for_each_page(lease, Pool.pin)
        if not self.reserve(lease, reserve):
            self._for_each_page(lease, Pool.unpin)
            return None
        if match.checkpoint:
            match.checkpoint.resume(self.clock, wanted)
            if match.lookup.shared < prompt_tokens:
                match.checkpoint.abandon_sequels(self.checkpoints)
        self.tree.branch_off(path[-1])

        # Taking a unit may evict the one to be copied, or be that one. Either way, nothing has written to it yet.
        self._thin_out()
        lease.slot = self._take(self.slots)
        if self.is_recurrent and match.checkpoint and match.checkpoint.slot != lease.slot:
            self._copier.copy_slot(match.checkpoint.slot, lease.slot)
        if match.position % PAGE_TOKENS:
            self.prepare(lease, match.position, match.position)
            for index, (pool, source, table) in enumerate(zip(self.pools, sources, pages, strict=True)):
                if pool.size.unit_bytes and source[whole] != table[whole]:
                    self._copier.copy_page(index, source[whole], table[whole])
        return lease

    def reserve(self, lease: Lease, tokens: int) -> bool:
        """Promises the lease room for `tokens` in all, if there is that much."""
        # A reply's step, with its draft, is shorter than a page.
        longest_span = min(self._batch_tokens, max(len(lease.tokens) - lease.position, PAGE_TOKENS))
        needs = [
            max(pages_held(pool.size.window, tokens, longest_span), promised)
            for pool, promised in zip(self.pools, lease.promised, strict=True)
        ]
        needs[self._full] = pages_for(tokens) - len(lease.pages[self._full])
        extras = [need - promised for need, promised in zip(needs, lease.promised, strict=True)]
        if any(extra > pool.unpromised for pool, extra in zip(self.pools, extras, strict=True)):
            return False
        for pool, extra in zip(self.pools, extras, strict=True):
            pool.promised += extra
        lease.promised, lease.reserved = needs, tokens
        return True

    def prepare(self, lease: Lease, start: int, end: int) -> None:
        """Gives the lease pages up to `end`, in exchange for those behind the windows of `start`."""
        added = pages_for(end) - len(lease.pages[0])
        if added <= 0:
            return
        for pool, table in zip(self.pools, lease.pages, strict=True):
            first = first_page(pool.size.window, start)
            for index in range(min(first, len(table)) - 1, -1, -1):
                if table[index] < 0:
                    break
                pool.unpin(table[index])
                table[index] = -1
            for index in range(len(table), pages_for(end)):
                table.append(self._take(pool) if index >= first else -1)
        lease.promised[self._full] -= added
        self.pools[self._full].promised -= added

    def advance(self, lease: Lease, position: int) -> None:
        """The state now reaches `position`. Finished pages become shared, and one computed twice is stored once."""
        self.clock += position - lease.position
        lease.position = position
        while len(lease.path) * PAGE_TOKENS <= position:
            index, pool, table = len(lease.path) - 1, self.pools[self._full], lease.pages[self._full]
            block = self._publish(lease, (index + 1) * PAGE_TOKENS)
            pool.pin(block.page)
            pool.unpin(table[index])
            table[index] = block.page
            lease.path.append(block)

    def back_up(self, lease: Lease) -> bool:
        """Copies the recurrent state, for `settle` to go back to, unless that would evict a last few checkpoints."""
        self._thin_out()
        if self.slots.needs_eviction and len(self.checkpoints) <= _CHECKPOINTS_BEFORE_DRAFTS:
            return False
        lease.backup = self._take(self.slots)
        self._copier.copy_slot(lease.slot, lease.backup)
        return True

    def settle(self, lease: Lease, rewind: bool) -> None:
        """Keeps either the recurrent state or its backup."""
        if rewind:
            lease.slot, lease.backup = lease.backup, lease.slot
        self.slots.unpin(lease.backup)
        lease.backup = -1

    def checkpoint(self, lease: Lease, position: int, worth: Worth) -> None:
        """Lets others resume at `position`, which lies in the latest span, and at its end if the model is recurrent."""
        checkpoint = self._new_checkpoint(lease, position, worth)
        if not checkpoint:
            return
        self._thin_out()
        if self.slots.needs_eviction:
            victim = min(self.checkpoints, key=_RANK, default=None)
            if not victim or (victim.rank > checkpoint.rank and worth != Worth.SHARED):
                return
            self._drop(victim)
        elif self._would_stall_a_crowd() and worth != Worth.SHARED and checkpoint.saved < _WORTH_A_STALL:
            return
        slot = self.slots.take()
        if self.is_recurrent:
            self._copier.copy_slot(lease.slot, slot)
        self._keep(lease, checkpoint, slot)
        self.slots.unpin(slot)

    def release(self, lease: Lease, intact: bool = True) -> None:
        """Ends the lease. Its slot becomes a checkpoint without a copy, unless a failure left the state in doubt."""
        if lease.backup >= 0:
            self.settle(lease, rewind=True)
        if intact and (checkpoint := self._new_checkpoint(lease, lease.position, Worth.NEXT_TURN)):
            self._keep(lease, checkpoint, lease.slot)
        self.slots.unpin(lease.slot)
        self._for_each_page(lease, Pool.unpin)
        for pool, promised in zip(self.pools, lease.promised, strict=True):
            pool.promised -= promised
        self.tree.offer(lease.path[-1], self.clock)

    def forget(self, tokens: Sequence[int]) -> int:
        """Evicts the end of a sequence that no other shares or uses, and returns how many tokens that was."""
        lookup = self.tree.lookup(tokens, "")
        last = lookup.path[-1]
        if lookup.nearest and lookup.shared == (len(lookup.path) - 1) * PAGE_TOKENS + len(lookup.nearest.tokens):
            last = lookup.nearest
        before = self.tree.tokens
        if not last.children:
            for block in list(self.tree.branch(last)):
                self._evict(block)
        return before - self.tree.tokens

    def _pages_at(self, match: Match) -> list[dict[int, int]]:
        pages = [dict(each) for each in match.checkpoint.pages] if match.checkpoint else [{} for _ in self.pools]
        blocks = (*match.lookup.path[1:], match.lookup.nearest)[: pages_for(match.position)]
        pages[self._full] = {index: block.page for index, block in enumerate(blocks) if block} | pages[self._full]
        return pages

    def _for_each_page(self, lease: Lease, action: Callable[[Pool, int], None]) -> None:
        for pool, table in zip(self.pools, lease.pages, strict=True):
            for page in table:
                if page >= 0:
                    action(pool, page)

    def _publish(self, lease: Lease, end: int) -> Block:
        index = len(lease.path) - 1
        tokens = tuple(lease.tokens[index * PAGE_TOKENS : end])
        return self.tree.insert(lease.path[-1], tokens, lease.pages[self._full][index], lease.prompt_tokens)

    def _new_checkpoint(self, lease: Lease, position: int, worth: Worth) -> Checkpoint | None:
        """Shares the unfinished page, which is all that full attention needs, and describes any further state."""
        if lease.position % PAGE_TOKENS:
            self.tree.offer(self._publish(lease, lease.position), self.clock)
        if not self.needs_checkpoints or not position:
            return None
        whole = position // PAGE_TOKENS
        block, tail = lease.path[whole], tuple(lease.tokens[whole * PAGE_TOKENS : position])
        if existing := block.checkpoints.get(tail):
            existing.touch(self.clock, worth)
            lease.checkpoint = existing
            return None
        pages = []
        for pool, table in zip(self.pools, lease.pages, strict=True):
            first = whole if pool.size.window is None else first_page(pool.size.window, position)
            pages.append({index: table[index] for index in range(first, pages_for(position))})
        return Checkpoint(block, tail, position, pages, lease.checkpoint, self.clock, worth)

    def _keep(self, lease: Lease, checkpoint: Checkpoint, slot: int) -> None:
        checkpoint.slot = slot
        self._for_each_unit(checkpoint, Pool.keep)
        checkpoint.block.checkpoints[checkpoint.tail] = lease.checkpoint = checkpoint
        self.checkpoints[checkpoint] = None
        self.checkpoints_taken += 1

    def _drop(self, checkpoint: Checkpoint) -> None:
        self._for_each_unit(checkpoint, Pool.drop)
        del checkpoint.block.checkpoints[checkpoint.tail], self.checkpoints[checkpoint]

    def _for_each_unit(self, checkpoint: Checkpoint, action: Callable[[Pool, int], None]) -> None:
        action(self.slots, checkpoint.slot)
        for pool, pages in zip(self.pools, checkpoint.pages, strict=True):
            for page in pages.values():
                action(pool, page)

    def _evict(self, leaf: Block) -> None:
        for checkpoint in list(leaf.checkpoints.values()):
            self._drop(checkpoint)
        self.tree.remove(leaf)
        self.evicted_tokens += len(leaf.tokens)

    def _thin_out(self) -> None:
        """A spare checkpoint that saves little is not worth touching fresh memory for another slot."""
        crowded = (checkpoint for checkpoint in self.checkpoints if checkpoint.is_crowded)
        if self.is_recurrent and not self.slots.has_recycled and (oldest := next(crowded, None)):
            self._drop(oldest)

    def _would_stall_a_crowd(self) -> bool:
        """Whether another slot means a long first write, which every running sequence would wait for."""
        slots = self.slots
        return slots.size.unit_bytes >= _LARGE_SLOT and not slots.has_recycled and len(slots.pins) >= _CROWD

    def _take(self, pool: Pool) -> int:
        while pool.needs_eviction:
            if pool is self.pools[self._full] and (leaf := self.tree.least_valuable()):
                self._evict(leaf)
            else:
                self._drop(min(self.checkpoints, key=_RANK))
        return pool.take()
