"""How models write tool calls and reasoning. A syntax belongs to a chat template, not to an architecture."""

from pillion.engine.text.syntax.definition import CallSyntax, ReasoningSyntax
from pillion.engine.text.syntax.gemma_calls import GEMMA
from pillion.engine.text.syntax.json_calls import GRANITE, HERMES, LLAMA, MISTRAL, MISTRAL_NAMED
from pillion.engine.text.syntax.xml_calls import QWEN_XML

# The first entry whose signs all occur in the template is the one.
_CALLS = (GEMMA, QWEN_XML, MISTRAL_NAMED, MISTRAL, GRANITE, HERMES, LLAMA)
_REASONING = (
    ReasoningSyntax(signs=("<|channel>thought",), opener="<|channel>thought", closer="<channel|>"),
    ReasoningSyntax(("<think>", "<response>"), "<think>", "</think>", answer_tags=("<response>", "</response>")),
    ReasoningSyntax(("</think>",), "<think>", "</think>", after="\n\n"),
    ReasoningSyntax(("<think>",), "<think>", "</think>", after="\n\n"),
    ReasoningSyntax(("[THINK]",), "[THINK]", "[/THINK]"),
)


def call_syntax(template: str) -> CallSyntax | None:
    return next((syntax for syntax in _CALLS if all(sign in template for sign in syntax.signs)), None)


def reasoning_syntax(template: str) -> ReasoningSyntax | None:
    return next((syntax for syntax in _REASONING if all(sign in template for sign in syntax.signs)), None)
