"""Times one kind of operator, as a graph that holds a chain of them and little else."""

import math
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType

from perf.errors import BenchmarkError
from perf.machine import Ceilings
from perf.synthetic.blocks import random_blocks, unit_values
from perf.tuning.step import Step, StepShape
from pillion.engine.graph import Attention, Columns, Embedding, Graph, KeyValues, Linear, Node
from pillion.engine.state_layout import PAGE_TOKENS, CacheType, StateLayout, plane_bytes
from pillion.engine.tensor import Tensor
from pillion.quant.definition import CodedFormat
from pillion.quant.formats import FORMATS

# A chain is long enough to outgrow the processor's caches, unless its arithmetic takes long before that.
CHAIN_BYTES = 400e6
CHAIN_PRODUCTS = 10e9
LONGEST_CHAIN = 256  # a node finds its width by recursion
DISTINCT_BLOCKS = 4096
VOCABULARY = 16


@dataclass(frozen=True)
class Rate:
    """`share` is the achieved part of whichever ceiling allows less, which `limit` names."""

    subject: str
    tokens: int
    depth: int
    operator_seconds: float
    bytes_per_second: float
    products_per_second: float
    limit: str
    share: float


@dataclass(frozen=True)
class Work:
    """What one link of a chain must do."""

    bytes: float
    products: float
    integers: bool

    @property
    def links(self) -> int:
        return min(math.ceil(min(CHAIN_BYTES / self.bytes, CHAIN_PRODUCTS / self.products)), LONGEST_CHAIN)


@dataclass(frozen=True)
class Timing:
    subject: str
    shape: StepShape
    work: Work
    seconds: float

    def against(self, ceilings: Ceilings) -> Rate:
        read, multiplied = self.work.bytes / self.seconds, self.work.products / self.seconds
        arithmetic = ceilings.integer_products if self.work.integers else ceilings.float_products
        share, limit = max((read / ceilings.read_bytes, "bandwidth"), (multiplied / arithmetic, "arithmetic"))
        return Rate(self.subject, self.shape.tokens, self.shape.depth, self.seconds, read, multiplied, limit, share)


@dataclass(frozen=True)
class Heads:
    queries: int
    stored: int
    size: int

    def __str__(self) -> str:
        return f"{self.queries}/{self.stored}/{self.size}"


class Matrices:
    """Random matrices of one format. Every second one is turned over, so that each can feed the next."""

    def __init__(self, format_name: str, rows: int, columns: int) -> None:
        self._format, self._rows, self._columns = format_name, rows, columns
        self._unit = unit_values(GGMLQuantizationType[format_name])
        if rows % self._unit or columns % self._unit:
            raise BenchmarkError(f"{format_name} needs rows and columns in multiples of {self._unit}")
        # With this spread, a pair of matrices keeps the size of the values that pass through it.
        spread = (rows * columns) ** -0.25
        self._blocks = random_blocks(GGMLQuantizationType[format_name], DISTINCT_BLOCKS, spread, _random())
        self._made: list[Tensor] = []

    def time(self, tokens: int, threads: int, budget: float) -> Timing:
        values = self._rows * self._columns
        integers = isinstance(FORMATS[self._format], CodedFormat)
        work = Work(values // self._unit * self._blocks.shape[1], values * tokens, integers)
        node: Node = _inputs(self._columns)
        for matrix in self._first(work.links):
            node = Linear(node, matrix)
        shape = StepShape(tokens, outputs=tokens)
        return Timing(self._format, shape, work, _link_seconds(node, work, shape, "f16", threads, budget))

    def _first(self, count: int) -> list[Tensor]:
        random = _random()
        while len(self._made) < count:
            rows, columns = (self._columns, self._rows) if len(self._made) % 2 else (self._rows, self._columns)
            data = self._blocks.take(random.integers(DISTINCT_BLOCKS, size=rows * columns // self._unit), axis=0)
            self._made.append(Tensor("matrix", self._format, columns, data.reshape(1, rows, -1)))
        return self._made[:count]


def time_attention(heads: Heads, cache_type: CacheType, shape: StepShape, threads: int, budget: float) -> Timing:
    position_bytes = 2 * heads.stored * plane_bytes(heads.size, cache_type) / PAGE_TOKENS
    # A query meets the context and the new tokens up to itself, once for the scores and once for the values.
    pairs = shape.tokens * (shape.depth + (shape.tokens + 1) / 2)
    work = Work(position_bytes * (shape.depth + shape.tokens), 2 * pairs * heads.queries * heads.size, integers=False)
    node: Node = _inputs(heads.queries * heads.size)
    stored = Columns(node, 0, heads.stored * heads.size)
    for _ in range(work.links):
        node = Attention(node, KeyValues(stored, stored, heads.stored), scale=1 / heads.size)
    return Timing(str(heads), shape, work, _link_seconds(node, work, shape, cache_type, threads, budget))


def _link_seconds(last: Node, work: Work, shape: StepShape, cache: CacheType, threads: int, budget: float) -> float:
    graph = Graph(last, trained_context=shape.depth + shape.tokens)
    with Step(graph, StateLayout(graph, cache), shape, threads, range(VOCABULARY)) as step:
        return step.seconds(budget) / work.links


def _inputs(width: int) -> Embedding:
    values = _random().standard_normal((1, VOCABULARY, width), np.float32)
    return Embedding(Tensor("inputs", "F32", width, values.view(np.uint8)))


def _random() -> np.random.Generator:
    return np.random.default_rng(0)
