"""The keys and tensors of each architecture, scaled so that a token's logits depend on the tokens before it."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from perf.synthetic.weights import Weights

_LOGIT_SPREAD = 2.0
_SCORE_SPREAD = 2.0  # flatter attention would average the context away


def llama(w: Weights, embedding_scale: float = 1.0) -> None:
    s = w.shape
    _ends(w, embedding_scale)
    for _ in _layers(w):
        w.norm("attn_norm", mean=math.sqrt(_SCORE_SPREAD))
        _attention(w, s.kv_heads, s.head_size)
        w.norm("ffn_norm")
        if s.experts:
            _experts(w)
        else:
            _feed_forward(w)


def granitemoe(w: Weights) -> None:
    scale = 0.8 / math.sqrt(w.shape.head_size)
    w.keys({"embedding_scale": 12.0, "residual_scale": 0.7, "logit_scale": 1.5, "attention.scale": scale})
    llama(w, embedding_scale=12.0)


def qwen35moe(w: Weights) -> None:
    s = w.shape
    pairs = s.head_size // 8
    third = math.ceil(pairs / 3)
    w.keys(
        {
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [third, third, pairs - 2 * third, 0],
            "full_attention_interval": s.full_attention_every,
            "expert_shared_feed_forward_length": s.feed_forward,
            "ssm.conv_kernel": 4,
            "ssm.state_size": s.delta_head_size,
            "ssm.group_count": s.delta_key_heads,
            "ssm.time_step_rank": s.delta_value_heads,
            "ssm.inner_size": s.delta_value_heads * s.delta_head_size,
        }
    )
    _ends(w, embedding_scale=1.0)
    for layer in _layers(w):
        w.norm("attn_norm")
        if s.has_full_attention(layer):
            _attention(w, s.kv_heads, s.head_size, query_norm=_SCORE_SPREAD, gated=True)
        else:
            _delta_net(w)
        w.norm("post_attention_norm")
        _experts(w)
        _feed_forward(w, "_shexp")
        w.floats("ffn_gate_inp_shexp.weight", w.rng.normal(0, s.width**-0.5, s.width))


def gemma3(w: Weights) -> None:
    s = w.shape
    w.keys({"attention.sliding_window": s.window, "attention.sliding_window_pattern": s.full_attention_every})
    _ends(w, math.sqrt(s.width))
    for _ in _layers(w):
        _gemma_norms(w)
        _attention(w, s.kv_heads, s.head_size, query_norm=_SCORE_SPREAD)
        _feed_forward(w)


def gemma4(w: Weights) -> None:
    s = w.shape
    windowed = [not s.has_full_attention(layer) for layer in range(s.layers)]
    kv_heads = [s.window_kv_heads if each else s.kv_heads for each in windowed]
    w.keys(
        {
            "attention.head_count_kv": kv_heads,
            "attention.sliding_window": s.window,
            "attention.sliding_window_pattern": windowed,
            "attention.key_length_swa": s.window_head_size,
            "attention.value_length_swa": s.window_head_size,
            "attention.shared_kv_layers": s.shared_kv_layers,
            "rope.dimension_count_swa": s.window_head_size,
            "rope.freq_base_swa": 1e4,
            "embedding_length_per_layer_input": s.per_layer_width,
            "final_logit_softcapping": 30.0,
        }
    )
    _ends(w, math.sqrt(s.width))
    if not all(windowed):
        w.floats("rope_freqs.weight", np.where(np.arange(s.head_size // 2) < s.head_size // 8, 1, 1e30))
    if s.per_layer_width:
        all_layers = s.layers * s.per_layer_width
        w.matrix("per_layer_token_embd", s.vocabulary, all_layers, kind=s.mix.embedding, spread=s.per_layer_width**-0.5)
        w.matrix("per_layer_model_proj", all_layers, s.width)
        w.norm("per_layer_proj_norm", s.per_layer_width)
    for layer in _layers(w):
        _gemma_norms(w)
        head_size = s.window_head_size if windowed[layer] else s.head_size
        keys = layer < s.layers - s.shared_kv_layers
        values = keys and (windowed[layer] or not s.experts)  # the mixture of experts reuses its global keys
        _attention(w, kv_heads[layer], head_size, _SCORE_SPREAD / math.sqrt(head_size), keys=keys, values=values)
        _feed_forward(w)
        if s.experts:
            _gemma_experts(w)
        if s.per_layer_width:
            w.matrix("inp_gate", s.per_layer_width, s.width)
            w.matrix("proj", s.width, s.per_layer_width)
            w.norm("post_norm", mean=s.gain / 2)
        w.floats("layer_output_scale.weight", w.rng.uniform(0.8, 1, 1))


FAMILIES: dict[str, Callable[[Weights], None]] = {
    family.__name__: family for family in (llama, granitemoe, qwen35moe, gemma3, gemma4)
}


def _layers(w: Weights) -> Iterator[int]:
    for layer in range(w.shape.layers):
        w.prefix = f"blk.{layer}."
        yield layer


def _ends(w: Weights, embedding_scale: float) -> None:
    s = w.shape
    spread = 1 / embedding_scale
    w.matrix("token_embd", s.vocabulary, s.width, kind=s.mix.embedding, spread=spread)
    if not s.tied_output:
        spread = s.width**-0.5
        w.matrix("output", s.vocabulary, s.width, kind=s.mix.output, spread=spread)
    # Without the random signs, a tied output would always predict the token it has just read.
    signs = w.rng.choice([-1, 1], s.width)
    w.floats("output_norm.weight", signs * _LOGIT_SPREAD / (spread * math.sqrt(s.width)))


def _attention(
    w: Weights,
    kv_heads: int,
    head_size: int,
    query_norm: float | None = None,
    *,
    gated: bool = False,
    keys: bool = True,
    values: bool = True,
) -> None:
    s = w.shape
    w.matrix("attn_q", s.heads * head_size * (2 if gated else 1), s.width)
    if keys:
        w.matrix("attn_k", kv_heads * head_size, s.width)
    if values:
        w.matrix("attn_v", kv_heads * head_size, s.width)
    w.matrix("attn_output", s.width, s.heads * head_size)
    if query_norm:
        w.norm("attn_q_norm", head_size, query_norm)
    if query_norm and keys:
        w.norm("attn_k_norm", head_size)


def _delta_net(w: Weights) -> None:
    s = w.shape
    inner = s.delta_value_heads * s.delta_head_size
    channels = 2 * s.delta_key_heads * s.delta_head_size + inner
    w.matrix("attn_qkv", channels, s.width)
    w.matrix("attn_gate", inner, s.width)
    w.floats("ssm_conv1d.weight", w.rng.normal(0, 0.5, (channels, 4)))
    w.matrix("ssm_alpha", s.delta_value_heads, s.width)
    w.matrix("ssm_beta", s.delta_value_heads, s.width)
    w.floats("ssm_dt.bias", w.rng.normal(0, 0.5, s.delta_value_heads))
    w.floats("ssm_a", -np.geomspace(0.002, 0.5, s.delta_value_heads))  # memories of 2 to 500 tokens
    w.norm("ssm_norm", s.delta_head_size)
    w.matrix("ssm_out", s.width, inner)


def _feed_forward(w: Weights, suffix: str = "") -> None:
    s = w.shape
    w.matrix(f"ffn_gate{suffix}", s.feed_forward, s.width)
    w.matrix(f"ffn_up{suffix}", s.feed_forward, s.width)
    w.matrix(f"ffn_down{suffix}", s.width, s.feed_forward, kind=s.mix.down)


def _experts(w: Weights, *, fused: bool = False) -> None:
    s = w.shape
    w.keys({"expert_count": s.experts, "expert_used_count": s.experts_used})
    w.keys({"expert_feed_forward_length": s.expert_width})
    w.matrix("ffn_gate_inp", s.experts, s.width, kind="F32")
    if fused:
        w.matrix("ffn_gate_up_exps", s.experts, 2 * s.expert_width, s.width, kind=s.mix.experts)
    else:
        w.matrix("ffn_gate_exps", s.experts, s.expert_width, s.width, kind=s.mix.experts)
        w.matrix("ffn_up_exps", s.experts, s.expert_width, s.width, kind=s.mix.experts)
    w.matrix("ffn_down_exps", s.experts, s.width, s.expert_width, kind=s.mix.experts)


def _gemma_norms(w: Weights) -> None:
    w.norm("attn_norm")
    w.norm("ffn_norm")
    w.norm("post_attention_norm", mean=w.shape.gain**2)
    w.norm("post_ffw_norm", mean=w.shape.gain**2)


def _gemma_experts(w: Weights) -> None:
    s = w.shape
    _experts(w, fused=True)
    w.floats("ffn_gate_inp.scale", w.rng.uniform(0.7, 1.3, s.width) * math.sqrt(s.width))
    w.floats("ffn_down_exps.scale", w.rng.uniform(0.7, 1.3, s.experts))
    for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
        w.norm(name)
