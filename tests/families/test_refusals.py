"""Kernels use raw addresses, so a file either gives a consistent graph or an error that names what is wrong."""

import re
from dataclasses import replace

import numpy as np
import pytest

from pillion.engine import graph as g
from pillion.engine.errors import ModelError
from pillion.engine.model import Metadata, ModelFile
from pillion.engine.recipes import RECIPES, build_graph
from pillion.engine.tensor import Tensor

SAMPLE = ["llama-linear-biases", "granitemoe-shared", "qwen35", "qwen35moe-fused", "gemma4-experts", "gemma4-edge"]
ODD_VALUES = [None, 0, -1, 1, 3, 16, 48, 2**31 - 1, 2**63, 0.5, float("nan"), True, "4", np.arange(3), np.zeros(0)]


def assert_consistent(graph):
    """The contract of `engine/graph.py`, and the sizes that kernels need."""
    for node in graph.nodes:
        assert node.width > 0
        match node:
            case g.Embedding(table):
                assert (table.experts, table.rows, table.columns % 32) == (1, graph.vocabulary_size, 0)
            case g.Add(x, other) | g.Multiply(x, other):
                assert other.width in (1, x.width)
            case g.Constant(values):
                assert np.isfinite(values).all()
            case g.Columns(x, start, size, runs, stride):
                assert start + (runs - 1) * stride + size <= x.width
            case g.Norm(x, weight, epsilon):
                assert x.width % weight.size == weight.size % 16 == 0 < np.float32(epsilon)
            case g.Linear(x, weight):
                assert (weight.experts, weight.columns, weight.columns % 32) == (1, x.width, 0)
            case g.Rotary(x, size, rotation):
                assert x.width % size == 0 < 2 * len(rotation.frequencies) <= size
                assert np.isfinite(rotation.frequencies).all()
            case g.KeyValues(keys, values, heads, window):
                assert keys.width == values.width == heads * node.head_size
                assert node.head_size in range(16, 513, 16)
                assert window is None or window > 0
            case g.Attention(queries, cache):
                assert queries.width % cache.width == 0
            case g.ExpertLinear(x, route, weight, scales):
                assert x.width in (weight.columns, route.used * weight.columns)
                assert 0 < route.used <= weight.experts == route.logits.width
                assert scales is None or scales.size == weight.experts
            case g.Convolution(x, taps):
                assert taps.shape[1] == x.width
            case g.DeltaNet(values, queries, keys, strength, decay, size):
                assert values.width == strength.width * size == decay.width * size
                assert queries.width == keys.width
                assert values.width % keys.width == keys.width % size == size % 16 == 0


@pytest.mark.parametrize("name", SAMPLE)
def test_no_value_of_any_key_gives_an_inconsistent_graph(recorded, name):
    recording = recorded(name)
    file = ModelFile(recording.path)
    keys = [key.partition(".")[2] for key in file.metadata if key.startswith(f"{file.architecture}.")]
    for key in keys:
        for value in ODD_VALUES:
            try:
                graph = recording.graph({key: value})
            except ModelError as error:
                assert re.fullmatch(r"cannot run .*(key|tensor) '.*", str(error))
            else:
                assert_consistent(graph)


@pytest.mark.parametrize("name", SAMPLE)
def test_any_tensor_of_another_shape_is_named(recorded, name):
    recording = recorded(name)
    tensors = ModelFile(recording.path).tensors
    for tensor in tensors.values():
        if re.match(r"blk\.[2-9]|token_embd", tensor.name):  # later layers repeat; the embedding sets the vocabulary
            continue
        for axis in range(3):
            doubled = np.concatenate([tensor.data] * 2, axis)
            changed = replace(tensor, data=doubled, columns=doubled.shape[2] // 4)
            with pytest.raises(ModelError, match=re.escape(tensor.name)):
                recording.graph(tensors={tensor.name: changed})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "block_count", 2**30),
        ("llama", "context_length", None),
        ("llama", "attention.head_count_kv", 3),
        ("llama", "attention.head_count_kv", np.array([2, 2, 2])),
        ("llama", "attention.key_length", 24),
        ("llama", "attention.key_length", 528),
        ("llama", "attention.value_length", 16),
        ("llama", "attention.layer_norm_rms_epsilon", 0.0),
        ("llama", "rope.dimension_count", 16),
        ("llama", "rope.scaling.type", "longrope"),
        ("llama", "rope.scaling.factor", -2.0),
        ("llama", "rope.scale_linear", "twice"),
        ("llama", "attention.causal", False),
        ("llama", "attention.sliding_window", 64),
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "num_loops", 2),
        ("llama-linear-biases", "rope.scale_linear", 2.0),
        ("llama-yarn", "rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3", "pooling_type", 3),
        ("qwen3moe", "expert_used_count", 6),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "norm_top_k_prob", False),
        ("qwen35", "rope.dimension_count", 7),
        ("qwen35", "nextn_predict_layers", 4),
        ("qwen35", "ssm.state_size", 24),
        ("qwen35", "ssm.inner_size", 192),
        ("qwen35", "ssm.group_count", 4),
        ("qwen35", "ssm.v_head_reordered", False),
        ("gemma4", "attention.sliding_window", None),
        ("gemma4", "attention.sliding_window_pattern", np.array([1.5, 1, 0])),
        ("gemma4-edge", "attention.shared_kv_layers", 3),
    ],
)
def test_a_key_is_named(recorded, name, key, value):
    with pytest.raises(ModelError, match=rf"'\w+\.{re.escape(key)}'"):
        recorded(name).graph({key: value})


