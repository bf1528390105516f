"""Orders operators into waves, and lays their buffers out in one workspace.

Waves alternate. In a wave by row, one thread takes a token through every row operator that is ready, so the values
between them never leave its cache. The next wave holds the other operators that are ready, side by side.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.engine.workspace import Workspace
from pillion.quant.matmul import LINE
from pillion.quant.rows import Rows
from pillion.quant.simd.kernel import Kernel, pack


def padded(size: int) -> int:
    return -(-size // LINE) * LINE


@dataclass(eq=False)
class Buffer:
    """Rows in the workspace, or in `array`. `offset` and `per_thread` are settled by `Program.arrange`."""

    row_bytes: int
    rows: int = 1
    array: NDArray[Any] | None = None
    first_wave: int = -1
    ready_wave: int = -1
    last_wave: int = -1
    offset: int = 0
    per_thread: bool = False

    @staticmethod
    def holding(values: NDArray[Any]) -> Buffer:
        """A padded copy, which serves as every token's row."""
        array = np.zeros(padded(values.nbytes), np.uint8)
        array[: values.nbytes] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return Buffer(values.nbytes, array=array)

    @property
    def stride(self) -> int:
        # Rows a multiple of a kilobyte apart would compete for a few sets of the cache.
        return padded(self.row_bytes) + (LINE if padded(self.row_bytes) % 1024 == 0 else 0)


class Call:
    """A kernel and its `record` of arguments: the `Rows` that it writes, those that it reads, then `constants`."""

    def __init__(self, kernel: Kernel, record: Callable[..., tuple[Any, ...]], *constants: object) -> None:
        self.kernel, self.record, self.constants = kernel, record, constants
        self.label = kernel.factory.__name__


@dataclass(eq=False)
class Operator:
    """It has `units_each` units of work for each one in `count`, whose first int32 changes from step to step."""

    call: Call
    writes: Sequence[Buffer]
    reads: Sequence[Buffer]
    count: Buffer
    units_each: int
    by_row: bool


@dataclass
class Program:
    threads: int
    scratch: Buffer = field(default_factory=lambda: Buffer(0, per_thread=True))
    waves: defaultdict[int, list[Operator]] = field(default_factory=lambda: defaultdict(list))
    segment_starts: list[int] = field(default_factory=list)
    workspace_bytes: int = 0

    def begin_segment(self) -> None:
        self.segment_starts.append(max(self.waves, default=-1) + 1)

    def segments(self) -> list[list[list[Operator]]]:
        bounds = zip(self.segment_starts, [*self.segment_starts[1:], max(self.waves, default=0) + 1], strict=True)
        return [[self.waves[wave] for wave in range(*each) if wave in self.waves] for each in bounds]

    def reserve_scratch(self, size: int) -> Buffer:
        """Each thread's own memory, for the length of one call."""
        self.scratch.row_bytes = max(self.scratch.row_bytes, padded(size))
        return self.scratch

    def add_by_row(self, call: Call, writes: Sequence[Buffer], reads: Sequence[Buffer], rows: Buffer) -> None:
        self._add(Operator(call, writes, reads, rows, 1, by_row=True))

    def add_wide(
        self, call: Call, writes: Sequence[Buffer], reads: Sequence[Buffer], count: Buffer, units_each: int = 1
    ) -> None:
        """An operator whose units may touch any row."""
        self._add(Operator(call, writes, reads, count, units_each, by_row=False))

    def _add(self, operator: Operator) -> None:
        """Puts the operator in the first wave that can take it. Even waves go by row."""
        inputs = [each for each in (*operator.reads, operator.count) if each is not self.scratch]
        wave = max(self.segment_starts[-1], *(each.ready_wave + each.ready_wave % 2 for each in inputs))
        wave += wave % 2 == operator.by_row
        self.waves[wave].append(operator)
        for buffer in operator.writes:
            buffer.first_wave, buffer.ready_wave = wave if buffer.first_wave < 0 else buffer.first_wave, wave
        for buffer in (*inputs, *operator.writes):
            buffer.last_wave = max(buffer.last_wave, wave)

    def arrange(self) -> None:
        """Gives each buffer a place in the shared part of the workspace, or in each thread's own."""
        shared = Workspace()
        for wave, operators in sorted(self.waves.items()):
            private_bytes = 0
            for buffer in (each for operator in operators for each in operator.writes):
                if buffer.array is not None or buffer.first_wave != wave:
                    continue
                if wave % 2 == 0 and buffer.last_wave == wave:
                    buffer.per_thread, buffer.offset = True, private_bytes
                    private_bytes += buffer.stride
                else:
                    buffer.offset = shared.place(buffer.rows * buffer.stride, wave, buffer.last_wave)
            self.reserve_scratch(private_bytes)
        self.workspace_bytes = self.threads * self.scratch.stride + shared.nbytes

    def arguments(self, operator: Operator, workspace: int) -> bytes:
        rows = (self.locate(buffer, workspace) for buffer in (*operator.writes, *operator.reads))
        return pack(operator.call.record(*rows, *operator.call.constants))

    def locate(self, buffer: Buffer, workspace: int) -> Rows:
        if buffer.array is not None:
            return Rows(buffer.array.ctypes.data, buffer.array.strides[0] if buffer.array.ndim > 1 else 0)
        if buffer.per_thread:
            return Rows(workspace + buffer.offset, thread_stride=self.scratch.stride)
        return Rows(workspace + self.threads * self.scratch.stride + buffer.offset, buffer.stride)
