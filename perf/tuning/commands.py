"""The `kernels`, `attention`, `depth` and `profile` commands. They import the backend only when they run."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from perf import options
from perf.errors import BenchmarkError
from perf.model import Model, Traffic
from perf.prose import PromptWriter
from perf.sitting import Sitting
from perf.tables import Table, number, percent
from pillion.engine.state_layout import CacheType, StateLayout
from pillion.quant.formats import FORMATS

if TYPE_CHECKING:
    from perf.tuning.operators import Heads, Rate

Seconds = Annotated[float, typer.Option(min=0, max=600, help="How long to repeat each step, at least three times.")]
Cache = Annotated[CacheType, typer.Option(help="How keys and values are stored.")]
Sequences = Annotated[int, typer.Option(min=1, max=256, help="Sequences in a step.")]
Side = Annotated[int, typer.Option(min=32, max=32768)]
MOST_TOKENS = 8192
TEXT_TOKENS = 2048
TURN_SECONDS = 0.1
RATE_HEADER = ["Time (us)", "GB/s", "GMAC/s", "Limit", "Of that ceiling"]


def kernels(
    formats: Annotated[str, typer.Option(help="Weight formats, or all.")] = "all",
    tokens: Annotated[str, typer.Option(help="Batch sizes.")] = "1,2,4,16,512",
    rows: Side = 8192,
    columns: Side = 2048,
    threads: options.Threads = None,
    seconds: Seconds = 0.2,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time the matrix kernels by format and batch size, against the bandwidth or arithmetic ceiling."""
    from perf.tuning.operators import Matrices

    names = list(FORMATS) if formats == "all" else options.choices(formats, "--formats", list(FORMATS))
    batches = options.numbers(tokens, "--tokens", most=MOST_TOKENS)
    sitting = Sitting(threads)
    timings = []
    for name in names:
        matrices = Matrices(name, rows, columns)
        timings += [matrices.time(batch, sitting.threads, seconds) for batch in batches]
    ceilings = sitting.final_ceilings()
    rates = [timing.against(ceilings) for timing in timings]
    title = f"Matrices of {rows:,} by {columns:,} random weights"
    cells = [[rate.subject, str(rate.tokens), *_rate_cells(rate)] for rate in rates]
    sitting.publish(rates, Table(title, ["Format", "Tokens", *RATE_HEADER], cells), as_json)
    if plot:
        from perf.tuning.plots import plot_kernels

        plot_kernels(rates, title, plot)


