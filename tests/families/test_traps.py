"""The recordings can tell: each known way to get a family wrong moves the logits well past the tolerance."""

import numpy as np
import pytest

from tests.families.cases import CASES

MISTAKES = {
    "a window one too wide": ("gemma3", {"attention.sliding_window": 21}, {}),
    "a window one too narrow": ("gemma3", {"attention.sliding_window": 19}, {}),
    "a window's edge on a later page": ("gemma4", {"attention.sliding_window": 71}, {}),
    "the wrong layer global": ("gemma3", {"attention.sliding_window_pattern": 7}, {}),
    "one rope base for both kinds of layer": ("gemma3", {"rope.freq_base_swa": 500.0}, {}),
    "no cap on logits": ("gemma3", {"final_logit_softcapping": None}, {}),
    "rope factors ignored": ("llama-rope-factors", {}, {"rope_freqs.weight": None}),
    "every pair rotated": ("gemma4", {}, {"rope_freqs.weight": None}),
    "a whole head rotated": ("qwen35", {"rope.dimension_count": 32}, {}),
    "no linear stretch": ("llama-linear-biases", {"rope.scaling.factor": None}, {}),
    "YaRN taken for linear": ("llama-yarn", {"rope.scaling.type": "linear"}, {}),
    "YaRN's ramp over the stretched context": ("llama-yarn", {"rope.scaling.original_context_length": None}, {}),
    "YaRN's ramp rounded": ("llama-yarn-tuned", {"rope.scaling.yarn_truncate": None}, {}),
    "a bias ignored": ("qwen2", {}, {"blk.1.attn_v.bias": None}),
    "no residual scale": ("granite", {"residual_scale": None}, {}),
    "the usual attention scale": ("granite", {"attention.scale": None}, {}),
    "an expert too few": ("qwen3moe", {"expert_used_count": 2}, {}),
    "experts' scales ignored": ("gemma4-experts", {}, {"blk.0.ffn_down_exps.scale": None}),
    "a layer's scalar ignored": ("gemma4-edge", {}, {"blk.0.layer_output_scale.weight": None}),
    "a negligible epsilon": ("llama", {"attention.layer_norm_rms_epsilon": 1e-6}, {}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_shows(recorded, mistake):
    name, keys, tensors = MISTAKES[mistake]
    assert recorded(name).error(keys, tensors) > 3 * CASES[name].rounding


def test_value_heads_in_transformers_order_show(recorded):
    """Moving all of each value head back to its place in the checkpoint changes only which key head it meets."""
    recording, key_heads, value_heads, size = recorded("qwen35moe"), 2, 6, 16
    heads = np.arange(value_heads).reshape(-1, key_heads).T.ravel()
    values = (heads[:, None] * size + np.arange(size)).ravel()
    channels = np.concatenate([np.arange(2 * key_heads * size), 2 * key_heads * size + values])
    rows = {"attn_qkv": channels, "ssm_conv1d": channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
    columns = {"ssm_a": heads, "ssm_dt.bias": heads, "ssm_out.weight": values}
    moved = {f"blk.0.{name}.weight": recording.values(f"blk.0.{name}.weight")[:, rows[name]] for name in rows}
    moved |= {f"blk.0.{name}": recording.values(f"blk.0.{name}")[..., columns[name]] for name in columns}
    assert recording.error(tensors=moved) > 10 * CASES["qwen35moe"].rounding
