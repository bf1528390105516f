"""Turns what the user calls a model into the path of a GGUF file."""

import os
from pathlib import Path

from pillion.engine.backend import Progress


def resolve(model: str | os.PathLike[str], progress: Progress | None = None) -> Path:
    return Path(model).expanduser()
