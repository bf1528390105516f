"""Rotary positions: the frequencies that a file's keys describe."""

import math

import numpy as np
from numpy.typing import NDArray

from pillion.engine.errors import ModelError
from pillion.engine.graph import Rotation
from pillion.engine.recipes.keys import Keys
from pillion.engine.recipes.scope import Scope

Frequencies = NDArray[np.float64]
STILL = 1e-20  # Gemma 4 stops a pair by dividing by 1e30; a true zero keeps slow subnormal floats out of the kernels


def read_rotation(model: Scope, head_size: int, *, adjacent: bool = False) -> Rotation:
    """The rotation of layers that see the whole context, with the file's way of stretching it."""
    keys = model.keys
    # Adjacent pairs come from reordering a whole head's rows, so they cannot describe a partial rotation.
    size = _rotated_size(keys, "rope.dimension_count", head_size, lowest=head_size if adjacent else 2)
    base = _base(keys, "rope.freq_base")
    frequencies = _frequencies(base, size)
    if "rope_freqs.weight" in model.weights:
        divisors = model.weights.floats("rope_freqs.weight", size // 2)
        if (divisors <= 0).any():
            raise ModelError("the tensor 'rope_freqs.weight' holds values that are not positive")
        frequencies /= divisors
    magnitude = keys.real("rope.scaling.attn_factor", 1.0)
    stretch = keys.factor("rope.scaling.factor") or 1.0
    match keys.choice("rope.scaling.type", ("linear", "yarn", "none")):
        case "linear":
            frequencies /= stretch
        case "yarn":
            share = _yarn_ramp(keys, base, size)
            frequencies *= 1 - share + share / stretch
            magnitude *= 1 + 0.1 * math.log(max(stretch, 1))
    frequencies[frequencies < STILL] = 0
    return Rotation(tuple(frequencies.tolist()), adjacent, magnitude)


def read_window_rotation(model: Scope, head_size: int) -> Rotation:
    """The rotation of sliding-window layers, which is never stretched."""
    size = _rotated_size(model.keys, "rope.dimension_count_swa", head_size, lowest=2)
    return Rotation(tuple(_frequencies(_base(model.keys, "rope.freq_base_swa"), size).tolist()), adjacent=False)


def _rotated_size(keys: Keys, key: str, head_size: int, lowest: int) -> int:
    size = keys.count(key, head_size, lowest=lowest, highest=head_size)
    if size % 2:
        raise keys.invalid(key, size, "even")
    return size


def _base(keys: Keys, key: str) -> float:
    return keys.real(key, 10_000.0, lowest=2.0, highest=1e15)


def _frequencies(base: float, size: int) -> Frequencies:
    return base ** (-np.arange(0, size, 2, dtype=np.float64) / size)


def _yarn_ramp(keys: Keys, base: float, size: int) -> Frequencies:
    """How much of the stretch each pair takes: none if it turned many times in training, all if less than once."""
    context = keys.count("rope.scaling.original_context_length", keys.count("context_length"))

    def pair_that_turns(times: float) -> float:
        return size * math.log(context / (2 * math.pi * times)) / (2 * math.log(base))

    first = pair_that_turns(keys.real("rope.scaling.yarn_beta_fast", 32.0))
    last = pair_that_turns(keys.real("rope.scaling.yarn_beta_slow", 1.0))
    if keys.flag("rope.scaling.yarn_truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.clip((np.arange(size // 2, dtype=np.float64) - first) / max(last - first, 1e-3), 0, 1)
