"""The Vulkan backend. Importing this package loads no Vulkan library."""

import re

from pillion.engine.backend import Backend, Capacity, Progress
from pillion.engine.errors import SettingError
from pillion.engine.graph import Graph
from pillion.engine.state_layout import StateLayout
from pillion.vk.adapters import Adapter, find_adapters
from pillion.vk.errors import VulkanError

_LIVE_VALUES = 4
_STAGING_BYTES = 32 << 20
_PREFERENCE = ("discrete", "integrated", "other", "software")


def choose_adapter(device: str) -> Adapter:
    """`vulkan:N` counts in the loader's order, and plain `vulkan` is the likely fastest."""
    if not (setting := re.fullmatch(r"vulkan(?::([0-9]{1,4}))?", device)):
        raise SettingError(f"device must be auto, cpu, vulkan or vulkan:N, not {device!r}")
    try:
        adapters = find_adapters()
    except VulkanError as error:
        raise SettingError(f"cannot use {device}: {error}") from error
    named = [each for each in adapters if setting[1] is None or each.index == int(setting[1])]
    if usable := [each for each in named if not each.lacks]:
        return min(usable, key=lambda each: _PREFERENCE.index(each.kind))
    found = [
        f"vulkan:{each.index} is {each.name}" + f", which lacks {each.lacks}" * bool(each.lacks) for each in adapters
    ]
    raise SettingError(f"cannot use {device}: {'; '.join(found) or 'there is no Vulkan device'}")


def batch_tokens(adapter: Adapter) -> int:
    """The most in one step. A discrete card needs many to fill its cores, and has memory of its own for them."""
    return 2048 if adapter.kind == "discrete" else 512


def workspace_bytes(graph: Graph, capacity: Capacity) -> int:
    """An estimate from above of what `open_gpu` allocates besides weights, pages and slots."""
    widest = max(node.width for node in graph.nodes if node in graph.feeding_state)
    rows = _LIVE_VALUES * widest * capacity.batch_tokens + _LIVE_VALUES * graph.vocabulary_size * capacity.batch_outputs
    return 4 * rows + _STAGING_BYTES


def open_gpu(
    graph: Graph,
    layout: StateLayout,
    capacity: Capacity,
    threads: int,
    adapter: Adapter,
    progress: Progress | None = None,
) -> Backend:
    """On the fastest tier that gives right results, and on the CPU from the moment the device fails."""
    from pillion.engine.gpu.opening import Opener

    return Opener(graph, layout, capacity, threads, progress).open_checked(adapter)
