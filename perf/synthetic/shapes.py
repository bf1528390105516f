"""The sizes of the models that can be generated."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mix:
    """The type of each kind of matrix."""

    embedding: str
    output: str
    dense: str
    down: str
    experts: str

    @classmethod
    def only(cls, name: str) -> Mix:
        return cls(name, name, name, name, name)


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    feed_forward: int  # of the dense branch or the shared expert
    vocabulary: int
    context: int
    mix: Mix
    tied_output: bool = True
    # A matrix's output is `gain` times as large as its input. Below 1, deep models keep their tokens distinct,
    # so that every expert gets work.
    gain: float = 0.5
    experts: int = 0
    experts_used: int = 0
    expert_width: int = 0
    full_attention_every: int = 1  # the other layers have a window or a delta net
    window: int = 0
    # Gemma 4
    window_kv_heads: int = 0
    window_head_size: int = 0
    shared_kv_layers: int = 0
    per_layer_width: int = 0
    # The delta net
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_head_size: int = 0

    def has_full_attention(self, layer: int) -> bool:
        return (layer + 1) % self.full_attention_every == 0


# Rows of 256 values take every block format.
_TINY = Shape(
    "llama",
    layers=2,
    width=256,
    heads=8,
    kv_heads=2,
    head_size=32,
    feed_forward=512,
    vocabulary=512,
    context=4096,
    mix=Mix.only("F32"),
    gain=1.0,
)
_TINY_EXPERTS = replace(_TINY, feed_forward=256, experts=6, experts_used=2, expert_width=256)
_TINY_WINDOW = replace(_TINY, heads=4, head_size=64, feed_forward=256, full_attention_every=2, window=24)

SHAPES = {
    "tiny-llama": replace(_TINY, tied_output=False),
    "tiny-granitemoe": replace(_TINY_EXPERTS, architecture="granitemoe"),
    "tiny-qwen35moe": replace(
        _TINY_EXPERTS,
        architecture="qwen35moe",
        layers=3,
        heads=4,
        head_size=64,
        tied_output=False,
        full_attention_every=2,
        delta_key_heads=4,
        delta_value_heads=8,
        delta_head_size=32,
    ),
    "tiny-gemma3": replace(_TINY_WINDOW, architecture="gemma3", layers=3),
    "tiny-gemma4": replace(
        _TINY_WINDOW,
        architecture="gemma4",
        layers=4,
        heads=8,
        kv_heads=1,
        window_kv_heads=2,
        window_head_size=32,
        shared_kv_layers=2,
        per_layer_width=256,
    ),
    # SmolLM2-1.7B
    "dense-1.7b": Shape(
        "llama",
        layers=24,
        width=2048,
        heads=32,
        kv_heads=32,
        head_size=64,
        feed_forward=8192,
        vocabulary=49152,
        context=32768,
        mix=Mix(embedding="Q6_K", output="Q6_K", dense="Q4_K", down="Q6_K", experts="Q4_K"),
    ),
    # Llama 3.1 8B
    "dense-8b": Shape(
        "llama",
        layers=32,
        width=4096,
        heads=32,
        kv_heads=8,
        head_size=128,
        feed_forward=14336,
        vocabulary=128256,
        context=131072,
        mix=Mix(embedding="Q4_K", output="Q6_K", dense="Q4_K", down="Q6_K", experts="Q4_K"),
        tied_output=False,
    ),
    "gemma3-1b": Shape(
        "gemma3",
        layers=26,
        width=1152,
        heads=4,
        kv_heads=1,
        head_size=256,
        feed_forward=6912,
        vocabulary=262144,
        context=32768,
        mix=Mix(embedding="Q8_0", output="Q8_0", dense="Q4_0", down="Q4_0", experts="Q4_0"),
        full_attention_every=6,
        window=512,
    ),
    # Qwen3.6-35B-A3B
    "hybrid-35b-a3b": Shape(
        "qwen35moe",
        layers=40,
        width=2048,
        heads=16,
        kv_heads=2,
        head_size=256,
        feed_forward=512,
        vocabulary=248320,
        context=262144,
        mix=Mix(embedding="Q8_0", output="Q6_K", dense="Q8_0", down="Q8_0", experts="Q4_K"),
        tied_output=False,
        experts=256,
        experts_used=8,
        expert_width=512,
        full_attention_every=4,
        delta_key_heads=16,
        delta_value_heads=32,
        delta_head_size=128,
    ),
    "gemma4-26b-a4b": Shape(
        "gemma4",
        layers=30,
        width=2816,
        heads=16,
        kv_heads=2,
        head_size=512,
        feed_forward=2112,
        vocabulary=262144,
        context=262144,
        mix=Mix(embedding="Q6_K", output="Q6_K", dense="Q8_0", down="Q8_0", experts="Q4_K"),
        experts=128,
        experts_used=8,
        expert_width=704,
        full_attention_every=6,
        window=1024,
        window_kv_heads=8,
        window_head_size=256,
    ),
}