@pytest.mark.parametrize(
    ("name", "tensor", "value", "complaint"),
    [
        ("llama", "blk.1.ffn_up.weight", None, "missing"),
        ("qwen3", "blk.0.attn_q_norm.weight", None, "missing"),
        ("qwen3moe", "blk.0.ffn_gate_inp.weight", None, "missing"),
        ("qwen35moe", "blk.0.attn_qkv.weight", None, "missing"),
        ("qwen35moe", "blk.0.ffn_down_shexp.weight", None, "missing"),
        ("gemma4", "blk.0.attn_v.weight", None, "missing"),
        ("gemma4", "rope_freqs.weight", [0.0] * 32, "not positive"),
        ("llama", "blk.0.attn_sinks.weight", [0.0], "not supported"),
        ("llama", "blk.2.attn_norm.weight", [1.0] * 64, "not supported"),
        ("llama", "blk.0.attn_norm.bias", [1.0] * 64, "not supported"),
        ("llama-rope-factors", "token_embd.scale", [2.0], "not supported"),
        ("qwen3moe", "blk.0.ffn_up_exps.bias", np.ones((5, 32)), "not supported"),
        ("llama", "blk.0.attn_qkv.weight", np.ones((256, 64)), "overlap"),
        ("llama", "output.weight", np.ones((41, 64)), "shape"),
        ("llama", "output_norm.weight", [np.inf] * 64, "not finite"),
        ("llama", "output_norm.weight", Tensor("output_norm.weight", "Q8_0", 64, np.ones((1, 1, 68), "u1")), "Q8_0"),
        ("qwen35", "blk.0.ssm_a", [1.0] * 6, "positive"),
    ],
)
def test_a_tensor_is_named(recorded, name, tensor, value, complaint):
    with pytest.raises(ModelError, match=f"'{re.escape(tensor)}'.*{complaint}"):
        recorded(name).graph(tensors={tensor: value})


def test_rows_that_the_kernels_cannot_take(recorded):
    tensors = {f"blk.0.ffn_{part}.weight": np.ones((48, 64)) for part in ("gate", "up")}
    with pytest.raises(ModelError, match=r"ffn_down.* rows of 48 values, not a multiple of 32"):
        recorded("llama").graph({"feed_forward_length": 48}, tensors | {"blk.0.ffn_down.weight": np.ones((64, 48))})


def test_a_file_with_only_the_prediction_block(recorded):
    recording = recorded("qwen35")
    main_pass = [name for name in ModelFile(recording.path).tensors if re.match(r"blk\.[012]\.", name)]
    with pytest.raises(ModelError, match="only a multi-token prediction block"):
        recording.graph(tensors=dict.fromkeys(main_pass))


def test_an_unknown_architecture_is_named_with_the_known_ones(recorded):
    file = ModelFile(recorded("llama").path)
    file.architecture = "mamba\n"
    with pytest.raises(ModelError, match=re.escape(f"'mamba\\n'; Pillion runs {', '.join(RECIPES)}")):
        build_graph(file)


def test_rotated_weights(recorded):
    file = ModelFile(recorded("qwen35").path)
    file.metadata = Metadata({**file.metadata, "prism.hadamard.version": 1})
    with pytest.raises(ModelError, match=r"prism\.hadamard\.version"):
        build_graph(file)


def test_a_vocabulary_without_weights(shared_data):
    with pytest.raises(ModelError, match="no weights"):
        build_graph(ModelFile(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf"))
