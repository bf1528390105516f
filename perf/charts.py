"""What the plots have in common."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "osx^+dv"  # hollow and unlike, so that equal lines do not hide each other
STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "text.parse_math": False,  # names of engines and files may hold dollar signs
}
PANEL_INCHES = 4.6
DOTS_PER_INCH = 120


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


@contextmanager
def panels(
    path: Path, title: str, count: int, *, columns: int, height: float, width: float = PANEL_INCHES
) -> Iterator[list[Axes]]:
    """Yields `count` axes, each `height` inches high, and then saves the picture."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    with matplotlib.style.context(STYLE):
        figure = Figure((max(width * columns, 2 * PANEL_INCHES), height * rows + 0.5), layout="constrained")
        figure.suptitle(title, fontweight="bold")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        figure.savefig(path, format="png", dpi=DOTS_PER_INCH)


def lines(axes: Axes, series: Mapping[str, Mapping[int, float]], x_label: str, y_label: str) -> None:
    """One line per series, over evenly spaced steps."""
    steps = sorted({step for points in series.values() for step in points})
    for index, (name, points) in enumerate(series.items()):
        places = [steps.index(step) for step in points]
        axes.plot(
            places,
            list(points.values()),
            color=colour(index),
            marker=MARKERS[index % len(MARKERS)],
            fillstyle="none",
            label=name,
        )
    axes.set_xticks(range(len(steps)), [f"{step:,}" for step in steps])
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(axis="y", alpha=0.3)
    if len(series) > 1:
        axes.legend()
