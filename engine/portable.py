"""Everything that differs between Linux, Windows and macOS: cores, power, memory and mappings.

The template subprocess imports this module, so NumPy is imported only where it is used.
"""

import ctypes
import faulthandler
import math
import mmap
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from pillion.engine.errors import SettingError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_SYSTEM_ROOT = Path("/")
_HUGE_PAGE = 2 << 20
_POPULATE_WRITE = 23  # Linux before 5.14 refuses this advice, which does no harm


def default_threads() -> int:
    """One thread for each physical core that this process may use, within its cgroup's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    elif sys.platform == "win32":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    # Threads beyond the quota are throttled in the middle of an operator, and the whole team waits for them.
    return max(1, math.floor(min([cores, *_cpu_quotas()])))


def hardware_threads() -> int:
    """As `default_threads`, counting each of a core's threads."""
    threads = os.cpu_count() or 1
    if sys.platform == "linux":
        threads = len(os.sched_getaffinity(0))
    return max(1, math.floor(min([threads, *_cpu_quotas()])))


def others_cpu_seconds() -> float:
    """A clock that runs with the processor time that other programs use."""
    machine, own = psutil.cpu_times(), psutil.Process().cpu_times()
    busy = machine.user + machine.system + getattr(machine, "nice", 0)
    return float(busy - own.user - own.system - own.children_user - own.children_system)


def processor_name() -> str:
    import platform

    listing = _SYSTEM_ROOT / "proc/cpuinfo"
    named = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text(errors="replace"))
    return named[1] if named else platform.processor() or platform.machine()


def power_profile() -> str:
    """Differs when the machine is unplugged or its power mode is changed, either of which changes its speed."""
    battery = psutil.sensors_battery()
    if sys.platform == "win32":
        guid = ctypes.create_string_buffer(16)
        ctypes.windll.powrprof.PowerGetEffectiveOverlayScheme(guid)
        mode = [guid.raw.hex()]
    else:
        policy = "devices/system/cpu/cpufreq/policy0"
        files = (
            "firmware/acpi/platform_profile",
            f"{policy}/scaling_governor",
            f"{policy}/energy_performance_preference",
        )
        mode = [word for name in files for word in _words(_SYSTEM_ROOT / "sys" / name)]
    return " ".join(["battery" if battery and battery.power_plugged is False else "mains", *mode])


def yield_function() -> int:
    """The address of the system's function, of no arguments, with which a spinning thread offers its core to others."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def total_memory() -> int:
    """The bytes of memory that this process could ever hold."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """The bytes that this process can still take without swapping. Cached files count as free."""
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits())])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _core_of(cpu: int) -> tuple[str, ...] | int:
    siblings = _words(_SYSTEM_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return tuple(siblings) or cpu


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, each of which may set a limit."""
    for line in _words(_SYSTEM_ROOT / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):  # version 2 names no controllers
            mount = _SYSTEM_ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _cpu_quotas() -> Iterator[float]:
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # no quota reads "max" or "-1"
            yield int(words[0]) / int(words[1])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each cgroup's limit, and the bytes in use there that cannot be reclaimed."""
    for group in _cgroups("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and limit[0].isdigit() and usage:
                words = _words(group / "memory.stat")
                counters = dict(zip(words[::2], words[1::2], strict=False))
                cached = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(limit[0]), int(usage[0]) - cached


def map_file(path: Path) -> NDArray[np.uint8]:
    """The file's bytes, read-only and shared with other processes. It is unmapped when the last view is dropped."""
    import numpy as np

    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return np.frombuffer(b"", np.uint8)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _advise_huge_pages(mapping)
    return np.frombuffer(mapping, np.uint8)


def drop_mapped_pages(view: NDArray[np.uint8]) -> None:
    """Lets go of the memory behind a view of `map_file`, once it has been copied. Reading it again still works."""
    import numpy as np

    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # Windows has no such call, and trims pages that go unused.
    if sys.platform != "win32" and isinstance(whole.base, memoryview) and whole.base.readonly:
        mapping = whole.base.obj
        start, stop = (bound - whole.ctypes.data for bound in np.lib.array_utils.byte_bounds(view))
        start -= start % mmap.PAGESIZE
        if isinstance(mapping, mmap.mmap):
            mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned memory that takes up room only once it is written."""
    import numpy as np

    # Only whole, aligned huge pages get one translation entry, so a large block starts on their boundary.
    alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE else mmap.PAGESIZE
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, nbytes + alignment)
        else:
            mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise SettingError(f"cannot reserve {nbytes / 2**30:,.1f} GiB of memory; lower the context") from error
    _advise_huge_pages(mapping)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]


def commit(memory: NDArray[np.uint8]) -> None:
    """Gives part of an `allocate`d block its room now. It changes no byte and frees the GIL, so others may use it."""
    if sys.platform == "linux":  # where a read would only map the shared page of zeros
        start = memory.ctypes.data - memory.ctypes.data % mmap.PAGESIZE
        size = memory.ctypes.data + memory.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _POPULATE_WRITE)
    else:
        memory[:: mmap.PAGESIZE].sum()


def _advise_huge_pages(mapping: mmap.mmap) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # kernels can be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)


def limit_own_memory(nbytes: int) -> None:
    """From now on, taking `nbytes` more than this process holds raises MemoryError. macOS enforces no such limit."""
    if sys.platform == "win32":
        _join_limited_job(psutil.Process().memory_info().vms + nbytes)
    elif sys.platform == "linux":
        import resource

        limit = psutil.Process().memory_info().vms + nbytes
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@contextmanager
def limit_own_time(seconds: float) -> Iterator[None]:
    """Ends the process if the block computes for longer. It needs no GIL, so it also ends one huge multiplication.

    Time spent suspended or behind other programs does not count, except on Windows, which has no such timer.
    """
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        cancel = faulthandler.cancel_dump_traceback_later
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        cancel = partial(signal.setitimer, signal.ITIMER_PROF, 0)
    try:
        yield
    finally:
        cancel()


if sys.platform == "win32":
    from ctypes import wintypes

    class _JobLimits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, with only the fields in use named."""

        _fields_ = (
            ("time_limits", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("other_limits_and_io_counters", ctypes.c_uint64 * 11),
            ("process_memory", ctypes.c_size_t),
            ("job_memory_and_peaks", ctypes.c_size_t * 3),
        )

    def _join_limited_job(nbytes: int) -> None:
        extended_limit_information, limit_process_memory = 9, 0x100
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        limits = _JobLimits(flags=limit_process_memory, process_memory=nbytes)
        if not (
            kernel.SetInformationJobObject(job, extended_limit_information, ctypes.byref(limits), ctypes.sizeof(limits))
            and kernel.AssignProcessToJobObject(job, wintypes.HANDLE(kernel.GetCurrentProcess()))
        ):
            raise ctypes.WinError(ctypes.get_last_error())


def sync_folder(folder: Path) -> None:
    """Makes renames and removals in the folder survive a power cut. Windows has no such call, and journals them."""
    if sys.platform != "win32":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
