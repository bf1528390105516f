"""Runs a graph as a sequence of per-device segments, in one native call per step."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from pillion._ext.segments import run_segments
from pillion.engine import portable
from pillion.engine.backend import Capacity, Span
from pillion.engine.batch import Batch
from pillion.engine.device import Device
from pillion.engine.graph import Constant, Floats, Graph, KeyValues, Node
from pillion.engine.state_layout import StateLayout

Items = Sequence[NDArray[np.uint8]]


class Runner:
    """A backend over one or more devices. `place` keeps `Attention` on the device of its `KeyValues`.

    `allocate` gives host memory that every device reaches, for the logits and the values that pass between devices.
    """

    def __init__(
        self,
        graph: Graph,
        layout: StateLayout,
        capacity: Capacity,
        place: Callable[[Node], Device],
        allocate: Callable[[int], NDArray[np.uint8]] = portable.allocate,
    ) -> None:
        self._layout = layout
        self._placement = {node: place(node) for node in graph.nodes if not isinstance(node, Constant)}
        self.devices = list(dict.fromkeys(self._placement.values()))
        self._last_device = self._placement[graph.logits]
        self.batch = Batch(capacity, layout, graph.vocabulary_size)
        crossing = {
            source
            for node, device in self._placement.items()
            for source in node.inputs
            if self._placement.get(source, device) is not device
        }
        self._exchange = {node: _host_rows(allocate, capacity.batch_tokens, node.width) for node in crossing}
        self._logits = _host_rows(allocate, capacity.batch_outputs, graph.vocabulary_size)
        self._exchange[graph.logits] = self._logits
        stretches = [(device, list(nodes)) for device, nodes in groupby(self._placement, self._placement.get)]
        lowered = {
            device: iter(device.lower([n for owner, n in stretches if owner is device], self.batch, self._exchange))
            for device in self.devices
        }
        self._segments = np.array([next(lowered[device]) for device, _ in stretches if device], np.int64)

    @property
    def name(self) -> str:
        return " + ".join(device.name for device in self.devices)

    def forward(self, spans: Sequence[Span]) -> Floats:
        self.batch.fill(spans)
        status = 0
        try:
            for device in self.devices:
                device.begin_step()
            status = run_segments(self._segments)
        finally:
            for device in self.devices:
                device.end_step(status)
        return self._logits[: self.batch.output_count[0]]

    def peaks(self) -> Floats | None:
        peaks = self._last_device.peaks()
        return None if peaks is None else peaks[: self.batch.output_count[0]]

    def copy_page(self, pool: int, source: int, target: int) -> None:
        for device in self.devices:
            device.copy_page(pool, source, target)

    def copy_slot(self, source: int, target: int) -> None:
        for device in self.devices:
            device.copy_slot(source, target)

    def read_page(self, pool: int, page: int) -> NDArray[np.uint8]:
        return self.read_pages(pool, [page])[0]

    def read_pages(self, pool: int, pages: Sequence[int]) -> Sequence[NDArray[np.uint8]]:
        return self._gather(pool, lambda device: device.read_pages(pool, pages))

    def read_slot(self, slot: int) -> NDArray[np.uint8]:
        return self._gather(None, lambda device: [device.read_slot(slot)])[0]

    def write_page(self, pool: int, page: int, data: NDArray[np.uint8]) -> None:
        for device in self.devices:
            device.write_page(pool, page, data)

    def write_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        for device in self.devices:
            device.write_slot(slot, data)

    def close(self) -> None:
        for device in self.devices:
            device.close()

    def _gather(self, pool: int | None, read: Callable[[Device], Items]) -> Items:
        """Pages of `pool`, or a slot, with each layer's part taken from the device that runs it."""
        layers = [
            (self._placement[node], offset)
            for node, offset in self._layout.offsets.items()
            if (self._layout.pool_of(node) if isinstance(node, KeyValues) else None) == pool
        ]
        copies = {device: read(device) for device in {device for device, _ in layers} or self.devices[:1]}
        if len(copies) == 1:
            return copies.popitem()[1]
        ends = [offset for _, offset in layers[1:]] + [None]
        parts = [
            [item[start:end] for item in copies[device]] for (device, start), end in zip(layers, ends, strict=True)
        ]
        return [np.concatenate(item) for item in zip(*parts, strict=True)]


def _host_rows(allocate: Callable[[int], NDArray[np.uint8]], rows: int, width: int) -> Floats:
    padded = -(-width // 16) * 16
    return allocate(4 * rows * padded).view(np.float32).reshape(rows, padded)[:, :width]
