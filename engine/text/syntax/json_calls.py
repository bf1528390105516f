"""The syntaxes whose arguments are JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from pillion.engine.text.schema import Schema, parse_loosely
from pillion.engine.text.syntax.call_writer import CallWriter, to_json
from pillion.engine.text.syntax.definition import CallSyntax
from pillion.engine.text.syntax.rules import SPACE, Rules, literal, one_of, spaced
from pillion.engine.text.syntax.stream import MalformedError, Parse, Stream
from pillion.engine.text.syntax.values import JSON

_ARGUMENT_KEYS = ("arguments", "parameters")


def _read_call(stream: Stream, calls: CallWriter, unmarked: bool = False) -> Parse[None]:
    """An object with a name and arguments, in any order. Without a marker, only a tool's name makes it a call."""
    index = calls.count
    found: dict[str, Any] = {}

    def member(key: str) -> Parse[None]:
        yield from stream.skip_space()
        if calls.count > index:
            yield from JSON.value(stream)
        elif key in _ARGUMENT_KEYS and "name" in found and (yield from stream.at("{")):
            calls.begin(name())
            yield from JSON.arguments(stream, calls)
        elif unmarked and key not in ("name", "type", *_ARGUMENT_KEYS):
            raise MalformedError
        else:
            found["arguments" if key in _ARGUMENT_KEYS else key] = yield from JSON.value(stream)

    def name() -> str:
        given = found.get("name")
        if not isinstance(given, str) or (unmarked and given not in calls.tools):
            raise MalformedError
        return given

    yield from JSON.members(stream, member)
    if calls.count == index:  # the arguments came first, as a string of JSON, or not at all
        arguments = found.get("arguments") or {}
        arguments = parse_loosely(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise MalformedError
        calls.begin(name())
        for key, value in arguments.items():
            calls.write(to_json(calls.key(key).convert(value)))
        calls.end()


def _call_rule(rules: Rules, tools: Mapping[str, Schema], arguments_key: str = "arguments", extra: str = "") -> str:
    key = literal(to_json(arguments_key))
    each = (spaced(literal(to_json(name)), '","', key, '":"', rules.json(schema)) for name, schema in tools.items())
    return rules.add(spaced('"{"', literal('"name"'), '":"', f"{one_of(each)} {extra}", '"}"'))


def _read_tagged(stream: Stream, calls: CallWriter) -> Parse[None]:
    yield from _read_call(stream, calls)
    yield from stream.take("</tool_call>")


def _tagged_rule(rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
    return spaced("", _call_rule(rules, tools), literal("</tool_call>"))


def _write_tagged(functions: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{to_json(function)}\n</tool_call>" for function in functions)


def _read_list(stream: Stream, calls: CallWriter) -> Parse[None]:
    yield from stream.take("[")
    yield from _read_call(stream, calls)
    while (yield from stream.take(",")):
        yield from _read_call(stream, calls)
    yield from stream.take("]")


def _list_rule(rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
    call_id = spaced("", '","', literal('"id"'), '":"', r'/"[\w-]{1,64}"/')
    call = _call_rule(rules, tools, extra=f"({call_id})?")
    more = f'({SPACE} "," {SPACE} {call})*' if parallel else ""
    return spaced("", '"["', f"{call} {more}", '"]"')


def _read_named(stream: Stream, calls: CallWriter) -> Parse[None]:
    head, _ = yield from stream.read_until("[ARGS]")
    calls.begin(head.partition("[CALL_ID]")[0].strip())
    yield from JSON.arguments(stream, calls)


def _named_rule(rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
    between = r"/(\[CALL_ID\]\w{1,64})?\[ARGS\]/"
    return one_of(f"{literal(name)} {between} {rules.json(schema)}" for name, schema in tools.items())


HERMES = CallSyntax(
    ("<tool_call>",), ("<tool_call>",), _read_tagged, _tagged_rule, _write_tagged, markers=("</tool_call>",)
)
GRANITE = CallSyntax(
    signs=("<|tool_call|>",),
    openers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 mostly spells the second
    read=_read_list,
    rule=_list_rule,
    write=lambda functions: "<|tool_call|>" + to_json(functions),
)
MISTRAL = CallSyntax(("[TOOL_CALLS]",), ("[TOOL_CALLS]",), _read_list, _list_rule)
MISTRAL_NAMED = CallSyntax(("[ARGS]",), ("[TOOL_CALLS]",), _read_named, _named_rule, markers=("[ARGS]", "[CALL_ID]"))
LLAMA = CallSyntax(
    signs=("<|start_header_id|>", "ipython"),
    openers=(),
    read=lambda stream, calls: _read_call(stream, calls, unmarked=True),
    rule=lambda rules, tools, parallel: _call_rule(rules, tools, "parameters"),
)
