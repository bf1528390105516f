"""A run's summary as tables."""

import statistics
from collections.abc import Sequence

from perf.serving.metrics import DECODE, Metric
from perf.serving.records import Case
from perf.serving.summary import Figure, Summary, Turn, advantage
from perf.tables import MISSING, Table, number, percent

FAILED = "failed"


def tables(summary: Summary) -> list[Table]:
    details = [_bandwidth(summary), _orders(summary), *_conversations(summary), _footprints(summary)]
    return [*headline(summary), *(table for table in details if table.rows), setup([summary])]


def model_names(summary: Summary) -> str:
    return " and ".join(dict.fromkeys(engine.model.title for engine in summary.run.engines))


def headline(summary: Summary) -> list[Table]:
    return [comparison(summary), *([ratios(summary)] if len(summary.run.engines) > 1 else [])]


def comparison(summary: Summary) -> Table:
    run = summary.run
    names = [engine.name for engine in run.engines]
    rows = [
        [_label(case, metric), *(_with_spread(figures[name]) if name in figures else FAILED for name in names)]
        for (case, metric), figures in summary.comparisons().items()
    ]
    if len({engine.model.traffic for engine in run.engines}) > 1:
        sizes = [number(engine.model.traffic.weight_bytes / 1e6) for engine in run.engines]
        rows.append(["weights read per token (MB)", *sizes])
    method = f"Median (lowest to highest) of {run.rounds} rounds." if run.rounds > 1 else "One round, in one order."
    if run.pause_seconds:
        method += f" Each turn followed a pause of {run.pause_seconds:g} s."
    failures = [f"No figure for {failure}" for failure in summary.failures]
    return Table(model_names(summary), ["", *names], rows, [method, *summary.notes, *failures])


def ratios(summary: Summary) -> Table:
    first, *others = (engine.name for engine in summary.run.engines)
    rows = []
    for (case, metric), figures in summary.comparisons().items():
        found = [first in figures and name in figures and advantage(figures[first], figures[name]) for name in others]
        if any(found):
            rows.append([f"{case}: {metric.name}", *(f"{ratio:.2f}x" if ratio else MISSING for ratio in found)])
    return Table(f"How many times as fast {first} is: {model_names(summary)}", ["", *others], rows)


def _label(case: Case, metric: Metric) -> str:
    return f"{case}: {metric.name} ({metric.unit})"


def _with_spread(figure: Figure) -> str:
    values = figure.by_round.values()
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    return number(figure.median) + spread


def bytes_read(summary: Summary, figure: Figure) -> float:
    """For the token in the middle of a reply."""
    [engine] = (engine for engine in summary.run.engines if engine.name == figure.engine)
    return engine.model.traffic.bytes_at(figure.case.prompt_tokens + figure.case.reply_tokens / 2)


def _bandwidth(summary: Summary) -> Table:
    models = {engine.name: engine.model for engine in summary.run.engines}
    rows = []
    for figure in summary.figures:
        if figure.metric == DECODE:
            traffic, read = models[figure.engine].traffic, bytes_read(summary, figure)
            rate = read * figure.median
            sizes = [traffic.weight_bytes / 1e6, (read - traffic.weight_bytes) / 1e6]
            share = percent(rate / summary.run.machine.ceilings.read_bytes)
            rows.append([str(figure.case), figure.engine, *map(number, [figure.median, *sizes, rate / 1e9]), share])
    header = ["After a", "Engine", "Tokens/s", "Weights per token (MB)", "State (MB)", "GB/s", "Of the CPU's ceiling"]
    return Table("Bytes read while decoding", header, rows)


def _orders(summary: Summary) -> Table:
    names = [engine.name for engine in summary.run.engines]
    rows = [
        [_label(case, metric), name, number(figure.in_order(True)), number(figure.in_order(False))]
        for (case, metric), figures in summary.comparisons().items()
        for name, figure in figures.items()
        if summary.run.rounds > 1 and len(names) > 1
    ]
    return Table("Both orders", ["", "Engine", f"{names[0]} first", f"{names[0]} last"], rows)


def _conversations(summary: Summary) -> list[Table]:
    header = ["Engine", "Turn", "First token (s)", "Prompt tokens", "Recomputed", "Equals a cold run"]
    return [
        Table(str(case).capitalize(), header, [_turn_row(turn) for turn in summary.turns if turn.case == case])
        for case in summary.run.cases
    ]


def _turn_row(turn: Turn) -> list[str]:
    def count(tokens: Sequence[int]) -> str:
        return f"{statistics.median(tokens):,.0f}" if tokens else MISSING

    return [
        turn.engine,
        str(turn.number),
        number(statistics.median(turn.first_token_seconds)),
        count(turn.prompt_tokens),
        count(turn.recomputed_tokens),
        {True: "yes", False: "no", None: MISSING}[turn.matches_cold],
    ]


def _footprints(summary: Summary) -> Table:
    rows = []
    for each in summary.footprints:
        sizes = [size and size / 1e6 for size in (each.private_bytes, each.shared_bytes, each.resident_bytes)]
        rows.append([str(each.case), each.engine, number(each.startup_seconds), *map(number, sizes)])
    header = ["", "Engine", "Start-up (s)", "Private (MB)", "Shared (MB)", "Resident (MB)"]
    return Table("Start-up and peak memory", header, rows)


def setup(summaries: Sequence[Summary]) -> Table:
    runs = [summary.run for summary in summaries]
    rows = dict.fromkeys(
        (engine.name, engine.version, engine.model.title, next(iter(engine.model.sha256.values()))[:12])
        for run in runs
        for engine in run.engines
    )
    machines = {(run.machine.processor, run.machine.threads): f"{run.started[:10]}, {run.machine}" for run in runs}
    return Table("Set-up", ["Engine", "Version", "Model", "SHA-256"], list(rows), list(machines.values()))
