"""Continuous batching: which requests run, and which of their tokens go into the next step.

Time is counted in tokens computed. A request is due some multiple of its own uncached length after it arrived, and the
one due first goes first. So short requests overtake long ones, but only for a bounded time.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

from pillion.engine.backend import Capacity, Span
from pillion.engine.cache.checkpoints import Worth
from pillion.engine.cache.misses import diverges, explain_miss, leaves_a_reply
from pillion.engine.cache.prefix_cache import Match, PrefixCache
from pillion.engine.cache.tree import common_length
from pillion.engine.events import CacheMiss
from pillion.engine.scheduling.drafting import MOST_REPLIES, Drafter
from pillion.engine.scheduling.marks import before_stamp, plan_marks
from pillion.engine.scheduling.pacing import Pacer, even_chunk
from pillion.engine.scheduling.request import Request
from pillion.engine.state_layout import PAGE_TOKENS

REPLY_RESERVE = 2048
_PATIENCE = 4  # a prompt of n tokens lets this many times n others go before it
_WORTH_SHARING = 16
_DEADLINE = attrgetter("deadline")


class Scheduler[R: Request]:
    """A step is `admit`, `plan`, the forward pass, `record`, appending sampled tokens, `commit` and `remove`."""

    def __init__(
        self,
        cache: PrefixCache,
        capacity: Capacity,
        parallel: int,
        pacer: Pacer,
        drafter: Drafter | None,
        is_numeric: Callable[[int], bool],
    ) -> None:
        self.cache = cache
        self.pacer = pacer
        self.drafter = drafter
        self.waiting: list[R] = []
        self.running: list[R] = []
        self.seats = parallel  # fewer while memory holds requests back
        self.pauses = 0
        self.capacity = capacity
        self.parallel = parallel
        self._is_numeric = is_numeric
        self._may_admit = False

    @property
    def has_work(self) -> bool:
        return bool(self.running) or self._may_admit

    def add(self, request: R) -> None:
        if request.scope:  # each import of a snapshot makes a new one
            self.cache.tree.forget_empty_scopes({"", *(other.scope for other in self.running)})
        request.arrival = self.cache.clock - request.priority * _PATIENCE * self.capacity.context
        self._set_deadline(request, self._match(request))
        self._wait(request)

    def admit(self) -> list[R]:
        """Starts the waiting requests that fit. Those left with less than `stored` tokens must be loaded next."""
        admitted: list[R] = []
        if not self._may_admit:
            return admitted
        self._may_admit, seats = False, self.parallel
        for request in sorted(self.waiting, key=_DEADLINE):
            if len(self.running) >= (self.capacity.batch_outputs if request.in_background else self.parallel):
                continue
            if request.leader and request.leader.lease and request.leader.computed < request.shared:
                continue
            match = self._match(request)
            if self._follow(request, match):
                continue
            if not self._start(request, match):
                seats = len(self.running)
                break  # letting smaller ones past could keep it out for ever
            admitted.append(request)
        self.seats = seats
        return admitted

    def plan(self) -> list[tuple[R, Span]]:
        """One token of every reply, and either chunks of the prompts that are due first or drafts."""
        replies: list[R] = []
        reading: list[R] = []
        for request in tuple(self.running):
            lease = request.lease
            assert lease
            if lease.position < request.stored:
                continue
            if request.is_reading:
                reading.append(request)
            elif lease.position < lease.reserved or self._extend(request):
                replies.append(request)
        drafts = {} if reading else self._drafts(replies)
        batch = [(reply, self._span(reply, reply.unread, drafts.get(reply, ()))) for reply in replies]
        if reading:
            self._add_prompts(batch, reading)
        return batch

    def record(self, batch: list[tuple[R, Span]], seconds: float) -> None:
        """The step took this long."""
        if chunks := [span for request, span in batch if request.is_reading]:
            self.pacer.record(chunks, seconds)
            if self.drafter:
                self.drafter.costs.forget_plain_steps()
        elif self.drafter and not any(request.is_rewound for request, _ in batch):
            self.drafter.record(len(batch), sum(len(span.tokens) for _, span in batch), seconds)

    def commit(self, request: R, position: int) -> None:
        """The request's state has reached `position`, perhaps through drafted tokens that the reply did not take."""
        assert request.lease
        taken = min(position, len(request.tokens) - request.has_started_reply)
        request.is_rewound = taken < position and self.cache.is_recurrent
        if request.lease.backup >= 0:
            self.cache.settle(request.lease, request.is_rewound)
        if not request.is_rewound:
            self.cache.advance(request.lease, taken)
        if request.marks and min(request.marks) <= position:
            activity = request.stopwatch.activity
            request.stopwatch.switch("checkpoint")
            for mark in sorted(mark for mark in request.marks if mark <= position):
                self.cache.checkpoint(request.lease, mark, request.marks.pop(mark))
                request.last_mark = mark
            request.stopwatch.switch(activity)
            self._may_admit = True

    def commit_loaded(self, request: R) -> None:
        """The request's state has been loaded from a snapshot."""
        request.marks = {mark: worth for mark, worth in request.marks.items() if mark > request.stored}
        request.marks[request.stored] = Worth.SHARED
        self.commit(request, request.stored)

    def retire(self, request: R) -> None:
        """Frees the request's seat, but leaves it its state until it is removed."""
        self.running.remove(request)
        self._may_admit = True

    def remove(self, request: R, intact: bool = True) -> None:
        """Ends the request, wherever it is. What it computed stays cached."""
        for requests in (self.waiting, self.running):
            if request in requests:
                requests.remove(request)
        if request.lease:
            self.cache.release(request.lease, intact)
        request.lease = request.leader = None
        self._may_admit = True

    def requeue(self, request: R, intact: bool = True) -> None:
        """Takes the request's memory away. It resumes from the cache, or computes the same state again."""
        self.remove(request, intact)
        self._wait(request)

    def start_over(self) -> None:
        """All state is gone. Running requests compute theirs again from their tokens."""
        self.cache.clear()
        for request in tuple(self.running):
            request.lease = None
            self.requeue(request)
        self._may_admit = True

    def _wait(self, request: R) -> None:
        request.stopwatch.switch("queue")
        self.waiting.append(request)
        self._may_admit = True

    def _match(self, request: R) -> Match:
        return self.cache.match(request.tokens, request.reusable, request.scope)

    def _set_deadline(self, request: R, match: Match) -> None:
        request.deadline = request.arrival + _PATIENCE * (len(request.tokens) - max(match.position, request.stored))

    def _follow(self, request: R, match: Match) -> bool:
        """Makes the request wait for one that is already computing its prefix."""
        request.leader, request.shared = None, 0
        for other in self.running:
            if other.scope == request.scope and other.computed < other.prompt_tokens:
                shared = min(common_length(other.tokens, request.tokens), request.reusable)
                at_hand = max(match.position, 0 if other.stored >= request.stored else request.stored)
                if shared >= at_hand + _WORTH_SHARING and shared > max(request.shared, other.computed):
                    request.leader, request.shared = other, shared
        if request.leader:
            request.leader.marks[request.shared] = Worth.SHARED
        return request.leader is not None

    def _start(self, request: R, match: Match) -> bool:
        reserve = min(request.max_length, len(request.tokens) + REPLY_RESERVE)
        request.stopwatch.switch("restore")
        request.lease = self.cache.acquire(request.tokens, request.prompt_tokens, match, reserve, request.boundaries)
        if not request.lease:
            request.stopwatch.switch("queue")
            return False
        self.waiting.remove(request)
        self.running.append(request)
        self._set_deadline(request, match)
        if request.stored <= match.position:
            request.stored = 0
            request.stopwatch.switch("decode" if request.has_started_reply else "prefill")
        request.marks, request.is_rewound = {}, False
        if not request.has_started_reply:
            self._note_match(request, match)
            if self.cache.needs_checkpoints:
                request.marks = plan_marks(request, match.position)
        return True

    def _note_match(self, request: R, match: Match) -> None:
        request.cached_tokens = max(match.position, request.stored)
        if request.scores_prompt:
            request.miss = CacheMiss(0, "logprobs of the prompt need every token computed")
        elif not request.reuses_prompt:
            request.miss = CacheMiss(0, "the request turned cache_prompt off")
        elif match.lookup.shared >= max(request.stored, request.miss.position if request.miss else 0):
            request.miss = explain_miss(match, request.tokens, request.system_tokens)
        parts = diverges(match.lookup, request.prompt_tokens) and not leaves_a_reply(match.lookup)
        if parts or match.lookup.shared >= request.reusable:
            fork = min(match.lookup.shared, request.reusable)
            fork = before_stamp(request.tokens, fork, self._is_numeric) if parts else fork
            if not self.cache.needs_checkpoints or fork >= match.position + _WORTH_SHARING:
                request.fork = fork

    def _extend(self, request: R) -> bool:
        """A reply has used up its reservation: it gets another page, or pauses until there is room."""
        assert request.lease
        if self.cache.reserve(request.lease, min(request.max_length, request.lease.reserved + PAGE_TOKENS)):
            return True
        self.pauses += 1
        self.requeue(request)
        return False

    def _drafts(self, replies: list[R]) -> dict[Request, list[int]]:
        if not self.drafter or not 0 < len(replies) <= MOST_REPLIES or any(reply.is_rewound for reply in replies):
            return {}
        drafts = self.drafter.draft({reply: reply.draft_room for reply in replies}, self.capacity.batch_outputs)
        if self.cache.is_recurrent:
            return {reply: draft for reply, draft in drafts.items() if reply.lease and self.cache.back_up(reply.lease)}
        return drafts

    def _add_prompts(self, batch: list[tuple[R, Span]], reading: list[R]) -> None:
        streaming = len(batch)
        depth = max(request.computed for request in reading)
        allowance = self.pacer.allowance(sum(len(span.tokens) for _, span in batch), depth)
        deadlines: dict[Request, int] = {request: request.deadline for request in reading}
        for follower in self.waiting:
            if follower.leader and follower.leader in deadlines:
                deadlines[follower.leader] = min(deadlines[follower.leader], follower.deadline)
        outputs = self.capacity.batch_outputs - streaming
        for request in sorted(reading, key=deadlines.__getitem__):
            # A recurrent state exists only at the end of a span.
            stops = request.marks if self.cache.is_recurrent else ()
            remaining = min((len(request.tokens), *stops)) - request.computed
            if request.is_scoring:
                remaining = min(remaining, outputs)
            # Part of a later prompt would only delay the first token of an earlier one.
            if len(batch) > streaming and (remaining > allowance or not outputs):
                break
            span = self._span(request, even_chunk(remaining, allowance))
            batch.append((request, span))
            allowance -= len(span.tokens)
            outputs -= max(span.outputs, 1)

    def _span(self, request: R, count: int, draft: Sequence[int] = ()) -> Span:
        lease = request.lease
        assert lease
        start, end = lease.position, lease.position + count
        self.cache.prepare(lease, start, end + len(draft))
        outputs = count if request.is_scoring else int(end == len(request.tokens) < request.max_length)
        pages = lease.pages[: len(self.capacity.pages)]
        prompt = len(request.tokens) - request.cached_tokens if request.is_reading else 0
        return Span([*request.tokens[start:end], *draft], start, pages, lease.slot, outputs + len(draft), prompt)
