"""Where a prompt gets checkpoints."""

from collections.abc import Callable, Sequence

from pillion.engine.cache.checkpoints import SPARE_SPACING, Worth
from pillion.engine.scheduling.request import Request

INTERVAL = 2048
_WORTH_A_PASS = 256  # with this many tokens at stake, one more pass over the weights hardly counts
_LONGEST_STAMP = 32


def plan_marks(request: Request, start: int) -> dict[int, Worth]:
    """The checkpoints to take after `start`."""
    end = len(request.tokens)
    marks = dict.fromkeys(request.boundaries, Worth.NEXT_TURN)
    # Asking the same again needs the last token's logits, so it can resume no later than one token before.
    if end - start >= _WORTH_A_PASS and not any(end - _WORTH_A_PASS < position < end for position in marks):
        marks.pop(end, None)
        marks[end - 1] = Worth.NEXT_TURN
    marks |= dict.fromkeys((request.system_tokens, request.fork), Worth.SHARED)

    previous, turns = start, set(request.turns)
    for position in sorted({*marks, *turns, *range(INTERVAL, end, INTERVAL)}):
        if position - previous >= (SPARE_SPACING if position in turns else INTERVAL // 2):
            marks.setdefault(position, Worth.SPARE)
        if position in marks:
            previous = max(previous, position)
    return {position: worth for position, worth in marks.items() if position > start}


def before_stamp(tokens: Sequence[int], position: int, is_numeric: Callable[[int], bool]) -> int:
    """Steps back over a time or a date. 10:15 and 10:16 part at the last digit, but 10:20 will part earlier."""
    least = max(0, position - _LONGEST_STAMP)
    while position > least and is_numeric(tokens[position - 1]):
        position -= 1
    return position
