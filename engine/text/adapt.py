"""Rewrites what a template cannot take into messages that it can.

Nothing moves to an earlier turn, so the prompt of one request stays the beginning of the next.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from pillion.engine.text.messages import Message
from pillion.engine.text.spellings import SHIELD
from pillion.engine.text.syntax.call_writer import to_json
from pillion.engine.text.traits import Traits

_TOOL_INSTRUCTIONS = """\
You can call these functions:
<tools>
TOOLS
</tools>

To call one, write its name and arguments as JSON between tags, and then wait for the result:
<tool_call>
{"name": "function_name", "arguments": {"argument_name": "value"}}
</tool_call>"""
_SCHEMA_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def adapt(messages: list[Message], definitions: Sequence[dict[str, Any]], traits: Traits) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    system, rest = [message["content"] for message in leading], messages[len(leading) :]
    if definitions and not traits.tools:
        system.append(_TOOL_INSTRUCTIONS.replace("TOOLS", "\n".join(map(to_json, definitions))))
    head = [{"role": "system", "content": _joined(system)}] if system else []
    rest = list(_results_after_their_calls(rest, traits))
    if traits.earlier_calls and not traits.parallel_calls:
        rest = list(_one_call_a_turn(rest))
    if not traits.any_call_id:
        rest = list(map(_with_short_ids, rest))
    if not traits.earlier_calls:
        rest = [_with_calls_as_text(message, traits) for message in rest]
    if not traits.results:
        rest = list(_results_as_user_text(rest))
    if not traits.first_system:
        head, rest = [], head + rest
    if not (traits.later_system and traits.first_system):
        rest = _system_as_neighbours_text(rest)
    if not traits.repeated_roles:
        rest = list(_alternating(rest))
    if head and not traits.system_without_question and rest and rest[-1]["role"] != "user":
        return _before_last_question(head[0], rest)
    return head + rest


def adapt_tools(definitions: list[dict[str, Any]], traits: Traits) -> list[dict[str, Any]]:
    if not traits.tools:
        return []
    return definitions if traits.any_parameter_name else list(map(_with_disguised_names, definitions))


def _with_disguised_names(value: Any, holds_parameters: bool = False) -> Any:
    """Gemma 4's template skips a parameter that is named like a keyword. A shield hides that, and is not encoded."""
    if not isinstance(value, dict):
        return value
    disguised = {}
    for key, item in value.items():
        name = key + SHIELD if holds_parameters and key in _SCHEMA_KEYWORDS else key
        disguised[name] = _with_disguised_names(item, holds_parameters=key == "properties" and not holds_parameters)
    return disguised


def _joined(texts: Sequence[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _merged(messages: Sequence[Message], into: Message) -> Message:
    return {**into, "content": _joined([message["content"] for message in messages])}


def _results_after_their_calls(messages: list[Message], traits: Traits) -> Iterator[Message]:
    """Clients send results as they finish, or trim away the call, but most templates pair the two by position."""
    calls: list[Message] = []
    for spoken, group in groupby(messages, key=lambda message: message["role"] in ("user", "assistant")):
        run = list(group)
        if spoken:
            calls = run[-1].get("tool_calls", [])
            yield from run
        elif calls:
            yield from _in_order_of(calls, [message for message in run if message["role"] == "tool"])
            yield from (message for message in run if message["role"] == "system")
        else:
            yield from run if traits.results_without_calls else _results_as_user_text(run)


def _in_order_of(calls: list[Message], results: list[Message]) -> list[Message]:
    """A result whose id fits no call answers the call at its own position."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    paired = []
    for place, result in enumerate(results):
        call = calls[min(place, len(calls) - 1)]
        link = {} if result["tool_call_id"] in places else {"tool_call_id": call["id"]}
        paired.append({"name": call["function"]["name"], **result, **link})
    return sorted(paired, key=lambda result: places[result["tool_call_id"]])


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each further call gets a turn of its own, after the result of the one before."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from reversed(waiting)
            calls = message.get("tool_calls", ())
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(calls[1:])]
            yield {**message, "tool_calls": calls[:1]} if calls else message
        else:
            yield message
            if waiting:
                yield waiting.pop()
    yield from reversed(waiting)


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates insist on nine letters or digits."""

    def short(call_id: str) -> str:
        fits = len(call_id) == 9 and call_id.isalnum()
        return call_id if fits else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": short(message["tool_call_id"])} if message["role"] == "tool" else message


def _with_calls_as_text(message: Message, traits: Traits) -> Message:
    if "tool_calls" not in message or traits.calls.write is None:
        return message
    calls = traits.calls.write([call["function"] for call in message["tool_calls"]])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, (message["content"], calls)))}


def _results_as_user_text(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "tool":
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def _system_as_neighbours_text(messages: list[Message]) -> list[Message]:
    """Joins a system message to the user's text or tool result before it, or else to the user's text after it.

    As a user's turn of its own it would end a tool loop, and some templates would then rewrite the whole loop.
    """
    groups: list[list[Message]] = []
    for message in messages:
        before = groups[-1] if groups else [{"role": "assistant"}]
        follows_text = message["role"] == "system" and before[0]["role"] != "assistant"
        follows_system = message["role"] == "user" and before[0]["role"] == before[-1]["role"] == "system"
        if follows_text or follows_system:
            before.append(message)
        else:
            groups.append([message])
    return [_merged(group, {"role": "user"} if group[0]["role"] == "system" else group[0]) for group in groups]


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Neighbours of one role become one message, and a missing turn is an empty one. Calls and results do not count."""
    previous = "assistant"
    for speaker, group in groupby(messages, key=_speaker):
        run = list(group)
        if speaker is None:
            yield from run
            continue
        if speaker == previous:
            yield {"role": "user" if speaker == "assistant" else "assistant", "content": ""}
        yield _merged(run, run[0])
        previous = speaker


def _speaker(message: Message) -> str | None:
    return message["role"] if message["role"] in ("user", "assistant") and "tool_calls" not in message else None


def _before_last_question(system: Message, messages: list[Message]) -> list[Message]:
    """Mistral Nemo's template puts the system text there, but loses it as soon as a tool call follows."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions:
        return [{**system, "role": "user"}, *messages]
    last = questions[-1]
    return [*messages[:last], _merged([system, messages[last]], messages[last]), *messages[last + 1 :]]
