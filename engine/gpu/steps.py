"""Turns a program into command buffers for a batch's shape, keeps them for reuse, and bounds how long each runs."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from math import ceil, log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.engine.gpu.program import Counts, Launch, Program, Value
from pillion.vk import commands
from pillion.vk.commands import Command, Recorder
from pillion.vk.pipelines import Pipelines
from pillion.vk.shader import Header

SUBMIT_SECONDS = 0.2
"""Drivers reset a device whose submit runs for about two seconds, and the desktop stutters long before."""
_SLOWEST_RATE = 2e10  # of work, assumed until one is measured
_LAUNCH_WORK = 1e5
_LONGEST_GRID = 65535
_KEPT_RECORDINGS = 64


class Shape(NamedTuple):
    tokens: int
    outputs: int
    spans: int
    depth: int


class Recording(NamedTuple):
    buffers: list[NDArray[np.uint64]]  # for each segment
    work: float


class Pace:
    """Learns how much work fits in one submit. It slows down at once, and speeds up by doubling."""

    def __init__(self) -> None:
        self.budget = self._fitting(_SLOWEST_RATE)

    def observe(self, work: float, seconds: float) -> None:
        fitting = self._fitting(work / seconds)
        if fitting > self.budget:
            self.budget = min(fitting, 8 * self.budget)
        elif seconds > SUBMIT_SECONDS:  # the overhead of a short step says nothing of the rate
            self.budget = fitting

    @staticmethod
    def _fitting(rate: float) -> float:
        """A power of two, so that noise does not make recordings stale."""
        return 2.0 ** int(log2(rate * SUBMIT_SECONDS))


class Plan:
    """A program whose pipelines and addresses are settled."""

    def __init__(self, program: Program, pipelines: Pipelines, workspace: int) -> None:
        self.program, self.pace = program, Pace()
        self._ready = {
            launch: (
                pipelines[launch.shader],
                [workspace + each.offset if isinstance(each, Value) else each for each in launch.arguments.values()],
            )
            for wave in program.waves
            for launch in wave
        }

    def dispatches(self, launch: Launch, shape: Shape) -> Iterator[tuple[Command, float]]:
        """With their work. A launch that exceeds a submit's budget, or the limit of a grid, is sliced."""
        rows = shape.outputs if launch.rows.outputs_only else shape.tokens
        if not rows:
            return
        across, down, work, splits = launch.grid(Counts(rows, shape.spans, shape.depth))
        pipeline, arguments = self._ready[launch]
        step = min(max(1, down // max(1, ceil(work / self.pace.budget))), _LONGEST_GRID)
        for first in range(0, down, step):
            count, header = min(step, down - first), Header(rows, shape.tokens, shape.spans, splits, first)
            command = commands.dispatch(pipeline, across, count, (*header.words(), *arguments))
            yield command, work * count / down + _LAUNCH_WORK

    def submits(self, segment: range, shape: Shape) -> Iterator[tuple[list[Command], float]]:
        pending: list[Command] = []
        total = 0.0
        for wave in segment:
            for launch in self.program.waves[wave]:
                for command, work in self.dispatches(launch, shape):
                    if pending and total + work > self.pace.budget:
                        yield pending, total
                        pending, total = [], 0.0
                    pending.append(command)
                    total += work
            if pending and pending[-1] is not commands.BARRIER and wave != segment[-1]:
                pending.append(commands.BARRIER)
        yield pending, total


class Recordings:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._kept: OrderedDict[tuple[Shape, float], Recording] = OrderedDict()

    def get(self, plan: Plan, shape: Shape, opening: Sequence[Command]) -> Recording:
        """`opening` goes before the first segment's commands."""
        key = shape, plan.pace.budget
        if key not in self._kept:
            if len(self._kept) == _KEPT_RECORDINGS:
                for buffer in np.concatenate(self._kept.popitem(last=False)[1].buffers).tolist():
                    self._recorder.recycle(buffer)
            self._kept[key] = self._record(plan, shape, opening)
        self._kept.move_to_end(key)
        return self._kept[key]

    def _record(self, plan: Plan, shape: Shape, opening: Sequence[Command]) -> Recording:
        segments = [list(plan.submits(segment, shape)) for segment in plan.program.segments]
        segments[0][0][0][:0] = opening
        buffers = [[self._recorder.record(each) for each, _ in submits if each] for submits in segments]
        work = sum(work for submits in segments for _, work in submits)
        return Recording([np.array(each, np.uint64) for each in buffers], work)
