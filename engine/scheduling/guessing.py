"""Guesses how a reply goes on, from what followed the longest earlier occurrence of its last tokens.

An edit copies its source but for a word here and there. So a good match is followed past a token that differs, and a
replacement, such as a variable's new name, is expected again.
"""

import sys
from collections.abc import Iterator, Sequence

_LONGEST_MATCH = 24
_GOOD_MATCH = 5
_AFTER_REPLACEMENT = 3  # the length that a good match then counts as
# Matches fall into classes by length: 1, 2, 3-4, 5-8, 9-16 and more. Each starts with this chance of going on.
_FIRST_CHANCES = (0.15, 0.4, 0.6, 0.8, 0.9, 0.93)
_LEARNING_RATE = 1 / 12


def _class_of(length: int) -> int:
    return (min(length, _LONGEST_MATCH) - 1).bit_length()


class Guesser:
    """It follows one sequence, and learns from each guess whether or not that was drafted, which costs nothing."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token: `str.rfind` is fast enough to need no index
        self._chances = list(_FIRST_CHANCES)
        self._source = self._length = 0  # the match has `_length` tokens and ends before `_source`
        self._replacements: dict[int, int] = {}

    def follow(self, tokens: Sequence[int]) -> None:
        """`tokens` is the whole sequence, which only ever grows."""
        for position in range(len(self._text), len(tokens)):
            if not self._length:
                break
            self._extend_match(tokens, position)
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        self._find_longer_match()

    def guesses(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right. It may go on for ever."""
        chance, ahead, period = 1.0, 0, len(tokens) - self._source
        while self._length:
            chance *= self._chances[_class_of(self._length + ahead)]
            original = tokens[self._source + ahead % period]
            yield self._replacements.get(original, original), chance
            ahead += 1

    def _extend_match(self, tokens: Sequence[int], position: int) -> None:
        token, original, kind = tokens[position], tokens[self._source], _class_of(self._length)
        was_right = token == self._replacements.get(original, original)
        self._chances[kind] += _LEARNING_RATE * (was_right - self._chances[kind])
        if not was_right:
            self._replacements.pop(original, None)
        if was_right or token == original:
            if self._length == _AFTER_REPLACEMENT and tokens[position - 1] != tokens[self._source - 1]:
                self._replacements[tokens[self._source - 1]] = tokens[position - 1]
            self._length += 1
        else:
            self._length = _AFTER_REPLACEMENT if self._length >= _GOOD_MATCH else 0
        self._source += 1

    def _find_longer_match(self) -> None:
        """Of the longest matches, the latest. Each search goes on from the last, so the text is read once."""
        text, end = self._text, len(self._text) - 1
        while self._length < _LONGEST_MATCH and (start := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = end = start + self._length
