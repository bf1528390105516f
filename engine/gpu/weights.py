"""The weights in the device's memory, each block as the file stores it."""

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.engine import portable
from pillion.engine.events import Progress
from pillion.engine.tensor import Tensor
from pillion.vk.gpu import Buffer, Gpu, Region, aligned
from pillion.vk.memory_types import Use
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
        return self.size * extent(self.stack)[1]

    def cut(self, most_bytes: int) -> Iterator[_Piece]:
        step, stop = max(1, most_bytes // extent(self.stack)[1]), self.first + self.size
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


def extent(stack: Stack) -> tuple[int, int]:
    """The number of its rows, or of its experts, and the bytes of each."""
    rows, row_bytes = sum(matrix.rows for matrix in stack), stack[0].data.shape[2]
    return (stack[0].experts, rows * row_bytes) if stack[0].experts > 1 else (rows, row_bytes)


def stack_bytes(stack: Stack) -> int:
    return sum(matrix.data.nbytes for matrix in stack)


def identity(stack: Stack) -> Hashable:
    return tuple(matrix.identity for matrix in stack)


class Weights:
    """The tensors named in `shared` go into memory that the CPU reads quickly, and `moved` then has its views."""

    def __init__(self, gpu: Gpu, transfer: Transfer, shared: Container[Hashable], progress: Progress | None) -> None:
        self._gpu, self._transfer, self._shared, self._progress = gpu, transfer, shared, progress
        self.parts: dict[Hashable, list[Part]] = {}
        self.moved: dict[Hashable, NDArray[np.uint8]] = {}
        self._regions: dict[Hashable, list[Region]] = {}
        self._constants: dict[int, tuple[NDArray[np.generic], Region]] = {}
        self._room: Region | None = None

    def add(self, stacks: Iterable[Stack]) -> None:
        pieces: dict[Use, list[_Piece]] = {Use.DEVICE: [], Use.HOST: []}
        for name, stack in {identity(stack): stack for stack in stacks}.items():
            if name not in self.parts:
                use = Use.HOST if self.is_shared(stack) else Use.DEVICE
                pieces[use] += _Piece(stack, 0, extent(stack)[0]).cut(self._gpu.largest_buffer)
        placed = [each for use, own in pieces.items() for each in zip(own, self._allocate(own, use), strict=True)]
        self._upload(placed)
        self._transfer.show_host([region for _, region in placed])
        for piece, region in placed:
            self._regions.setdefault(identity(piece.stack), []).append(region)
            self.parts.setdefault(identity(piece.stack), []).append(Part(piece.first, piece.size, region.address))
            if piece.nbytes == stack_bytes(piece.stack):
                self._note_views(piece.stack, region)

    def is_shared(self, stack: Stack) -> bool:
        return any(matrix.identity in self._shared for matrix in stack)

    def region(self, stack: Stack) -> Region:
        """Of a stack that one allocation holds whole."""
        [region] = self._regions[identity(stack)]
        return region

    def _note_views(self, stack: Stack, region: Region) -> None:
        first = 0
        for matrix in stack:
            if matrix.identity in self._shared:
                rows = region.host.reshape(matrix.experts, -1, matrix.data.shape[2])
                self.moved[matrix.identity] = rows[:, first : first + matrix.rows]
            first += matrix.rows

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

    def _allocate(self, pieces: Sequence[_Piece], use: Use) -> Iterator[Region]:
        """Few allocations, since drivers limit their number and check each one at every submit."""
        most_bytes = min(_BUFFER_BYTES, self._gpu.largest_buffer)
        buffers: list[list[int]] = []
        for piece in pieces:
            if not buffers or sum(map(aligned, buffers[-1])) + piece.nbytes > most_bytes:
                buffers.append([])
            buffers[-1].append(piece.nbytes)
        for sizes in buffers:
            offsets = np.cumsum([0, *map(aligned, sizes[:-1])]).tolist()
            buffer = Buffer(self._gpu, offsets[-1] + sizes[-1], use)
            yield from map(buffer.region, offsets, sizes, strict=True)

    def _upload(self, placed: Sequence[tuple[_Piece, Region]]) -> None:
        def upload(job: tuple[_Piece, Region]) -> _Piece:
            self._transfer.write(job[1], job[0].data())
            return job[0]

        jobs = [
            (bite, region.part((bite.first - piece.first) * extent(piece.stack)[1], bite.nbytes))
            for piece, region in placed
            for bite in piece.cut(STAGING_BYTES)
        ]
        done, total = 0, sum(piece.nbytes for piece, _ in placed)
        with ThreadPoolExecutor(LANES, "gpu-upload") as threads:
            for bite in threads.map(upload, jobs):
                # At once, or memory that the GPU shares would hold the model twice by the end.
                for matrix in bite.stack if bite.first + bite.size == extent(bite.stack)[0] else ():
                    portable.drop_mapped_pages(matrix.data)
                done += bite.nbytes
                if self._progress:
                    self._progress("Copying weights to the GPU", done, total)
