"""Other ways to store the same model give the recorded logits."""

import gguf
import numpy as np
import pytest

from pillion.engine import graph as g
from pillion.engine.model import ModelFile
from pillion.engine.tensor import Tensor
from tests.families.cases import EXACT


def renamed(recording, names):
    tensors = ModelFile(recording.path).tensors
    return dict.fromkeys(names) | {new: tensors[old] for old, new in names.items()}


def nodes(graph, kind):
    return [node for node in graph.nodes if isinstance(node, kind)]


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("qwen2-fused-yarn", {"blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias"}),
        ("qwen35", {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight", "blk.3.nextn.eh_proj.weight"}),
        ("qwen35moe", {"blk.0.attn_gate.weight", "blk.0.ssm_alpha.weight", "blk.0.ffn_up_exps.weight"}),
        ("qwen35moe-fused", {"blk.1.attn_qkv.weight", "blk.0.ffn_gate_up_exps.weight"}),
    ],
)
def test_the_recordings_hold_fused_and_separate_projections(recorded, name, fused):
    assert fused <= set(ModelFile(recorded(name).path).tensors)


@pytest.mark.parametrize(
    ("name", "matrix"),
    [
        ("llama", "blk.0.attn_k"),
        ("llama", "output"),
        ("llama-linear-biases", "blk.1.ffn_up"),
        ("qwen2-fused-yarn", "blk.0.attn_qkv"),
        ("qwen35", "blk.0.attn_qkv_gate"),
        ("qwen3moe", "blk.0.ffn_gate_exps"),
        ("qwen35moe-fused", "blk.2.ffn_gate_up_exps"),
    ],
)
def test_a_scale_multiplies_its_matrix_and_not_the_bias(recorded, name, matrix):
    recording = recorded(name)
    values = recording.values(f"{matrix}.weight")
    scales = 2.0 ** np.arange(1, len(values) + 1)
    siblings = {f"{matrix}.scale": scales, f"{matrix}.input_scale": scales}
    assert recording.error(tensors={f"{matrix}.weight": values / scales[:, None, None]} | siblings) < EXACT


def test_granite_divides_an_output_bias_with_the_logits(recorded):
    recording = recorded("granite")
    bias = np.arange(recording.transformers.shape[1])
    logits = recording.exact_logits(recording.graph(tensors={"output.bias": bias}))
    assert np.abs(logits - (recording.transformers + bias / 1.5)).max() < EXACT


def test_granite_can_switch_rotation_off(recorded):
    recording = recorded("granite")
    switched_off = recording.graph({"rope.scaling.finetuned": False})
    standing_still = recording.graph(tensors={"rope_freqs.weight": [1e30] * 8})
    assert not nodes(switched_off, g.Rotary)
    assert np.array_equal(recording.exact_logits(switched_off), recording.exact_logits(standing_still))


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_norms_and_taps_in_16_bit_floats(recorded, kind):
    recording, changed = recorded("qwen35"), {}
    for name in ("output_norm.weight", "blk.0.ssm_conv1d.weight"):
        values = recording.values(name)
        data = gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
        changed[name] = Tensor(name, kind, values.shape[-1], data)
    assert recording.error(tensors=changed) < EXACT


def test_layers_that_share_a_cache_ignore_their_own_keys_and_values(recorded):
    unused = {f"blk.4.{name}.weight": [0.0] for name in ("attn_k", "attn_v", "attn_k_norm")}
    assert recorded("gemma4-edge").error(tensors=unused) < EXACT


def test_prefill_can_skip_the_layers_that_share_a_cache(recorded):
    graph = recorded("gemma4-edge").graph()
    assert len(nodes(graph, g.KeyValues)) == 3
    assert [node in graph.feeding_state for node in nodes(graph, g.Attention)] == [True, True, False, False, False]


def test_a_file_may_count_a_prediction_block_that_it_omits(recorded):
    recording = recorded("qwen35moe")
    block = [name for name in ModelFile(recording.path).tensors if name.startswith("blk.3.")]
    assert recording.error(tensors=dict.fromkeys(block)) < EXACT


def test_qwen35_with_an_interval_in_place_of_each_layers_kind(recorded):
    assert recorded("qwen35").error({"attention.recurrent_layers": None, "full_attention_interval": 2}) < EXACT


def test_the_early_name_of_the_linear_factor(recorded):
    keys = {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0}
    assert recorded("llama-linear-biases").error(keys) < EXACT


def test_keys_that_change_nothing(recorded):
    keys = {"attention.causal": True, "expert_count": 0, "pooling_type": 0, "rope.scaling.factor": 0.0}
    assert recorded("llama").error(keys) < EXACT
    assert recorded("llama").error({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}) < EXACT


def test_ollamas_qwen35(recorded):
    recording = recorded("qwen35moe")
    keys = {
        "attention.recurrent_layers": None,
        "attention.head_count_kv": np.array([0, 2, 0], np.uint32),
        "feed_forward_length": 0,
        "rope.dimension_sections": np.array([3, 3, 2]),
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
        "norm_top_k_prob": True,
        "vision.block_count": 27,
        "vision_start_token_id": 7,
    }
    tensors = renamed(recording, {f"blk.{layer}.ssm_dt.bias": f"blk.{layer}.ssm_dt" for layer in (0, 2)})
    assert recording.error(keys, tensors | {"v.blk.0.attn_q.weight": [0.0], "mtp.fc.weight": [0.0]}) < EXACT


def test_ollamas_qwen3moe_has_no_key_for_the_experts_width(recorded):
    assert recorded("qwen3moe").error({"expert_feed_forward_length": None}) < EXACT


def test_ollamas_gemma4(recorded):
    recording = recorded("gemma4-experts")
    names = {
        "blk.0.ffn_down_exps.scale": "blk.0.ffn_gate_inp.per_expert_scale",
        "blk.1.layer_output_scale.weight": "blk.1.layer_scalar",
        "blk.1.post_ffw_norm_2.weight": "blk.1.ffn_post_norm_2.weight",
    }
    assert recording.error({"audio.block_count": 12}, renamed(recording, names) | {"a.conv.weight": [0.0]}) < EXACT


def test_ollamas_gemma3_leaves_out_the_stretch_and_epsilon(recorded):
    recording = recorded("gemma3")
    unstretched = {"context_length": 131_072, "rope.scaling.type": None, "rope.scaling.factor": None}
    bases = {"rope.freq_base": None, "rope.freq_base_swa": None}
    bases |= {"rope.global.freq_base": 500.0, "rope.local.freq_base": 100.0}
    assert recording.error(unstretched | bases, {"mm.mm_input_projection.weight": [0.0]}) < EXACT
    assert recording.error(unstretched) > 0.1  # any other writer means what it says
    norms = nodes(recording.graph({"attention.layer_norm_rms_epsilon": None}), g.Norm)
    assert {norm.epsilon for norm in norms} == {1e-6}


def test_ollamas_gemma3_1b_has_a_cap_that_the_model_lacks(recorded):
    recording = recorded("gemma3-27b")
    tensors = ModelFile(recording.path).tensors
    later = [name for name in tensors if name.startswith("blk.") and int(name.split(".")[1]) >= 26]

    def is_capped(keys):
        graph = recording.graph({"block_count": 26, "final_logit_softcapping": 30.0} | keys, dict.fromkeys(later))
        return any(node.function == "tanh" for node in nodes(graph, g.Activation))

    assert is_capped({})
    assert not is_capped({"rope.local.freq_base": 100.0})
