"""Slow work at a command's start, with its progress shown and Ctrl-C heeded."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from pillion.api.cli import raise_on_interrupt
from pillion.api.cli.terminal import harmless, note
from pillion.engine import Progress, Settings

if TYPE_CHECKING:
    from pillion.engine import Engine

TIDYING_SECONDS = 0.3


def load_engine(model: str, settings: Settings) -> Engine:
    from pillion.engine import Engine

    engine = with_progress(lambda progress: Engine(model, progress=progress, **asdict(settings)))
    # What exists now lives as long as the process. Frozen, it adds nothing to later collections, which stall tokens.
    gc.freeze()
    gc.enable()
    return engine


def with_progress[Result](work: Callable[[Progress], Result]) -> Result:
    """Runs `work` on another thread, since Ctrl-C would go unseen for the seconds that a compiler or driver takes."""
    interrupted = threading.Event()
    with _progress_display() as display:

        def report(stage: str, done: int, total: int) -> None:
            if interrupted.is_set():
                raise KeyboardInterrupt  # so that it removes a half-written file
            display(stage, done, total)

        working: Future[Result] = Future()
        try:
            working = ThreadPoolExecutor(1, "pillion-load").submit(work, report)
            raise_on_interrupt()
            while not working.done():
                wait([working], TIDYING_SECONDS)  # on Windows, a wait without a timeout does not see Ctrl-C
        except KeyboardInterrupt:
            interrupted.set()
            wait([working], TIDYING_SECONDS)
            raise
        return working.result()


@contextmanager
def _progress_display() -> Iterator[Progress]:
    """Bars on a terminal, and one line per stage anywhere else. A warm start reports nothing, and pays for neither."""
    stages: dict[str, Callable[[int, int], None]] = {}
    with ExitStack() as showing:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                showing.close()
                stages[stage] = showing.enter_context(_stage_display(harmless(stage)))
            stages[stage](done, total)

        yield report


@contextmanager
def _stage_display(stage: str) -> Iterator[Callable[[int, int], None]]:
    if not sys.stderr.isatty():
        note(f"{stage}...")
        yield lambda done, total: None
        return

    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(stage)
        yield lambda done, total: bar.update(task, completed=done, total=total)
