"""One server process: starts it, watches its memory, and ends it."""

import contextlib
import http.client
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO

import psutil

from perf.errors import BenchmarkError
from perf.serving.client import HOST
from perf.serving.records import LaunchRecord

STARTUP_LIMIT_SECONDS = 900
READY_POLL_SECONDS = 0.02
MEMORY_POLL_SECONDS = 0.25
STOP_SECONDS = 20
SETTLE_SECONDS = 1.0
IDLE_SECONDS = 4.0  # CPU time comes in ticks of 10 ms, so this resolves 0.25% of a core
LOG_CHARACTERS = 300


class LaunchError(BenchmarkError):
    """The server did not become ready."""


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class Server:
    def __init__(self, process: psutil.Popen, port: int, log: IO[bytes]) -> None:
        self.port = port
        self._process, self._log = process, log
        self._family: list[psutil.Process] = [process]

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + STARTUP_LIMIT_SECONDS
        while not _is_ready(self.port):
            if (status := self._process.poll()) is not None:
                raise LaunchError(f"the server ended with status {status} while starting: {self.log_ending()}")
            if time.monotonic() > deadline:
                raise LaunchError(f"the server was not ready after {STARTUP_LIMIT_SECONDS} s")
            time.sleep(READY_POLL_SECONDS)

    def log(self) -> str:
        """Only ever shows a failure; no figure comes from a log."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def log_ending(self) -> str:
        return " ".join(self.log().split())[-LOG_CHARACTERS:]

    def find_children(self) -> None:
        """Listing them reads every process, which is too slow to do while a request is timed."""
        with contextlib.suppress(psutil.Error):
            self._family = [self._process, *self._process.children(recursive=True)]

    def resident_bytes(self) -> int:
        resident = 0
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                resident += process.memory_info().rss
        return resident

    def sample_memory(self, record: LaunchRecord) -> None:
        with contextlib.suppress(psutil.Error):
            samples = [process.memory_info() for process in self._family]
            resident = sum(sample.rss for sample in samples)
            record.resident_bytes = max(record.resident_bytes or 0, resident)
            if psutil.LINUX:  # elsewhere a process's file pages are not counted apart
                shared = sum(sample.shared for sample in samples)
                record.shared_bytes = max(record.shared_bytes or 0, shared)
                record.private_bytes = max(record.private_bytes or 0, resident - shared)

    def measure_idle(self, record: LaunchRecord) -> None:
        time.sleep(SETTLE_SECONDS)
        self.find_children()
        with contextlib.suppress(psutil.Error):
            before = self._cpu_seconds()
            time.sleep(IDLE_SECONDS)
            record.idle_cores = (self._cpu_seconds() - before) / IDLE_SECONDS

    def stop(self) -> None:
        self.find_children()
        for signal in (psutil.Process.terminate, psutil.Process.kill):
            for process in self._family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    signal(process)
            with contextlib.suppress(psutil.TimeoutExpired):
                self._process.wait(STOP_SECONDS)

    def _cpu_seconds(self) -> float:
        return sum(times.user + times.system for times in (process.cpu_times() for process in self._family))


@contextlib.contextmanager
def started(command: Sequence[str], port: int) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        server = Server(psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log), port, log)
        try:
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def running(command: Sequence[str], port: int, record: LaunchRecord) -> Iterator[Server]:
    """Yields the server once it is ready, and notes its start-up time and memory in the record."""
    launched, stopping = time.perf_counter(), threading.Event()
    with started(command, port) as server:

        def watch_memory() -> None:
            while not stopping.wait(MEMORY_POLL_SECONDS):
                server.sample_memory(record)

        watcher = threading.Thread(target=watch_memory)
        watcher.start()
        try:
            server.wait_until_ready()
            record.startup_seconds = time.perf_counter() - launched
            yield server
        finally:
            stopping.set()
            watcher.join()
            server.find_children()
            server.sample_memory(record)


def _is_ready(port: int) -> bool:
    """A server without /health is ready once it answers at all; the warm-up request takes any wait that is left."""
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=STOP_SECONDS)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status in (http.HTTPStatus.OK, http.HTTPStatus.NOT_FOUND)
        except OSError, http.client.HTTPException:
            return False
