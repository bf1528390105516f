"""Runs other people's programs in a resident subprocess: the chat template, and first tries of requests' grammars.

Jinja's sandbox keeps a template from the machine, but only a process can bound its time and memory. llguidance
compiles by recursion, and a long chain of rules overflows its stack, which would end the whole server.
"""

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pillion.engine.errors import ClosedError, ModelError, RequestError
from pillion.engine.text.spellings import without_surrogates
from pillion.engine.text.tokenizer import MAX_TEXT

SECONDS = 5.0
MEMORY = 512 << 20

# Run by its path, so that it does not import this package, and NumPy with it.
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("sandbox_worker.py")))


class TemplateRefusalError(RequestError):
    """The template raised an error on these messages."""


class _Worker:
    def __init__(self, source: str, seconds: float) -> None:
        process = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        assert process.stdin and process.stdout
        self.process, self._requests, self._answers = process, process.stdin, process.stdout
        self.stop = weakref.finalize(self, _stop, process)
        self._send((source, seconds, MEMORY, MAX_TEXT))

    def ask(self, job: str, argument: object) -> tuple[str, str]:
        self._send((job, argument))
        line = self._answers.readline()
        kind, text = json.loads(line) if line.endswith(b"\n") else ("limit", "")
        return kind, text

    def _send(self, value: object) -> None:
        with suppress(OSError):  # a worker that has died shows when its answer is read
            self._requests.write(json.dumps(value).encode() + b"\n")
            self._requests.flush()


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


def _one_line(text: str) -> str:
    return " ".join(without_surrogates(text).split())


class Sandbox:
    def __init__(self, source: str, seconds: float = SECONDS) -> None:
        """Returns at once: the subprocess starts and compiles the template while the model loads."""
        self._source, self._seconds = source, seconds
        self._lock = threading.Lock()
        self._worker: _Worker | None = _Worker(source, seconds)

    def render(self, variables: Mapping[str, Any]) -> str:
        kind, text = self._ask("render", variables)
        if kind == "done":
            return text
        reason = _one_line(text)
        if kind == "invalid":
            raise ModelError(f"the model's chat template is not valid Jinja: {reason}")
        if kind == "refused":
            raise TemplateRefusalError(f"the model's chat template refuses these messages: {reason}", "messages")
        limits = f"{self._seconds:g} s, {MEMORY >> 20} MiB of memory and {MAX_TEXT:,} characters"
        raise RequestError(f"the model's chat template went past its limits of {limits}", "messages")

    def to_lark(self, gbnf: str, field: str) -> str:
        kind, text = self._ask("convert_gbnf", gbnf)
        if kind == "done":
            return text
        problem = f"not valid GBNF: {_one_line(text)}" if kind == "refused" else "too large to convert from GBNF"
        raise RequestError(f"{field} is {problem}", field)

    def survives(self, grammar: str) -> bool:
        """Whether llguidance gets through `grammar`, be it right or wrong, within the limits."""
        return self._ask("try_grammar", grammar)[0] == "done"

    def close(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.stop()
            self._worker = None

    def _ask(self, job: str, argument: object) -> tuple[str, str]:
        with self._lock:
            if self._worker is None:
                raise ClosedError("the engine is closed")
            if self._worker.process.poll() is not None:
                self._worker = _Worker(self._source, self._seconds)
            kind = "limit"
            try:
                kind, text = self._worker.ask(job, argument)
            finally:
                if kind == "limit":  # or interrupted, when its answer would go to the next request
                    self._worker.stop()
            return kind, text
