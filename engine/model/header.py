"""Parses the header of one GGUF file. No count or size is believed before it is checked against the file."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, overload

import numpy as np
from gguf import GGUFValueType as Kind

from pillion.engine.errors import ModelError

# Real headers stay far below these; Gemma 4's takes 16 MB and lists 777,000 strings.
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_STRINGS = 1 << 22
MAX_DIMENSIONS = 4

LFS_POINTER = b"version https://git-lfs"

_LENGTH = struct.Struct("<Q")
_NUMBER_CODES: dict[int, str] = {
    Kind.UINT8: "<B",
    Kind.INT8: "<b",
    Kind.UINT16: "<H",
    Kind.INT16: "<h",
    Kind.UINT32: "<I",
    Kind.INT32: "<i",
    Kind.UINT64: "<Q",
    Kind.INT64: "<q",
    Kind.FLOAT32: "<f",
    Kind.FLOAT64: "<d",
    Kind.BOOL: "<?",
}


@dataclass(frozen=True)
class TensorEntry:
    name: str
    dimensions: tuple[int, ...]  # the contiguous one first
    type_id: int
    offset: int  # from the start of the tensor data


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    tensors: list[TensorEntry]
    size: int


class StringArray(Sequence[str]):
    """Strings that are decoded when read, so that a vocabulary costs little until, and after, it is needed."""

    def __init__(self, data: bytes, offsets: Sequence[int]) -> None:
        self._data, self._offsets = data, offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __iter__(self) -> Iterator[str]:
        data, skip = self._data, _LENGTH.size
        return (data[start + skip : stop].decode("utf-8", "replace") for start, stop in pairwise(self._offsets))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self._data[self._offsets[chosen] + _LENGTH.size : self._offsets[chosen + 1]].decode("utf-8", "replace")


def quoted(name: str) -> str:
    """A name from a file, made safe for a one-line message."""
    return repr(name if len(name) <= 80 else name[:77] + "...")


def parse_header(file: memoryview) -> Header:
    """Raises a ModelError whose message reads on from the file's name."""
    if bytes(file[:4]) != b"GGUF":
        raise ModelError(_what_else(bytes(file[:512])))
    reader = _Reader(file)
    reader.take(4)
    _check_version(reader.number("<I"))
    tensor_count = reader.count(MAX_TENSORS, "tensors")
    values: dict[str, Any] = {}
    for _ in range(reader.count(MAX_KEYS, "keys")):
        key = reader.string()
        if key in values:
            raise ModelError(f"it is damaged: the key {quoted(key)} appears twice")
        values[key] = reader.value(key)
    tensors = [reader.tensor_entry() for _ in range(tensor_count)]
    return Header(values, tensors, reader.position)


def _what_else(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "the file is empty"
    if text.startswith(LFS_POINTER):
        return "it is a Git LFS pointer, not the model; fetch the real file with `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "it is a web page, not a model; the download probably failed, or used the link to the file's page"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "it is in the old GGML format; download a GGUF file of this model"
    if start[8:10] == b'{"':
        return "it is a safetensors file, not a GGUF file; give the folder that holds it and config.json"
    return "it is not a GGUF file"


def _check_version(version: int) -> None:
    if version and version % (1 << 24) == 0:
        raise ModelError("it is a big-endian GGUF file; download the ordinary, little-endian one")
    if version not in (2, 3):
        raise ModelError(f"it has GGUF version {version}, and only 2 and 3 are supported")


class _Reader:
    def __init__(self, file: memoryview) -> None:
        self._file_size = len(file)
        self._data = file[:MAX_HEADER_BYTES]
        self._strings_left = MAX_STRINGS
        self.position = 0

    def take(self, size: int) -> memoryview:
        start, stop = self.position, self.position + size
        if stop > self._file_size:
            raise ModelError("it is cut off or damaged: the header runs past the end of the file")
        if stop > MAX_HEADER_BYTES:
            raise ModelError(f"it is damaged: the header is larger than {MAX_HEADER_BYTES >> 20} MiB")
        self.position = stop
        return self._data[start:stop]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, limit: int, what: str, code: str = "<Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise ModelError(f"it is damaged: the header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return str(self.take(self.number("<Q")), "utf-8", "replace")

    def value(self, key: str) -> Any:
        kind = self.number("<I")
        if kind == Kind.STRING:
            return self.string()
        if kind != Kind.ARRAY:
            return self.number(_number_code(kind, key))
        kind = self.number("<I")
        if kind == Kind.STRING:
            return self._strings()
        item = np.dtype(_number_code(kind, key))
        data = self.take(self.number("<Q") * item.itemsize)
        return np.frombuffer(data, np.uint8) != 0 if kind == Kind.BOOL else np.frombuffer(data, item).copy()

    def tensor_entry(self) -> TensorEntry:
        name = self.string()
        rank = self.count(MAX_DIMENSIONS, f"dimensions for the tensor {quoted(name)}", "<I")
        dimensions = tuple(self.number("<Q") for _ in range(rank))
        return TensorEntry(name, dimensions, type_id=self.number("<I"), offset=self.number("<Q"))

    def _strings(self) -> StringArray:
        count = self.count(self._strings_left, "more strings")
        self._strings_left -= count
        # This loop is nearly all the time it takes to open a model, so it checks bounds only by failing to read.
        rest, length_at, skip = self._data[self.position :], _LENGTH.unpack_from, _LENGTH.size
        end, offsets = 0, array("I", [0])
        try:
            for _ in range(count):
                end += skip + length_at(rest, end)[0]
                offsets.append(end)
        except struct.error, OverflowError:
            end += skip
        return StringArray(bytes(self.take(end)), offsets)


def _number_code(kind: int, key: str) -> str:
    if kind == Kind.ARRAY:
        raise ModelError(f"the key {quoted(key)} holds nested arrays, which no supported model has")
    if kind not in _NUMBER_CODES:
        raise ModelError(f"it is damaged: the key {quoted(key)} has the unknown value type {kind}")
    return _NUMBER_CODES[kind]
