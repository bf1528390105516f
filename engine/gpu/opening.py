"""Chooses a tier and a placement that work on this device."""

import logging
from contextlib import ExitStack, closing
from dataclasses import dataclass

from pillion.engine import graph as g
from pillion.engine import portable
from pillion.engine.backend import Backend, Capacity, Progress
from pillion.engine.device import Device
from pillion.engine.errors import SettingError
from pillion.engine.gpu.device import GpuDevice
from pillion.engine.gpu.fallback import FallingBack
from pillion.engine.gpu.self_check import agrees
from pillion.engine.gpu.tiers import Tier, tiers_of
from pillion.engine.graph import Graph, Node
from pillion.engine.runner import Runner
from pillion.engine.state_layout import StateLayout
from pillion.vk.adapters import Adapter
from pillion.vk.errors import OutOfMemoryError, VulkanError
from pillion.vk.gpu import Gpu

_log = logging.getLogger(__name__)


def expert_nodes(graph: Graph) -> set[Node]:
    """From each route to its mix, both included."""
    nodes: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node, g.Route | g.Mix) or any(
            each in nodes and not isinstance(each, g.Mix) for each in node.inputs
        ):
            nodes.add(node)
    return nodes


@dataclass(frozen=True)
class Opener:
    graph: Graph
    layout: StateLayout
    capacity: Capacity
    threads: int
    progress: Progress | None = None

    def open_checked(self, adapter: Adapter) -> Backend:
        notes: list[str] = []
        for tier in tiers_of(adapter):
            try:
                runner = self._open_fitting(adapter, tier)
                if self._passes(runner):
                    return FallingBack(runner, self.open_cpu, notes)
            except VulkanError as error:
                raise SettingError(f"cannot run the model on {adapter.name}: {error}") from error
            notes.append(f"{runner.name} failed its self-check")
            _log.warning("%s, so it is not used", notes[-1])
            runner.close()
        return FallingBack(self.open_cpu(), self.open_cpu, notes)

    def open(self, adapter: Adapter, tier: Tier, on_cpu: set[Node] | None = None) -> Runner:
        """With no check and no fall-back."""
        with ExitStack() as opened:
            gpu = GpuDevice(Gpu(adapter), tier, self.graph, self.layout, self.capacity, self.progress)
            opened.callback(gpu.close)
            placed: dict[Node, Device] = {}
            if on_cpu:
                from pillion.engine.cpu.device import CpuDevice

                cpu = CpuDevice(self.graph, self.layout, self.capacity, self.threads, self.progress)
                opened.callback(cpu.close)
                placed = dict.fromkeys(on_cpu, cpu)
            runner = Runner(
                self.graph, self.layout, self.capacity, lambda node: placed.get(node, gpu), gpu.allocate_host
            )
            opened.pop_all()
        return runner

    def open_cpu(self) -> Runner:
        from pillion.engine.cpu import open_cpu

        return open_cpu(self.graph, self.layout, self.capacity, self.threads, self.progress)

    def _open_fitting(self, adapter: Adapter, tier: Tier) -> Runner:
        experts = expert_nodes(self.graph)
        try:
            return self.open(adapter, tier)
        except OutOfMemoryError:
            if not experts:
                raise
        _log.warning("the model does not fit in %s, so its experts run on the CPU", adapter.name)
        return self.open(adapter, tier, experts)

    def _passes(self, runner: Runner) -> bool:
        """A pass is remembered for this driver and these shaders."""
        [device] = [each for each in runner.devices if isinstance(each, GpuDevice)]
        passed = portable.cache_folder("shaders") / f"{device.compile_all()}.passed"
        if not passed.exists():
            if self.progress:
                self.progress("Checking the GPU against the CPU", 0, 1)
            with closing(self.open_cpu()) as cpu:
                if agrees(runner, cpu, self.capacity, self.graph.vocabulary_size):
                    passed.touch()
            if self.progress:
                self.progress("Checking the GPU against the CPU", 1, 1)
        return passed.exists()
