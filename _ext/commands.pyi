from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

FUNCTIONS: tuple[str, ...]
PUSH_BYTES: int
COMMAND_WORDS: int

class Kind(IntEnum):
    DISPATCH = 0
    BARRIER = 1
    FULL_BARRIER = 2
    COPY = 3
    CLEAR = 4
    RESET_TIMESTAMPS = 5
    TIMESTAMP = 6

class Queue:
    def __init__(self, device: int, queue: int, layout: int, functions: Sequence[int]) -> None: ...
    def record(self, buffer: int, commands: NDArray[np.uint64]) -> int: ...

class Submitter:
    buffers: NDArray[np.uint64]
    polls: bool
    ranges: NDArray[np.uint64]
    def __init__(self, queue: Queue, fence: int) -> None: ...
    @property
    def segment(self) -> tuple[int, int]: ...
    def run(self) -> int: ...
