"""An open device and its memory. Each object is released when its last user drops it."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import vulkan as vk
from numpy.typing import NDArray

from pillion._ext.commands import FUNCTIONS, PUSH_BYTES, Queue
from pillion.vk.adapters import MATRIX_EXTENSION, REQUIRED_FEATURES, Adapter
from pillion.vk.errors import VulkanError, driver_errors
from pillion.vk.memory_types import SHARED, Use, rank_memory_types

ALIGNMENT = 256
"""Of every region. Shaders read whole vectors, so each buffer also has this much slack at its end."""


def as_integer(handle: Any) -> int:
    return int(vk.ffi.cast("uintptr_t", handle))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Gpu:
    """Shaders reach memory by address, so there are no descriptors and one pipeline layout serves them all."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        with driver_errors():
            self.handle = _create_device(adapter)
            push = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PUSH_BYTES)
            self.layout = vk.vkCreatePipelineLayout(
                self.handle, vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push]), None
            )
        weakref.finalize(self, _destroy_device, self.handle, self.layout).atexit = False
        self.queue = Queue(
            as_integer(self.handle),
            as_integer(vk.vkGetDeviceQueue(self.handle, adapter.queue_family, 0)),
            as_integer(self.layout),
            [as_integer(vk.lib.vkGetDeviceProcAddr(self.handle, name.encode())) for name in FUNCTIONS],
        )

    @property
    def largest_buffer(self) -> int:
        return self.adapter.largest_buffer

    def release_with(self, owner: object, destroy: Callable[..., None], handle: Any) -> None:
        """Destroys `handle` when `owner` is collected. The device stays open until then."""
        weakref.finalize(owner, lambda: destroy(self.handle, handle, None)).atexit = False


def _create_device(adapter: Adapter) -> Any:
    wanted = {version: dict.fromkeys(names, True) for version, names in REQUIRED_FEATURES.items()}
    chain = None
    if adapter.matrix_shape:
        wanted["Vulkan12"]["shaderFloat16"] = True
        chain = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True)
    basic = vk.VkPhysicalDeviceFeatures(**wanted.pop(""))
    for version, features in wanted.items():
        chain = getattr(vk, f"VkPhysicalDevice{version}Features")(pNext=chain, **features)
    # A structure in a list is copied, and what it points to lives only as long as the original.
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=adapter.queue_family, pQueuePriorities=[1.0])
    description = vk.VkDeviceCreateInfo(
        pNext=chain,
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=[MATRIX_EXTENSION] if adapter.matrix_shape else None,
        pEnabledFeatures=basic,
    )
    return vk.vkCreateDevice(adapter.handle, description, None)


def _destroy_device(handle: Any, layout: Any) -> None:
    vk.vkDestroyPipelineLayout(handle, layout, None)
    vk.vkDestroyDevice(handle, None)


class Buffer:
    """One allocation. It is mapped only if the CPU reads it quickly, so no slow read can happen by accident."""

    def __init__(self, gpu: Gpu, nbytes: int, use: Use = Use.DEVICE) -> None:
        if nbytes > gpu.largest_buffer:
            raise VulkanError(f"{nbytes / 2**20:,.0f} MiB is more than the device allocates at once")
        self.nbytes = nbytes
        usage = (
            vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
            | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
            | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        )
        with driver_errors():
            size = aligned(nbytes) + ALIGNMENT
            buffer = vk.vkCreateBuffer(gpu.handle, vk.VkBufferCreateInfo(size=size, usage=usage), None)
            gpu.release_with(self, vk.vkDestroyBuffer, buffer)
            memory, flags = _allocate(gpu, vk.vkGetBufferMemoryRequirements(gpu.handle, buffer), use)
            gpu.release_with(self, vk.vkFreeMemory, memory)
            vk.vkBindBufferMemory(gpu.handle, buffer, memory, 0)
            self.coherent = flags & SHARED == SHARED
            self.readable = self.coherent or use is Use.HOST
            if self.readable:
                mapping = np.frombuffer(vk.vkMapMemory(gpu.handle, memory, 0, size, 0), np.uint8)
                self.__array_interface__ = mapping.__array_interface__
        self.handle, self.memory = as_integer(buffer), as_integer(memory)
        # The package's wrapper drops this function's result.
        query = vk.VkBufferDeviceAddressInfo(buffer=buffer)
        self.address: int = vk.lib.vkGetBufferDeviceAddress(gpu.handle, vk.ffi.addressof(query))

    def region(self, offset: int = 0, nbytes: int | None = None) -> Region:
        return Region(self, offset, self.nbytes - offset if nbytes is None else nbytes)


def _allocate(gpu: Gpu, needs: Any, use: Use) -> tuple[Any, int]:
    """From the best memory type that has room."""
    types = gpu.adapter.memory_types
    for index in rank_memory_types(types, use, unified=gpu.adapter.unified_memory, allowed=needs.memoryTypeBits):
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        request = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=index)
        if needs.size <= types[index].heap_bytes:
            try:
                return vk.vkAllocateMemory(gpu.handle, request, None), types[index].flags
            except vk.VkErrorOutOfDeviceMemory:
                continue
    raise vk.VkErrorOutOfDeviceMemory


class Region(NamedTuple):
    buffer: Buffer
    offset: int
    nbytes: int

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset

    @property
    def host(self) -> NDArray[np.uint8]:
        """A view of a readable buffer, which keeps the buffer alive."""
        assert self.buffer.readable
        return np.asarray(self.buffer)[self.offset : self.offset + self.nbytes]

    def part(self, offset: int, nbytes: int) -> Region:
        return Region(self.buffer, self.offset + offset, min(nbytes, self.nbytes - offset))
