"""What a syntax has to say about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pillion.engine.text.schema import Schema
from pillion.engine.text.syntax.call_writer import CallWriter
from pillion.engine.text.syntax.rules import Rules
from pillion.engine.text.syntax.stream import Parse, Stream


@dataclass(frozen=True)
class CallSyntax:
    signs: tuple[str, ...]
    # A model that must call is held to the first. With none, a call is the whole reply.
    openers: tuple[str, ...]
    # Parses what follows an opener.
    read: Callable[[Stream, CallWriter], Parse[None]]
    # The grammar of what follows an opener, given each tool's schema and whether several calls are allowed.
    rule: Callable[[Rules, Mapping[str, Schema], bool], str]
    # Spells earlier calls, for templates that leave them out.
    write: Callable[[Sequence[Mapping[str, Any]]], str] | None = None
    # Parts of a call that also count as its start, for models that forget the opener.
    stray_openers: tuple[str, ...] = ()
    # Other spellings that the parser must see even if they are control tokens.
    markers: tuple[str, ...] = ()
    # The model may start a call without closing its reasoning.
    ends_reasoning: bool = False


@dataclass(frozen=True)
class ReasoningSyntax:
    signs: tuple[str, ...]
    opener: str
    closer: str
    after: str = ""  # what the model is used to between the closer and its answer
    answer_tags: tuple[str, str] | None = None

    @property
    def ending(self) -> str:
        """What ends reasoning from outside."""
        return "\n" + self.closer + self.after
