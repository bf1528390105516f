"""Decides which guessed tokens are worth checking in a step, from their chances and from what steps have cost."""

from collections.abc import Iterable, Mapping, Set
from itertools import islice, takewhile
from typing import NamedTuple

from pillion.engine.scheduling.model_guessing import ModelGuesser
from pillion.engine.scheduling.request import Request
from pillion.engine.scheduling.step_costs import STEP_ROWS, StepCosts

MOST_REPLIES = 4  # with more, a step has little idle arithmetic left for guesses
_LEAST_CHANCE = 0.2
_LEAST_GAIN = 1.05  # chances and costs are estimates, and plain decoding must not lose by them


class _Guess(NamedTuple):
    request: Request
    token: int
    chance: float
    redone: float  # what it adds to the tokens that a recurrent model can expect to read twice


class Drafter:
    def __init__(self, end_tokens: Set[int], is_recurrent: bool, model: ModelGuesser | None = None) -> None:
        self.costs = StepCosts()
        self._end_tokens = end_tokens
        self._is_recurrent = is_recurrent
        self._model = model
        self._model_seconds = 0.0  # within the current step

    def draft(self, rooms: Mapping[Request, int], most_rows: int) -> dict[Request, list[int]]:
        """The drafts that promise most tokens per second. `rooms` has each reply of the step, and its longest draft."""
        replies, guesses = len(rooms), []
        longest = min(STEP_ROWS[-1] // replies, most_rows - replies)  # one reply's draft slows all the others down
        for request, room in rooms.items():
            request.guesser.follow(request.tokens)
            guesses += self._likely(request, islice(request.guesser.guesses(request.tokens), min(room, longest)))
        guesses.sort(key=lambda guess: -guess.chance)  # a reply's own stay in order, as their chances only fall
        count, gain = self._best_count(guesses[: most_rows - replies], replies, _LEAST_GAIN)
        if replies == 1:
            [(request, room)] = rooms.items()
            if draft := self._model_draft(request, min(room, longest), gain):
                return {request: draft}
        drafts: dict[Request, list[int]] = {}
        for guess in guesses[:count]:
            drafts.setdefault(guess.request, []).append(guess.token)
        return drafts

    def record(self, replies: int, rows: int, seconds: float) -> None:
        self.costs.record(replies, rows, seconds - self._model_seconds)
        self._model_seconds = 0.0

    def _model_draft(self, request: Request, room: int, gain_to_beat: float) -> list[int]:
        """A model's guesses take time, so their number is settled before they are made."""
        plain = self.costs.plain_seconds(1)
        if not (self._model and plain and self._model.follow(request.tokens, request.prompt_tokens)):
            return []
        unknown = self._likely(request, ((-1, self._model.chance**ahead) for ahead in range(1, room + 1)))
        count, _ = self._best_count(unknown, 1, gain_to_beat, self._model.seconds_per_guess / plain)
        if not count:
            return []
        guesses, self._model_seconds = self._model.guess(request.tokens, count)
        return list(takewhile(lambda token: token not in self._end_tokens, guesses))

    def _likely(self, request: Request, chain: Iterable[tuple[int, float]]) -> list[_Guess]:
        guesses: list[_Guess] = []
        before = 1.0
        for token, chance in chain:
            if chance < _LEAST_CHANCE or token in self._end_tokens:
                break
            redone = (len(guesses) + 1) * (before - chance) if self._is_recurrent else 0.0
            guesses.append(_Guess(request, token, chance, redone))
            before = chance
        return guesses

    def _best_count(self, guesses: list[_Guess], replies: int, gain: float, price: float = 0.0) -> tuple[int, float]:
        """How many to check, and the gain over plain steps if that beats `gain`. Each costs `price` of one to make."""
        best_count, tokens, redone = 0, float(replies), 0.0
        for count, guess in enumerate(guesses, 1):
            tokens, redone = tokens + guess.chance, redone + guess.redone
            if replies + count in STEP_ROWS:
                step = self.costs.of(replies, replies + count)
                cost = step + redone * (step - 1) / count + count * price
                if tokens / (cost * replies) > gain:
                    best_count, gain = count, tokens / (cost * replies)
        return best_count, gain
