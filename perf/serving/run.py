"""Runs every case on every engine, one server at a time."""

import contextlib
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from perf import load, machine
from perf.errors import BenchmarkError
from perf.serving.engines import EngineSpec
from perf.serving.records import Case, EngineRecord, RunFolder, RunRecord
from perf.serving.scenarios import SCENARIOS, TURNS
from perf.serving.server import LaunchError
from perf.serving.trial import Run, Trial


def in_order[Item](engines: Sequence[Item], round_number: int) -> Sequence[Item]:
    """Whoever goes later meets a hotter machine, so even rounds run in reverse."""
    return engines if round_number % 2 else engines[::-1]


def measure(
    engines: Sequence[EngineSpec],
    cases: Sequence[Case],
    out: Path,
    *,
    rounds: int,
    threads: int | None,
    pause: float = 0,
    cold_turns: int = TURNS,
    request_fields: Mapping[str, Any] | None = None,
    report: Callable[[str], None],
) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise BenchmarkError(f"{out} is not an empty folder; a run needs one of its own")
    versions = {engine.name: engine.version() for engine in engines}
    report("; ".join(f"{name}: {version}" for name, version in versions.items()))
    # Python runs too many other things to count as an engine.
    programs = {load.program_name(engine.program) for engine in engines}
    programs = {name for name in programs if not name.lower().startswith("python")}
    load.require_quiet_machine(programs)
    records = [EngineRecord(engine.name, versions[engine.name], engine.model.facts) for engine in engines]
    host = machine.measure_machine(threads)
    folder = RunFolder(out)
    record = RunRecord(datetime.now(UTC).isoformat(timespec="seconds"), host, records, list(cases), rounds, pause)
    folder.describe(record)
    # A new seed makes new prompts, which no cache on disk can hold from an earlier run.
    run = Run(folder, host.threads, secrets.randbits(64), programs, cold_turns, request_fields or {})
    for round_number in range(1, rounds + 1):
        for case in cases:
            for engine in in_order(engines, round_number):
                report(f"round {round_number} of {rounds}: {case}: {engine.name}")
                time.sleep(pause)
                with contextlib.suppress(LaunchError):  # it is in the folder, and the summary reports it
                    SCENARIOS[case.scenario](Trial(run, engine, case, round_number))
        record = replace(record, machine=machine.remeasure(record.machine))
        folder.describe(record)
