"""Turns a custom tool's Lark grammar into a regular expression.

The model writes the tool's text inside a string argument, where only a `pattern` can hold it to a shape. That is
enough for a grammar without recursion, such as the one for Codex's patches.
"""

import json
import re
from functools import cache

from pillion.api.wire.problems import unsupported
from pillion.engine import RequestError

MAX_CHARACTERS = 1 << 16
MAX_DEPTH = 64

_TOKEN = re.compile(
    r"""(?P<skipped>\s+|(?://|\#).*|->[ \t]*\w+)
    |%import[ \t]+common\.(?P<imported>\w+)
    |[?!]?(?P<defined>[A-Za-z_]\w*)(?:\.-?\d+)?[ \t]*:
    |(?P<name>[A-Za-z_]\w*)
    |(?P<literal>"(?:\\.|[^"\\\n])*")(?P<any_case>i\b)?
    |/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[is]*)
    |~[ \t]*(?P<repeats>\d+(?:\.\.\d+)?)
    |(?P<operator>[()\[\]|?*+]|\{\d+(?:,\d*)?\})
    |(?P<other>\S+)""",
    re.VERBOSE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


def lark_to_regex(grammar: str, field: str) -> str:
    too_large = unsupported(f"a Lark grammar that unfolds to more than {MAX_CHARACTERS:,} characters", field)
    if len(grammar) > MAX_CHARACTERS:
        raise too_large
    rules = _rules(grammar, field)
    unfolding: list[str] = []

    @cache
    def unfold(name: str) -> str:
        if name not in rules:
            raise RequestError(f"{field}: the grammar does not define {name!r}", field)
        if name in unfolding or len(unfolding) > MAX_DEPTH:
            raise unsupported(f"a Lark grammar that is recursive or more than {MAX_DEPTH} rules deep", field)
        unfolding.append(name)
        pattern = ""
        for token in rules[name]:
            pattern += f"(?:{unfold(token['name'])})" if token["name"] else _pattern(token, field)
            if len(pattern) > MAX_CHARACTERS:
                raise too_large
        unfolding.pop()
        return pattern

    return unfold("start")


def _rules(grammar: str, field: str) -> dict[str, list[re.Match[str]]]:
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] = []
    for token in _TOKEN.finditer(grammar):
        if token["other"] or (token["imported"] and token["imported"] not in _COMMON):
            raise unsupported(f"{token[0]!r:.40} in a Lark grammar", field)
        if token["defined"]:
            body = rules[token["defined"]] = []
        elif token["imported"]:
            rules[token["imported"]] = [token]
        elif not token["skipped"]:
            body.append(token)
    return rules


def _pattern(token: re.Match[str], field: str) -> str:
    if token["imported"]:
        return _COMMON[token["imported"]]
    if token["regex"]:
        return f"(?{token['flags']}:{token['regex']})"
    if token["repeats"]:
        return f"{{{token['repeats'].replace('..', ',')}}}"
    if token["operator"]:
        return _OPERATORS.get(token[0], token[0])
    try:
        text = json.loads(token["literal"], strict=False)
    except ValueError:
        raise unsupported(f"the escape in {token[0]!r:.40}", field) from None
    escaped = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
    return f"(?{token['any_case'] or ''}:{escaped})"
