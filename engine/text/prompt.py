"""A prompt's tokens, and the places in it where later prompts are likely to branch off."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal

from pillion.engine.text.reply_parser import ReplyFormat
from pillion.engine.text.spellings import SHIELD
from pillion.engine.text.tokenizer import Segment, Tokenizer

BoundaryKind = Literal["system", "turn", "question", "reply"]


@dataclass(frozen=True)
class Boundary:
    """The first `position` tokens are worth a checkpoint. No boundary lies behind a turn's reasoning opener.

    `system` follows the system text and the tools. The others follow a header of the assistant: `question` the
    first one after the user last spoke, `reply` the newest if that is a later one, and `turn` any other.
    """

    position: int
    kind: BoundaryKind


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    boundaries: tuple[Boundary, ...] = ()
    text: str = ""
    reply: ReplyFormat = field(default_factory=ReplyFormat)


def encode_prompt(tokenizer: Tokenizer, text: str, places: Mapping[int, BoundaryKind], reply: ReplyFormat) -> Prompt:
    """`places` are offsets into the shielded text. Each becomes a boundary after the last token that it fully has."""
    tokens: list[int] = []
    kinds: dict[int, BoundaryKind] = {}
    waiting = deque(sorted(places))
    start = 0
    for segment in tokenizer.segments(text):
        end = start + len(segment.text)
        inside = []
        while waiting and waiting[0] <= end:
            inside.append(waiting.popleft())
        if inside:
            counts = _tokens_before(tokenizer, segment, (offset - start for offset in inside))
            kinds |= {len(tokens) + count: places[offset] for offset, count in zip(inside, counts, strict=True)}
        tokens += segment.tokens
        start = end
    boundaries = tuple(Boundary(position, kind) for position, kind in kinds.items() if position > 1)
    return Prompt(tokens, boundaries, text.replace(SHIELD, ""), reply)


def _tokens_before(tokenizer: Tokenizer, segment: Segment, offsets: Iterable[int]) -> list[int]:
    def size(text: str) -> int:
        return len(text.replace(SHIELD, "").encode())

    ends = list(accumulate(len(tokenizer.vocabulary.piece(token)) for token in segment.tokens))
    # SentencePiece may have put a space before the text.
    position = max(0, ends[-1] - size(segment.text)) if ends else 0
    counts, previous = [], 0
    for offset in offsets:
        position += size(segment.text[previous:offset])
        counts.append(bisect_right(ends, position))
        previous = offset
    return counts
