"""The one place where the `device` setting becomes a backend."""

from collections.abc import Callable
from dataclasses import dataclass

from pillion.engine import portable
from pillion.engine.backend import Backend, Capacity, Progress
from pillion.engine.graph import Graph
from pillion.engine.settings import Settings
from pillion.engine.state_layout import StateLayout


@dataclass(frozen=True)
class BackendChoice:
    device: str  # state made on one kind of device is used on another only when a request names it
    workspace_bytes: Callable[[Capacity], int]
    open: Callable[[Capacity], Backend]
    batch_tokens: int = 512  # the most in one step


def choose_backend(graph: Graph, layout: StateLayout, settings: Settings, progress: Progress | None) -> BackendChoice:
    threads = settings.threads or portable.default_threads()
    if settings.device in ("auto", "cpu"):
        from pillion.engine.cpu import open_cpu, workspace_bytes

        return BackendChoice(
            "cpu",
            lambda capacity: workspace_bytes(graph, capacity, threads),
            lambda capacity: open_cpu(graph, layout, capacity, threads, progress),
        )
    from pillion.engine import gpu

    adapter = gpu.choose_adapter(settings.device)
    return BackendChoice(
        "vulkan",
        lambda capacity: gpu.workspace_bytes(graph, capacity),
        lambda capacity: gpu.open_gpu(graph, layout, capacity, threads, adapter, progress),
        gpu.batch_tokens(adapter),
    )
