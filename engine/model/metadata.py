"""A model's keys and values, with accessors that turn a value of the wrong kind into a clear error."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.engine.errors import ModelError
from pillion.engine.model.header import StringArray, quoted


class Metadata(Mapping[str, Any]):
    """Values by their full GGUF key. An accessor that is given no default requires the key."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer(self, key: str, default: int | None = None, *, minimum: int = 0, maximum: int = 2**31 - 1) -> int:
        value = self._required(key, default)
        if type(value) is not int or not minimum <= value <= maximum:
            raise _wrong(key, value, f"a whole number from {minimum} to {maximum}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise _wrong(key, value, "a finite number")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self._required(key, default)
        if not isinstance(value, bool):
            raise _wrong(key, value, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise _wrong(key, value, "text")
        return value

    def is_array(self, key: str) -> bool:
        return _is_array(self._values.get(key))

    def integers(self, key: str) -> NDArray[np.int64]:
        """An array of whole numbers, or of flags as 0 and 1."""
        return self._numbers(key, "biu", "a list of whole numbers").astype(np.int64)

    def reals(self, key: str) -> NDArray[np.float32]:
        with np.errstate(over="ignore", invalid="ignore"):
            return self._numbers(key, "iuf", "a list of numbers").astype(np.float32)

    def texts(self, key: str) -> list[str]:
        value = self._required(key)
        if isinstance(value, StringArray) or (_is_array(value) and all(isinstance(item, str) for item in value)):
            return list(value)
        raise _wrong(key, value, "a list of texts")

    def _numbers(self, key: str, kinds: str, expected: str) -> NDArray[Any]:
        value = self._required(key)
        if _is_array(value) and not isinstance(value, StringArray):
            array = np.asarray(value)
            if array.size == 0 or array.dtype.kind in kinds:
                return array
        raise _wrong(key, value, expected)

    def _required(self, key: str, default: object = None) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise ModelError(f"the model lacks the key {quoted(key)}")
        return value


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Sequence) and not isinstance(value, str)


def _wrong(key: str, value: Any, expected: str) -> ModelError:
    found = "a list of something else" if _is_array(value) else quoted(value) if isinstance(value, str) else value
    return ModelError(f"the model's key {quoted(key)} should be {expected}, but is {found}")
