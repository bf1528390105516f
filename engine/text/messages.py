"""Checks a conversation and puts it into the one plain shape that every template can read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pillion.engine.errors import RequestError
from pillion.engine.options import Conversation
from pillion.engine.text.reply_parser import Tool
from pillion.engine.text.schema import check_schema, parse_loosely
from pillion.engine.text.validation import JsonCopier, is_list, is_whole, require

Message = dict[str, Any]
Shield = Callable[[str], str]

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r'[^\s<>{}\[\]"\\]{1,256}')
# Claude Code opens its system prompt with a line that differs in every request and means nothing to a model.
_BILLING_STAMP = re.compile(r"\A\s*x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


@dataclass(frozen=True)
class Chat:
    """A checked conversation. All of it that comes from users and tools is shielded."""

    messages: list[Message]
    definitions: list[dict[str, Any]]  # every tool, for the prompt
    tools: dict[str, Tool]  # those that the reply may call
    must_call: bool
    parallel_calls: bool
    thinking: bool | None
    thinking_budget: int | None
    template_arguments: dict[str, Any]


def read_conversation(conversation: Conversation, shield: Shield, shield_reply: Shield) -> Chat:
    """`shield_reply` is for the assistant's own text, which may hold its markers, such as <think>."""
    reader = _Reader(shield, shield_reply)
    messages, listed = conversation.messages, conversation.tools or ()
    require(is_list(messages) and 0 < len(messages) <= MAX_MESSAGES, "messages", f"1 to {MAX_MESSAGES:,} messages")
    require(is_list(listed) and len(listed) <= MAX_TOOLS, "tools", f"a list of at most {MAX_TOOLS} tools")
    require(isinstance(conversation.parallel_tool_calls, bool), "parallel_tool_calls", "true or false")
    require(isinstance(conversation.template_arguments, Mapping), "template_arguments", "an object")
    definitions = [reader.tool(tool, f"tools[{index}]") for index, tool in enumerate(listed)]
    arguments = reader.shielded(conversation.template_arguments, "template_arguments")
    thinking, budget = _thinking(conversation, arguments)
    choice = conversation.tool_choice
    return Chat(
        messages=[reader.message(message, f"messages[{index}]") for index, message in enumerate(messages)],
        definitions=definitions,
        tools=_chosen_tools(choice, reader.tools),
        must_call=choice not in ("auto", "none"),
        parallel_calls=conversation.parallel_tool_calls and not isinstance(choice, Mapping),
        thinking=thinking,
        thinking_budget=budget,
        template_arguments=arguments,
    )


def _thinking(conversation: Conversation, arguments: Mapping[str, Any]) -> tuple[bool | None, int | None]:
    thinking, budget = conversation.thinking, conversation.thinking_budget
    if thinking is None:
        thinking = arguments.get("enable_thinking", arguments.get("thinking"))
    require(isinstance(thinking, bool | None), "thinking", "true or false")
    require(budget is None or is_whole(budget), "thinking_budget", "a whole number of at least 0")
    return (False, 0) if thinking is False or budget == 0 else (thinking, budget)


def _chosen_tools(choice: Any, tools: dict[str, Tool]) -> dict[str, Tool]:
    if isinstance(choice, Mapping):
        name = choice.get("name")
        if not isinstance(name, str) or name not in tools:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        return {name: tools[name]}
    require(choice in ("auto", "none", "required"), "tool_choice", "auto, none, required or a tool's name")
    require(tools or choice != "required", "tool_choice", "auto or none when there are no tools")
    return {} if choice == "none" else tools


