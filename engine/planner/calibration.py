"""Measures what the planner asks of this machine."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, cast

from pillion.engine import portable
from pillion.engine.gpu.tiers import tiers_of
from pillion.engine.planner.bench import HISTORY, Bench, OpenDevice, cpu_opener
from pillion.engine.planner.logbook import Logbook, Measures
from pillion.engine.planner.probes import Probes, block_size, idle_probe, row_bytes
from pillion.engine.planner.rates import Curve, DeviceRates, Link, Operation, Rates, seconds_at
from pillion.engine.state_layout import PAGE_TOKENS, CacheType, plane_bytes
from pillion.vk.adapters import Adapter
from pillion.vk.memory_types import Use, rank_memory_types

if TYPE_CHECKING:
    from pillion.engine.planner.gpu_bench import GpuBench

Place = Literal["cpu", "gpu", "shared"]
"""The last is the GPU on host-cached memory."""

_MOST_TOKENS = {"cpu": 512, "gpu": 2048, "shared": 2048}
_THREAD_TRIAL_TOKENS = 256
_CLEARLY_FASTER = 0.95
_ROW = 256


def best_threads(logbook: Logbook, product: Operation) -> int:
    """One for each core, unless another number is clearly faster, with decode and prefill counting alike."""
    cores = portable.default_threads()
    offered = (cores, cores * 3 // 4, cores // 2, portable.hardware_threads())
    counts = [count for count in dict.fromkeys(offered) if count >= min(cores, 2)]
    if len(counts) == 1:
        return cores

    def measure() -> int:
        probe, curves = Probes(cores).build(product, "cpu"), []
        for count in counts:
            with Bench(probe, cpu_opener(count), _THREAD_TRIAL_TOKENS) as bench:
                curves.append(bench.curve())
        sizes = 1, _THREAD_TRIAL_TOKENS
        times = [sum(seconds_at(curve, size) / seconds_at(curves[0], size) for size in sizes) for curve in curves]
        return counts[times.index(min(times))] if min(times) < _CLEARLY_FASTER * times[0] else cores

    return int(logbook.look_up({"threads": measure})["threads"])


def measure_rates(logbook: Logbook, operations: Iterable[Operation], threads: int, adapter: Adapter | None) -> Rates:
    """`operations` must hold a stage and a product."""
    return _Survey(list(dict.fromkeys(operations)), threads, adapter).rates(logbook)


class _Survey:
    """The logbook holds the seconds of a probe's block, and the costs of units are worked out from those."""

    def __init__(self, operations: list[Operation], threads: int, adapter: Adapter | None) -> None:
        self._operations, self._threads, self._adapter, self._probes = operations, threads, adapter, Probes(threads)
        self._stage, self._product = (next(each for each in operations if each.kind == k) for k in ("stage", "product"))
        gpu = f"{adapter.name} {adapter.driver} {tiers_of(adapter)[0].name}" if adapter else ""
        self._names = {"cpu": f"{threads} threads", "gpu": gpu, "shared": f"{gpu} shared"}
        self._link_name = f"{gpu} with {threads} threads"

    def rates(self, logbook: Logbook) -> Rates:
        places: list[Place] = ["cpu", "gpu", "shared"] if self._adapter else ["cpu"]
        measures: Measures = {}
        if self._adapter:
            measures[self._link_name] = lambda: asdict(self._gpu.link(_MOST_TOKENS["gpu"]))
        measures |= {self._names[place]: partial(self._step_seconds, place) for place in places[:2]}
        for place in places:
            for operation in self._operations_in(place):
                measures.setdefault(self._name(place, operation), partial(self._block_curves, place, operation))
        known = logbook.look_up(measures)
        costs = {place: self._costs(known, place) for place in places}
        cpu = DeviceRates(known[self._names["cpu"]], costs["cpu"])
        if not self._adapter:
            return Rates(cpu)
        gpu = DeviceRates(known[self._names["gpu"]], costs["gpu"])
        return Rates(cpu, gpu, Link(**known[self._link_name]), costs["shared"])

    def _operations_in(self, place: Place) -> list[Operation]:
        """A discrete card shares only state, and a device whose own memory is host-cached need not be asked twice."""
        if place != "shared" or not self._adapter:
            return self._operations
        types, unified = self._adapter.memory_types, self._adapter.unified_memory
        if len({rank_memory_types(types, use, unified=unified)[0] for use in Use}) == 1:
            return []
        return [each for each in self._operations if each.is_stateful or (unified and each.kind != "stage")]

    def _name(self, place: Place, operation: Operation) -> str:
        kind, *details = _probed(operation)
        return f"{self._names[place]}: {kind} {details}"

    def _costs(self, known: dict[str, Any], place: Place) -> dict[Operation, Curve]:
        # Waiting takes as long at any size of step. What grows is the work of a stage's product, which is counted.
        [[(_, waiting), *_]] = known[self._name("gpu" if place == "shared" else place, self._stage)]
        costs: dict[Operation, Curve] = {}
        for operation in self._operations_in(place):
            blocks, *deeper = known[self._name(place, operation)]
            if operation.kind == "stage":
                costs[operation] = [(1, waiting), (2, waiting)]
            elif operation.kind == "history":
                costs[operation] = [(n, max(deep - seconds_at(blocks, n), 0) / HISTORY) for n, deep in deeper[0]]
            else:
                units, stages = block_size(operation)
                costs[operation] = [(n, max(own - stages * waiting, own / 4) / units) for n, own in blocks]
        return _with_cold_history(costs)

    def _step_seconds(self, place: Place) -> float:
        with Bench(idle_probe(), self._opener(place), 1) as bench:
            return bench.overheads()[1]

    def _block_curves(self, place: Place, operation: Operation) -> list[Curve]:
        """For attention there are two: at the start of a sequence, and after some history."""
        operation = _probed(operation)
        attends = operation.kind == "attention"
        cache_type = cast(CacheType, operation.format) if attends else "f16"
        most_tokens = 1 if operation.kind == "stage" else _MOST_TOKENS[place]
        probe = self._probes.build(operation, "cpu" if place == "cpu" else "gpu")
        with Bench(probe, self._opener(place), most_tokens, cache_type) as bench:
            return [bench.curve(start) for start in (0, HISTORY)[: 1 + attends]]

    def _opener(self, place: Place) -> OpenDevice:
        return cpu_opener(self._threads) if place == "cpu" else partial(self._gpu.open, shared=place == "shared")

    @cached_property
    def _gpu(self) -> GpuBench:
        from pillion.engine.planner.gpu_bench import GpuBench

        assert self._adapter
        return GpuBench(self._adapter, self._threads, self._probes, self._product)


def _with_cold_history(costs: dict[Operation, Curve]) -> dict[Operation, Curve]:
    """A probe's history may stay in a cache, but a model's is read no faster than its weights."""
    products = (each for each in costs if each.kind == "product")
    per_byte = min((costs[each][0][1] * _ROW / row_bytes(each.format, _ROW) for each in products), default=0)
    for operation in costs:
        if operation.kind == "history":
            _, stored_heads, size = operation.sizes
            nbytes = 2 * stored_heads * plane_bytes(size, cast(CacheType, operation.format)) / PAGE_TOKENS
            costs[operation] = [(tokens, max(seconds, nbytes * per_byte)) for tokens, seconds in costs[operation]]
    return costs


def _probed(operation: Operation) -> Operation:
    return operation._replace(kind="attention") if operation.kind == "history" else operation
