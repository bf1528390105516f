"""The many ways in which clients turn thinking on or off, or limit it. Every chat dialect accepts them all."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from pillion.api.wire.bodies import Body, Json
from pillion.engine import Conversation

# A local model has no effort setting, so the lower efforts are budgets in tokens. The higher only turn thinking on.
WORDS: dict[str, int | bool] = {
    **dict.fromkeys(("none", "off", "false", "disable", "disabled", "minimal"), False),
    "low": 1024,
    "medium": 4096,
    **dict.fromkeys(("high", "xhigh", "max", "on", "true", "enabled", "adaptive"), True),
}
BUDGET_NAMES = AliasChoices(
    "thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget", "reasoning_budget_tokens"
)


class Thinking(Body):
    """Anthropic's `thinking` object, and the `reasoning` object of OpenAI and OpenRouter."""

    type: str | None = Field(default=None, examples=["enabled", "disabled", "adaptive"])
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = Field(default=None, validation_alias=AliasChoices("budget_tokens", "max_tokens"))


class TemplateArguments(Body, extra="allow"):
    """Variables for the chat template."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    reasoning_effort: str | None = None


class ThinkingFields(Body):
    thinking: Thinking | bool | str | None = None
    reasoning: Thinking | bool | str | None = None
    think: bool | str | None = None
    enable_thinking: bool | None = None
    reasoning_effort: bool | str | None = None
    thinking_budget: int | None = Field(default=None, validation_alias=BUDGET_NAMES, description="Negative is ignored.")
    chat_template_kwargs: TemplateArguments = TemplateArguments()

    def conversation_from(self, defaults: Conversation, messages: list[Json], **fields: Any) -> Conversation:
        """`defaults` with this request's messages and its wishes about thinking, of which any "off" wins."""
        switches, budgets = self._wishes()
        if switches or budgets:
            fields["thinking"] = all(switches) and 0 not in budgets
            # A default budget of 0 is the server's way to say "off", which this request has overruled.
            fields["thinking_budget"] = min(budgets, default=defaults.thinking_budget or None)
        arguments = {**defaults.template_arguments, **self.chat_template_kwargs.model_dump(exclude_none=True)}
        return replace(defaults, messages=messages, template_arguments=arguments, **fields)

    def dialect_effort(self) -> str | None:
        """An effort that one dialect keeps in a place of its own."""
        return None

    def _wishes(self) -> tuple[list[bool], list[int]]:
        template = self.chat_template_kwargs
        wishes: list[bool | int | str | Thinking | None] = [
            self.dialect_effort(),
            *(self.thinking, self.reasoning, self.think, self.enable_thinking),
            *(self.reasoning_effort, self.thinking_budget),
            *(template.enable_thinking, template.thinking, template.thinking_budget, template.reasoning_effort),
        ]
        for nested in (self.thinking, self.reasoning):
            if isinstance(nested, Thinking):
                wishes += [nested.type, nested.enabled, nested.effort, nested.budget_tokens]
        wishes = [WORDS.get(wish.lower()) if isinstance(wish, str) else wish for wish in wishes]
        switches = [wish for wish in wishes if isinstance(wish, bool)]
        return switches, [wish for wish in wishes if type(wish) is int and wish >= 0]
