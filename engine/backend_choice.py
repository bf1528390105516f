"""The one place where the `device` setting becomes a backend."""

from collections.abc import Callable
from dataclasses import dataclass

from pillion.engine import portable
from pillion.engine.backend import Backend, Capacity, Progress
from pillion.engine.errors import SettingError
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
    if settings.device not in ("auto", "cpu"):
        raise SettingError(f"device must be auto or cpu, not {settings.device!r}")
    from pillion.engine.cpu import open_cpu, workspace_bytes

    threads = settings.threads or portable.default_threads()
    return BackendChoice(
        "cpu",
        lambda capacity: workspace_bytes(graph, capacity, threads),
        lambda capacity: open_cpu(graph, layout, capacity, threads, progress),
    )
