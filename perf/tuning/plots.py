"""The tuning commands' results as pictures."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from perf import charts
from perf.tables import number, percent
from perf.tuning.commands import Speed
from perf.tuning.operators import Rate

LABEL_CHARACTERS = 60


def plot_kernels(rates: Sequence[Rate], title: str, path: Path) -> None:
    formats = list(dict.fromkeys(rate.subject for rate in rates))
    batches = list(dict.fromkeys(rate.tokens for rate in rates))
    shares = [[rate.share for rate in rates if rate.subject == name] for name in formats]
    with charts.panels(path, title, 1, columns=1, height=1 + 0.28 * len(formats)) as [axes]:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for rate in rates:
            bound = rate.limit == "bandwidth"
            speed = (
                f"{number(rate.bytes_per_second / 1e9)} GB/s"
                if bound
                else f"{number(rate.products_per_second / 1e9)} GMAC/s"
            )
            place = batches.index(rate.tokens), formats.index(rate.subject)
            colour = "white" if rate.share > 0.6 else "black"
            axes.text(*place, f"{percent(rate.share)}, {speed}", ha="center", va="center", color=colour, size="small")
        axes.set_xticks(range(len(batches)), map(str, batches))
        axes.set_yticks(range(len(formats)), formats)
        axes.set(xlabel="tokens", title="share of the ceiling that binds, and the rate")


def plot_attention(rates: Sequence[Rate], title: str, path: Path) -> None:
    shares: dict[int, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for rate in rates:
        shares[rate.tokens][f"heads {rate.subject}"][rate.depth] = 100 * rate.share
    with charts.panels(path, title, len(shares), columns=3, height=3.2) as panels:
        for axes, (tokens, series) in zip(panels, shares.items(), strict=True):
            charts.lines(axes, series, "depth (tokens)", "% of the ceiling that binds")
            axes.set(title=f"batch of {tokens}", ylim=(0, max(100, axes.get_ylim()[1])))


def plot_depth(speeds: Sequence[Speed], title: str, path: Path) -> None:
    series = {
        "prefill": {speed.depth: speed.prefill_tokens_per_second for speed in speeds},
        "decode": {speed.depth: speed.decode_tokens_per_second for speed in speeds},
    }
    with charts.panels(path, title, len(series), columns=2, height=3.2) as panels:
        for axes, (name, points) in zip(panels, series.items(), strict=True):
            charts.lines(axes, {name: points}, "depth (tokens)", f"{name} (tokens/s)")


def plot_profile(parts: Mapping[str, float], title: str, path: Path) -> None:
    milliseconds = [1e3 * seconds for seconds in parts.values()]
    with charts.panels(path, title, 1, columns=1, height=0.8 + 0.3 * len(parts)) as [axes]:
        bars = axes.barh(range(len(parts)), milliseconds, color=charts.colour(0))
        axes.bar_label(bars, [number(each) for each in milliseconds], padding=3)
        axes.set_yticks(range(len(parts)), [textwrap.shorten(label, LABEL_CHARACTERS) for label in parts])
        axes.set(xlabel="ms", xlim=(0, 1.15 * max(milliseconds)), ylim=(len(parts) - 0.4, -0.6))
