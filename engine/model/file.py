"""A GGUF model, mapped and checked: every tensor lies inside its file, apart from the others, in a type that runs."""

import math
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from pillion.engine.errors import ModelError
from pillion.engine.model.header import TensorEntry, parse_header, quoted
from pillion.engine.model.metadata import Metadata
from pillion.engine.model.shards import shard_names
from pillion.engine.portable import map_file
from pillion.engine.tensor import Tensor
from pillion.quant.formats import FORMATS

# The last two are newer than the gguf package.
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType} | {42: "Q2_0", 43: "F8_E4M3"}
_PROJECTOR = "a multimodal projector (mmproj)"
_COMPANIONS = {  # by `general.type` or, in older files, `general.architecture`
    "mmproj": _PROJECTOR,
    "projector": _PROJECTOR,
    "clip": _PROJECTOR,
    "adapter": "a LoRA adapter",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
}


class ModelFile:
    """Opens a model from its file, or from any of its shards. `path` is then the first shard."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        given = _Shard(Path(path))
        shards = given.with_siblings()
        self.paths = [shard.path for shard in shards]
        self.path = self.paths[0]
        self.metadata = shards[0].metadata
        with _naming(self.path):
            _refuse_companion(self.metadata)
            self.architecture = self.metadata.text("general.architecture")
        tensors: dict[str, Tensor] = {}
        for shard in shards:
            with _naming(shard.path):
                for tensor in shard.tensors():
                    if tensors.setdefault(tensor.name, tensor) is not tensor:
                        raise ModelError(f"it is damaged: the tensor {quoted(tensor.name)} appears twice")
        with _naming(self.path):
            if len(shards) > 1 and len(tensors) != (total := self.metadata.integer("split.tensors.count")):
                raise ModelError(f"its shards hold {len(tensors)} tensors instead of {total}; download them again")
        self.tensors: Mapping[str, Tensor] = tensors

    def close(self) -> None:
        """The files are unmapped once no tensor is in use, so a kernel never loses its weights."""
        self.tensors = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot load {path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"cannot load {path}: {error}") from None


def _refuse_companion(metadata: Metadata) -> None:
    for key in ("general.type", "general.architecture"):
        if companion := _COMPANIONS.get(metadata.text(key, "")):
            raise ModelError(f"it is {companion}, not a language model; give the model's own file")


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _naming(path):
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise ModelError("it is not a regular file")
            self._bytes = map_file(path)
            self._header = parse_header(self._bytes.data)
            self.metadata = Metadata(self._header.values)
            self.count = self.metadata.integer("split.count", 1) or 1  # merging shards leaves a count of 0
            self.index = self.metadata.integer("split.no", 0, maximum=self.count - 1)

    def with_siblings(self) -> list[_Shard]:
        if self.count == 1:
            return [self]
        names = shard_names(self.path.name)
        with _naming(self.path):
            if len(names) != self.count:
                ending = f"-{self.index + 1:05}-of-{self.count:05}.gguf"
                raise ModelError(f"it is one of {self.count} shards, so its name must end in {ending}")
            if missing := next((name for name in names if not self.path.with_name(name).exists()), None):
                raise ModelError(f"the shard {missing} is missing from its folder")
        shards = [self if name == self.path.name else _Shard(self.path.with_name(name)) for name in names]
        for index, shard in enumerate(shards):
            if (shard.index, shard.count) != (index, self.count):
                with _naming(shard.path):
                    raise ModelError(f"it holds shard {shard.index + 1} of {shard.count}, whatever its name says")
        return shards

    def tensors(self) -> Iterator[Tensor]:
        alignment = self.metadata.integer("general.alignment", 32, minimum=1)
        data = self._bytes[self._header.size + -self._header.size % alignment :]
        end = 0
        for entry in sorted(self._header.tensors, key=lambda entry: entry.offset):
            if entry.offset % alignment:
                raise ModelError(f"it is damaged: the tensor {quoted(entry.name)} is not aligned to {alignment} bytes")
            if entry.offset < end:
                raise ModelError(f"it is damaged: the tensor {quoted(entry.name)} overlaps another")
            tensor = _view(entry, data)
            end = entry.offset + tensor.data.nbytes
            yield tensor


def _view(entry: TensorEntry, data: NDArray[np.uint8]) -> Tensor:
    name = quoted(entry.name)
    if entry.type_id not in _TYPE_NAMES:
        raise ModelError(f"the tensor {name} has the unknown type {entry.type_id}; choose another quantisation")
    type_name = _TYPE_NAMES[entry.type_id]
    if type_name not in FORMATS:
        raise ModelError(f"the tensor {name} has the unsupported type {type_name}; choose another quantisation")
    block = FORMATS[type_name]
    columns, rows, *outer = (*entry.dimensions, 1, 1)
    if 0 in entry.dimensions or columns % block.block_values:
        raise ModelError(f"it is damaged: the {type_name} tensor {name} cannot have the shape {entry.dimensions}")
    shape = (math.prod(outer), rows, columns // block.block_values * block.block_bytes)
    end = entry.offset + math.prod(shape)
    if end > len(data):
        raise ModelError(f"it is cut off: the tensor {name} runs past the end of the file; download it again")
    return Tensor(entry.name, type_name, columns, data[entry.offset : end].reshape(shape))
