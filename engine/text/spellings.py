"""Finds the spellings of special tokens in text, and keeps those in users' text from being found."""

import re
from collections.abc import Iterable
from itertools import groupby

from pillion.engine.errors import ModelError

# Splits a spelling so that it no longer matches, and is removed just before encoding. Text from outside has no lone
# surrogates left, so it can never hold this character itself.
SHIELD = "\udfff"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_BRANCHINGS = 256  # along one spelling; `re` compiles them by recursion


def without_surrogates(text: str) -> str:
    """JSON can carry half a character, as from a client that cut an emoji in two. It becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def common_start(first: str, second: str) -> str:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return first[: next(differing, len(second))]


class Spellings:
    """Matches the longest of a set of spellings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(set(spellings) - {""})
        self._pattern = re.compile(f"({_tree(ordered)})" if ordered else "((?!))")

    def split(self, text: str) -> list[str]:
        """Ordinary text at the even indices, spellings at the odd ones."""
        return self._pattern.split(text)

    def shield(self, text: str) -> str:
        # Templates put names between angle brackets, which could complete a spelling.
        return self._pattern.sub(lambda match: match[0][:-1] + SHIELD + match[0][-1], f"<{text}>")[1:-1]


def _tree(ordered: list[str], depth: int = 0) -> str:
    """Shares common prefixes: Gemma 3 has 6,000 special tokens, and a flat alternation would try them all in turn."""
    if depth > _MOST_BRANCHINGS:
        raise ModelError("too many of the model's special tokens are prefixes of one another")
    branches = []
    for _, group in groupby(filter(None, ordered), key=lambda spelling: spelling[0]):
        spellings = list(group)
        prefix = common_start(spellings[0], spellings[-1])
        rest = _tree([spelling[len(prefix) :] for spelling in spellings], depth + 1) if len(spellings) > 1 else ""
        branches.append(re.escape(prefix) + rest)
    return f"(?:{'|'.join(branches)})" + ("" if ordered[0] else "?")
