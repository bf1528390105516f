"""What the engine tells its caller: `Progress` while it loads, a `Delta` for each token, and a last `Outcome`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["end", "stop_string", "length", "tool_calls", "cancelled"]
Progress = Callable[[str, int, int], None]
"""Told (what is being done, units finished, units in all) during slow start-up work."""


@dataclass(frozen=True)
class Logprob:
    token: int
    piece: bytes
    logprob: float
    alternatives: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class ToolCallDelta:
    """Part of call number `index`. The first part has the whole name; the parts' arguments add up to a JSON object."""

    index: int
    name: str | None = None
    arguments: str = ""


@dataclass(frozen=True)
class Delta:
    """What one token adds. It may be nothing: half a character, or text that could still become a stop string.

    `token` is None in a last delta that only releases text held back.
    """

    token: int | None
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    logprob: Logprob | None = None


@dataclass
class Timings:
    """Where a reply's time went, in seconds."""

    queue: float = 0.0
    tokenise: float = 0.0
    restore: float = 0.0
    prefill: float = 0.0
    checkpoint: float = 0.0
    decode: float = 0.0


@dataclass(frozen=True)
class CacheMiss:
    """Where the prompt left the longest one cached, and why the tokens before that were or were not reused."""

    position: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Tally:
    """A reply's counts and times."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    timings: Timings = field(default_factory=Timings)
    cache_miss: CacheMiss | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted


@dataclass(frozen=True, kw_only=True)
class Outcome(Tally):
    finish_reason: FinishReason
    stop_string: str | None = None
