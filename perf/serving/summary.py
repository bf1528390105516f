"""Computes a run's summary from its folder alone."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import computed_field

from perf.serving.checks import RejectedError, Reply, accept
from perf.serving.metrics import Metric, measure_trial
from perf.serving.records import WARM_UP, Case, LaunchRecord, RequestRecord, RunFolder, RunRecord


@dataclass
class Figure:
    case: Case
    metric: Metric
    engine: str
    by_round: dict[int, float] = field(default_factory=dict)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float:
        return statistics.median(self.by_round.values())

    def in_order(self, forward: bool) -> float | None:
        values = [value for round_number, value in self.by_round.items() if round_number % 2 == forward]
        return statistics.median(values) if values else None


@dataclass
class Turn:
    """The lists have an entry for each round that passed."""

    case: Case
    engine: str
    number: int
    first_token_seconds: list[float] = field(default_factory=list)
    prompt_tokens: list[int] = field(default_factory=list)
    recomputed_tokens: list[int] = field(default_factory=list)
    matches_cold: bool | None = None


@dataclass(frozen=True)
class Footprint:
    """The median start-up time and the peak memory of an engine's launches for one case."""

    case: Case
    engine: str
    command: list[str]
    startup_seconds: float
    private_bytes: int | None
    shared_bytes: int | None
    resident_bytes: int | None


@dataclass
class Summary:
    run: RunRecord
    figures: list[Figure] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def comparisons(self) -> dict[tuple[Case, Metric], dict[str, Figure]]:
        grouped: dict[tuple[Case, Metric], dict[str, Figure]] = defaultdict(dict)
        for figure in self.figures:
            grouped[figure.case, figure.metric][figure.engine] = figure
        return dict(grouped)


def advantage(figure: Figure, other: Figure) -> float | None:
    """How many times as fast the first is. A share of the CPU has no such ratio."""
    if figure.metric.is_rate:
        return figure.median / other.median
    return other.median / figure.median if figure.metric.unit == "s" else None


def summarise(folder: Path) -> Summary:
    run, launches, requests = RunFolder(folder).read()
    sent: dict[int, list[RequestRecord]] = defaultdict(list)
    for request in requests:
        sent[request.launch].append(request)
    summary = Summary(run)
    for case in run.cases:
        for engine in run.engines:
            own = [launch for launch in launches if (launch.case, launch.engine) == (case, engine.name)]
            _Series(summary, case, engine.name, sent).add(own)
    summary.notes = list(dict.fromkeys(summary.notes))
    return summary


class _Series:
    """Adds one engine's rounds of one case to a summary."""

    def __init__(self, summary: Summary, case: Case, engine: str, sent: dict[int, list[RequestRecord]]) -> None:
        self.summary, self.case, self.engine, self.sent = summary, case, engine, sent
        self.figures: dict[Metric, Figure] = {}
        self.turns: dict[str, Turn] = {}

    def add(self, launches: Sequence[LaunchRecord]) -> None:
        passed = []
        for round_number in range(1, self.summary.run.rounds + 1):
            in_round = [launch for launch in launches if launch.round == round_number]
            timed = [launch for launch in in_round if launch.timed]
            with self._noting_failure(f"round {round_number}"):
                replies = self._replies(timed)
                for metric, value in measure_trial(self.case, timed[0], replies).items():
                    figure = self.figures.setdefault(metric, Figure(self.case, metric, self.engine))
                    figure.by_round[round_number] = value
                if self.case.history:
                    self._add_turns(replies, [launch for launch in in_round if not launch.timed])
                passed += timed
        self.summary.figures += self.figures.values()
        self.summary.turns += self.turns.values()
        if passed:
            self.summary.footprints.append(_footprint(passed))

    def _replies(self, launches: Sequence[LaunchRecord]) -> dict[str, list[Reply]]:
        """One bad request spoils the rest: the others had the server to themselves, or a different history."""
        if not launches:
            raise RejectedError("the run was interrupted before it")
        replies = defaultdict(list)
        for launch in launches:
            # A busy machine changes the times, but not the text that a cold run is for.
            if problem := launch.error or (launch.timed and launch.disturbance):
                raise RejectedError(problem)
            for request in self.sent[launch.number]:
                if request.role != WARM_UP:
                    replies[request.role].append(self._accept(request))
                elif request.error:
                    raise RejectedError(f"the warm-up failed: {request.error}")
        return replies

    def _accept(self, request: RequestRecord) -> Reply:
        reply = accept(request)
        if reply.packed:
            self.summary.notes.append(f"{self.engine} packs several tokens into one event; its rates count tokens.")
        if reply.usage.cached_tokens is None:
            self.summary.notes.append(f"{self.engine} reports no cached tokens; only new prompts rule out its cache.")
        return reply

    def _add_turns(self, replies: dict[str, list[Reply]], cold_launches: Sequence[LaunchRecord]) -> None:
        for number, (role, [reply]) in enumerate(replies.items(), 1):
            turn = self.turns.setdefault(role, Turn(self.case, self.engine, number))
            turn.first_token_seconds.append(reply.wait)
            turn.prompt_tokens.append(reply.usage.prompt_tokens)
            if reply.usage.cached_tokens is not None:
                turn.recomputed_tokens.append(reply.usage.prompt_tokens - reply.usage.cached_tokens)
        for launch in cold_launches:
            with self._noting_failure("cold run"):
                for role, [cold] in self._replies([launch]).items():
                    self.turns[role].matches_cold = cold.text == replies[role][0].text

    @contextlib.contextmanager
    def _noting_failure(self, part: str) -> Iterator[None]:
        try:
            yield
        except RejectedError as error:
            self.summary.failures.append(f"{self.engine}, {self.case}, {part}: {' '.join(str(error).split())}")


def _footprint(launches: Sequence[LaunchRecord]) -> Footprint:
    def peak(values: Iterable[int | None]) -> int | None:
        return max(filter(None, values), default=None)

    return Footprint(
        case=launches[0].case,
        engine=launches[0].engine,
        command=launches[0].command,
        startup_seconds=statistics.median(launch.startup_seconds for launch in launches),
        private_bytes=peak(launch.private_bytes for launch in launches),
        shared_bytes=peak(launch.shared_bytes for launch in launches),
        resident_bytes=peak(launch.resident_bytes for launch in launches),
    )
