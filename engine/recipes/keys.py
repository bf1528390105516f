"""The architecture's keys, read with checks of type and range, so that those left unread can be refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

import numpy as np

from pillion.engine.errors import ModelError
from pillion.engine.model import Metadata
from pillion.engine.model.header import quoted
from pillion.engine.recipes.spellings import INERT_KEYS, KEY_SPELLINGS, NEUTRAL_VALUES, ROTATED_WEIGHTS

LARGEST_COUNT = 2**30


@dataclass(frozen=True)
class Keys:
    """Keys are named without the architecture. Seen from a layer, an array stands for that layer's entry."""

    architecture: str
    values: dict[str, object]
    spelled: Mapping[str, str]  # each key's name in the file
    read: set[str] = field(default_factory=set)
    layer: int | None = None
    array_lengths: tuple[int, ...] = ()

    @classmethod
    def of_file(cls, metadata: Metadata, architecture: str) -> Keys:
        values: dict[str, object] = {}
        spelled: dict[str, str] = {}
        for name, value in metadata.items():
            if name.startswith(ROTATED_WEIGHTS):
                raise ModelError(f"the key {quoted(name)} marks rotated weights, which are not supported")
            if name.startswith(f"{architecture}."):
                key = name.removeprefix(f"{architecture}.")
                key = KEY_SPELLINGS.get(key, key)
                if key in values and not np.array_equal(metadata[spelled[key]], value):
                    raise ModelError(f"the keys {quoted(spelled[key])} and {quoted(name)} disagree")
                values[key], spelled[key] = value, name
        return cls(architecture, values, spelled)

    def of_layer(self, layer: int, array_lengths: tuple[int, ...]) -> Keys:
        return replace(self, layer=layer, array_lengths=array_lengths)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def is_array(self, key: str) -> bool:
        return isinstance(self.values.get(key), np.ndarray)

    def assume(self, defaults: Mapping[str, object]) -> None:
        """Supplies the keys that the file leaves out."""
        for key, value in defaults.items():
            self.values.setdefault(key, value)

    def count(self, key: str, default: int | None = None, *, lowest: int = 1, highest: int = LARGEST_COUNT) -> int:
        return self._entry(key).integer(self._name(key), default, minimum=lowest, maximum=highest)

    def real(self, key: str, default: float | None = None, *, lowest: float = 1e-6, highest: float = 1e6) -> float:
        value = self._entry(key).real(self._name(key), default)
        if not lowest <= value <= highest:
            raise self.invalid(key, value, f"a number from {lowest:g} to {highest:g}")
        return value

    def factor(self, key: str) -> float | None:
        """A positive number, or None where the file has none. Writers store 0 to say so."""
        return self.real(key) if self.real(key, 0.0, lowest=0.0) else None

    def flag(self, key: str, default: bool | None = None) -> bool:
        if self.layer is not None and self.is_array(key):  # arrays of flags are also written as whole numbers
            entry = self._entry(key)[self._name(key)]
            if entry not in (0, 1):
                raise self.invalid(key, f"{entry} for layer {self.layer}", "a list of flags")
            return bool(entry)
        return self._entry(key).flag(self._name(key), default)

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = self._entry(key).text(self._name(key), choices[0])
        if value not in choices:
            raise self.invalid(key, quoted(value), f"one of {', '.join(choices)}")
        return value

    def invalid(self, key: str, found: object, expected: str) -> ModelError:
        return ModelError(f"the model's key {quoted(self._name(key))} should be {expected}, but is {found}")

    def refuse_unread(self) -> None:
        for key, value in self.values.items():
            neutral = isinstance(value, int | float | str) and value in NEUTRAL_VALUES.get(key, ())
            if not (key in self.read or neutral or any(fnmatchcase(key, pattern) for pattern in INERT_KEYS)):
                raise ModelError(f"the key {quoted(self._name(key))} asks for something that is not supported")

    def _entry(self, key: str) -> Metadata:
        """Metadata that holds this key alone."""
        self.read.add(key)
        value = self.values.get(key)
        if self.layer is not None and isinstance(value, np.ndarray):
            if len(value) not in self.array_lengths:
                raise self.invalid(key, f"a list of {len(value)}", f"a list of {self.array_lengths[0]}, one a layer")
            value = value.item(self.layer)
        return Metadata({self._name(key): value} if key in self else {})

    def _name(self, key: str) -> str:
        return self.spelled.get(key, f"{self.architecture}.{key}")
