"""The file's tensors, each taken once with a check of its shape, so that what is left over can be refused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from pillion.engine.errors import ModelError
from pillion.engine.graph import Floats
from pillion.engine.model.header import quoted
from pillion.engine.recipes.spellings import INERT_TENSORS, TENSOR_SPELLINGS
from pillion.engine.tensor import Tensor
from pillion.quant.definition import GROUP


@dataclass(frozen=True)
class Weights:
    """Seen from a layer, tensors are named without the `blk.N.` prefix."""

    untaken: dict[str, Tensor]
    prefix: str = ""

    def of_layer(self, layer: int) -> Weights:
        weights = replace(self, prefix=f"blk.{layer}.")
        for other, usual in TENSOR_SPELLINGS.items():
            if other in weights:
                weights.put(usual, weights.take(other))
        return weights

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.untaken

    def peek(self, name: str) -> Tensor:
        if name not in self:
            raise ModelError(f"the tensor {quoted(self.prefix + name)} is missing")
        return self.untaken[self.prefix + name]

    def take(self, name: str) -> Tensor:
        tensor = self.peek(name)
        del self.untaken[self.prefix + name]
        return tensor

    def put(self, name: str, tensor: Tensor) -> None:
        if name in self:
            raise ModelError(f"the tensors {quoted(self.peek(name).name)} and {quoted(tensor.name)} overlap in role")
        self.untaken[self.prefix + name] = tensor

    def skip(self, *starts: str) -> None:
        """Drops the tensors whose names start in one of these ways."""
        prefixes = tuple(self.prefix + start for start in starts)
        for name in [name for name in self.untaken if name.startswith(prefixes)]:
            del self.untaken[name]

    def matrix(self, name: str, columns: int, rows: int, experts: int = 1) -> Tensor:
        """A tensor that stays in the file, for the kernels to read."""
        tensor = _shaped(self.take(name), columns, rows, experts)
        if columns % GROUP:
            raise ModelError(
                f"the tensor {quoted(tensor.name)} has rows of {columns} values, not a multiple of {GROUP}"
            )
        return tensor

    def floats(self, name: str, columns: int, rows: int = 1) -> Floats:
        """A small tensor, copied out as one flat array."""
        tensor = _shaped(self.take(name), columns, rows, 1)
        data = tensor.data.flatten()
        match tensor.format:
            case "F32":
                values = data.view(np.float32)
            case "F16":
                values = data.view(np.float16).astype(np.float32)
            case "BF16":
                values = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            case other:
                raise ModelError(f"the tensor {quoted(tensor.name)} is {other}, but must be F32, F16 or BF16")
        if not np.isfinite(values).all():
            raise ModelError(f"the tensor {quoted(tensor.name)} holds values that are not finite")
        return values

    def unfuse(self, fused: str, rows: Mapping[str, int]) -> None:
        """Where the file stacks the projections named in `rows` as one, replaces it by views under their names."""
        if f"{fused}.weight" not in self:
            return
        total = sum(rows.values())
        weight = self.take(f"{fused}.weight")
        _shaped(weight, weight.columns, total, weight.experts)
        scale = self.take(f"{fused}.scale") if f"{fused}.scale" in self else None
        bias = self.floats(f"{fused}.bias", total) if f"{fused}.bias" in self else None
        start = 0
        for part, size in rows.items():
            self.put(f"{part}.weight", weight.row_range(start, start + size))
            if scale is not None:
                self.put(f"{part}.scale", scale)
            if bias is not None:
                data = bias[None, None, start : start + size].view(np.uint8)
                self.put(f"{part}.bias", Tensor(f"{self.prefix}{fused}.bias", "F32", size, data))
            start += size

    def refuse_untaken(self) -> None:
        for name, tensor in self.untaken.items():
            if not any(fnmatchcase(name, pattern) for pattern in INERT_TENSORS):
                raise ModelError(
                    f"the tensor {quoted(tensor.name)} is not supported, and may change the model's results"
                )


def _shaped(tensor: Tensor, columns: int, rows: int, experts: int) -> Tensor:
    found, expected = [tensor.columns, tensor.rows, tensor.experts], [columns, rows, experts]
    if found != expected:
        while found[-1] == expected[-1] == 1:
            del found[-1], expected[-1]
        raise ModelError(f"the tensor {quoted(tensor.name)} has the shape {found}, but the model needs {expected}")
    return tensor
