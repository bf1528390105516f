"""Reads JSON, and Gemma's notation, which differs only in its strings and bare keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pillion.engine.text.schema import parse_loosely
from pillion.engine.text.syntax.call_writer import CallWriter, escaped, to_json
from pillion.engine.text.syntax.stream import Emit, MalformedError, Parse, Stream
from pillion.engine.text.validation import MAX_NESTING

_ESCAPE = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')


@dataclass(frozen=True)
class Notation:
    quote: str
    has_escapes: bool

    def arguments(self, stream: Stream, calls: CallWriter) -> Parse[None]:
        """Reads an object as a call's arguments. Strings, which may be whole files, are passed on as they come."""

        def argument(key: str) -> Parse[None]:
            schema = calls.key(key)
            if schema.allows("string") and (yield from stream.take(self.quote)):
                calls.write('"')
                yield from self._string(stream, calls.write)
                calls.write('"')
            else:
                calls.write(to_json(schema.convert((yield from self.value(stream)))))

        yield from self.members(stream, argument)
        calls.end()

    def members(self, stream: Stream, read_value: Callable[[str], Parse[None]]) -> Parse[None]:
        """Reads an object, leaving each value to `read_value`, which is given its key."""
        yield from stream.expect("{")
        while not (yield from stream.take("}")):
            if (yield from stream.take(self.quote)):
                key = yield from self._whole_string(stream)
            else:
                key = yield from _bare(stream, ":")
            yield from stream.expect(":")
            yield from read_value(key)
            yield from stream.take(",")

    def value(self, stream: Stream, depth: int = 0) -> Parse[Any]:
        if depth > MAX_NESTING:
            raise MalformedError
        if (yield from stream.take(self.quote)):
            return (yield from self._whole_string(stream))
        if (yield from stream.take("[")):
            items = []
            while not (yield from stream.take("]")):
                items.append((yield from self.value(stream, depth + 1)))
                yield from stream.take(",")
            return items
        if (yield from stream.at("{")):
            members = {}

            def member(key: str) -> Parse[None]:
                members[key] = yield from self.value(stream, depth + 1)

            yield from self.members(stream, member)
            return members
        return parse_loosely((yield from _bare(stream)))

    def _whole_string(self, stream: Stream) -> Parse[str]:
        pieces: list[str] = []
        yield from self._string(stream, pieces.append)
        return str(parse_loosely(f'"{"".join(pieces)}"'))

    def _string(self, stream: Stream, emit: Emit) -> Parse[None]:
        """Reads past the closing quote, and emits the text with JSON's escapes."""
        markers = (self.quote, "\\") if self.has_escapes else (self.quote,)
        while (marker := (yield from stream.until(markers, lambda text: emit(escaped(text))))) != self.quote:
            if marker is None:
                raise MalformedError
            escape = yield from stream.read(5 if (yield from stream.at("u")) else 1)
            if _ESCAPE.fullmatch(escape):
                emit("\\" + escape)
            else:  # the model meant a backslash
                emit(escaped("\\"))
                stream.undo()


def _bare(stream: Stream, *ends: str) -> Parse[str]:
    text, _ = yield from stream.read_until(",", "}", "]", *ends)
    stream.undo()
    if not text.strip():
        raise MalformedError
    return text.strip()


JSON = Notation('"', has_escapes=True)
