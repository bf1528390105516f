"""The snapshot file, as docs/snapshots.md lays it out. Nothing read from one is trusted."""

import json
import struct
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.engine.cache.pool import first_page
from pillion.engine.errors import SnapshotError
from pillion.engine.state_layout import PAGE_TOKENS, StateLayout, pages_for

VERSION = 1
_MAGIC = b"PILLSNAP"
_PREAMBLE = struct.Struct("<8sIII")  # magic, version, bytes of JSON, tokens
_CHECKSUM = struct.Struct("<I")
_MOST_JSON_BYTES = 1 << 16
_MOST_TOKENS = 1 << 24
_LAST_DATE = 2**35
_LONGEST_DEVICE = 256  # an import writes the header again, and it must still fit


@dataclass(frozen=True)
class Header:
    tokens: array[int]
    device: str
    created: float
    imported: bool


class Record(NamedTuple):
    """A page of `pool`, or the recurrent state if that is None."""

    pool: int | None
    page: int
    size: int
    offset: int  # from the end of the header


@dataclass(frozen=True)
class Format:
    """Reads and writes the snapshots of one model with one kind of cache."""

    model: str  # the SHA-256 of its files
    layout: StateLayout
    vocabulary_size: int

    def records(self, tokens: int) -> Iterator[Record]:
        offset = 0
        for number, pool in enumerate(self.layout.pools):
            for page in range(first_page(pool.window, tokens), pages_for(tokens)):
                yield Record(number, page, pool.page_bytes, offset)
                offset += pool.page_bytes + _CHECKSUM.size
        if self.layout.slot_bytes:
            yield Record(None, 0, self.layout.slot_bytes, offset)

    def body_bytes(self, tokens: int) -> int:
        return sum(record.size + _CHECKSUM.size for record in self.records(tokens))

    def encode_header(self, header: Header) -> bytes:
        origin = {"device": header.device, "created": header.created, "imported": header.imported}
        text = json.dumps({"model": self.model, "cache": self._cache_settings(), **origin}).encode()
        data = _PREAMBLE.pack(_MAGIC, VERSION, len(text), len(header.tokens)) + text + header.tokens.tobytes()
        return data + _CHECKSUM.pack(zlib.crc32(data))

    def read_header(self, file: BinaryIO) -> Header:
        preamble = _read(file, _PREAMBLE.size)
        magic, version, text_bytes, count = _PREAMBLE.unpack(preamble)
        if magic != _MAGIC:
            raise SnapshotError("the file is not a Pillion snapshot")
        if version != VERSION:
            raise SnapshotError(f"the snapshot has format version {version}, and this release reads version {VERSION}")
        if text_bytes > _MOST_JSON_BYTES or not 0 < count <= _MOST_TOKENS:
            raise _damaged("its header has an impossible size")
        data = _read_checked(file, text_bytes + 4 * count, zlib.crc32(preamble))
        try:
            described = json.loads(data[:text_bytes])
        except ValueError, RecursionError:
            described = None
        match described:
            case {
                "model": str(model),
                "cache": dict(cache),
                "device": str(device),
                "created": int(created) | float(created),
                "imported": bool(imported),
            } if 0 <= created < _LAST_DATE and len(device) <= _LONGEST_DEVICE:
                header = Header(array("I", data[text_bytes:]), device, created, imported)
            case _:
                raise _damaged("its header lacks a field")
        if model != self.model:
            raise SnapshotError("the snapshot was made with another model file")
        if cache != self._cache_settings():
            raise SnapshotError(f"the snapshot was made with other cache settings than this {self.layout.cache_type}")
        if np.frombuffer(header.tokens, np.uint32).max() >= self.vocabulary_size:
            raise _damaged("a token is not in the vocabulary")
        return header

    def _cache_settings(self) -> dict[str, object]:
        return {
            "type": self.layout.cache_type,
            "page_tokens": PAGE_TOKENS,
            "pools": [asdict(pool) for pool in self.layout.pools],
            "slot_bytes": self.layout.slot_bytes,
        }


def write_record(file: BinaryIO, record: Record, data: NDArray[np.uint8]) -> None:
    file.write(data.data)
    file.write(_CHECKSUM.pack(zlib.crc32(data.data, _seed(record))))


def read_record(file: BinaryIO, record: Record) -> NDArray[np.uint8]:
    return np.frombuffer(_read_checked(file, record.size, _seed(record)), np.uint8)


def _seed(record: Record) -> int:
    """Ties a record to its place, so that two which were swapped do not pass."""
    return record.offset & 0xFFFF_FFFF


def _read_checked(file: BinaryIO, size: int, seed: int) -> bytes:
    data = _read(file, size)
    if _read(file, _CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(data, seed)):
        raise _damaged("a checksum does not match")
    return data


def _read(file: BinaryIO, size: int) -> bytes:
    """A network stream may return less than it was asked for."""
    pieces = []
    while size and (piece := file.read(size)):
        pieces.append(piece)
        size -= len(piece)
    if size:
        raise SnapshotError("the snapshot is cut off")
    return b"".join(pieces)


def _damaged(reason: str) -> SnapshotError:
    return SnapshotError(f"the snapshot is damaged: {reason}")
