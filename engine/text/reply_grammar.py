"""The grammar of a whole reply: free reasoning, then tool calls or an answer of the demanded shape."""

import json
import re
from typing import Any

from pillion.engine.errors import RequestError
from pillion.engine.options import Constraint
from pillion.engine.text.reply_parser import ReplyFormat
from pillion.engine.text.schema import check_schema, closed
from pillion.engine.text.syntax.definition import CallSyntax
from pillion.engine.text.syntax.rules import ANY_TEXT, SPACE, Rules, literal, one_of
from pillion.engine.text.validation import JsonCopier, require

MAX_GRAMMAR = 256 << 10
_FIELD = "constraint"
_LARK_START = re.compile(r"^[ \t]*start[ \t]*:(?!:=)", re.MULTILINE)
_GBNF_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[\w-]+')


def reply_grammar(reply: ReplyFormat, constraint: Constraint | None) -> str | None:
    """In llguidance's own format, or None if the reply is free."""
    calls = reply.calls if reply.tools else None
    # A call that has no opener cannot be told from an answer until it is too late to steer it.
    if not (constraint or (calls and (calls.openers or reply.must_call))):
        return None
    rules = Rules()
    grammars: list[dict[str, Any]] = []
    answer = _constraint_rule(rules, constraint, grammars) if constraint else f"{ANY_TEXT}?"
    interruption = None
    if calls:
        body = _call_rule(rules, reply, calls)
        repeats = reply.parallel_calls and calls.openers
        if constraint or reply.must_call:
            call = f"{SPACE} {literal(calls.openers[0])} {body}" if calls.openers else body
            sequel = f"({call})*" if repeats else ""
        else:
            call = f"{rules.through(calls.openers[0])} {body}"
            sequel = f"({call})* {answer}" if repeats else ""
        answer = f"{call} {sequel}" if reply.must_call else one_of((answer, f"{call} {sequel}"))
        if calls.ends_reasoning:
            interruption = f"{rules.through(calls.openers[0])} {body} {sequel}"
    rules.define("start", _after_reasoning(rules, reply, rules.add(answer), interruption))
    return json.dumps({"grammars": [{"lark_grammar": str(rules)}, *grammars]})


def _after_reasoning(rules: Rules, reply: ReplyFormat, answer: str, interruption: str | None) -> str:
    if reply.reasoning is None:
        return answer
    finished = rf"{rules.through(reply.reasoning.closer)} /\n{{1,2}}/? {answer}"
    thought = one_of(filter(None, (finished, interruption)))
    if reply.starts_in_reasoning:
        return thought
    if reply.thinking_budget == 0:
        return answer
    opener = rules.through(reply.reasoning.opener, before=r"/\n{0,2}/")
    return f"{answer} | {opener} {thought}"


def _call_rule(rules: Rules, reply: ReplyFormat, calls: CallSyntax) -> str:
    """A schema fixes the order of keys, which a model may not expect, so it is only enforced on request."""
    schemas = {
        name: closed(tool.parameters) if tool.strict or reply.must_call else {"type": "object"}
        for name, tool in reply.tools.items()
    }
    return rules.add(calls.rule(rules, schemas, reply.parallel_calls))


def _constraint_rule(rules: Rules, constraint: Constraint, grammars: list[dict[str, Any]]) -> str:
    """Adds to `grammars` if the constraint is one of its own."""
    definition = JsonCopier().copy(constraint.definition, _FIELD)
    require(len(str(definition)) <= MAX_GRAMMAR, _FIELD, f"at most {MAX_GRAMMAR:,} characters long")
    if constraint.kind == "json_schema":
        check_schema(definition, _FIELD)
        return rules.json(closed(definition), lenient=False)
    require(constraint.kind in ("regex", "grammar"), _FIELD, "of the kind json_schema, regex or grammar")
    require(isinstance(definition, str), _FIELD, f"text for a {constraint.kind}")
    grammars.append({"name": "answer", "lark_grammar": _as_lark(constraint.kind, definition)})
    return "@answer"


def _as_lark(kind: str, definition: str) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if kind == "regex":
        return f"start: /{regex_to_lark(definition)}/"
    definition = definition.removeprefix("\ufeff").replace("\r\n", "\n")
    if _LARK_START.search(definition):
        return definition
    # The converter renames `root` to `start`, so that name has to be free.
    definition = _GBNF_TOKEN.sub(lambda token: "start-rule" if token[0] == "start" else token[0], definition)
    try:
        return gbnf_to_lark(definition)
    except Exception as error:  # the converter raises several kinds, Exception itself among them
        raise RequestError(f"{_FIELD} is not valid GBNF: {' '.join(str(error).split()):.300}", _FIELD) from None
