"""Guesses how a reply goes on, from what followed the longest earlier occurrence of its last tokens."""

import sys
from collections.abc import Iterator, Sequence

_LONGEST_MATCH = 24
# Matches fall into classes by length: 1, 2, 3-4, 5-8, 9-16 and more. Each starts with this chance of going on.
_FIRST_CHANCES = (0.1, 0.3, 0.5, 0.7, 0.85, 0.9)
_LEARNING_RATE = 1 / 12


def _class_of(length: int) -> int:
    return (min(length, _LONGEST_MATCH) - 1).bit_length()


class Guesser:
    """It follows one sequence, and learns from each guess whether or not that was drafted, which costs nothing."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token: `str.rfind` is fast enough to need no index
        self._chances = list(_FIRST_CHANCES)
        self._source = self._length = 0  # the match has `_length` tokens and ends before `_source`

    def follow(self, tokens: Sequence[int]) -> None:
        """`tokens` is the whole sequence, which only ever grows."""
        seen = len(self._text)
        if self._length:
            self._learn(tokens, seen)
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[seen:]])
        self._match()

    def guesses(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right. It may go on for ever."""
        chance, ahead, period = 1.0, 0, len(tokens) - self._source
        while self._length:
            chance *= self._chances[_class_of(self._length + ahead)]
            yield tokens[self._source + ahead % period], chance
            ahead += 1

    def _learn(self, tokens: Sequence[int], seen: int) -> None:
        for ahead in range(len(tokens) - seen):
            kind, was_right = _class_of(self._length + ahead), tokens[seen + ahead] == tokens[self._source + ahead]
            self._chances[kind] += _LEARNING_RATE * (was_right - self._chances[kind])
            if not was_right:
                return

    def _match(self) -> None:
        """Of the longest matches, the latest. Each search goes on from the last, so the text is read once."""
        text, source, length = self._text, len(self._text) - 1, 0
        while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, source)) >= 0:
            length += 1
            source = start + length
        self._source, self._length = source, length
