"""Writes prompts: varied English prose that no server has seen, cut to a number of the model's tokens."""

import bisect
import random
import re
import string
import tomllib
from collections.abc import Callable, Hashable
from pathlib import Path

PHRASES: dict[str, list[str]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PARAGRAPH_SENTENCES = (3, 7)
# A letter opens each prompt, because even a byte-level vocabulary gives each letter a token of its own.
LABELS = string.ascii_letters


class PromptWriter:
    """Equal seeds give equal prompts. A writer gives one prompt per label, so no two share a first token."""

    def __init__(self, count_tokens: Callable[[str], int], seed: Hashable) -> None:
        self._count_tokens = count_tokens
        self._random = random.Random(repr(seed))
        self._labels = self._random.sample(LABELS, len(LABELS))

    def prompt(self, tokens: int) -> str:
        """As many whole words as fit in `tokens`."""
        text = f"{self._labels.pop()}) {self._paragraph()}"
        while self._count_tokens(text) <= tokens:
            doubled = 2 * len(text)
            while len(text) < doubled:
                text += f"\n\n{self._paragraph()}"
        word_ends = [word.end() for word in re.finditer(r"\S+", text)]
        fitting = bisect.bisect_right(word_ends, tokens, key=lambda end: self._count_tokens(text[:end]))
        return text[: word_ends[max(fitting, 1) - 1]]

    def _paragraph(self) -> str:
        sentences = (self._phrase("sentence") for _ in range(self._random.randint(*PARAGRAPH_SENTENCES)))
        return " ".join(re.sub(r"\w", lambda letter: letter[0].upper(), each, count=1) for each in sentences)

    def _phrase(self, name: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda slot: self._phrase(slot[1]), self._random.choice(PHRASES[name]))
