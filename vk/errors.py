"""The failures that this package raises."""

from collections.abc import Iterator
from contextlib import contextmanager

_CAUSES = {
    "VkErrorDeviceLost": "the device was lost",
    "VkErrorOutOfDeviceMemory": "the device is out of memory",
    "VkErrorOutOfHostMemory": "the driver is out of host memory",
    "VkErrorIncompatibleDriver": "no Vulkan driver is installed",
}


class VulkanError(Exception):
    """The loader, a driver or a device cannot do what was asked. The message is a clause that says why."""


class OutOfMemoryError(VulkanError):
    pass


@contextmanager
def driver_errors() -> Iterator[None]:
    """Turns the `vulkan` package's exceptions, which carry no message, into `VulkanError`."""
    import vulkan

    try:
        yield
    except (vulkan.VkError, vulkan.VkException) as error:
        name = type(error).__name__
        kind = OutOfMemoryError if name.endswith("Memory") else VulkanError
        raise kind(_CAUSES.get(name, f"the driver reported {name}")) from error


def check(result: int) -> None:
    """Raises for a VkResult other than success."""
    if result:
        import vulkan

        with driver_errors():
            raise vulkan.exception_codes.get(result, vulkan.VkErrorUnknown)
