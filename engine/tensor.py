"""A weight tensor, as stored."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tensor:
    """A read-only view of the model file. Vectors and matrices are stacks of one matrix.

    `data` has the shape (experts, rows, bytes per row), and the rows of one expert are contiguous.
    """

    name: str
    format: str  # the GGML type's name, such as "Q4_K"
    columns: int
    data: NDArray[np.uint8]

    @property
    def experts(self) -> int:
        return int(self.data.shape[0])

    @property
    def rows(self) -> int:
        return int(self.data.shape[1])

    @property
    def identity(self) -> Hashable:
        """Equal for an embedding and the output matrix that is tied to it."""
        return self.data.ctypes.data, self.data.shape

    def row_range(self, start: int, stop: int) -> Tensor:
        """One part of a fused projection, without a copy."""
        return replace(self, data=self.data[:, start:stop])
