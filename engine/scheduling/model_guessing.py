"""Keeps account of a draft model: how often it is right, how long it takes, and whether to let it catch up."""

from collections import deque
from statistics import median_low
from time import perf_counter
from typing import Protocol

_FIRST_CHANCE = 0.65
_LEARNING_RATE = 1 / 32
_FREE_BACKLOG = 64
_BACKLOG_PER_TOKEN = 8  # reading this many costs about what drafts save on each token of a reply
_TIMES_KEPT = 7


class GuessingModel(Protocol):
    def backlog(self, tokens: list[int]) -> int: ...

    def guess(self, tokens: list[int], count: int) -> list[int]: ...


class ModelGuesser:
    def __init__(self, model: GuessingModel) -> None:
        self.chance = _FIRST_CHANCE  # that a guess is right, if those before it were
        self._model = model
        self._seconds = deque([0.0], _TIMES_KEPT)
        self._tokens: list[int] | None = None  # the reply's own list, which grows
        self._guesses: list[int] = []
        self._guessed_at = 0

    @property
    def seconds_per_guess(self) -> float:
        return median_low(self._seconds)

    def follow(self, tokens: list[int], prompt_tokens: int) -> bool:
        """Scores the last guesses, and tells whether the reply has gone on long enough to be worth catching up with."""
        if tokens is not self._tokens:  # a new reply gets a new trial, however the last one went
            self._tokens, self._guesses, self.chance = tokens, [], max(self.chance, _FIRST_CHANCE)
            self._seconds = deque([0.0], _TIMES_KEPT)
        for guess, token in zip(self._guesses, tokens[self._guessed_at :], strict=False):
            self.chance += _LEARNING_RATE * ((guess == token) - self.chance)
            if guess != token:
                break
        self._guesses = []
        return self._model.backlog(tokens) <= _FREE_BACKLOG + _BACKLOG_PER_TOKEN * (len(tokens) - prompt_tokens)

    def guess(self, tokens: list[int], count: int) -> tuple[list[int], float]:
        """The guesses, and the seconds that they took."""
        started = perf_counter()
        self._guesses, self._guessed_at = self._model.guess(tokens, count), len(tokens)
        seconds = perf_counter() - started
        if self._guesses:
            self._seconds.append(seconds / count)
        return self._guesses, seconds
