"""Collects a model's keys and random tensors. Matrices are drawn only while they are written."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import ArrayLike

from perf.synthetic.blocks import Blocks, random_blocks, unit_values
from perf.synthetic.shapes import Shape
from pillion.engine.model.writer import PlannedTensor, row_pieces

# Matrices repeat the blocks of a small pool, which is nearly as fast as the disk. Kernels cannot tell.
_POOL_BLOCKS = 2048


class Weights:
    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape = shape
        self.rng = np.random.default_rng(seed)
        self.values: dict[str, Any] = {}
        self.tensors: list[PlannedTensor] = []
        self.prefix = ""  # of the names of the tensors added next
        self._pools: dict[tuple[Type, float], Blocks] = {}

    def keys(self, values: dict[str, Any]) -> None:
        self.values |= {f"{self.shape.architecture}.{key}": value for key, value in values.items()}

    def floats(self, name: str, values: ArrayLike) -> None:
        array = np.asarray(values, np.float32)
        self.tensors.append(PlannedTensor(self.prefix + name, array.shape, Type.F32, [array]))

    def norm(self, name: str, size: int | None = None, mean: float = 1.0) -> None:
        self.floats(f"{name}.weight", mean * self.rng.uniform(0.7, 1.3, size or self.shape.width))

    def matrix(self, name: str, *shape: int, kind: str | None = None, spread: float | None = None) -> None:
        """Rows that do not fit the type's blocks become Q5_0, as in llama-quantize's Q4_K files."""
        stored = Type[kind or self.shape.mix.dense]
        if shape[-1] % unit_values(stored):
            stored = Type.Q5_0
        pieces = self._draw(shape, stored, spread or self.shape.gain / math.sqrt(shape[-1]))
        self.tensors.append(PlannedTensor(f"{self.prefix}{name}.weight", shape, stored, pieces))

    def _draw(self, shape: tuple[int, ...], kind: Type, spread: float) -> Iterator[Blocks]:
        if (kind, spread) not in self._pools:
            self._pools[kind, spread] = random_blocks(kind, _POOL_BLOCKS, spread, self.rng)
        for rows in row_pieces(math.prod(shape[:-1]), shape[-1]):
            chosen = self.rng.integers(0, _POOL_BLOCKS, len(rows) * shape[-1] // unit_values(kind))
            yield self._pools[kind, spread].take(chosen, axis=0)
