"""A model of pure noise must still keep to its grammar."""

import json
import re
import subprocess
import sys
from typing import Literal

import pydantic_core
import pytest
from pydantic import BaseModel, ConfigDict

from pillion.engine.errors import RequestError
from pillion.engine.options import Constraint
from tests.support.chat_models import MODELS, TOOLS, babbled, scripted, start, tool

every_model = pytest.mark.parametrize("name", MODELS)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Stop(Strict):
    number: int
    next: Stop | None = None


class Trip(Strict):
    fast: bool = False
    by: Literal["bus", "train"]
    route: Stop
    seats: list[int]
    note: str = ""


TRIP = Trip.model_json_schema()


def constrained(kind, definition):
    return {"constraint": Constraint(kind, definition)}


@every_model
@pytest.mark.parametrize("seed", range(3))
def test_a_named_tool_is_called_once_with_valid_arguments(codec_of, name, seed):
    tools = [*TOOLS, tool("book", TRIP)]
    reply = babbled(codec_of(name), seed, tools=tools, tool_choice={"name": "book"}, thinking=False)
    ((called, arguments),) = reply.calls
    assert (called, reply.text, reply.finish_reason) == ("book", "", "tool_calls")
    Trip.model_validate(arguments)


@every_model
@pytest.mark.parametrize("parameters", [{"type": "object", "properties": {}}, {"properties": []}, {}, None])
def test_a_required_tool_without_parameters(codec_of, name, parameters):
    more = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_budget": 3}
    assert babbled(codec_of(name), 0, tools=[tool("ping", parameters)], **more).calls == [("ping", {})]


@every_model
def test_the_slips_of_real_schemas_are_forgiven(codec_of, name):
    member = {"type": "integer", "required": True, "enum": None, "format": "int32"}
    tools = [tool("f", {"properties": {"n": member}, "required": ["n"], "additionalProperties": None})]
    ((_, arguments),) = babbled(codec_of(name), 0, tools=tools, tool_choice={"name": "f"}, thinking=False).calls
    assert {key: type(value) for key, value in arguments.items()} == {"n": int}


def test_under_auto_only_a_strict_tool_is_held_to_its_schema(codec_of):
    script = '<tool_call>{"name": "book", "arguments": {"other": 1}}</tool_call>'
    codec = codec_of("qwen2.5")
    assert scripted(codec, script, tools=[tool("book", TRIP)]).calls == [("book", {"other": 1})]
    assert "other" not in str(scripted(codec, script, tools=[tool("book", TRIP, strict=True)]).spelled_calls)


@pytest.mark.parametrize(("name", "opener"), [("qwen2.5", "<tool_call>"), ("granite", "<tool_call>[")])
def test_under_auto_an_unknown_tool_cannot_be_called(codec_of, name, opener):
    reply = scripted(codec_of(name), opener + '{"name": "get_rich", "arguments": {}}', tools=TOOLS)
    assert "get_rich" not in str(reply)


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3.5"])
@pytest.mark.parametrize("seed", range(3))
def test_a_json_schema_holds_after_any_reasoning(codec_of, name, seed):
    schema = json.loads(json.dumps(TRIP).replace('"additionalProperties": false, ', ""))
    reply = babbled(codec_of(name), seed, constrained("json_schema", schema), thinking_budget=8)
    Trip.model_validate_json(reply.text)
    assert reply.finish_reason == "end"
    assert bool(reply.reasoning) or name != "qwen3.5"


def test_a_model_may_open_its_reasoning_before_a_constrained_answer(codec_of):
    reply = scripted(
        codec_of("qwen3"), '<think>\nSo.\n</think>\n\n{"a": 1}', constrained("json_schema", {"type": "object"})
    )
    assert (reply.reasoning, reply.text) == ("So.", '{"a": 1}')


def test_a_constrained_reply_may_call_a_tool_and_its_answer_may_spell_a_marker(codec_of):
    codec, options = codec_of("qwen2.5"), constrained("json_schema", {"type": "object"})
    call = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
    assert scripted(codec, call, options, tools=TOOLS).calls == [("get_time", {})]
    answer = '{"a": "<tool_call>{name: get_time}"}'
    assert scripted(codec, answer, options, tools=TOOLS).text == answer


