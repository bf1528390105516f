"""The gated delta net block. Its keys borrow Mamba's names."""

import numpy as np

from pillion.engine.errors import ModelError
from pillion.engine.graph import Activation, Convolution, DeltaNet, Floats, Node, Norm
from pillion.engine.recipes.attention import MOST_HEADS, checked_head_size
from pillion.engine.recipes.scope import Scope

MOST_TAPS = 16
LENGTH_EPSILON = 1e-6  # fixed by the architecture, whatever the norms use


def delta_net(layer: Scope, x: Node) -> Node:
    keys, weights = layer.keys, layer.weights
    size = checked_head_size(keys, "ssm.state_size")
    key_heads = keys.count("ssm.group_count", highest=MOST_HEADS)
    value_heads = keys.count("ssm.time_step_rank", highest=MOST_HEADS)
    if value_heads % key_heads:
        raise keys.invalid("ssm.group_count", key_heads, f"a divisor of the {value_heads} value heads")
    key_width, value_width = key_heads * size, value_heads * size
    if (inner_size := keys.count("ssm.inner_size")) != value_width:
        raise keys.invalid("ssm.inner_size", inner_size, f"{value_width}, for {value_heads} value heads of {size}")

    channels = 2 * key_width + value_width
    weights.unfuse("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": value_width})
    weights.unfuse("ssm_beta_alpha", {"ssm_beta": value_heads, "ssm_alpha": value_heads})
    weights.peek("attn_qkv.weight")  # if it is missing, say so under the name that files use
    weights.unfuse("attn_qkv", {"attn_q": key_width, "attn_k": key_width, "attn_v": value_width})
    taps = weights.floats("ssm_conv1d.weight", keys.count("ssm.conv_kernel", lowest=2, highest=MOST_TAPS), channels)
    query_taps, key_taps, value_taps = np.split(taps.reshape(channels, -1), [key_width, 2 * key_width])

    def convolved(name: str, part: Floats) -> Node:
        return Activation(Convolution(layer.linear(name, x, len(part)), part.T.copy()), "silu")

    mixed = DeltaNet(
        values=convolved("attn_v", value_taps),
        queries=_with_length(convolved("attn_q", query_taps), size, size**-0.5),
        keys=_with_length(convolved("attn_k", key_taps), size, 1),
        strength=Activation(layer.linear("ssm_beta", x, value_heads), "sigmoid"),
        decay=_decay(layer, x, value_heads),
        head_size=size,
    )
    gate = Activation(layer.linear("attn_gate", x, value_width), "silu")
    return layer.linear("ssm_out", layer.norm("ssm_norm", mixed, size) * gate, x.width)


def _with_length(x: Node, size: int, length: float) -> Node:
    """Each head becomes length * x / sqrt(sum(x^2) + epsilon), written in terms of the mean."""
    return Norm(x, np.full(size, length * size**-0.5, np.float32), LENGTH_EPSILON / size)


def _decay(layer: Scope, x: Node, heads: int) -> Node:
    rates = layer.weights.floats("ssm_a", heads)  # already -exp(A_log)
    if (rates > 0).any():
        raise ModelError(f"the tensor 'blk.{layer.index}.ssm_a' holds positive values, so the state would not decay")
    step = Activation(layer.linear("ssm_alpha", x, heads) + layer.weights.floats("ssm_dt.bias", heads), "softplus")
    return Activation(step * rates, "exp")
