"""Decides which guessed tokens are worth checking in a step, from their chances and from what steps have cost."""

from collections import defaultdict, deque
from collections.abc import Mapping, Set
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from pillion.engine.scheduling.request import Request

MOST_REPLIES = 4  # with more, a step has little idle arithmetic left for guesses
_STEP_ROWS = (2, 4, 6, 8, 12, 16)  # kernels take rows in groups, so a size between these costs as much as the next
_LEAST_CHANCE = 0.2
_LEAST_GAIN = 1.05  # chances and costs are estimates, and plain decoding must not lose by them
_GUESSED_ROW_COST = 0.13  # of a step with one row
_TIMES_KEPT = 5
_STEPS_REMEMBERED = 256
_STEPS_COMPARED = 32


class StepCosts:
    """How long a step with drafts takes, in plain steps of the same replies. Medians, since any step may be held up."""

    def __init__(self) -> None:
        self._plain: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))
        self._ratios: dict[tuple[int, int], deque[float]] = {}
        self._steps = 0

    def of(self, replies: int, rows: int) -> float:
        return median_low(self._ratios_of(replies, rows))

    def record(self, replies: int, rows: int, seconds: float) -> None:
        if rows == replies:
            self._plain[replies].append(seconds)
        elif plain := self._plain[replies]:
            self._ratios_of(replies, rows).append(max(1.0, seconds / median_low(plain)))
        self._steps += 1
        if self._steps % _STEPS_COMPARED == 0:
            self.forget_plain_steps()
        if self._steps % _STEPS_REMEMBERED == 0:
            self._ratios.clear()  # a size that once looked dear would never be measured again

    def forget_plain_steps(self) -> None:
        """Their time changes with the replies' depth and the machine's load, so only recent ones are a measure."""
        self._plain.clear()

    def _ratios_of(self, replies: int, rows: int) -> deque[float]:
        if (replies, rows) not in self._ratios:
            guess = (1 + _GUESSED_ROW_COST * (rows - 1)) / (1 + _GUESSED_ROW_COST * (replies - 1))
            self._ratios[replies, rows] = deque([guess], _TIMES_KEPT)
        return self._ratios[replies, rows]


class _Guess(NamedTuple):
    request: Request
    token: int
    chance: float
    redone: float  # what it adds to the tokens that a recurrent model can expect to read twice


class Drafter:
    def __init__(self, end_tokens: Set[int], is_recurrent: bool) -> None:
        self.costs = StepCosts()
        self._end_tokens = end_tokens
        self._is_recurrent = is_recurrent

    def draft(self, rooms: Mapping[Request, int], most_rows: int) -> dict[Request, list[int]]:
        """The drafts that promise most tokens per second. `rooms` has each reply of the step, and its longest draft."""
        longest = _STEP_ROWS[-1] // len(rooms)  # one reply's draft slows all the others down
        guesses = [guess for request, room in rooms.items() for guess in self._guesses(request, min(room, longest))]
        guesses.sort(key=lambda guess: -guess.chance)  # a reply's own stay in order, as their chances only fall
        drafts: dict[Request, list[int]] = {}
        for guess in guesses[: self._best_count(guesses, len(rooms), most_rows)]:
            drafts.setdefault(guess.request, []).append(guess.token)
        return drafts

    def _guesses(self, request: Request, room: int) -> list[_Guess]:
        guesses: list[_Guess] = []
        request.guesser.follow(request.tokens)
        before = 1.0
        for token, chance in islice(request.guesser.guesses(request.tokens), room):
            if chance < _LEAST_CHANCE or token in self._end_tokens:
                break
            redone = (len(guesses) + 1) * (before - chance) if self._is_recurrent else 0.0
            guesses.append(_Guess(request, token, chance, redone))
            before = chance
        return guesses

    def _best_count(self, guesses: list[_Guess], replies: int, most_rows: int) -> int:
        best_count, best_rate = 0, _LEAST_GAIN * replies
        tokens, redone = float(replies), 0.0
        for count, guess in enumerate(guesses[: most_rows - replies], 1):
            tokens, redone = tokens + guess.chance, redone + guess.redone
            if replies + count in _STEP_ROWS:
                cost = self.costs.of(replies, replies + count)
                rate = tokens / (cost + redone * (cost - 1) / count)
                if rate > best_rate:
                    best_count, best_rate = count, rate
        return best_count
