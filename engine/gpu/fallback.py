"""Carries on with the CPU when the GPU fails."""

import logging
from collections.abc import Callable, Sequence
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from pillion.engine.backend import Backend, Span
from pillion.engine.errors import StateLostError
from pillion.engine.graph import Floats
from pillion.vk.errors import VulkanError

_log = logging.getLogger(__name__)


class FallingBack:
    """The state goes with the device, so the call that makes the switch raises `StateLostError`.

    Reads may come from other threads. One that fails leaves the switch to the next call that is not a read.
    """

    def __init__(self, gpu: Backend | None, open_cpu: Callable[[], Backend], notes: Sequence[str] = ()) -> None:
        """With no `gpu`, it starts on the CPU."""
        self._backend, self._open_cpu, self._notes = gpu or open_cpu(), open_cpu, list(notes)
        self._name, self.on_gpu = self._backend.name, gpu is not None
        self._failure: str | None = None
        self._reading = Lock()

    @property
    def name(self) -> str:
        return "; ".join([self._name, *self._notes])

    def forward(self, spans: Sequence[Span]) -> Floats:
        return self._change(lambda: self._checked(self._backend.forward(spans)))

    def peaks(self) -> Floats | None:
        return self._backend.peaks()

    def copy_page(self, pool: int, source: int, target: int) -> None:
        self._change(lambda: self._backend.copy_page(pool, source, target))

    def copy_slot(self, source: int, target: int) -> None:
        self._change(lambda: self._backend.copy_slot(source, target))

    def write_page(self, pool: int, page: int, data: NDArray[np.uint8]) -> None:
        self._change(lambda: self._backend.write_page(pool, page, data))

    def write_slot(self, slot: int, data: NDArray[np.uint8]) -> None:
        self._change(lambda: self._backend.write_slot(slot, data))

    def read_page(self, pool: int, page: int) -> NDArray[np.uint8]:
        return self._read(lambda: self._backend.read_page(pool, page))

    def read_pages(self, pool: int, pages: Sequence[int]) -> Sequence[NDArray[np.uint8]]:
        return self._read(lambda: self._backend.read_pages(pool, pages))

    def read_slot(self, slot: int) -> NDArray[np.uint8]:
        return self._read(lambda: self._backend.read_slot(slot))

    def close(self) -> None:
        with self._reading:
            self._backend.close()

    def _checked(self, logits: Floats) -> Floats:
        """The GPU checks only the logits that it makes, but the CPU's may come from state that it spoiled."""
        if self.on_gpu and self._backend.peaks() is None and not np.isfinite(logits.max(initial=0)):
            raise VulkanError("its logits were not finite")
        return logits

    def _change[Result](self, action: Callable[[], Result]) -> Result:
        if not self._failure:
            try:
                return action()
            except VulkanError as error:
                self._failure = str(error)
        note = f"{self._name} failed: {self._failure}"
        _log.warning("%s; going on with the CPU", note)
        with self._reading:
            self._backend.close()
            self._backend, self.on_gpu = self._open_cpu(), False
            self._name, self._notes, self._failure = self._backend.name, [*self._notes, note], None
        raise StateLostError(note)

    def _read[Result](self, action: Callable[[], Result]) -> Result:
        with self._reading:
            if not self._failure:
                try:
                    return action()
                except VulkanError as error:
                    self._failure = str(error)
            raise StateLostError(f"{self._name} failed: {self._failure}")
