"""The grammar of a whole reply: free reasoning, then tool calls or an answer of the demanded shape."""

import json
from typing import Any

from pillion.engine.errors import RequestError
from pillion.engine.options import Constraint
from pillion.engine.text.reply_parser import ReplyFormat
from pillion.engine.text.schema import enforceable
from pillion.engine.text.syntax.definition import CallSyntax
from pillion.engine.text.syntax.rules import ANY_TEXT, SPACE, Rules, literal, one_of


def reply_grammar(reply: ReplyFormat, constraint: Constraint | None) -> str | None:
    """In llguidance's own format, or None if the reply is free. The constraint is a checked one."""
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
        through_opener = one_of(map(rules.through, calls.openers))
        repeats = reply.parallel_calls and calls.openers
        if constraint or reply.must_call:
            call = f"{SPACE} {literal(calls.openers[0])} {body}" if calls.openers else body
            sequel = f"({call})*" if repeats else ""
        else:
            call = f"{through_opener} {body}"
            sequel = f"({call})* {answer}" if repeats else ""
        answer = f"{call} {sequel}" if reply.must_call else one_of((answer, f"{call} {sequel}"))
        if calls.ends_reasoning:
            interruption = f"{through_opener} {body} {sequel}"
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
        name: enforceable(tool.parameters, lenient=True) if tool.strict or reply.must_call else {"type": "object"}
        for name, tool in reply.tools.items()
    }
    try:
        return rules.add(calls.rule(rules, schemas, reply.parallel_calls))
    except RecursionError:
        raise RequestError("the tools' schemas refer to one another too deeply", "tools") from None


def _constraint_rule(rules: Rules, constraint: Constraint, grammars: list[dict[str, Any]]) -> str:
    """Adds to `grammars` if the constraint is one of its own."""
    if isinstance(constraint.definition, str):
        grammars.append({"name": "answer", "lark_grammar": constraint.definition})
        return "@answer"
    return rules.json(enforceable(constraint.definition, lenient=False), lenient=False)
