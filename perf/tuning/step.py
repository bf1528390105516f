"""Runs one step of a graph on the CPU backend, again and again, at any depth of context."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Self

from perf.errors import BenchmarkError
from pillion.engine import portable
from pillion.engine.backend import Capacity, Span
from pillion.engine.cpu import open_cpu, workspace_bytes
from pillion.engine.graph import Graph
from pillion.engine.runner import Runner
from pillion.engine.state_layout import PAGE_TOKENS, StateLayout, pages_for

LEAST_REPEATS = 3


@dataclass(frozen=True)
class StepShape:
    """Each of the sequences adds `tokens` after `depth` earlier ones, and gets logits for its last `outputs`."""

    tokens: int
    depth: int = 0
    sequences: int = 1
    outputs: int = 1


class Step:
    """Its context is one computed page, copied: attention costs the same whatever a page holds."""

    def __init__(self, graph: Graph, layout: StateLayout, shape: StepShape, threads: int, text: Sequence[int]) -> None:
        self._shape, self._text = shape, cycle(text)
        self._tables = [_page_tables(shape, pool.window) for pool in layout.pools]
        capacity = Capacity(
            batch_tokens=max(PAGE_TOKENS, shape.tokens * shape.sequences),
            batch_outputs=shape.outputs * shape.sequences,
            context=max(PAGE_TOKENS, shape.depth + shape.tokens),
            pages=tuple(tables[-1][-1] + 1 for tables in self._tables),
            slots=shape.sequences,
        )
        _require_memory(graph, layout, capacity, threads)
        self._backend = open_cpu(graph, layout, capacity, threads)
        if shape.depth:
            self._backend.forward([Span(self._next(PAGE_TOKENS), 0, [[0]] * len(layout.pools))])
            for pool, pages in enumerate(capacity.pages):
                for page in range(1, pages):
                    self._backend.copy_page(pool, 0, page)
        self._run()  # touches the workspace and the weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._backend.close()

    def seconds(self, budget: float) -> float:
        """The median time of a step, over about `budget` seconds of them."""
        return statistics.median(repeat(self._run, budget))

    def profile(self, budget: float) -> dict[str, float]:
        """The median seconds of each group of operators that the CPU runs side by side."""
        runner = self._backend.runner
        assert isinstance(runner, Runner)

        def profile_next() -> dict[str, float]:
            runner.batch.fill(self._spans())
            return runner.lowered[0].profile()

        samples = defaultdict(list)
        for sample in repeat(profile_next, budget):
            for label, seconds in sample.items():
                samples[label].append(seconds)
        return {label: statistics.median(seconds) for label, seconds in samples.items()}

    def _run(self) -> float:
        spans = self._spans()
        started = time.perf_counter()
        self._backend.forward(spans)
        return time.perf_counter() - started

    def _spans(self) -> list[Span]:
        """Each step gets new tokens, so that it picks other experts than those still in the cache."""
        shape = self._shape
        return [
            Span(self._next(shape.tokens), shape.depth, [pool[slot] for pool in self._tables], slot, shape.outputs)
            for slot in range(shape.sequences)
        ]

    def _next(self, count: int) -> list[int]:
        return list(islice(self._text, count))


def _page_tables(shape: StepShape, window: int | None) -> list[list[int]]:
    """Every sequence has pages of its own, except behind a window."""
    first = max(0, shape.depth + 1 - window) // PAGE_TOKENS if window else 0
    count = pages_for(shape.depth + shape.tokens) - first
    return [[-1] * first + list(range(slot * count, (slot + 1) * count)) for slot in range(shape.sequences)]


def _require_memory(graph: Graph, layout: StateLayout, capacity: Capacity, threads: int) -> None:
    needed = sum(pool.page_bytes * pages for pool, pages in zip(layout.pools, capacity.pages, strict=True))
    needed += layout.slot_bytes * capacity.slots + workspace_bytes(graph, capacity, threads)
    if needed > (free := portable.available_memory()):
        raise BenchmarkError(f"this step needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free")


def repeat[Sample](action: Callable[[], Sample], budget: float) -> list[Sample]:
    samples: list[Sample] = []
    end = time.perf_counter() + budget
    while len(samples) < LEAST_REPEATS or time.perf_counter() < end:
        samples.append(action())
    return samples
