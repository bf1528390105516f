"""The CPU as a device: a program's operators as tables that the thread team walks."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion._ext.segments import run_segments
from pillion.engine import portable
from pillion.engine.backend import Capacity, Progress
from pillion.engine.batch import Batch
from pillion.engine.cpu.kernel_cache import chosen_isa, load_kernels
from pillion.engine.cpu.kernels.walker import walker
from pillion.engine.cpu.lowering import Lowering
from pillion.engine.cpu.program import Operator
from pillion.engine.cpu.state import HostState
from pillion.engine.cpu.team import Team
from pillion.engine.device import Segment
from pillion.engine.graph import Floats, Graph, Node
from pillion.engine.state_layout import StateLayout


class CpuDevice(HostState):
    def __init__(
        self, graph: Graph, layout: StateLayout, capacity: Capacity, threads: int, progress: Progress | None = None
    ) -> None:
        super().__init__(layout, capacity)
        self._graph, self._capacity, self._threads, self._progress = graph, capacity, threads, progress
        self._isa = chosen_isa()
        self._tables: list[NDArray[Any]] = []  # native code holds their addresses
        self._team: Team | None = None

    @property
    def name(self) -> str:
        return f"cpu ({self._isa.name}, {self._threads} thread{'s' * (self._threads > 1)})"

    def lower(
        self, stretches: Sequence[Sequence[Node]], batch: Batch, exchange: Mapping[Node, Floats]
    ) -> list[Segment]:
        self._lowering = Lowering(self._graph, self, self._capacity, batch, self._threads, self._isa)
        program = self._lowering.lower(stretches, exchange)
        kernels = [walker(), *(operator.call.kernel for wave in program.waves.values() for operator in wave)]
        self._entries = load_kernels(dict.fromkeys(kernels), self._isa, self._progress)
        self._workspace = portable.allocate(program.workspace_bytes)
        self._team = Team(self._threads, self._entries[walker()])
        return [self._team.segment(self._wave_table(waves)) for waves in program.segments()]

    def begin_step(self) -> None:
        self._lowering.every_token.refresh()
        self._lowering.outputs.refresh()
        if self._team:
            self._team.wake()

    def peaks(self) -> Floats | None:
        return None

    def end_step(self, status: int) -> None:
        if self._team:
            self._team.rest()

    def close(self) -> None:
        if self._team:
            self._team.close()

    def profile(self) -> dict[str, float]:
        """Runs the batch of the last step again, a wave at a time, and gives the seconds by the waves' operators.

        Recurrent state advances a second time, so the sequences are of no further use.
        """
        assert self._team
        waves = [wave for segment in self._lowering.program.segments() for wave in segment]
        tables = [np.array([self._team.segment(self._wave_table([wave]))], np.int64) for wave in waves]
        seconds: defaultdict[str, float] = defaultdict(float)
        times = [0.0] * (len(waves) + 1)
        self.begin_step()
        times[0] = time.perf_counter()
        for number, table in enumerate(tables, 1):
            run_segments(table)
            times[number] = time.perf_counter()
        self.end_step(0)
        for wave, elapsed in zip(waves, np.diff(times), strict=True):
            seconds[", ".join(dict.fromkeys(operator.call.label for operator in wave))] += elapsed
        return dict(seconds)

    def _wave_table(self, waves: Sequence[Sequence[Operator]]) -> int:
        """One block each for the arguments, the calls and the waves, so that a step reads them in order."""
        program, workspace = self._lowering.program, self._workspace.ctypes.data
        operators = [operator for wave in waves for operator in wave]
        packed = [program.arguments(operator, workspace) for operator in operators]
        arguments = self._keep(np.frombuffer(b"".join(packed), np.uint8)) + np.cumsum([0, *map(len, packed)])
        calls = np.array(
            [
                (
                    self._entries[operator.call.kernel],
                    address,
                    program.locate(operator.count, workspace).base,
                    operator.units_each,
                    0,
                )
                for operator, address in zip(operators, arguments, strict=False)
            ],
            np.int64,
        )
        bounds = self._keep(calls) + calls.strides[0] * np.cumsum([0, *map(len, waves)])
        rows = [(bounds[number], bounds[number + 1], wave[0].by_row) for number, wave in enumerate(waves)]
        return self._keep(np.array([*rows, (0, 0, 0)], np.int64))

    def _keep(self, table: NDArray[Any]) -> int:
        self._tables.append(table)
        return int(table.ctypes.data)
