"""Cuts a reply into blocks: runs of reasoning, runs of text, and tool calls."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pillion.engine import Delta

Kind = Literal["reasoning", "text", "call"]
Step = Literal["start", "piece", "stop"]


@dataclass
class Block:
    index: int
    kind: Kind
    name: str  # of the tool, in a call
    pieces: list[str] = field(default_factory=list)
    last: bool = False  # nothing followed it, so it is the one that a token limit cut short

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def block_steps(deltas: Iterable[Delta | None]) -> Iterator[tuple[Step, Block] | None]:
    """Each block starts, grows by its latest piece, and stops. A None among the deltas is passed on."""
    block = None
    for delta in deltas:
        if delta is None:
            yield None
            continue
        for kind, name, piece in _parts(delta):
            if block is None or kind != block.kind or name is not None:
                if block:
                    yield "stop", block
                block = Block(block.index + 1 if block else 0, kind, name or "")
                yield "start", block
            if piece:
                block.pieces.append(piece)
                yield "piece", block
    if block:
        block.last = True
        yield "stop", block


def whole_blocks(deltas: Iterable[Delta]) -> list[Block]:
    return [block for step, block in filter(None, block_steps(deltas)) if step == "stop"]


def _parts(delta: Delta) -> list[tuple[Kind, str | None, str]]:
    parts: list[tuple[Kind, str | None, str]] = [("call", call.name, call.arguments) for call in delta.tool_calls]
    # The rest of a call that is already open was written before any text in the same token.
    position = next((index for index, call in enumerate(delta.tool_calls) if call.name is not None), len(parts))
    if delta.text:
        parts.insert(position, ("text", None, delta.text))
    if delta.reasoning:
        parts.insert(position, ("reasoning", None, delta.reasoning))
    return parts
