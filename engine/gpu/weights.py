"""The weights in the device's memory, each block as the file stores it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.engine import portable
from pillion.engine.backend import Progress
from pillion.engine.tensor import Tensor
from pillion.vk.gpu import Buffer, Gpu, Region, aligned
from pillion.vk.transfer import LANES, STAGING_BYTES, Transfer

Stack = Sequence[Tensor]
"""Matrices whose rows follow one another; for each expert, if they have several."""

_BUFFER_BYTES = 1 << 30
_CONSTANTS_BYTES = 1 << 20


class Part(NamedTuple):
    """A stack's rows, or its experts, from `first` on. It has several parts only if no allocation holds it whole."""

    first: int
    size: int
    address: int


class _Piece(NamedTuple):
    stack: Stack
    first: int
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * _extent(self.stack)[1]

    def cut(self, most_bytes: int) -> Iterator["_Piece"]:
        step, stop = max(1, most_bytes // _extent(self.stack)[1]), self.first + self.size
        return (_Piece(self.stack, start, min(step, stop - start)) for start in range(self.first, stop, step))

    def data(self) -> NDArray[np.uint8]:
        start, stop = self.first, self.first + self.size
        if self.stack[0].experts > 1:
            blocks = [matrix.data[start:stop] for matrix in self.stack]
        else:
            offsets = np.cumsum([0, *(matrix.rows for matrix in self.stack)])
            blocks = [
                matrix.data[:, max(0, start - offset) : max(0, stop - offset)]
                for matrix, offset in zip(self.stack, offsets, strict=False)
            ]
        return (blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=1)).reshape(-1)


def _extent(stack: Stack) -> tuple[int, int]:
    """The number of its rows, or of its experts, and the bytes of each."""
    rows, row_bytes = sum(matrix.rows for matrix in stack), stack[0].data.shape[2]
    return (stack[0].experts, rows * row_bytes) if stack[0].experts > 1 else (rows, row_bytes)


def _identity(stack: Stack) -> Hashable:
    """Equal for an embedding and the output matrix that is tied to it."""
    return tuple((matrix.data.ctypes.data, matrix.data.shape) for matrix in stack)


class Weights:
    def __init__(self, gpu: Gpu, transfer: Transfer, stacks: Iterable[Stack], progress: Progress | None) -> None:
        self._gpu, self._transfer = gpu, transfer
        self._parts: dict[Hashable, list[Part]] = {}
        self._constants: dict[int, tuple[NDArray[np.generic], Region]] = {}
        self._room: Region | None = None
        distinct = {_identity(stack): stack for stack in stacks}.values()
        pieces = [piece for stack in distinct for piece in _Piece(stack, 0, _extent(stack)[0]).cut(gpu.largest_buffer)]
        self._regions = list(self._allocate(pieces))
        for piece, region in zip(pieces, self._regions, strict=True):
            self._parts.setdefault(_identity(piece.stack), []).append(Part(piece.first, piece.size, region.address))
        self._upload(pieces, progress)
        for stack in distinct:
            for matrix in stack:
                portable.drop_mapped_pages(matrix.data)

    def parts(self, stack: Stack) -> list[Part]:
        return self._parts[_identity(stack)]

    def constant(self, values: NDArray[np.generic]) -> int:
        """The address of a small array's copy, which is made on first use."""
        if id(values) not in self._constants:
            if not self._room or self._room.nbytes < values.nbytes:
                nbytes = max(values.nbytes, min(_CONSTANTS_BYTES, self._gpu.largest_buffer))
                self._room = Buffer(self._gpu, nbytes).region()
            region = self._room.part(0, values.nbytes)
            self._room = self._room.part(aligned(values.nbytes), self._room.nbytes)
            self._transfer.write(region, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
            self._constants[id(values)] = values, region
        return self._constants[id(values)][1].address

    def _allocate(self, pieces: Sequence[_Piece]) -> Iterator[Region]:
        """Few allocations, since drivers limit their number and check each one at every submit."""
        buffers: list[list[int]] = []
        for piece in pieces:
            if not buffers or sum(map(aligned, buffers[-1])) + piece.nbytes > min(
                _BUFFER_BYTES, self._gpu.largest_buffer
            ):
                buffers.append([])
            buffers[-1].append(piece.nbytes)
        for sizes in buffers:
            offsets = np.cumsum([0, *map(aligned, sizes[:-1])]).tolist()
            buffer = Buffer(self._gpu, offsets[-1] + sizes[-1])
            yield from map(buffer.region, offsets, sizes)

    def _upload(self, pieces: Sequence[_Piece], progress: Progress | None) -> None:
        def upload(job: tuple[_Piece, Region]) -> int:
            self._transfer.write(job[1], job[0].data())
            return job[1].nbytes

        jobs = [
            (bite, region.part((bite.first - piece.first) * _extent(piece.stack)[1], bite.nbytes))
            for piece, region in zip(pieces, self._regions, strict=True)
            for bite in piece.cut(STAGING_BYTES)
        ]
        done, total = 0, sum(piece.nbytes for piece in pieces)
        with ThreadPoolExecutor(LANES, "gpu-upload") as threads:
            for nbytes in threads.map(upload, jobs):
                done += nbytes
                if progress:
                    progress("Copying weights to the GPU", done, total)
