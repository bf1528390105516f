"""Gated feed-forward blocks: dense, or a mixture of experts."""

from typing import Literal

from pillion.engine.graph import Activation, ExpertLinear, Mix, Node, Route
from pillion.engine.recipes.scope import Scope

Gate = Literal["silu", "gelu"]
MOST_EXPERTS = 4096
EXPERT_WIDTH = "expert_feed_forward_length"


def has_experts(layer: Scope) -> bool:
    return "ffn_gate_inp.weight" in layer.weights or "ffn_down_exps.weight" in layer.weights


def feed_forward(layer: Scope, x: Node, expert_width_key: str = EXPERT_WIDTH) -> Node:
    """Whichever kind the layer has."""
    return experts(layer, x, route(layer, x), width_key=expert_width_key) if has_experts(layer) else dense(layer, x)


def dense(layer: Scope, x: Node, gate: Gate = "silu") -> Node:
    return _gated(layer, x, "", layer.keys.count("feed_forward_length"), gate)


def shared_expert(layer: Scope, x: Node) -> Node:
    width = layer.keys.count("expert_shared_feed_forward_length", layer.weights.peek("ffn_down_shexp.weight").columns)
    return _gated(layer, x, "_shexp", width, "silu")


def _gated(layer: Scope, x: Node, suffix: str, width: int, gate: Gate) -> Node:
    hidden = Activation(layer.linear(f"ffn_gate{suffix}", x, width), gate) * layer.linear(f"ffn_up{suffix}", x, width)
    return layer.linear(f"ffn_down{suffix}", hidden, x.width)


def route(layer: Scope, x: Node) -> Route:
    count = layer.keys.count("expert_count", highest=MOST_EXPERTS)
    return Route(layer.linear("ffn_gate_inp", x, count), layer.keys.count("expert_used_count", highest=count))


def experts(layer: Scope, x: Node, picked: Route, gate: Gate = "silu", width_key: str = EXPERT_WIDTH) -> Node:
    weights, count = layer.weights, picked.logits.width
    width = layer.keys.count(width_key, weights.peek("ffn_down_exps.weight").columns)
    weights.unfuse("ffn_gate_up_exps", {"ffn_gate_exps": width, "ffn_up_exps": width})

    def project(name: str, source: Node, columns: int, rows: int) -> Node:
        scales = weights.floats(f"{name}.scale", count) if f"{name}.scale" in weights else None
        return ExpertLinear(source, picked, weights.matrix(f"{name}.weight", columns, rows, count), scales)

    hidden = Activation(project("ffn_gate_exps", x, x.width, width), gate) * project("ffn_up_exps", x, x.width, width)
    return Mix(project("ffn_down_exps", hidden, width, x.width), picked)
