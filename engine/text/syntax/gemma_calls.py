"""Gemma 4's calls: `call:NAME{key:value}`, with keys in alphabetical order and strings between quote tokens."""

from collections.abc import Mapping
from typing import Any

from pillion.engine.text.schema import Schema, SchemaNode
from pillion.engine.text.syntax.call_writer import CallWriter, to_json
from pillion.engine.text.syntax.definition import CallSyntax
from pillion.engine.text.syntax.rules import SPACE, Rules, literal, one_of
from pillion.engine.text.syntax.stream import Parse, Stream
from pillion.engine.text.syntax.values import Notation

_QUOTE = '<|"|>'
_CLOSER = "<tool_call|>"
_NOTATION = Notation(_QUOTE, has_escapes=False)
_SCALARS = {
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "boolean": '("true" | "false")',
    "null": '"null"',
}
_COMMA = f'"," {SPACE}'


def _read(stream: Stream, calls: CallWriter) -> Parse[None]:
    yield from stream.expect("call:")
    name, _ = yield from stream.read_until("{")
    stream.undo()
    calls.begin(name.strip())
    yield from _NOTATION.arguments(stream, calls)
    yield from stream.take(_CLOSER)


def _rule(rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
    calls = []
    for name, schema in tools.items():
        members = _Values(rules).members(SchemaNode(schema, schema))
        calls.append(f'{literal(f"call:{name}{{")} {members} "}}"')
    return f"{one_of(calls)} {literal(_CLOSER)}"


class _Values:
    """The rules of one tool's values: their types, choices and required keys."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._string = f"{literal(_QUOTE)} {rules.through(_QUOTE)}"
        self._known: dict[int, str] = {}
        shapes = (f'"{{" {self._any_members()} "}}"', self._array("anything"))
        rules.define("anything", one_of((self._string, *_SCALARS.values(), *shapes)))

    def value(self, schema: SchemaNode) -> str:
        if not schema.types and not schema.choices:
            return "anything"
        # Named before it is built, since a schema may refer to itself.
        if id(schema.schema) not in self._known:
            name = self._known[id(schema.schema)] = self._rules.reserve()
            self._rules.define(name, self._body(schema))
        return self._known[id(schema.schema)]

    def members(self, schema: SchemaNode) -> str:
        if schema.members is None:
            return self._any_members()
        # Built from the last key back: `first` starts the object, and `rest` follows a member and so needs commas.
        first = rest = ""
        for key in sorted(schema.members, key=str.lower, reverse=True):
            member = f"{literal(key + ':')} {self.value(schema.members[key])}"
            if key in schema.required:
                first, comma_member = f"{member} {rest}", f"{_COMMA} {member}"
            else:
                first, comma_member = f"{member} {rest} | {first}", f"({_COMMA} {member})?"
            first, rest = self._rules.add(first), self._rules.add(f"{comma_member} {rest}")
        return first

    def _body(self, schema: SchemaNode) -> str:
        if schema.choices and not any(isinstance(choice, dict | list) for choice in schema.choices):
            return one_of(map(_choice, schema.choices))
        if schema.alternatives:
            return one_of(map(self.value, schema.alternatives))
        return one_of(self._of_type(schema, name) for name in sorted(schema.types))

    def _of_type(self, schema: SchemaNode, name: str) -> str:
        if name == "object":
            return f'"{{" {self.members(schema)} "}}"'
        if name == "array":
            return self._array(self.value(schema.items))
        if name == "string":
            return f"{literal(_QUOTE)} {self._rules.string(schema.schema, _QUOTE)}"
        return _SCALARS[name]

    def _array(self, item: str) -> str:
        return f'"[" ({item} ({_COMMA} {item})*)? "]"'

    def _any_members(self) -> str:
        member = rf'(/[^\s:,{{}}\[\]<][^:,{{}}\[\]<]*/ | {self._string}) ":" {SPACE} anything'
        return f"({member} ({_COMMA} {member})*)?"


def _choice(value: Any) -> str:
    if isinstance(value, str):
        return f"{literal(_QUOTE)} {literal(value + _QUOTE)}"
    return literal(to_json(value))


GEMMA = CallSyntax(("<|tool_call>",), ("<|tool_call>",), _read, _rule, markers=(_QUOTE, _CLOSER), ends_reasoning=True)
