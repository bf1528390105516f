"""Builds a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from itertools import count

from pillion.engine.errors import RequestError
from pillion.engine.text.schema import Schema
from pillion.engine.text.syntax.call_writer import to_json

# Bounded, because a model that is refused what it wants to say will write white space for ever.
SPACE_PATTERN = r"[ \t\r\n]{1,40}"
SPACE = f"/{SPACE_PATTERN}/?"
ANY_TEXT = "/(?s:.*)/"
_MAX_SIZE = 4 << 20


def literal(text: str) -> str:
    return to_json(text)


def spaced(*parts: str) -> str:
    return f" {SPACE} ".join(parts)


def one_of(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Rules:
    """Each method takes or returns expressions that can stand in a sequence."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._numbers = count()
        self._size = 0

    def reserve(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._size += len(body)
        if self._size > _MAX_SIZE:
            raise RequestError(f"the tools make a grammar of more than {_MAX_SIZE:,} characters", "tools")
        self._bodies[name] = body

    def add(self, body: str, attribute: str = "") -> str:
        if body not in self._names:
            self._names[body] = self.reserve()
            self.define(self._names[body] + attribute, body)
        return self._names[body]

    def through(self, marker: str, before: str = ANY_TEXT) -> str:
        """Text up to the first `marker`, and the marker."""
        return self.add(f"{before} {literal(marker)}", "[lazy]")

    def string(self, schema: Schema, marker: str, gap: str = "") -> str:
        """Unescaped text through its `marker`. An anchored `pattern` is enforced, and then `gap` must follow it."""
        from llguidance import regex_to_lark

        pattern = schema.get("pattern")
        if not (isinstance(pattern, str) and pattern.startswith("^") and pattern.endswith("$")):
            return self.through(marker)
        unmarked = f"~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"
        return self.through(gap + marker, before=f"(/{regex_to_lark(pattern)}/ & {unmarked})")

    def json(self, schema: Schema, lenient: bool = True) -> str:
        """`lenient` passes over the keywords that llguidance cannot enforce."""
        options = {"whitespace_pattern": SPACE_PATTERN, "coerce_one_of": True, "lenient": lenient}
        return self.add("%json " + json.dumps({**schema, "x-guidance": options}))

    def __str__(self) -> str:
        return "".join(f"{name}: {body}\n" for name, body in self._bodies.items())
