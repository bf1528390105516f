"""A request, with what turns its logits into a reply and carries that to another thread."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from itertools import count
from operator import add
from queue import SimpleQueue
from threading import Event

from pillion.engine.backend import Span
from pillion.engine.cache.prefix_cache import Lease
from pillion.engine.errors import PillionError
from pillion.engine.events import Delta, FinishReason, Logprob, Outcome, Tally, Timings
from pillion.engine.graph import Floats
from pillion.engine.scheduling.request import Request
from pillion.engine.status import RequestStatus, Totals
from pillion.engine.text import Generation, Prompt

WAKE_SECONDS = 0.5  # on Windows, Ctrl-C does not interrupt a wait
_numbers = count(1)


@dataclass(eq=False, kw_only=True)
class Job(Request):
    """One without a `generation` only brings the state to the end of its prompt."""

    generation: Generation | None = None
    load: Callable[[Lease], Iterator[None]] | None = None  # fills a lease up to `stored`, a slice at a time
    names_snapshot: bool = False  # if it cannot be loaded at the start, the job fails
    keeps_state: bool = False  # once done, until it is cancelled

    number: int = field(default_factory=_numbers.__next__, init=False)
    deltas: SimpleQueue[Delta | None] = field(default_factory=SimpleQueue, init=False)  # None comes last
    prompt_logprobs: list[Logprob] = field(default_factory=list, init=False)
    drafted_tokens: int = field(default=0, init=False)
    accepted_tokens: int = field(default=0, init=False)
    ended: Event = field(default_factory=Event, init=False)
    result: Outcome | PillionError | None = field(default=None, init=False)

    def note_boundaries(self, prompt: Prompt) -> None:
        within = [boundary for boundary in prompt.boundaries if boundary.position <= self.prompt_tokens]
        self.system_tokens = next((each.position for each in within if each.kind == "system"), 0)
        self.boundaries = tuple(each.position for each in within if each.kind in ("question", "reply"))
        self.turns = tuple(each.position for each in within if each.kind == "turn")

    def take_logits(self, span: Span, logits: Floats, peaks: Floats | None) -> Iterator[Delta]:
        """Scores the prompt if that was asked for, and samples if the span reached the end.

        A draft changes no sample. Where the sampled token is the drafted one, the next logits are already at hand.
        """
        assert self.generation
        end = span.start + len(span.tokens)
        if self.is_scoring:
            following = self.tokens[span.start + 1 : end + 1]
            self.prompt_logprobs[span.start :] = map(self.generation.score, logits, following, strict=False)
        if end < len(self.tokens) or len(self.tokens) == self.max_length:
            return
        draft = span.tokens[len(self.tokens) - span.start :]
        self.drafted_tokens += len(draft)
        for row, guess in enumerate([*draft, None], len(logits) - len(draft) - 1):
            yield self._sample(logits[row], None if peaks is None else peaks[row])
            if guess != self.tokens[-1] or self.finish_reason:
                return
            self.accepted_tokens += 1

    def _sample(self, logits: Floats, peaks: Floats | None) -> Delta:
        assert self.generation
        delta = self.generation.step(logits, peaks)
        assert delta.token is not None
        self.tokens.append(delta.token)
        if self.stopwatch.activity != "decode":
            self.stopwatch.switch("decode")
        return delta

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.generation and self.has_started_reply:
            return self.generation.finish_reason or ("length" if len(self.tokens) == self.max_length else None)
        return "length" if self.computed == self.max_length else None

    def conclude(self, reason: FinishReason) -> Outcome:
        generation = self.generation
        if generation and not generation.finish_reason:
            held_back = generation.finish(reason)
            if held_back.text or held_back.reasoning or held_back.tool_calls:
                self.deltas.put(held_back)
        stop_string = generation.stop_string if generation else None
        return Outcome(finish_reason=reason, stop_string=stop_string, **vars(self._tally(self.stopwatch.timings)))

    def tally(self) -> Tally:
        """So far. Any thread may ask."""
        return self.result if isinstance(self.result, Outcome) else self._tally(self.stopwatch.read())

    def _tally(self, timings: Timings) -> Tally:
        return Tally(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=len(self.tokens) - self.prompt_tokens,
            timings=timings,
            cache_miss=self.miss,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )

    def outcome(self) -> Outcome:
        """Waits for the end."""
        while not self.ended.wait(WAKE_SECONDS):
            pass
        if isinstance(self.result, PillionError):
            raise self.result
        assert self.result
        return self.result

    def add_to(self, totals: Totals) -> None:
        totals.count_request(self.result.finish_reason if isinstance(self.result, Outcome) else "failed")
        totals.prompt_tokens += self.prompt_tokens
        totals.cached_tokens += self.cached_tokens
        totals.completion_tokens += len(self.tokens) - self.prompt_tokens
        totals.drafted_tokens += self.drafted_tokens
        totals.accepted_tokens += self.accepted_tokens
        totals.seconds = Timings(*map(add, astuple(totals.seconds), astuple(self.stopwatch.timings), strict=True))

    def status(self) -> RequestStatus:
        completion = len(self.tokens) - self.prompt_tokens
        return RequestStatus(
            self.number,
            "queued" if not self.lease else "decode" if completion else "prefill",
            self.prompt_tokens,
            self.computed,
            completion,
        )
