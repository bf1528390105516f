"""The recorded models: a transformers configuration for each variant of each family.

Shapes are as small as the kernels take, and chosen to expose mistakes: grouped key heads, more value heads than key
heads, windows shorter than the sequence, rope limits that the sequence passes, and an epsilon large enough to matter.
"""

from dataclasses import dataclass, field
from pathlib import Path

RECORDINGS = Path(__file__).with_name("recordings")
TOKENS = 140  # into a third page
VOCABULARY_SIZE = 40
EXACT = 5e-4  # the most that float32 sums in another order may move a logit


@dataclass(frozen=True)
class Case:
    model_type: str
    config: dict
    converter_options: dict = field(default_factory=dict)
    llama_cpp_agrees: bool = True
    rounding: float = 0.01  # the most that a float16 cache may move a logit; logits spread by about 0.7


BASE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
TIED = {"tie_word_embeddings": True}
WIDE_HEADS = {"head_dim": 32}  # so that heads * size differs from the model's width
FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}


def rope(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 500.0, **parameters}


PLAIN_ROPE = {"rope_parameters": rope("default")}
LLAMA3_ROPE = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 32}
GRANITE = PLAIN_ROPE | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.125,
    "logits_scaling": 1.5,
}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN35 = WIDE_HEADS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mtp_num_hidden_layers": 1,
    "rms_norm_eps": 1e-4,  # llama.cpp also uses it for the delta net's unit vectors, where transformers has 1e-6
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
}
QWEN35_MOE = QWEN35 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}


def gemma_rope(full_attention):
    return {"full_attention": full_attention, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}


GEMMA3 = (
    WIDE_HEADS
    | TIED
    | {
        "num_hidden_layers": 7,
        "hidden_size": 32,
        "intermediate_size": 64,
        "query_pre_attn_scalar": 32,
        "sliding_window": 20,
        "rope_parameters": gemma_rope(rope("linear", factor=8.0)),
    }
)
GEMMA3_27B = GEMMA3 | {
    "num_hidden_layers": 62,
    "intermediate_size": 32,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "query_pre_attn_scalar": 8,  # the width over the heads, as in the real one
}
GEMMA4 = (
    WIDE_HEADS
    | TIED
    | {
        "num_hidden_layers": 3,
        "hidden_size": 32,
        "intermediate_size": 64,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "global_head_dim": 64,
        "sliding_window": 70,
        "final_logit_softcapping": 3.0,
        "hidden_size_per_layer_input": 0,
        "rope_parameters": gemma_rope(rope("proportional", partial_rotary_factor=0.25)),
    }
)
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_EDGE = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": GEMMA4["layer_types"] + ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY_SIZE,
}
BIASES = {"attention_bias": True, "mlp_bias": True}
TUNED_YARN = YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}

CASES = {
    "llama": Case("llama", WIDE_HEADS | PLAIN_ROPE),
    "llama-rope-factors": Case("llama", TIED | {"rope_parameters": LLAMA3_ROPE}),
    "llama-linear-biases": Case("llama", BIASES | {"rope_parameters": rope("linear", factor=4.0)}),
    "llama-yarn": Case("llama", {"rope_parameters": YARN}),
    # llama.cpp's converter stores these three settings, but llama.cpp does not read them for this family.
    "llama-yarn-tuned": Case("llama", {"rope_parameters": TUNED_YARN}, llama_cpp_agrees=False),
    "llama-experts": Case("mixtral", EXPERTS | PLAIN_ROPE),
    "granite": Case("granite", GRANITE | BIASES | TIED),
    "granite-4": Case(
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 8}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96},
    ),
    "granitemoe": Case("granitemoe", GRANITE | EXPERTS | TIED),
    "granitemoe-shared": Case("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 64}),
    "qwen2": Case("qwen2", TIED | PLAIN_ROPE),
    "qwen2-fused-yarn": Case("qwen2", {"rope_parameters": YARN}, FUSED),
    "qwen3": Case("qwen3", WIDE_HEADS | PLAIN_ROPE),
    "qwen3moe": Case("qwen3_moe", WIDE_HEADS | PLAIN_ROPE | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": Case("qwen3_5_text", QWEN35 | TIED),
    "qwen35moe": Case("qwen3_5_moe_text", QWEN35_MOE),
    "qwen35moe-fused": Case("qwen3_5_moe_text", QWEN35_MOE, FUSED),
    "gemma3": Case("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma3-27b": Case("gemma3_text", GEMMA3_27B, rounding=0.1),
    "gemma4": Case("gemma4_text", GEMMA4 | KEYS_AS_VALUES),
    "gemma4-experts": Case("gemma4_text", GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS),
    "gemma4-edge": Case("gemma4_text", GEMMA4_EDGE),
}
