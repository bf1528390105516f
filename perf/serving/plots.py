"""Summaries as pictures."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes

from perf import charts
from perf.errors import BenchmarkError
from perf.serving.report import FAILED, model_names
from perf.serving.summary import Figure, Summary
from perf.tables import number


def plot_run(summary: Summary, folder: Path) -> None:
    if summary.figures:
        _plot_figures(summary, folder / "figures.png")
    if summary.turns:
        _plot_turns(summary, folder / "conversations.png")


def plot_rates(summaries: Sequence[Summary], path: Path) -> None:
    """A row for each model, with a panel for each of its rates. An engine keeps its colour throughout."""
    names = list(dict.fromkeys(engine.name for summary in summaries for engine in summary.run.engines))
    rows: dict[str, list[tuple[str, Summary, dict[str, Figure]]]] = defaultdict(list)
    for summary in summaries:
        for (case, metric), figures in summary.comparisons().items():
            if metric.is_rate:
                rows[model_names(summary)].append((f"{case}: {metric.name}", summary, figures))
    if not rows:
        raise BenchmarkError("there is nothing to plot: the runs measured no rates")
    columns = max(map(len, rows.values()))
    title = "Tokens per second at the client (longer is faster)"
    with charts.panels(path, title, len(rows) * columns, columns=columns, height=_height(names), width=3.8) as panels:
        for row, (model, cells) in enumerate(rows.items()):
            in_row = panels[row * columns : (row + 1) * columns]
            for axes, (rate, summary, figures) in zip(in_row, cells, strict=False):
                _bars(axes, figures, {each.name: names.index(each.name) for each in summary.run.engines})
                axes.set_title(f"{model if axes is in_row[0] else ''}\n{rate}", loc="left")
            for axes in in_row[len(cells) :]:
                axes.remove()


def _plot_figures(summary: Summary, path: Path) -> None:
    colours = {engine.name: index for index, engine in enumerate(summary.run.engines)}
    comparisons = summary.comparisons()
    height = _height(list(colours))
    with charts.panels(path, model_names(summary), len(comparisons), columns=3, height=height) as panels:
        for axes, ((case, metric), figures) in zip(panels, comparisons.items(), strict=True):
            _bars(axes, figures, colours)
            better = "more" if metric.is_rate else "less"
            axes.set_title(f"{case}\n{metric.name}, {metric.unit} ({better} is better)", loc="left", wrap=True)


def _height(names: Sequence[str]) -> float:
    return 1 + 0.3 * len(names)


def _bars(axes: Axes, figures: Mapping[str, Figure], colours: Mapping[str, int]) -> None:
    """The median as a bar, and each round as a dot."""
    longest = max(value for figure in figures.values() for value in figure.by_round.values()) or 1
    for place, (name, colour) in enumerate(colours.items()):
        label, end = FAILED, 0.0
        if figure := figures.get(name):
            values = list(figure.by_round.values())
            axes.barh(place, figure.median, color=charts.colour(colour))
            if len(values) > 1:
                axes.plot(values, [place] * len(values), "k.", markersize=4)
            label, end = number(figure.median), max(values)
        axes.text(end + 0.02 * longest, place, label, va="center")
    axes.set_yticks(range(len(colours)), list(colours))
    axes.spines["bottom"].set_visible(False)
    axes.set(xticks=[], xlim=(0, 1.2 * longest), ylim=(len(colours) - 0.4, -0.6))


def _plot_turns(summary: Summary, path: Path) -> None:
    cases = list(dict.fromkeys(turn.case for turn in summary.turns))
    with charts.panels(path, model_names(summary), 2 * len(cases), columns=2, height=2.8) as panels:
        for case, left, right in zip(cases, panels[::2], panels[1::2], strict=True):
            waits: dict[str, dict[int, float]] = {engine.name: {} for engine in summary.run.engines}
            recomputed: dict[str, dict[int, float]] = {name: {} for name in waits}
            for turn in summary.turns:
                if turn.case == case:
                    waits[turn.engine][turn.number] = statistics.median(turn.first_token_seconds)
                    if turn.recomputed_tokens:
                        recomputed[turn.engine][turn.number] = statistics.median(turn.recomputed_tokens)
            charts.lines(left, waits, "turn", "first token (s)")
            charts.lines(right, recomputed, "turn", "recomputed tokens")
            left.set_title(str(case), loc="left")
