"""A Vulkan device under the runner."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pillion.engine import portable
from pillion.engine.backend import PEAK_RUN, Capacity, Progress
from pillion.engine.batch import Batch
from pillion.engine.device import Segment
from pillion.engine.gpu.builder import Resources
from pillion.engine.gpu.fusion import Fusion, Product
from pillion.engine.gpu.lowering import lower
from pillion.engine.gpu.program import FEW, ONE, SOME, ceiling
from pillion.engine.gpu.state import State
from pillion.engine.gpu.steps import Pace, Plan, Recordings, Shape
from pillion.engine.gpu.tiers import Target, Tier
from pillion.engine.gpu.weights import Weights
from pillion.engine.graph import Embedding, Floats, Graph, Node
from pillion.engine.state_layout import StateLayout
from pillion.vk import commands
from pillion.vk.errors import VulkanError, check
from pillion.vk.gpu import Buffer, Gpu, Region
from pillion.vk.memory_types import Use
from pillion.vk.pipelines import DiskCache, Pipelines
from pillion.vk.transfer import Transfer

_SHALLOWEST = 256
_POLLED_SECONDS = 0.005  # longer submits are slept through, to leave a laptop's power to its GPU


class GpuDevice:
    """Its failures are `VulkanError`s. The runner's exchange must come from `allocate_host`."""

    def __init__(
        self,
        gpu: Gpu,
        tier: Tier,
        graph: Graph,
        layout: StateLayout,
        capacity: Capacity,
        progress: Progress | None = None,
    ) -> None:
        self._gpu, self._target = gpu, Target(gpu.adapter, tier)
        self._graph, self._layout, self._capacity, self._progress = graph, layout, capacity, progress
        self._transfer = Transfer(gpu)
        self._state = State(gpu, self._transfer, layout, capacity)
        self._pipelines = Pipelines(gpu, DiskCache(portable.cache_folder("shaders")))
        self._recorder = commands.Recorder(gpu)
        self._recordings = Recordings(self._recorder, self._state)
        self._plans: dict[tuple[int, int], Plan] = {}
        self._host_regions: dict[int, Region] = {}  # by their address on the host
        runs = ceiling(graph.vocabulary_size, PEAK_RUN)
        self._peaks = self.allocate_host(4 * capacity.batch_outputs * runs).view(np.float32).reshape(-1, runs)
        self._alarm = self.allocate_host(4).view(np.uint32)
        self._alarm[0] = 0
        self._running: tuple[float, float] | None = None  # a step's work, and when it began

    @property
    def name(self) -> str:
        adapter = self._gpu.adapter
        return f"vulkan:{adapter.index} ({adapter.name}, {self._target.tier.value})"

    def allocate_host(self, nbytes: int) -> NDArray[np.uint8]:
        """Memory that shaders reach directly and the CPU reads at full speed."""
        region = Buffer(self._gpu, nbytes, Use.HOST).region()
        self._host_regions[region.host.ctypes.data] = region
        return region.host

    def lower(
        self, stretches: Sequence[Sequence[Node]], batch: Batch, exchange: Mapping[Node, Floats]
    ) -> list[Segment]:
        self._batch, capacity = batch, self._capacity
        resources = self._gather_resources(Fusion(self._graph, stretches), exchange)
        self._token_limits, self._output_limits = _limits(capacity.batch_tokens), _limits(capacity.batch_outputs)
        self._programs = {
            (tokens, outputs): lower(resources, tokens, outputs)
            for tokens in self._token_limits
            for outputs in self._output_limits
            if outputs <= _limit_for(tokens, self._output_limits)
        }
        self._workspace = Buffer(self._gpu, max(program.place_values() for program in self._programs.values()))
        self._submitters = [commands.make_submitter(self._gpu, self._recorder) for _ in stretches]
        return [Segment(*submitter.segment) for submitter in self._submitters]

    def compile_all(self) -> str:
        """Builds now what steps would otherwise stop to build, and returns a fingerprint of it and the driver."""
        shaders = [shader for program in self._programs.values() for shader in program.shaders()]
        self._pipelines.build(shaders, self._report_compiling)
        return self._pipelines.fingerprint()

    def begin_step(self) -> None:
        batch = self._batch
        tokens, outputs, spans = int(batch.row_count[0]), int(batch.output_count[0]), int(batch.span_count[0])
        longest = int(batch.positions[:tokens].max()) + 1
        depth = min(max(_SHALLOWEST, 1 << (longest - 1).bit_length()), self._capacity.context)
        self._shape = Shape(tokens, outputs, spans, depth)
        limits = _limit_for(tokens, self._token_limits), _limit_for(outputs, self._output_limits)
        if limits not in self._plans:
            pace = Pace(self._target.slowest_rate)
            self._plans[limits] = Plan(self._programs[limits], self._pipelines, self._workspace.address, pace)
        self._plan = self._plans[limits]
        self._state.stage_tables(batch, tokens, spans, longest)
        recording = self._recordings.get(self._plan, self._shape)
        # Lavapipe needs the core that polling would take.
        polls = self._plan.pace.last_seconds < _POLLED_SECONDS * len(self._submitters) and not self._target.software
        for submitter, buffers, ranges in zip(self._submitters, recording.buffers, recording.ranges, strict=True):
            submitter.buffers, submitter.ranges, submitter.polls = buffers, ranges, polls
        self._running = recording.work, time.perf_counter()

    def end_step(self, status: int) -> None:
        check(status)
        if self._running:
            work, started = self._running
            self._running = None
            self._plan.pace.observe(work, time.perf_counter() - started)
        if self._alarm[0]:
            self._alarm[0] = 0
            raise VulkanError("its logits were not finite")

    def peaks(self) -> Floats | None:
        return self._peaks

    def profile(self) -> dict[str, float]:
        """Runs the batch of the last step again, and gives the seconds by the shaders of its waves.

        Recurrent state advances a second time, so the sequences are of no further use.
        """
        waves = [
            [(launch.label, command) for launch in wave for command, _ in self._plan.dispatches(launch, self._shape)]
            for wave in self._plan.program.waves
        ]
        waves = [wave for wave in waves if wave]
        seconds: defaultdict[str, float] = defaultdict(float)
        for wave, elapsed in zip(waves, self._recorder.time([[each for _, each in w] for w in waves]), strict=True):
            seconds[", ".join(dict.fromkeys(label for label, _ in wave))] += elapsed
        return dict(seconds)

    def copy_page(self, pool: int, source: int, target: int) -> None:
        self._state.pools[pool].copy(source, target)

    def copy_slot(self, source: int, target: int) -> None:
        self._state.slots.copy(source, target)

    def read_page(self, pool: int, page: int) -> NDArray[np.uint8]:
        return self.read_pages(pool, [page])[0]

    def read_pages(self, pool: int, pages: Sequence[int]) -> Sequence[NDArray[np.uint8]]:
        return list(self._state.pools[pool].read(pages))

    def write_page(self, pool: int, page: int, data: NDArray[np.uint8]) -> None:
        self._state.pools[pool].write(page, data)

    def read_slot(self, slot: int) -> NDArray[np.uint8]:
        return self._state.slots.read([slot]).reshape(-1)

    def write_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._state.slots.write(slot, data)

    def close(self) -> None:
        """Drops everything, which releases it. Views of the logits stay valid."""
        vars(self).clear()

    def _gather_resources(self, fusion: Fusion, exchange: Mapping[Node, Floats]) -> Resources:
        stacks = [
            node.matrices if isinstance(node, Product) else (node.table,)
            for node in fusion.original
            if isinstance(node, Product | Embedding)
        ]
        self._weights = Weights(self._gpu, self._transfer, stacks, self._progress)
        regions = {node: self._host_regions[rows.ctypes.data] for node, rows in exchange.items()}
        return Resources(
            self._target,
            fusion,
            self._layout,
            self._weights,
            batch=self._state.tables.address,
            incoming={node: each for node, each in regions.items() if node not in fusion.rewritten},
            outgoing={fusion.rewritten[node]: each for node, each in regions.items() if node in fusion.rewritten},
            logits=fusion.rewritten.get(self._graph.logits),
            peaks=self._host_regions[self._peaks.ctypes.data],
            alarm=self._host_regions[self._alarm.ctypes.data],
        )

    def _report_compiling(self, done: int, total: int) -> None:
        if self._progress:
            self._progress("Compiling shaders", done, total)


def _limits(most: int) -> list[int]:
    """The largest batch of each size class."""
    return [*(limit for limit in (ONE, FEW, SOME) if limit < most), most]


def _limit_for(count: int, limits: Sequence[int]) -> int:
    return next((limit for limit in limits if count <= limit), limits[-1])
