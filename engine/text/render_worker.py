"""The subprocess that runs a chat template. It reads and writes one line of JSON at a time.

The first line is the template and its limits. Each later one is a set of variables, and is answered with
["text", the prompt], ["refused", why], ["invalid", why] or ["limit", ""].
"""

import faulthandler
import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from pillion.engine.portable import limit_own_memory

# Marks the assistant's text for training, and changes nothing in the output.
_GENERATION_TAG = re.compile(r"(?<=\{%)(-?\s*)(end)?generation(?=\s*-?%\})")


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _compile(source: str) -> Template:
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(_GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1"), source))


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """This watchdog needs no GIL, so it also ends a single huge multiplication, and works if the parent is gone."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _render(template: Template, variables: dict[str, Any], max_characters: int) -> tuple[str, str]:
    try:
        text = template.render(variables)
    except MemoryError:
        return "limit", ""
    except Exception as error:  # a template can raise whatever Python can
        return "refused", str(error)[:300]
    return ("text", text) if len(text) <= max_characters else ("limit", "")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and is the parent's
    source, seconds, memory, max_characters = json.loads(sys.stdin.buffer.readline())
    limit_own_memory(memory)
    template, problem = None, ""
    try:
        with _deadline(seconds):
            template = _compile(source)
    except Exception as error:
        problem = f"line {getattr(error, 'lineno', 1)}: {str(error)[:300]}"
    for line in sys.stdin.buffer:
        with _deadline(seconds):
            answer = _render(template, json.loads(line), max_characters) if template else ("invalid", problem)
        sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
