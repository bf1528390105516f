"""Renders a conversation with one model's chat template."""

import re
import threading
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from pillion.engine.errors import RequestError
from pillion.engine.options import Conversation
from pillion.engine.text.adapt import adapt, adapt_tools
from pillion.engine.text.default_templates import CHATML_END
from pillion.engine.text.messages import Chat, Message, read_conversation
from pillion.engine.text.prompt import BoundaryKind, Prompt, encode_prompt
from pillion.engine.text.reply_parser import ReplyFormat
from pillion.engine.text.sandbox import Sandbox, TemplateRefusalError
from pillion.engine.text.spellings import SHIELD, Spellings, without_surrogates
from pillion.engine.text.syntax.definition import ReasoningSyntax
from pillion.engine.text.tokenizer import Tokenizer
from pillion.engine.text.traits import Traits, find_traits

# No request can spell it, since shields never stand side by side.
_NEXT_QUESTION = f"{SHIELD}{SHIELD}"
# Models heed these even under a template that does not mention them.
_COMMON_MARKERS = "<tool_call></tool_call><tool_response></tool_response><think></think>"


class ChatFormat:
    def __init__(self, source: str, sandbox: Sandbox, tokenizer: Tokenizer, markers: Set[int]) -> None:
        """`markers` are the control tokens that belong to the syntax of reasoning and calls."""
        self._source, self._sandbox, self._tokenizer = source, sandbox, tokenizer
        self._lock = threading.Lock()
        self._traits: Traits | None = None
        controls = tokenizer.controls | tokenizer.end_tokens
        # Vocabularies also define runs of spaces and HTML tags as tokens. Those are text, and users may write them.
        self._reserved = Spellings(
            spelling
            for spelling, token in tokenizer.specials.items()
            if token in controls or (len(spelling) > 2 and spelling[0] in "<[" and spelling in source + _COMMON_MARKERS)
        )
        # A reply never shows these tokens. Where its text spells one, the model was quoting a user or a tool.
        self._never_replied = Spellings(tokenizer.vocabulary.spellings[token] for token in controls - markers)

    @property
    def traits(self) -> Traits:
        with self._lock:
            self._traits = self._traits or find_traits(self._source, self._render)
            return self._traits

    def prompt(self, conversation: Conversation, reply_header: bool) -> Prompt:
        chat = read_conversation(conversation, self._reserved.shield, self._never_replied.shield)
        if not (chat.tools or self._can_ban_calls()):
            chat = replace(chat, definitions=[])
        messages, last = chat.messages, chat.messages[-1]
        answered = last["role"] == "assistant" and "tool_calls" not in last
        begun = last if reply_header and answered and len(messages) > 1 else None
        if begun:
            messages = messages[:-1]
        preamble = self._before_next_question(chat, messages[: _count_leading_system(messages)])
        if not reply_header and (answered or _count_leading_system(messages) == len(messages)):
            text = self._before_next_question(chat, messages)
        else:
            text = self._render_chat(chat, messages, reply_header)
        if not text:
            raise RequestError("the model's chat template gives an empty prompt for these messages", "messages")

        traits, in_reasoning = self.traits, False
        unasked = traits.turn_end and text.endswith(traits.turn_end) and not text.endswith(traits.reply_opening)
        if reply_header and unasked:
            # Gemma 4's template forgets to ask for the reply after a call that came with text.
            text += traits.header if chat.thinking else traits.reply_opening
        places = self._places(text, messages, preamble, reply_header)
        if reply_header:
            opening = text[max(places, default=0) :]
            addition, in_reasoning = _continuation(opening, begun or {"content": ""}, chat.thinking, traits.reasoning)
            text += addition
        return encode_prompt(self._tokenizer, text, places, self._reply_format(chat, in_reasoning))

    def _can_ban_calls(self) -> bool:
        """If so, tools that may not be called can stay in the prompt, where they are cached."""
        openers = self.traits.calls.openers
        return bool(openers) and all(opener in self._tokenizer.specials for opener in openers)

    def _reply_format(self, chat: Chat, in_reasoning: bool) -> ReplyFormat:
        spells_its_end = CHATML_END in self.traits.turn_end and CHATML_END not in self._tokenizer.specials
        return ReplyFormat(
            reasoning=self.traits.reasoning,
            starts_in_reasoning=in_reasoning,
            thinking_budget=chat.thinking_budget,
            calls=self.traits.calls if chat.definitions else None,
            tools=chat.tools,
            must_call=chat.must_call,
            parallel_calls=chat.parallel_calls,
            stop=(CHATML_END,) if spells_its_end else (),
        )

    def _places(self, text: str, messages: list[Message], preamble: str, asks: bool) -> dict[int, BoundaryKind]:
        traits = self.traits
        system_end = len(preamble) if text.startswith(preamble) else 0
        header = re.compile(re.escape(traits.header))
        ends = [match.end() for match in header.finditer(text, system_end)] if traits.header.strip() else []
        steps = _count_steps_since_question(messages, traits) + asks
        places: dict[int, BoundaryKind] = {system_end: "system"}
        places |= dict.fromkeys(ends, "turn")
        if asks:
            continues_turn = not ends or (steps > 1 and not traits.header_after_result)
            places[len(text) if continues_turn else ends[-1]] = "reply"
        if ends and steps:
            places[ends[-min(steps if traits.header_after_result else 1, len(ends))]] = "question"
        return places

    def _before_next_question(self, chat: Chat, messages: list[Message]) -> str:
        """All that will precede the user's next words. Some templates put the tools or system text in that turn."""
        try:
            text = self._render_chat(chat, [*messages, {"role": "user", "content": _NEXT_QUESTION}], True)
        except TemplateRefusalError:
            return ""
        # A space at the end would become part of the next word's token.
        return text.partition(_NEXT_QUESTION)[0].rstrip(" ") if _NEXT_QUESTION in text else ""

    def _render_chat(self, chat: Chat, messages: list[Message], reply_header: bool) -> str:
        traits = self.traits
        switches = {} if chat.thinking is None else {"enable_thinking": chat.thinking, "thinking": chat.thinking}
        messages, tools = adapt(messages, chat.definitions, traits), adapt_tools(chat.definitions, traits)
        return self._render(messages, tools, reply_header, chat.template_arguments | switches)

    def _render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        reply_header: bool,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        # Templates that know `preserve_thinking` then leave earlier turns as they were, and so the cache holds.
        variables = {"preserve_thinking": True, **(arguments or {})}
        variables |= {"messages": messages, "tools": tools, "add_generation_prompt": reply_header}
        if not tools:
            del variables["tools"]
        for name, token in (("bos_token", self._tokenizer.bos), ("eos_token", self._tokenizer.eos)):
            variables[name] = "" if token is None else self._tokenizer.vocabulary.spellings[token]
        return SHIELD.join(map(without_surrogates, self._sandbox.render(variables).split(SHIELD)))


