"""Compiles Slang to SPIR-V with the compiler that the `slangpy` package carries, through its C interface."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_size_t, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock, Semaphore

from pillion.vk.errors import VulkanError
from pillion.vk.spirv import amend

_TARGET_SPIRV, _LANGUAGE_SLANG, _STAGE_COMPUTE = 6, 1, 6
_MOST_SESSIONS = 3  # each takes 200 MB


@cache
def _library() -> ctypes.CDLL:
    # Importing the package would load its whole graphics library, which is five times the compiler's size.
    package = find_spec("slangpy")
    folder = Path(package.origin).parent if package and package.origin else None
    paths = [path for path in folder.glob("*slang-compiler*") if path.suffix != ".lib"] if folder else []
    if not paths:
        raise VulkanError("the shader compiler is missing; slangpy carries it for Linux and Windows, on Python 3.14")
    library = ctypes.CDLL(str(paths[0]))
    library.spCreateSession.restype = library.spCreateCompileRequest.restype = c_void_p
    library.spGetEntryPointCode.restype = c_void_p
    library.spGetDiagnosticOutput.restype = c_char_p
    return library


class _Sessions:
    """A session serves one thread at a time, but different ones may work at once."""

    def __init__(self) -> None:
        self._idle: list[c_void_p] = []
        self._turns = Semaphore(min(_MOST_SESSIONS, os.cpu_count() or 1))
        self._lock = Lock()

    @contextmanager
    def borrowed(self) -> Iterator[tuple[ctypes.CDLL, c_void_p]]:
        with self._turns:
            with self._lock:
                slang = _library()
                session = self._idle.pop() if self._idle else c_void_p(slang.spCreateSession(None))
            try:
                yield slang, session
            finally:
                self._idle.append(session)

    def release(self) -> None:
        with self._lock:
            while self._idle:
                _library().spDestroySession(self._idle.pop())


_sessions = _Sessions()
release_compiler = _sessions.release


def compile_shader(name: str, source: str) -> bytes:
    """The compute shader whose entry point is `main`."""
    with _sessions.borrowed() as (slang, session):
        request = c_void_p(slang.spCreateCompileRequest(session))
        try:
            slang.spSetCodeGenTarget(request, _TARGET_SPIRV)
            slang.spSetTargetProfile(request, 0, slang.spFindProfile(session, b"spirv_1_6"))
            unit = slang.spAddTranslationUnit(request, _LANGUAGE_SLANG, name.encode())
            slang.spAddTranslationUnitSourceString(request, unit, name.encode(), source.encode())
            slang.spAddEntryPoint(request, unit, b"main", _STAGE_COMPUTE)
            if slang.spCompile(request) < 0:
                raise VulkanError(f"shader {name} does not compile:\n{slang.spGetDiagnosticOutput(request).decode()}")
            size = c_size_t()
            code = slang.spGetEntryPointCode(request, 0, ctypes.byref(size))
            return amend(ctypes.string_at(code, size.value))
        finally:
            slang.spDestroyCompileRequest(request)
