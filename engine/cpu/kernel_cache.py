"""Compiled kernels, kept on disk."""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import filelock
import numba

from pillion import engine, quant
from pillion.engine import portable
from pillion.engine.backend import Progress
from pillion.engine.errors import SettingError
from pillion.quant.simd.isa import Isa, supported
from pillion.quant.simd.kernel import Kernel, host_processor, link

_PACKAGES = {"engine": Path(engine.__file__).parent, "quant": Path(quant.__file__).parent}
_DIGEST_BYTES = 32


def chosen_isa() -> Isa:
    """The processor's best instruction set, unless PILLION_ISA names another that it has."""
    name = os.environ.get("PILLION_ISA") or next(iter(supported()))
    if name not in supported():
        raise SettingError(f"PILLION_ISA is {name!r}, but this processor runs only {', '.join(supported())}")
    return supported()[name]


def load_kernels(kernels: Iterable[Kernel], isa: Isa, progress: Progress | None = None) -> dict[Kernel, int]:
    """Each kernel's entry point. One that is not in the cache, or is damaged there, is compiled."""
    folder = portable.cache_folder("kernels")
    paths = {kernel: folder / _symbol(kernel, isa) for kernel in kernels}
    codes = {kernel: _read(path) for kernel, path in paths.items()}
    missing = [kernel for kernel, code in codes.items() if not code]
    for done, kernel in enumerate(missing):
        if progress:
            progress("Compiling kernels", done, len(missing))
        # A second process waits for the first one's result; the lock goes with a process that dies.
        with filelock.FileLock(paths[kernel].with_suffix(".lock")):
            codes[kernel] = _read(paths[kernel]) or _compile(kernel, isa, paths[kernel])
    if missing and progress:
        progress("Compiling kernels", len(missing), len(missing))
    return {kernel: link(code, paths[kernel].name) for kernel, code in codes.items()}


def _read(path: Path) -> bytes:
    stored = path.read_bytes() if path.exists() else b""
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else b""


def _compile(kernel: Kernel, isa: Isa, path: Path) -> bytes:
    code = kernel.compile(isa, path.name)
    # A full disk costs the next run a compilation, but need not stop this one.
    with suppress(OSError), portable.atomic_write(path) as file:
        file.write(hashlib.sha256(code).digest() + code)
    return code


def _symbol(kernel: Kernel, isa: Isa) -> str:
    sources = _sources_digest(Path(kernel.factory.__code__.co_filename))
    key = f"{kernel.name} {isa.name} {host_processor()} {numba.__version__} {sources}"
    return f"{kernel.factory.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:32]}"


@cache
def _sources_digest(path: Path) -> str:
    """Of the file and all that it imports of Pillion, however indirectly. A package stands for its files."""
    found, pending = {}, [path]
    while pending:
        if (path := pending.pop()) not in found:
            found[path], imports = _source(path)
            pending += imports
    return hashlib.sha256(b"".join(sorted(found.values()))).hexdigest()


@cache
def _source(path: Path) -> tuple[bytes, list[Path]]:
    text = path.read_bytes()
    imports: list[Path] = []
    for package, dotted in re.findall(r"^from pillion\.(\w+)\.([\w.]+) import", text.decode(), re.MULTILINE):
        module = _PACKAGES[package].joinpath(*dotted.split("."))
        imports += module.glob("*.py") if module.is_dir() else [module.with_suffix(".py")]
    return hashlib.sha256(text).digest(), imports