def _count_leading_system(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _count_steps_since_question(messages: list[Message], traits: Traits) -> int:
    """How many turns the assistant has had since the user last spoke."""
    steps = 0
    for message in reversed(messages):
        if message["role"] == "user":
            break
        if message["role"] == "assistant":
            splits = traits.earlier_calls and not traits.parallel_calls
            steps += len(message["tool_calls"]) if splits and "tool_calls" in message else 1
    return steps


def _continuation(
    opening: str, begun: Message, thinking: bool | None, syntax: ReasoningSyntax | None
) -> tuple[str, bool]:
    """What to add after the template's `opening` of the reply, and whether the model then finds itself reasoning."""
    content = begun["content"]
    if syntax is None:
        return content, False

    def is_open(text: str) -> bool:
        return text.rfind(syntax.opener) > text.rfind(syntax.closer)

    addition = begun.get("reasoning_content", "") if syntax.closer not in opening else ""
    if addition and not is_open(opening):
        addition = f"{syntax.opener}\n{addition}"
    if is_open(opening + addition):
        if content.startswith(syntax.opener):
            content = content.removeprefix(syntax.opener).removeprefix("\n")
        elif (content or thinking is False) and syntax.closer not in content:
            addition += syntax.ending
    return addition + content, is_open(opening + addition + content)
