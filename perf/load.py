"""Finds the other work on this machine that would spoil a timing."""

import contextlib
import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from perf.errors import BenchmarkError

ENGINE_PROGRAMS = re.compile(r"llama-[\w-]+|llamafile|ollama|koboldcpp|vllm|sglang|local-ai|pillion")
SAMPLE_SECONDS = 0.4
ATTEMPTS = 5
# In cores. A desktop's background work grows with the machine, but one busy core is too much on any.
TOLERATED_CORES = min(0.8, max(0.25, 0.05 * (os.cpu_count() or 1)))
TOLERATED_GPU_SHARE = 0.1
HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    program: str
    halted: bool
    cpu_seconds: float  # with its finished children's, which is where a build's short-lived compilers show

    def __str__(self) -> str:
        return f"{self.program} (process {self.pid})"


class Watch:
    """Measures what processes other than this one and its descendants do from now on."""

    def __init__(self) -> None:
        self._processes = other_processes()
        self._gpu = _gpu_counters(self._processes)
        self._started = time.monotonic()

    def disturbance(self) -> str | None:
        """Who has loaded the CPU or the GPU so far, if anyone has."""
        # CPU time is counted in ticks, of which a very short interval holds too few.
        seconds = max(time.monotonic() - self._started, SAMPLE_SECONDS)
        processes = other_processes()
        used = _cpu_used(self._processes, processes)
        if (cores := sum(used.values()) / seconds) > TOLERATED_CORES:
            busiest = processes[max(used, key=used.__getitem__)]
            return f"other processes used {cores:.2f} CPU cores, above all {busiest}"
        for (pid, client), (busy, clock) in _gpu_counters(processes).items():
            busy_before, clock_before = self._gpu.get((pid, client), (busy, clock))
            if busy - busy_before > TOLERATED_GPU_SHARE * (clock - clock_before):
                return f"{processes[pid]} is computing on the GPU"
        return None


def require_quiet_machine(programs: Collection[str] = ()) -> None:
    """Refuses beside a live engine, or a load that lasts. `programs` are engines beyond the well-known ones."""
    processes = other_processes()
    for process in processes.values():
        if not process.halted and (process.program in programs or ENGINE_PROGRAMS.fullmatch(process.program)):
            raise BenchmarkError(f"refusing to measure: another engine is alive, {process}")
    for pid in _nvidia_processes():
        known = processes.get(pid)  # one in another container is not
        if not (known and known.halted):
            raise BenchmarkError(f"refusing to measure: {known or f'process {pid}'} is computing on the GPU")
    for _ in range(ATTEMPTS):
        watch = Watch()
        time.sleep(SAMPLE_SECONDS)
        if not (disturbance := watch.disturbance()):
            return
    raise BenchmarkError(f"refusing to measure: {disturbance}")


def other_processes() -> dict[int, Process]:
    own = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
    own.add(0)  # Windows books idle time to process 0
    found = {}
    for process in psutil.process_iter(["ppid", "name", "cmdline", "status", "cpu_times"]):
        info = process.info
        if process.pid not in own and (times := info["cpu_times"]):
            seconds = times.user + times.system + times.children_user + times.children_system
            program = program_name(info["cmdline"]) if info["cmdline"] else info["name"]
            found[process.pid] = Process(process.pid, info["ppid"], program, info["status"] in HALTED, seconds)
    return found


def program_name(command: Sequence[str]) -> str:
    """What a command line runs: for Python, the script or the top-level package."""
    name = PurePath(command[0]).name.removesuffix(".exe")
    if not name.lower().startswith("python"):
        return name
    match command[1:]:
        case ["-m", module, *_]:
            return module.partition(".")[0]
        case [script, *_] if not script.startswith("-"):
            return PurePath(script).name.removesuffix(".exe")
    return name


def _cpu_used(before: dict[int, Process], after: dict[int, Process]) -> dict[int, float]:
    used = {pid: process.cpu_seconds for pid, process in after.items()}
    for process in before.values():
        # A process that has ended passed its whole time to its nearest living ancestor.
        heir = process
        while heir.pid not in after and heir.parent in before:
            heir = before[heir.parent]
        if heir.pid in used:
            used[heir.pid] -= process.cpu_seconds
    return {pid: max(seconds, 0.0) for pid, seconds in used.items()}


def _nvidia_processes() -> set[int]:
    if not shutil.which("nvidia-smi"):
        return set()
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return {int(line) for line in listing.splitlines() if line.strip().isdigit()}


def _gpu_counters(pids: Collection[int]) -> dict[tuple[int, str], tuple[int, int]]:
    """Busy time and a clock in the same unit, for each process's use of each engine of an AMD or Intel GPU."""
    counters: dict[tuple[int, str], tuple[int, int]] = {}
    if Path("/dev/dri").exists():
        for pid in pids:
            with contextlib.suppress(OSError):  # the process has ended, or is another user's
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    if descriptor.readlink().is_relative_to("/dev/dri"):
                        text = Path(f"/proc/{pid}/fdinfo/{descriptor.name}").read_text(encoding="utf-8")
                        counters |= {(pid, name): each for name, each in drm_usage(text, time.monotonic_ns()).items()}
    return counters


def drm_usage(fdinfo: str, now_ns: int) -> dict[str, tuple[int, int]]:
    """Reads Linux's DRM usage statistics: amdgpu and i915 count nanoseconds, xe counts cycles."""
    fields = dict(re.findall(r"^drm-([\w-]+):\s*(\d+)", fdinfo, re.MULTILINE))
    usage = {}
    for key, value in fields.items():
        name = f"{fields.get('client-id')} {key}"
        if key.startswith("engine-") and not key.startswith("engine-capacity-"):
            usage[name] = (int(value), now_ns)
        elif key.startswith("cycles-") and f"total-{key}" in fields:
            usage[name] = (int(value), int(fields[f"total-{key}"]))
    return usage