class _Reader:
    def __init__(self, shield: Shield, shield_reply: Shield) -> None:
        self.tools: dict[str, Tool] = {}
        self._shield, self._shield_reply = shield, shield_reply
        self._copier = JsonCopier()
        self._call_names: dict[str, str] = {}

    def shielded(self, value: Any, field: str) -> Any:
        return self._copier.copy(value, field, self._shield)

    def tool(self, tool: Any, field: str) -> dict[str, Any]:
        is_function = isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping)
        require(is_function, field, 'an object with a "function"')
        field += ".function"
        function = self._copier.copy(tool["function"], field)
        name, description = function.get("name"), function.get("description") or ""
        is_name = isinstance(name, str) and _TOOL_NAME.fullmatch(name)
        require(is_name, f"{field}.name", "up to 256 characters, without spaces, quotes or brackets")
        require(name not in self.tools, f"{field}.name", "different from the other tools' names")
        require(isinstance(description, str), f"{field}.description", "text")
        field += ".parameters"
        parameters = function.get("parameters")
        if parameters in (None, {}, []):
            parameters = {"type": "object", "properties": {}}
        shown = {"name": name, "description": description, "parameters": parameters}
        shown = JsonCopier().copy(shown, field, self._shield)
        check_schema(parameters, field)
        require(parameters.get("type", "object") == "object", f"{field}.type", "object")
        if parameters.get("properties") == {} and not parameters.get("required"):
            parameters.setdefault("additionalProperties", False)
        self.tools[name] = Tool({**parameters, "type": "object"}, field, strict=function.get("strict") is True)
        return {"type": "function", "function": shown}

    def message(self, given: Any, field: str) -> Message:
        require(isinstance(given, Mapping), field, "an object")
        require(given.get("role") in _ROLES, f"{field}.role", f"one of {', '.join(_ROLES)}")
        role = "system" if given["role"] == "developer" else given["role"]
        require(role != "user" or given.get("content") is not None, f"{field}.content", "text or a list of parts")
        content = self._content(given.get("content"), f"{field}.content")
        if role == "system":
            content = _BILLING_STAMP.sub("", content)
        message: Message = {
            "role": role,
            "content": (self._shield_reply if role == "assistant" else self._shield)(content),
        }
        if role == "assistant":
            if reasoning := self._text(given.get("reasoning_content"), f"{field}.reasoning_content"):
                message["reasoning_content"] = self._shield_reply(reasoning)
            if calls := given.get("tool_calls"):
                require(is_list(calls), f"{field}.tool_calls", "a list")
                message["tool_calls"] = [self._call(call, f"{field}.tool_calls[{n}]") for n, call in enumerate(calls)]
        elif role == "tool":
            message["tool_call_id"] = self._shield(self._text(given.get("tool_call_id"), f"{field}.tool_call_id"))
        name = self._shield(self._text(given.get("name"), f"{field}.name"))
        if name := name or self._call_names.get(message.get("tool_call_id", ""), ""):
            message["name"] = name
        return message

    def _text(self, value: Any, field: str) -> str:
        require(isinstance(value, str | None), field, "text")
        return str(self._copier.copy(value or "", field))

    def _content(self, content: Any, field: str) -> str:
        if not is_list(content):
            return self._text(content, field)
        texts = []
        for index, part in enumerate(content):
            if isinstance(part, Mapping):
                if part.get("type", "text") != "text":
                    raise RequestError(f"{field}[{index}] is {part['type']!r:.40}, but only text is supported", field)
                part = part.get("text")
            require(part is not None, f"{field}[{index}].text", "text")
            texts.append(self._text(part, f"{field}[{index}]"))
        return "\n".join(texts)

    def _call(self, call: Any, field: str) -> dict[str, Any]:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and function.get("name")):
            raise RequestError(f'{field} must have a "function" with a "name"', field)
        name = self._shield(self._text(function["name"], f"{field}.function.name"))
        call_id = self._shield(self._text(call.get("id"), f"{field}.id"))
        if call_id:
            self._call_names[call_id] = name
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = parse_loosely(arguments)
        if not isinstance(arguments, Mapping):  # a call that was cut off must not block the conversation for good
            arguments = {"arguments": arguments}
        arguments = self.shielded(arguments, f"{field}.function.arguments")
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
