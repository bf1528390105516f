"""What the scheduler knows about a request."""

from dataclasses import dataclass, field, replace
from threading import Lock
from time import perf_counter
from typing import Literal

from pillion.engine.cache.checkpoints import Worth
from pillion.engine.cache.prefix_cache import Lease
from pillion.engine.events import CacheMiss, Timings
from pillion.engine.scheduling.guessing import Guesser

Activity = Literal["queue", "tokenise", "restore", "prefill", "checkpoint", "decode"]


class Stopwatch:
    """Charges every moment to one activity, so that the timings add up to the whole wait."""

    def __init__(self) -> None:
        self.timings = Timings()
        self.activity: Activity = "tokenise"
        self._since = perf_counter()
        self._lock = Lock()

    def switch(self, activity: Activity) -> None:
        with self._lock:
            now = perf_counter()
            self._charge(self.timings, now)
            self.activity, self._since = activity, now

    def read(self) -> Timings:
        """A copy that includes the activity under way."""
        with self._lock:
            timings = replace(self.timings)
            self._charge(timings, perf_counter())
        return timings

    def _charge(self, timings: Timings, now: float) -> None:
        setattr(timings, self.activity, getattr(timings, self.activity) + now - self._since)


@dataclass(eq=False, kw_only=True)
class Request:
    """`tokens` is the prompt, and grows by each token generated."""

    tokens: list[int]
    max_length: int  # of prompt and reply together; with no room for a reply, no logits are needed
    priority: int = 0
    scope: str = ""  # it shares state only with requests of the same scope
    scores_prompt: bool = False  # it needs the logits of every prompt token
    reuses_prompt: bool = True
    system_tokens: int = 0
    boundaries: tuple[int, ...] = ()  # after the system prompt: where later prompts are likely to part from this one
    turns: tuple[int, ...] = ()  # where an edit of the history would
    stored: int = 0  # tokens that can be loaded from a snapshot
    in_background: bool = False  # nobody asked for it: it waits for no seat, and computes no long prompt
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    prompt_tokens: int = field(init=False)
    lease: Lease | None = field(default=None, init=False)
    cached_tokens: int = field(default=0, init=False)
    miss: CacheMiss | None = field(default=None, init=False)  # from a snapshot, unless the cache has a nearer prompt
    fork: int = field(default=0, init=False)  # where it parted from another prompt
    marks: dict[int, Worth] = field(default_factory=dict, init=False)  # checkpoints still to take
    last_mark: int = field(default=0, init=False)
    arrival: int = field(default=0, init=False)
    deadline: int = field(default=0, init=False)
    leader: Request | None = field(default=None, init=False)  # it is computing the first `shared` tokens of this one
    shared: int = field(default=0, init=False)
    guesser: Guesser = field(default_factory=Guesser, init=False)
    is_rewound: bool = field(default=False, init=False)  # a wrong draft sent its recurrent state back a few tokens

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def computed(self) -> int:
        lease = self.lease
        return lease.position if lease else 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_reading(self) -> bool:
        """Whether its tokens go into steps in chunks: those of its prompt, or of its reply after a pause."""
        return self.unread > 1 and not self.is_rewound

    @property
    def draft_room(self) -> int:
        """How many tokens may be drafted. Each needs room for its state, and for the token sampled after it."""
        if not (self.lease and self.has_started_reply):
            return 0
        return min(self.lease.reserved, self.max_length - 1) - len(self.tokens)

    @property
    def has_started_reply(self) -> bool:
        return len(self.tokens) > self.prompt_tokens

    @property
    def is_scoring(self) -> bool:
        return self.scores_prompt and not self.has_started_reply

    @property
    def reusable(self) -> int:
        """The most tokens that may come from a cache. Logits are never cached."""
        starts_afresh = self.is_scoring or not (self.reuses_prompt or self.has_started_reply)
        return 0 if starts_afresh else len(self.tokens) - (self.max_length > self.prompt_tokens)
