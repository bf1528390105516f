"""Reads a checkpoint's JSON and safetensors files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from pillion.engine.errors import ModelError
from pillion.engine.model.header import LFS_POINTER, quoted


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    type: Type

    def rows(self, start: int, count: int, columns: int) -> NDArray[np.float32]:
        """Reads, rather than maps, so that resident memory stays small."""
        row_bytes = columns * gguf.GGML_QUANT_SIZES[self.type][1]
        data = np.fromfile(self.path, np.uint8, count * row_bytes, offset=self.offset + start * row_bytes)
        return gguf.dequantize(data.reshape(count, row_bytes), self.type)


def read_text(path: Path) -> str:
    _refuse_pointer(path)
    return path.read_text(encoding="utf-8-sig", errors="replace")


def read_json(path: Path) -> dict[str, Any]:
    """The file's object without its nulls, which mean "not set". A file that is absent sets nothing."""
    try:
        values = json.loads(read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from None
    return without_nulls(values, path.name)


def without_nulls(values: object, name: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ModelError(f"{name} should hold a JSON object")
    return {key: value for key, value in values.items() if value is not None}


def read_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in paths:
        _refuse_pointer(path)
        try:
            # The library checks every shape and offset against the file, but cannot hand NumPy bfloat16 values.
            with safe_open(path, "numpy") as checked, path.open("rb") as file:
                names = checked.keys()
                entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
        except SafetensorError as error:
            raise ModelError(f"{path.name} is cut off or damaged ({quoted(str(error))})") from None
        for name in names:
            entry = entries[name]
            if entry["dtype"] not in ("F32", "F16", "BF16"):
                raise ModelError(f"the tensor {quoted(name)} has the type {entry['dtype']}, not F32, F16 or BF16")
            offset = data_start + entry["data_offsets"][0]
            tensors[name] = StoredTensor(path, offset, tuple(entry["shape"]), Type[entry["dtype"]])
    return tensors


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ModelError(f"{path.name} is a Git LFS pointer; fetch the real file with `git lfs pull`")
