"""Chooses among a device's memory types by their flags."""

from collections.abc import Sequence
from enum import Enum, IntFlag, auto
from typing import NamedTuple

from pillion.vk.errors import VulkanError


class Flags(IntFlag):
    """The bits of VkMemoryPropertyFlags that an ordinary buffer may have."""

    DEVICE_LOCAL = 1
    HOST_VISIBLE = 2
    HOST_COHERENT = 4
    HOST_CACHED = 8


# Reading uncached memory from the CPU is a hundred times slower than having the GPU copy it out first.
CACHED = Flags.HOST_VISIBLE | Flags.HOST_CACHED
SHARED = CACHED | Flags.HOST_COHERENT  # either side sees the other's writes with no flush
_ORDINARY = int(SHARED | Flags.DEVICE_LOCAL)


class MemoryType(NamedTuple):
    flags: int
    heap_bytes: int


class Use(Enum):
    DEVICE = auto()  # weights, state and workspace
    HOST = auto()  # what the CPU reads: staging, logits, values that pass between devices


def rank_memory_types(types: Sequence[MemoryType], use: Use, *, unified: bool, allowed: int = -1) -> list[int]:
    """The types that suit `use`, best first. `allowed` has a bit for each type that the buffer accepts.

    With `unified` memory, a device-local heap may be a small carve-out, and the system's heap is about as fast.
    """
    required = CACHED if use is Use.HOST else Flags(0) if unified else Flags.DEVICE_LOCAL

    def preference(index: int) -> tuple[int, ...]:
        flags, heap_bytes = types[index]
        local, shared = bool(flags & Flags.DEVICE_LOCAL), flags & SHARED == SHARED
        if use is Use.HOST:
            return not shared, local != unified, -heap_bytes
        # Local memory that the CPU shares needs no staging. Sharing other memory makes the GPU snoop.
        return not local, shared != local, flags & Flags.HOST_VISIBLE, -heap_bytes

    suitable = [
        index
        for index, (flags, _) in enumerate(types)
        if allowed >> index & 1 and flags & required == required and not flags & ~_ORDINARY
    ]
    if not suitable:
        raise VulkanError(f"the device has no {'host-cached' if use is Use.HOST else 'local'} memory")
    return sorted(suitable, key=preference)
