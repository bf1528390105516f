"""`pillion run`: one answer, or a chat."""

import contextlib
import json
import re
import sys
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from pillion.api.cli.loading import load_engine
from pillion.api.cli.options import ENGINE, JSON, REPLIES, from_flags
from pillion.api.cli.terminal import as_typed, note, read_input, show, show_aside
from pillion.api.statistics import describe
from pillion.engine import Conversation, Options, RequestError, Settings

if TYPE_CHECKING:
    from pillion.engine import Engine, Reply

CHAT_HELP = '/clear starts afresh, /exit or Ctrl-D leaves, Ctrl-C stops an answer, and """ encloses several lines.'
FENCE = '"""'


@click.command(params=[*REPLIES, *ENGINE, JSON])
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--system", help="The system prompt.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it stands, with no chat template.")
def run(model: str, prompt: str | None, system: str | None, raw: bool, as_json: bool, **flags: Any) -> None:
    """Stream one answer, or chat.

    Piped input follows PROMPT. With neither, a chat starts.
    """
    if raw and system:
        raise click.UsageError("--system needs the chat template, which --raw turns off")
    prompt, system = prompt and as_typed(prompt), system and as_typed(system)
    settings = from_flags(Settings, flags, parallel=1)
    opening = from_flags(Conversation, flags, messages=[{"role": "system", "content": system}] if system else [])
    chatting = prompt is None and sys.stdin.isatty()
    question = None if chatting else _question(prompt)
    with contextlib.ExitStack() as opened:
        engine = opened.enter_context(load_engine(model, settings))
        session = Session(engine, from_flags(Options, flags), None if raw else opening, as_json)
        if question is None:
            _chat(session)
            return
        try:
            session.ask(question)
        except KeyboardInterrupt:
            opened.pop_all()  # nothing needs saving, and closing would wait for the step under way
            raise


@dataclass
class Session:
    engine: Engine
    options: Options
    conversation: Conversation | None  # so far; None when prompts go in raw
    as_json: bool

    def ask(self, question: str) -> None:
        """Shows the answer. The exchange joins the conversation only if the answer was not interrupted."""
        conversation = self.conversation and _with_message(self.conversation, role="user", content=question)
        with self.engine.generate(conversation or question, self.options) as reply:
            text, reasoning = self._follow(reply)
        if self.as_json:
            show(json.dumps({"text": text, "reasoning": reasoning, **asdict(reply.outcome)}) + "\n")
        else:
            show("" if text.endswith("\n") else "\n")
            show_aside(describe(reply.outcome) + "\n")
        if conversation:
            self.conversation = _with_message(conversation, role="assistant", content=text, reasoning_content=reasoning)

    def _follow(self, reply: Reply) -> tuple[str, str]:
        text, reasoning = "", ""
        # On Windows, a wait without a timeout does not see Ctrl-C.
        for delta in filter(None, reply.deltas(timeout=0.25)):
            if not self.as_json:
                answer_begins = delta.text and reasoning and not text
                show_aside(delta.reasoning + "\n" if answer_begins else delta.reasoning)
                show(delta.text)
            text += delta.text
            reasoning += delta.reasoning
        return text, reasoning


def _with_message(conversation: Conversation, **message: str) -> Conversation:
    return replace(conversation, messages=[*conversation.messages, message])


def _question(prompt: str | None) -> str:
    piped = "" if sys.stdin.isatty() else read_input(newline=None).rstrip("\n")
    question = "\n\n".join(part for part in (prompt, piped) if part)
    if not question:
        raise RequestError("the prompt is empty: give one after the model, or pipe one in")
    return question


def _chat(session: Session) -> None:
    with contextlib.suppress(ImportError):  # Windows has no such module, and its console edits lines by itself
        import readline

        if "libedit" not in str(readline.__doc__):  # macOS's stand-in has no such setting
            # Pasted lines are one question, not one each.
            readline.parse_and_bind("set enable-bracketed-paste on")  # type: ignore[attr-defined, unused-ignore]
    opening = session.conversation
    show_aside(f"{session.engine.name}: {CHAT_HELP}\n")
    while (question := _read_question()) != "/exit":
        try:
            if question == "/clear":
                session.conversation = opening
            elif re.fullmatch(r"/[a-z?]+", question):
                show_aside(CHAT_HELP + "\n")
            elif question:
                session.ask(question)
        except KeyboardInterrupt:
            show_aside("\nStopped. That exchange is not part of the conversation.\n")
        except RequestError as error:
            note(f"{error} (/clear starts afresh)")


def _read_question() -> str:
    try:
        text = input("\n> ").strip()
        if not text.startswith(FENCE):
            return text
        text = text.removeprefix(FENCE)
        while not text.endswith(FENCE):
            text += "\n" + input(". ")
        return text.removesuffix(FENCE).strip("\n")
    except EOFError:
        note("")
        return "/exit"
