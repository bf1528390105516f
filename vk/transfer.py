"""Moves bytes between the host and a device."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from pillion.vk import commands
from pillion.vk.gpu import Buffer, Gpu, Region
from pillion.vk.memory_types import Use

Bytes = NDArray[np.uint8]
LANES = 4  # one core copies memory several times slower than the bus
STAGING_BYTES = 8 << 20


class Transfer:
    """Any thread may call it. Memory that the CPU cannot read quickly goes through cached staging buffers."""

    def __init__(self, gpu: Gpu) -> None:
        self._piece_bytes = min(STAGING_BYTES, gpu.largest_buffer)
        self._threads = ThreadPoolExecutor(LANES, "gpu-transfer")
        self._lanes: SimpleQueue[tuple[commands.Recorder, Buffer]] = SimpleQueue()
        for _ in range(LANES):
            self._lanes.put((commands.Recorder(gpu), Buffer(gpu, self._piece_bytes, Use.HOST)))

    def read(self, source: Region, target: Bytes) -> None:
        self._in_pieces(self._read, source, target)

    def write(self, target: Region, source: Bytes) -> None:
        self._in_pieces(self._write, target, source)

    def run(self, command: commands.Command) -> None:
        with self._lane(0) as (recorder, _):
            recorder.run([command])

    def _read(self, source: Region, target: Bytes) -> None:
        if source.buffer.readable:
            target[:] = source.host
            return
        with self._lane(source.nbytes) as (recorder, staging):
            recorder.run([commands.copy(source, staging)])
            target[:] = staging.host

    def _write(self, target: Region, source: Bytes) -> None:
        if target.buffer.readable:
            target.host[:] = source
            return
        with self._lane(target.nbytes) as (recorder, staging):
            staging.host[:] = source
            recorder.run([commands.copy(staging, target)])

    def _in_pieces(self, move: Callable[[Region, Bytes], None], region: Region, host: Bytes) -> None:
        if host.shape != (region.nbytes,):
            raise ValueError(f"{host.size} bytes do not match a region of {region.nbytes}")
        size = self._piece_bytes
        pieces = [(region.part(start, size), host[start : start + size]) for start in range(0, region.nbytes, size)]
        if len(pieces) == 1:
            move(*pieces[0])
        else:
            list(self._threads.map(lambda piece: move(*piece), pieces))

    @contextmanager
    def _lane(self, nbytes: int) -> Iterator[tuple[commands.Recorder, Region]]:
        recorder, staging = self._lanes.get()
        try:
            yield recorder, staging.region(0, nbytes)
        finally:
            self._lanes.put((recorder, staging))
