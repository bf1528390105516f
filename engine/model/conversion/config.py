"""A checkpoint's config.json, checked, and spelled as GGUF keys."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from pillion.engine.errors import ModelError
from pillion.engine.graph import Floats
from pillion.engine.model.conversion.checkpoint import read_json, without_nulls
from pillion.engine.model.header import quoted
from pillion.engine.model.listing import CONFIG
from pillion.engine.model.metadata import Metadata

_ARCHITECTURES = ("llama", "granite", "granitemoe")
_GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Options that the GGUF file cannot carry, with the one value that they may have.
_FIXED = {"hidden_act": "silu", "rope_interleaved": False, "partial_rotary_factor": 1}
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}


class Config:
    def __init__(self, folder: Path) -> None:
        self.values = values = Metadata(read_json(folder / CONFIG))
        self.architecture = values.text("model_type")
        if self.architecture not in _ARCHITECTURES:
            raise ModelError(
                f"only {', '.join(_ARCHITECTURES)} safetensors can be converted, and this is "
                f"{quoted(self.architecture)}; use a GGUF file of it"
            )
        if "quantization_config" in values:
            raise ModelError("its weights are already quantised in another scheme; use the original or a GGUF file")
        self.layers = values.integer("num_hidden_layers", minimum=1, maximum=1024)
        self.width = values.integer("hidden_size", minimum=1)
        self.feed_forward = values.integer("intermediate_size", minimum=1)
        self.vocabulary = values.integer("vocab_size", minimum=1, maximum=1 << 21)
        self.heads = values.integer("num_attention_heads", minimum=1)
        self.kv_heads = values.integer("num_key_value_heads", self.heads, minimum=1)
        self.head_size = values.integer("head_dim", self.width // self.heads, minimum=2, maximum=1 << 16)
        if self.head_size % 2:
            raise ModelError(f"its heads have {self.head_size} values, and rotary positions need an even number")
        self.experts = values.integer("num_local_experts", minimum=1) if self.architecture == "granitemoe" else 0
        self.tied_output = values.flag("tie_word_embeddings", False)

        rope = without_nulls(values.get("rope_scaling") or values.get("rope_parameters", {}), "rope_scaling")
        self._rope = Metadata({"rope_theta": values.get("rope_theta", 10000.0), **rope})
        self._rope_type = self._rope.text("rope_type", self._rope.text("type", "default"))
        _check_fixed(Metadata({**values, **rope}), _FIXED)
        self.rope_divisors = self._llama3_divisors() if self._rope_type == "llama3" else None
        self.gguf_values = {f"{self.architecture}.{key}": value for key, value in self._keys().items()}

    def _keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.values.integer("max_position_embeddings", minimum=1),
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": _positive(self.values, "rms_norm_eps", 1e-6),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": _positive(self._rope, "rope_theta"),
            **self._scaling_keys(),
        }
        if self.architecture != "llama":
            keys |= {key: _positive(self.values, name, 1.0) for key, name in _GRANITE_SCALES.items()}
        if self.experts:
            used = self.values.integer("num_experts_per_tok", minimum=1, maximum=self.experts)
            keys |= {"expert_count": self.experts, "expert_used_count": used}
        return keys

    def _scaling_keys(self) -> dict[str, Any]:
        if self._rope_type in ("default", "llama3"):
            return {}
        if self._rope_type not in ("linear", "yarn"):
            raise ModelError(f"the rope type {quoted(self._rope_type)} is not supported")
        keys = {"rope.scaling.type": self._rope_type, "rope.scaling.factor": _positive(self._rope, "factor")}
        if self._rope_type == "yarn":
            _check_fixed(self._rope, _FIXED_YARN)
            keys["rope.scaling.original_context_length"] = self._original_context()
        return keys

    def _original_context(self) -> int:
        return self._rope.integer("original_max_position_embeddings", self.values.integer("max_position_embeddings"))

    def _llama3_divisors(self) -> Floats:
        """Pairs that turned often in the original context keep their speed, slow ones are slowed by `factor`."""
        frequencies = _positive(self._rope, "rope_theta") ** (-np.arange(0, self.head_size, 2) / self.head_size)
        turns = frequencies * self._original_context() / (2 * math.pi)
        bounds = [_positive(self._rope, "low_freq_factor"), _positive(self._rope, "high_freq_factor")]
        speeds = np.interp(turns, bounds, [1 / _positive(self._rope, "factor"), 1])
        return np.asarray(1 / speeds, np.float32)


def _positive(values: Metadata, key: str, default: float | None = None) -> float:
    value = values.real(key, default)
    if not 0 < value <= np.finfo(np.float32).max.item():
        raise ModelError(f"{key} should be a positive number, but is {value}")
    return value


def _check_fixed(values: Metadata, fixed: dict[str, Any]) -> None:
    for key, allowed in fixed.items():
        if values.get(key, allowed) != allowed:
            raise ModelError(f"{key} = {quoted(str(values[key]))} is not supported")