def test_white_space_cannot_go_on_for_ever(codec_of):
    reply = scripted(codec_of("llama"), "{" + " " * 300, constrained("json_schema", {"type": "object"}))
    assert not reply.text.startswith("{" + " " * 100)


@pytest.mark.parametrize(
    ("kind", "definition"),
    [
        ("regex", r"^(yes|no)/{0} é[0-9]{2}$"),
        ("grammar", 'root ::= start " é" [0-9] [0-9]\nstart ::= "yes" | "no"'),
        ("grammar", '\ufeffroot ::= word " é" [0-9]{2}\r\nword ::= "yes" | "no"\r\n'),
        ("grammar", 'start: WORD " é" /[0-9]{2}/\nWORD: "yes" | "no"'),
    ],
)
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_regex_gbnf_and_lark(codec_of, name, kind, definition):
    reply = babbled(codec_of(name), 0, {"ignore_eos": True, **constrained(kind, definition)}, thinking_budget=2)
    assert re.fullmatch(r"(yes|no) é[0-9]{2}", reply.text)
    assert reply.finish_reason == "end"


@pytest.mark.parametrize(
    ("kind", "definition", "field"),
    [
        ("json_schema", "{}", "constraint"),
        ("json_schema", {"properties": {"a": {"type": "text"}}}, "constraint.properties.a.type"),
        ("json_schema", {"properties": {"a": 1}}, "constraint.properties.a"),
        ("json_schema", {"anyOf": [{"required": "a"}]}, "constraint.anyOf[0].required"),
        ("json_schema", {"$ref": "#/$defs/absent"}, "constraint.$ref"),
        ("json_schema", {"$ref": "other.json"}, "constraint.$ref"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "constraint"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "constraint"),
        ("regex", "(", "constraint"),
        ("grammar", "root ::= absent", "constraint"),
        ("grammar", "start: absent", "constraint"),
        ("grammar", "", "constraint"),
        ("json_schema", {"$ref": "#"}, "constraint"),
        ("xml", "", "constraint"),
    ],
)
def test_a_bad_constraint_is_named_in_one_line(codec_of, kind, definition, field):
    with pytest.raises(RequestError) as caught:
        start(codec_of("llama"), constrained(kind, definition))
    assert caught.value.field == field
    assert str(caught.value).startswith(field)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("member", "field"),
    [({"type": "int"}, ".properties.a.type"), ({"type": "string", "pattern": "("}, "")],
)
def test_a_bad_tool_schema_is_named(codec_of, member, field):
    tools = [*TOOLS, tool("bad", {"properties": {"a": member}})]
    with pytest.raises(RequestError) as caught:
        start(codec_of("qwen3"), tools=tools, tool_choice="required")
    assert caught.value.field == "tools[2].function.parameters" + field


def test_a_grammar_that_would_overflow_the_compilers_stack_is_refused(codec_of):
    chain = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(15_000)) + 'r15000: "a"'
    with pytest.raises(RequestError, match="constraint cannot be enforced: it is too large"):
        start(codec_of("qwen3"), constrained("grammar", chain))
    assert scripted(codec_of("qwen3"), "a", constrained("grammar", 'start: "a"')).text == "a"


def test_llguidance_and_jinja_are_not_imported_until_needed():
    code = "import sys, pillion.engine.text; sys.exit(bool({'llguidance', 'jinja2'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@every_model
@pytest.mark.parametrize("seed", range(2))
def test_a_strings_pattern_is_enforced_unless_it_looks_around(codec_of, name, seed):
    patterns = {"code": r"^(?:[ab]\/\d\n){2}.{0,3}$", "mail": r"^(?!\.)\w+$"}
    properties = {key: {"type": "string", "pattern": pattern} for key, pattern in patterns.items()}
    tools = [tool("send", {"properties": properties, "required": ["code"]})]
    reply = babbled(codec_of(name), seed, {"max_tokens": 150}, tools=tools, tool_choice="required", thinking=False)
    arguments = pydantic_core.from_json(reply.spelled_calls[0][1], allow_partial=True)
    assert re.fullmatch(patterns["code"], arguments["code"])


def test_a_multiple_choice_may_be_marked_unique(codec_of):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True, "minItems": 1}
    assert set(json.loads(babbled(codec_of("llama"), 0, constrained("json_schema", schema)).text)) <= {"a", "b"}
