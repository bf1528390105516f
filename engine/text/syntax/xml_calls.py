"""The calls of Qwen3-Coder and Qwen3.5: a tag for the function, and one around each unquoted value."""

from collections.abc import Mapping

from pillion.engine.text.schema import Schema, SchemaNode
from pillion.engine.text.syntax.call_writer import CallWriter, escaped, to_json
from pillion.engine.text.syntax.definition import CallSyntax
from pillion.engine.text.syntax.rules import SPACE, Rules, literal, one_of, spaced
from pillion.engine.text.syntax.stream import MalformedError, Parse, Stream

_END = "</parameter>"
_ENDS = ("\n" + _END, _END)


def _read(stream: Stream, calls: CallWriter) -> Parse[None]:
    yield from stream.take("<function=")  # absent if it was the opener
    calls.begin((yield from _read_name(stream)))
    while (yield from stream.take("<parameter=")):
        schema = calls.key((yield from _read_name(stream)))
        if (yield from stream.at("\n")):
            yield from stream.read(1)
        if schema.types == {"string"}:
            calls.write('"')
            if (yield from stream.until(_ENDS, lambda text: calls.write(escaped(text)))) is None:
                raise MalformedError
            calls.write('"')
        else:
            text, _ = yield from stream.read_until(*_ENDS)
            calls.write(to_json(schema.parse(text)))
    yield from stream.expect("</function>")
    calls.end()
    yield from stream.take("</tool_call>")


def _read_name(stream: Stream) -> Parse[str]:
    name, end = yield from stream.read_until(">", "\n", "<")
    if end != ">":
        raise MalformedError
    return name.strip()


def _rule(rules: Rules, tools: Mapping[str, Schema], parallel: bool) -> str:
    functions = (
        literal(f"<function={name}>") + " " + _parameters(rules, SchemaNode(schema, schema))
        for name, schema in tools.items()
    )
    return spaced("", one_of(functions), literal("</function>"), literal("</tool_call>"))


def _parameters(rules: Rules, schema: SchemaNode) -> str:
    if schema.members is None:
        return rf"({SPACE} /<parameter=[^<>\n]+>/ {rules.through(_END)})*"
    parameters = []
    for key, member in schema.members.items():
        tag = literal(f"<parameter={key}>\n")
        parameters.append(f"({SPACE} {tag} {_value(rules, member)})" + ("" if key in schema.required else "?"))
    return " ".join(parameters)


def _value(rules: Rules, schema: SchemaNode) -> str:
    if schema.choices:
        spelled = (choice if isinstance(choice, str) else to_json(choice) for choice in schema.choices)
        return one_of(literal(choice + _ENDS[0]) for choice in spelled)
    if schema.allows("string"):
        return rules.string(schema.schema, _END, gap="\n")
    return spaced(rules.json(schema.standalone()), literal(_END))


QWEN_XML = CallSyntax(
    signs=("<tool_call>", "<function=", "<parameter="),
    openers=("<tool_call>",),
    stray_openers=("<function=",),
    read=_read,
    rule=_rule,
    markers=("</tool_call>",),
    ends_reasoning=True,
)
