"""What a running engine reports about itself. None of it holds users' text."""

from dataclasses import dataclass, field
from typing import Literal

from pillion.engine.events import Timings


@dataclass
class Totals:
    """Counts since the engine started."""

    requests: dict[str, int] = field(default_factory=dict)  # by finish reason, `failed` or `refused`
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    steps: int = 0
    pauses: int = 0
    checkpoints: int = 0
    evicted_tokens: int = 0
    snapshots_written: int = 0
    snapshot_bytes_written: int = 0
    snapshots_restored: int = 0
    seconds: Timings = field(default_factory=Timings)

    def count_request(self, ending: str) -> None:
        # A new dictionary, so that a status being copied never sees one change.
        self.requests = self.requests | {ending: self.requests.get(ending, 0) + 1}


@dataclass(frozen=True)
class MemoryUse:
    """In bytes."""

    budget: int
    weights: int
    workspace: int
    state_capacity: int
    state_active: int  # held by running requests
    state_cached: int


@dataclass(frozen=True)
class RequestStatus:
    id: int
    phase: Literal["queued", "prefill", "decode"]
    prompt_tokens: int
    computed_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Status:
    backend: str
    accepting: bool
    context: int
    parallel: int
    running: int
    queued: int
    queue_limit: int
    cached_tokens: int
    memory: MemoryUse
    totals: Totals
    requests: list[RequestStatus]
