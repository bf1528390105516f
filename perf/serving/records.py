"""The run folder: raw observations only, from which every figure can be computed again."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from perf.errors import BenchmarkError
from perf.machine import Machine
from perf.model import ModelFacts

Scenario = Literal["single", "clients", "voice", "agent", "restart", "overtake", "tasks", "idle"]
History = Literal["verbatim", "reformatted", "clock"]
WARM_UP = "warm-up"


@dataclass(frozen=True)
class Case:
    """A scenario at one size. Each engine gets a fresh launch for it in each round."""

    scenario: Scenario
    prompt_tokens: int
    reply_tokens: int
    clients: int = 1
    history: History | None = None
    rehearsed: bool = False  # the same work is sent once before, with other prompts

    def __str__(self) -> str:
        prompt = f"{self.prompt_tokens:,}-token"
        return {
            "single": f"{prompt} prompt",
            "clients": f"{self.clients} clients",
            "voice": f"voice conversation, {self.history}",
            "agent": f"agent conversation, {prompt} system prompt, {self.history}",
            "restart": f"restart, {prompt} system prompt",
            "overtake": f"short request behind a {prompt} prompt",
            "tasks": "chat tasks",
            "idle": "idle",
        }[self.scenario]


@dataclass(frozen=True)
class EngineRecord:
    name: str
    version: str
    model: ModelFacts


@dataclass(frozen=True)
class RunRecord:
    started: str
    machine: Machine
    engines: list[EngineRecord]
    cases: list[Case]
    rounds: int
    pause_seconds: float = 0


class Event(NamedTuple):
    seconds: float  # since the request was sent
    text: str
    tokens: int  # by the harness's own count of the text


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None


@dataclass
class RequestRecord:
    """`role` is the request's part in its scenario, and `body` names a line of prompts.jsonl."""

    launch: int
    role: str
    body: str
    fresh: bool  # nothing of the prompt may come from a cache
    prompt_tokens: int | None = None  # the harness's own count, where no template adds to it
    reply_tokens: int | None = None  # where the request fixes the reply's length
    sent: float = 0.0  # seconds on one clock for the whole launch
    events: list[Event] = field(default_factory=list)
    usage: Usage | None = None
    error: str | None = None

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events)


@dataclass
class LaunchRecord:
    """One life of a server. One that is not `timed` gives a cold run's text. `disturbance` is other processes' load."""

    number: int
    engine: str
    case: Case
    round: int
    timed: bool
    command: list[str]
    startup_seconds: float = 0.0
    private_bytes: int | None = None
    shared_bytes: int | None = None
    resident_bytes: int | None = None
    idle_cores: float | None = None
    disturbance: str | None = None
    error: str | None = None


class RunFolder:
    """Lines are added as they are measured, so an interrupted run keeps what it had."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._bodies: set[str] = set()

    def describe(self, run: RunRecord) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "run.json").write_bytes(TypeAdapter(RunRecord).dump_json(run, indent=1) + b"\n")
        for name in ("launches.jsonl", "requests.jsonl", "prompts.jsonl"):
            (self.path / name).touch()

    def add_body(self, body: dict[str, Any]) -> str:
        """Stores a request's body once, however many engines get it, and returns its name."""
        name = hashlib.sha256(repr(body).encode()).hexdigest()[:12]
        if name not in self._bodies:
            self._bodies.add(name)
            self._append("prompts.jsonl", {"name": name, "body": body})
        return name

    def add_launch(self, launch: LaunchRecord, requests: list[RequestRecord]) -> None:
        for request in requests:
            self._append("requests.jsonl", request)
        self._append("launches.jsonl", launch)

    def read(self) -> tuple[RunRecord, list[LaunchRecord], list[RequestRecord]]:
        run = self._parse("run.json", RunRecord, self._text("run.json"))
        return run, self._lines("launches.jsonl", LaunchRecord), self._lines("requests.jsonl", RequestRecord)

    def _append(self, name: str, record: object) -> None:
        with (self.path / name).open("ab") as stream:
            stream.write(TypeAdapter(type(record)).dump_json(record) + b"\n")

    def _text(self, name: str) -> str:
        if not (self.path / name).is_file():
            raise BenchmarkError(f"{self.path} is not a run folder: it has no {name}")
        return (self.path / name).read_text(encoding="utf-8-sig", errors="replace")

    def _lines[Record](self, name: str, kind: type[Record]) -> list[Record]:
        return [self._parse(name, kind, line) for line in self._text(name).split("\n") if line.strip()]

    def _parse[Record](self, name: str, kind: type[Record], text: str) -> Record:
        try:
            return TypeAdapter(kind).validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            reason = ": ".join(map(str, (*fault["loc"], fault["msg"])))
            raise BenchmarkError(f"{self.path / name} is damaged: {reason}") from None
