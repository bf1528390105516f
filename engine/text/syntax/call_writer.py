"""Turns what a parser finds in a tool call into pieces of JSON, typed by the tool's schema."""

import json
from collections.abc import Mapping
from typing import Any

from pillion.engine.events import ToolCallDelta
from pillion.engine.text.schema import Schema, SchemaNode
from pillion.engine.text.spellings import without_surrogates
from pillion.engine.text.syntax.stream import MalformedError


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """`text` as it stands between the quotes of a JSON string."""
    return to_json(text)[1:-1]


class CallWriter:
    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self.tools = tools
        self.count = 0
        self._deltas: list[ToolCallDelta] = []
        self._schema = SchemaNode({}, {})
        self._separator = ""

    def begin(self, name: str) -> None:
        if not name:
            raise MalformedError
        schema = self.tools.get(name, {})
        self._schema, self._separator = SchemaNode(schema, schema), ""
        self._deltas.append(ToolCallDelta(self.count, without_surrogates(name), "{"))
        self.count += 1

    def key(self, key: str) -> SchemaNode:
        """Starts an argument, and returns its schema."""
        self.write(f"{self._separator}{to_json(key)}: ")
        self._separator = ", "
        return self._schema.member(key)

    def write(self, text: str) -> None:
        text = without_surrogates(text)
        if self._deltas:
            last = self._deltas[-1]
            self._deltas[-1] = ToolCallDelta(last.index, last.name, last.arguments + text)
        elif text:
            self._deltas.append(ToolCallDelta(self.count - 1, None, text))

    def end(self) -> None:
        """A call that is cut off never gets here, so a client cannot mistake it for a whole one."""
        self.write("}")

    def drain(self) -> tuple[ToolCallDelta, ...]:
        deltas, self._deltas = tuple(self._deltas), []
        return deltas
