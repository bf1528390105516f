"""`pillion plan` and `pillion devices`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from pillion import engine
from pillion.api.cli.loading import with_progress
from pillion.api.cli.options import ENGINE, JSON, PARALLEL, from_flags
from pillion.api.cli.terminal import harmless, show_json, show_tables
from pillion.engine import Settings, format_size

if TYPE_CHECKING:
    from rich.table import Table

    from pillion.engine import DeviceReport, PlacementReport

_MARKS = {"cpu": ("C", "cyan"), "gpu": ("G", "green"), "streamed": ("S", "yellow")}
_WORDS = {"cpu": "CPU", "gpu": "GPU", "streamed": "streamed"}


@click.command(params=[*ENGINE, PARALLEL, JSON])
@click.argument("model")
@click.option("--save", type=click.Path(dir_okay=False), help="Write the plan to a file, to edit and pass to --plan.")
def plan(model: str, save: str | None, as_json: bool, **flags: Any) -> None:
    """Show where a model would run, and why."""
    report = with_progress(
        lambda progress: engine.plan_model(model, save=save, progress=progress, **asdict(from_flags(Settings, flags)))
    )
    if as_json:
        show_json(asdict(report))
    else:
        show_tables(_plan_facts(report), _phases(report), _roles(report), _memory(report))


@click.command(params=[JSON])
@click.option("--calibrate", is_flag=True, help="Forget the measured rates, and measure again.")
def devices(calibrate: bool, as_json: bool) -> None:
    """Show the CPU and the Vulkan devices, with their measured rates."""
    reports = with_progress(lambda progress: engine.list_devices(measure_again=calibrate, progress=progress))
    if as_json:
        show_json(list(map(asdict, reports)))
    else:
        show_tables(*map(_device_facts, reports))


def _table(*header: str) -> Table:
    from rich.table import Column, Table

    columns = [Column(text, overflow="fold", style="" if index else "bold") for index, text in enumerate(header)]
    return Table(*columns, box=None, pad_edge=False, show_header=any(header))


def _plan_facts(report: PlacementReport) -> Table:
    table = _table("", "")
    table.add_row("Plan", report.description)
    table.add_row("Why", harmless(report.reason))
    if report.gpu:
        table.add_row("GPU", harmless(report.gpu))
    threads = "1 thread" if report.threads == 1 else f"{report.threads} threads"
    sizes = f"{threads}, {report.context:,} tokens of context, steps of up to {report.batch_tokens:,}"
    table.add_row("Sizes", sizes)
    if report.switch:
        table.add_row("Switch", f"prompts with {report.switch['prompt_tokens']:,} or more new tokens go to prefill")
    if other := report.runner_up:
        rates = f"{other.prefill_tokens_per_second:,.1f} and {other.decode_tokens_per_second:,.1f} tokens/s"
        table.add_row("Runner-up", f"{other.description} ({rates})")
    repeatable = "bit-identical, whatever else runs or is cached"
    mixed = "other requests and the cache can change their rounding; only CPU-only plans are bit-identical"
    table.add_row("Replies", repeatable if report.bit_identical else mixed)
    return table


def _phases(report: PlacementReport) -> Table:
    from rich.text import Text

    table = _table("", "", "By layer: C is the CPU, G the GPU, S streamed to it")
    for name, phase in (("Prefill", report.prefill), ("Decode", report.decode)):
        table.add_row(name, "attention", Text.assemble(*map(_MARKS.__getitem__, phase.attention)))
        table.add_row("", "feed-forward", Text.assemble(*map(_MARKS.__getitem__, phase.feed_forward)))
        read = (f"{format_size(size)} on the {_WORDS[where]}" for where, size in phase.weight_bytes_per_token.items())
        table.add_row("", "weights per token", ", ".join(read))
        table.add_row("", "predicted", f"{phase.tokens_per_second:,.1f} tokens/s")
    return table


def _roles(report: PlacementReport) -> Table:
    def counted(counts: Mapping[Any, int]) -> str:
        words = {_WORDS.get(name, name): count for name, count in counts.items()}
        return ", ".join(f"{word} ({count})" if len(words) > 1 else word for word, count in words.items())

    table = _table("Tensor role", "Type, as stored", "Prefill", "Decode")
    for role in report.roles:
        table.add_row(harmless(role.role), counted(role.types), counted(role.prefill), counted(role.decode))
    return table


def _memory(report: PlacementReport) -> Table:
    table = _table("Memory", "Weights", "Workspace", "State", "Budget")
    table.add_row("Machine", *map(format_size, asdict(report.host_bytes).values()))
    if report.gpu_bytes:
        name = "of which GPU" if report.unified_memory else "GPU"
        table.add_row(name, *map(format_size, asdict(report.gpu_bytes).values()))
    return table


def _device_facts(device: DeviceReport) -> Table:
    table = _table("", "")
    remark = "" if device.kind in ("cpu", "none") else f" ({device.kind})"
    table.add_row(device.device, harmless(device.name) + remark)
    table.add_row("", harmless(device.note))
    if device.memory_bytes:
        table.add_row("  Memory", format_size(device.memory_bytes))
    for index, kind in enumerate(device.memory_types):
        uses = f"; for {' and for '.join(kind.uses)}" if kind.uses else ""
        table.add_row(f"  Type {index}", f"{', '.join(kind.flags) or 'plain'}; {format_size(kind.heap_bytes)}{uses}")
    if device.read_back:
        speed = f", at {device.link.read_back_rate / 1e9:,.1f} GB/s" if device.link else ""
        table.add_row("  Read-back", device.read_back + speed)
    for name, rates in device.rates.items():
        reading, multiplying = rates.bytes_per_second / 1e9, rates.multiply_adds_per_second / 1e9
        table.add_row(f"  {name}", f"{reading:,.1f} GB/s for one token, {multiplying:,.0f} GMAC/s for many")
    if link := device.link:
        table.add_row("  Submit", f"{link.submit_seconds * 1e6:,.0f} microseconds")
        table.add_row("  Streaming", f"{min(link.feed_rate, link.upload_rate) / 1e9:,.1f} GB/s")
        shares = f"it keeps {1 / link.gpu_slowdown:.0%} of its rate, and the CPU {1 / link.cpu_slowdown:.0%}"
        table.add_row("  Together", shares)
    return table
