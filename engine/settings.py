"""The keyword arguments of `Engine`, checked before any model is touched."""

import re
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

from pillion.engine.errors import SettingError

if TYPE_CHECKING:  # it would load NumPy for `--help`
    from pillion.engine.state_layout import CacheType

Size = int | str
"""Bytes, or text such as `8g`."""

_CACHE_TYPES: tuple[CacheType, ...] = ("f16", "q8_0")
_UNITS = "kmgt"
_SIZE = re.compile(rf"(\d{{1,18}}(?:\.\d{{1,18}})?) ?(?:([{_UNITS}])(b|ib)?|b)?", re.IGNORECASE | re.ASCII)
_WHOLE_NUMBERS = {
    "threads": (1, 1024),
    "gpu_layers": (0, 2**31),
    "context": (2, 2**24),
    "parallel": (1, 256),
    "queue": (0, 65_536),
}


def parse_size(size: Size) -> int:
    """`8g` and `8GiB` count in powers of 1024, `8GB` in powers of 1000, and a bare number in bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise SettingError(f"{size!r} is not a size; write it like 512m, 8g or 8GiB")
    number, unit, suffix = (part.lower() for part in match.groups(""))
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** (_UNITS.index(unit) + 1 if unit else 0))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS))
    return f"{size / 1024**power:.1f} {_UNITS[power - 1].upper()}iB" if power else f"{size} B"


def size_setting(size: int) -> str:
    """The least that holds `size`, as a user would type it."""
    return f"{-(-size // 2**20)}m"


@dataclass(frozen=True)
class Settings:
    """None leaves a value to the engine, which takes it from the machine and the model."""

    threads: int | None = None
    context: int | None = None  # tokens per request, reply included
    memory: Size | None = None  # for weights, workspace and state together
    parallel: int = 16
    queue: int = 64  # requests that may wait beyond those running
    device: str = "auto"
    gpu_memory: Size | None = None
    gpu_layers: int | None = None  # this many on the GPU, in place of the planner's choice
    plan: str | PathLike[str] | None = None  # a file with a plan, in place of the planner's
    cache_type: CacheType = "f16"
    speculation: bool = True  # check guesses at a reply's next tokens beside each token
    draft: str | PathLike[str] | None = None  # a small model that makes guesses too
    chat_template: str | None = None  # Jinja source, in place of the file's
    state_dir: str | PathLike[str] | None = None
    auto_snapshots: bool = False
    state_size: Size = "8g"  # of automatic snapshots
    state_days: float = 7
    state_daily_writes: Size = "32g"
    snapshot_quota: Size = "16g"  # of named snapshots

    def __post_init__(self) -> None:
        for name, (least, most) in _WHOLE_NUMBERS.items():
            value = getattr(self, name)
            if not self._is_left_open(name) and not (isinstance(value, int) and least <= value <= most):
                raise SettingError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
        for name in ("memory", "gpu_memory", "state_size", "state_daily_writes", "snapshot_quota"):
            try:
                if not self._is_left_open(name):
                    parse_size(getattr(self, name))
            except SettingError as error:
                raise SettingError(f"{name}: {error}") from None
        if self.cache_type not in _CACHE_TYPES:
            raise SettingError(f"cache_type must be {' or '.join(_CACHE_TYPES)}, not {self.cache_type!r}")
        if self.gpu_layers is not None and self.plan:
            raise SettingError("gpu_layers and plan both say where layers run; give one of them")
        if self.draft and not self.speculation:
            raise SettingError("a draft model is of no use with speculation turned off")
        if not (isinstance(self.state_days, int | float) and self.state_days > 0):
            raise SettingError(f"state_days must be a number above 0, not {self.state_days!r}")

    def _is_left_open(self, name: str) -> bool:
        return getattr(self, name) is None and getattr(Settings, name) is None
