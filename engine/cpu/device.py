"""The CPU as a device: a program's operators as tables that the thread team walks."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion._ext.segments import run_segments
from pillion.engine import portable
from pillion.engine.batch import Batch
from pillion.engine.cpu.kernel_cache import chosen_isa, load_kernels
from pillion.engine.cpu.kernels.walker import walker
from pillion.engine.cpu.lowering import Lowering
from pillion.engine.cpu.program import Operator
from pillion.engine.cpu.team import Team
from pillion.engine.device import Segment
from pillion.engine.events import Progress
from pillion.engine.graph import Floats, Graph, Node
from pillion.engine.state import Bytes, State
from pillion.quant.simd.kernel import Kernel


class CpuDevice:
    """It also works on `shared` state and `moved` weights, which a GPU holds in memory that both read."""

    def __init__(
        self,
        graph: Graph,
        state: State,
        threads: int,
        progress: Progress | None = None,
        shared: Sequence[State] = (),
        moved: Mapping[Hashable, Bytes] | None = None,
    ) -> None:
        self.state, self._states, self._moved = state, [state, *shared], {} if moved is None else moved
        self._graph, self._threads, self._progress = graph, threads, progress
        self._isa = chosen_isa()
        self._team: Team | None = None

    @property
    def name(self) -> str:
        return f"cpu ({self._isa.name}, {self._threads} thread{'s' * (self._threads > 1)})"

    def lower(self, stretches: Sequence[Sequence[Node]], batch: Batch, exchange: Mapping[Node, Floats]) -> CpuSteps:
        lowering = Lowering(self._graph, self._states, self._moved, batch, self._threads, self._isa)
        program = lowering.lower(stretches, exchange)
        kernels = [walker(), *(operator.call.kernel for wave in program.waves.values() for operator in wave)]
        entries = load_kernels(dict.fromkeys(kernels), self._isa, self._progress)
        self._team = self._team or Team(self._threads, entries[walker()])
        return CpuSteps(lowering, entries, self._team, batch, self._states)

    def close(self) -> None:
        if self._team:
            self._team.close()


class CpuSteps:
    side_lanes: Sequence[Sequence[Segment]] = ()

    def __init__(
        self, lowering: Lowering, entries: Mapping[Kernel, int], team: Team, batch: Batch, states: Sequence[State]
    ) -> None:
        self._lowering, self._entries, self._team, self._batch, self._states = lowering, entries, team, batch, states
        self._tables: list[NDArray[Any]] = []  # native code holds their addresses
        self._workspace = portable.allocate(lowering.program.workspace_bytes)
        self.segments: Sequence[Sequence[Segment]] = [
            team.segments(self._wave_table(waves)) for waves in lowering.program.segments()
        ]

    def begin_step(self) -> None:
        for state in self._states:
            state.reserve(self._batch)
        self._lowering.every_token.refresh()
        self._lowering.outputs.refresh()

    def peaks(self) -> Floats | None:
        return None

    def end_step(self, status: int) -> None:
        """Nothing fails here."""

    def profile(self) -> dict[str, float]:
        waves = [wave for segment in self._lowering.program.segments() for wave in segment]
        tables = [np.array(self._team.segments(self._wave_table([wave])), np.int64) for wave in waves]
        seconds: defaultdict[str, float] = defaultdict(float)
        times = [0.0] * (len(waves) + 1)
        self.begin_step()
        times[0] = time.perf_counter()
        for number, table in enumerate(tables, 1):
            run_segments(table)
            times[number] = time.perf_counter()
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
