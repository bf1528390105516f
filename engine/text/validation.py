"""Checks a request's options and the JSON values in it, so that nothing further on meets a surprise."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from pillion.engine.errors import RequestError
from pillion.engine.options import LARGEST, OPTION_RANGES, Constraint, Options
from pillion.engine.text.spellings import without_surrogates
from pillion.engine.text.tokenizer import Tokenizer

MAX_CHARACTERS = 4 << 20
MAX_NESTING = 64
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BIAS = 1e6


def require(condition: object, field: str, expected: str) -> None:
    if not condition:
        raise RequestError(f"{field} must be {expected}", field)


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_whole(value: Any, lowest: float = 0, highest: float = LARGEST) -> bool:
    return isinstance(value, Integral) and _is_within(value, lowest, highest)


def _is_within(value: Any, lowest: float, highest: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and lowest <= value <= highest  # type: ignore[operator]


def checked_options(options: Options, tokenizer: Tokenizer) -> Options:
    """The same options in plain Python types, with `stop` as a tuple."""
    plain: dict[str, Any] = {}
    for name, (lowest, highest) in OPTION_RANGES.items():
        value, default = getattr(options, name), getattr(Options, name)
        span = f"of at least {lowest}" if highest == LARGEST else f"from {lowest} to {highest}"
        if isinstance(default, float):
            require(_is_within(value, lowest, highest), name, f"a number {span}")
            plain[name] = float(value)
        elif value is not None or default is not None:
            require(is_whole(value, lowest, highest), name, f"a whole number {span}")
            plain[name] = int(value)
    for name in ("ignore_eos", "prompt_logprobs", "cache_prompt"):
        require(isinstance(getattr(options, name), bool), name, "true or false")
    require(isinstance(options.snapshot, str | None), "snapshot", "a name")
    require(isinstance(options.constraint, Constraint | None), "constraint", "a Constraint")
    return replace(options, **plain, stop=_stop_strings(options.stop), logit_bias=_bias(options.logit_bias, tokenizer))


def _stop_strings(stop: Sequence[str]) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else stop
    require(is_list(strings) and len(strings) <= MAX_STOP_STRINGS, "stop", f"at most {MAX_STOP_STRINGS} strings")
    for string in strings:
        fits = isinstance(string, str) and len(string) <= MAX_STOP_LENGTH
        require(fits, "stop", f"strings of at most {MAX_STOP_LENGTH} characters")
    return tuple(without_surrogates(string) for string in strings if string)


def _bias(bias: Mapping[int, float], tokenizer: Tokenizer) -> dict[int, float]:
    require(isinstance(bias, Mapping), "logit_bias", "a mapping from token ids to numbers")
    for value in bias.values():
        usable = value == -math.inf or _is_within(value, -MAX_BIAS, MAX_BIAS)
        require(usable, "logit_bias", f"numbers within ±{MAX_BIAS:,.0f}, or minus infinity for a ban")
    return {tokenizer.checked(token, "logit_bias"): float(value) for token, value in bias.items()}


class JsonCopier:
    """Copies a request's values as plain JSON with well-formed text, within one allowance for all of them."""

    def __init__(self) -> None:
        self._characters = 0

    def copy(self, value: Any, field: str, edit: Callable[[str], str] = str, depth: int = 0) -> Any:
        """`edit` is applied to every string, keys included."""
        self._characters += len(value) + 1 if isinstance(value, str) else 1
        if self._characters > MAX_CHARACTERS:
            raise RequestError(f"the request has more than {MAX_CHARACTERS:,} characters, which is the limit", field)
        if isinstance(value, str):
            return edit(without_surrogates(value))
        if value is None or isinstance(value, int | float):
            require(value is None or abs(value) < 1e308, field, "free of infinite numbers")
            return value
        require(depth < MAX_NESTING, field, f"nested at most {MAX_NESTING} deep")
        if isinstance(value, Mapping):
            pairs = ((self.copy(str(key), field, edit), item) for key, item in value.items())
            return {key: self.copy(item, field, edit, depth + 1) for key, item in pairs}
        require(is_list(value), field, f"JSON, which has no {type(value).__name__}")
        return [self.copy(item, field, edit, depth + 1) for item in value]