def attention(
    heads: Annotated[str, typer.Option(help="Shapes, as query heads/stored heads/head size.")] = "32/32/64,16/2/256",
    depths: Annotated[str, typer.Option(help="Tokens already in the context.")] = "128,1024,4096,16384",
    tokens: Annotated[str, typer.Option(help="Batch sizes.")] = "1,512",
    cache_type: Cache = "f16",
    threads: options.Threads = None,
    seconds: Seconds = 0.2,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time attention by depth of context, against the bandwidth or arithmetic ceiling."""
    from perf.tuning.operators import time_attention
    from perf.tuning.step import StepShape

    layers = [_heads(text) for text in heads.split(",")]
    shapes = [
        StepShape(batch, depth, outputs=batch)
        for batch in options.numbers(tokens, "--tokens", most=MOST_TOKENS)
        for depth in options.numbers(depths, "--depths", least=0)
    ]
    sitting = Sitting(threads)
    timings = [time_attention(each, cache_type, shape, sitting.threads, seconds) for each in layers for shape in shapes]
    ceilings = sitting.final_ceilings()
    rates = [timing.against(ceilings) for timing in timings]
    title = f"One layer of attention, {cache_type} cache"
    cells = [[rate.subject, str(rate.tokens), f"{rate.depth:,}", *_rate_cells(rate)] for rate in rates]
    sitting.publish(rates, Table(title, ["Heads", "Tokens", "Depth", *RATE_HEADER], cells), as_json)
    if plot:
        from perf.tuning.plots import plot_attention

        plot_attention(rates, title, plot)


@dataclass(frozen=True)
class Speed:
    depth: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    decode_bytes_per_second: float
    share_of_ceiling: float

    def cells(self) -> list[str]:
        figures = (self.prefill_tokens_per_second, self.decode_tokens_per_second, self.decode_bytes_per_second / 1e9)
        return [f"{self.depth:,}", *map(number, figures), percent(self.share_of_ceiling)]


def depth(
    model: options.ModelName,
    depths: Annotated[str, typer.Option(help="Tokens already in the context.")] = "0,1024,4096",
    tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS, help="Tokens in a prefill step.")] = 256,
    cache_type: Cache = "f16",
    threads: options.Threads = None,
    seconds: Seconds = 0.5,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Time a model's prefill and decode steps on the CPU backend, by depth of context."""
    from perf.ceilings import ReadCeiling
    from perf.tuning.step import Step, StepShape, repeat

    positions = options.numbers(depths, "--depths", least=0)
    weights = Model(model)
    layout, text = StateLayout(weights.graph, cache_type), _text(weights)
    traffic = Traffic.of(weights.graph, layout)
    sitting = Sitting(threads)
    ceiling = ReadCeiling(sitting.threads)

    def speed_at(position: int) -> Speed:
        with Step(weights.graph, layout, StepShape(tokens, position), sitting.threads, text) as step:
            prefill = tokens / step.seconds(seconds)
        with Step(weights.graph, layout, StepShape(1, position), sitting.threads, text) as step:
            # In turn, since bandwidth changes with the power mode and with other tenants.
            pairs = repeat(lambda: (1 / step.seconds(min(seconds, TURN_SECONDS)), ceiling.bytes_per_second()), seconds)
        read, decode = traffic.bytes_at(position + 1), statistics.median(rate for rate, _ in pairs)
        share = statistics.median(rate * read / most for rate, most in pairs)
        return Speed(position, prefill, decode, decode * read, share)

    speeds = [speed_at(position) for position in positions]
    cells = [speed.cells() for speed in speeds]
    header = ["Depth", f"Prefill of {tokens} (tokens/s)", "Decode (tokens/s)", "GB/s", "Of the ceiling"]
    sitting.publish(speeds, Table(weights.title, header, cells), as_json)
    if plot:
        from perf.tuning.plots import plot_depth

        plot_depth(speeds, weights.title, plot)


def profile(
    model: options.ModelName,
    tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS, help="Tokens of each sequence in the step.")] = 1,
    depth: Annotated[int, typer.Option(min=0, max=options.LARGEST_NUMBER, help="Tokens already in the context.")] = 700,
    sequences: Sequences = 1,
    draft: Annotated[bool, typer.Option("--draft", help="Logits for every token, as a draft needs.")] = False,
    cache_type: Cache = "f16",
    threads: options.Threads = None,
    seconds: Seconds = 1.0,
    as_json: options.Json = False,
    plot: options.Plot = None,
) -> None:
    """Show where one step of a model spends its time on the CPU backend, operator by operator."""
    from perf.tuning.step import Step, StepShape

    weights = Model(model)
    layout, text = StateLayout(weights.graph, cache_type), _text(weights)
    sitting = Sitting(threads)
    shape = StepShape(tokens, depth, sequences, outputs=tokens if draft else 1)
    with Step(weights.graph, layout, shape, sitting.threads, text) as step:
        whole = step.seconds(seconds)
        parts = dict(sorted(step.profile(seconds).items(), key=lambda part: -part[1]))
    total = sum(parts.values())
    title = f"{weights.title}: {sequences} x {tokens} tokens at depth {depth:,}"
    cells = [[label, number(1e3 * part), f"{part / total:.1%}"] for label, part in parts.items()]
    note = (
        f"The parts add up to {number(1e3 * total)} ms. Run in one piece, the step takes {number(1e3 * whole)} ms, "
        f"which is {number(tokens * sequences / whole)} tokens/s."
    )
    results = {"step_seconds": whole, "operator_seconds": parts}
    sitting.publish(results, Table(title, ["Operators", "Time (ms)", "Share"], cells, [note]), as_json)
    if plot:
        from perf.tuning.plots import plot_profile

        plot_profile(parts, title, plot)


def _rate_cells(rate: Rate) -> list[str]:
    figures = (rate.operator_seconds * 1e6, rate.bytes_per_second / 1e9, rate.products_per_second / 1e9)
    return [*map(number, figures), rate.limit, percent(rate.share)]


def _heads(text: str) -> Heads:
    from perf.tuning.operators import Heads

    shape = re.fullmatch(r"([1-9]\d{0,2})/([1-9]\d{0,2})/([1-9]\d{1,2})", text.strip())
    if not shape or int(shape[1]) % int(shape[2]) or int(shape[3]) % 16:
        raise BenchmarkError(f"--heads takes shapes such as 16/2/256, with whole groups and sizes in 16s, not {text!r}")
    return Heads(*map(int, shape.groups()))


def _text(model: Model) -> Sequence[int]:
    return model.tokenizer.encode(PromptWriter(model.count_prompt, seed=0).prompt(TEXT_TOKENS), add_bos=False)
