"""Gemma 4: Gemma 3 with two head sizes, and optionally experts, per-layer embeddings and layers that share a cache."""

import numpy as np

from pillion.engine.graph import Activation, Columns, Embedding, KeyValues, Node, Norm
from pillion.engine.recipes.attention import Heads, read_head_kind, read_heads, read_window_head_kind
from pillion.engine.recipes.ends import capped_logits, embed
from pillion.engine.recipes.feed_forward import dense, experts, has_experts, route
from pillion.engine.recipes.gemma3 import read_window
from pillion.engine.recipes.scope import Scope, scaled


def gemma4(model: Scope) -> Node:
    keys = model.keys
    kind = read_head_kind(model)
    window_kind = read_window_head_kind(model, kind)
    keys.count("attention.sliding_window")  # required: without it, Gemma 3's rule would make every layer global
    sharing = keys.count("attention.shared_kv_layers", 0, lowest=0, highest=len(model.layers))
    embedding = embed(model)
    x = embedding * embedding.width**0.5
    layer_inputs = _layer_inputs(model, x, len(model.layers), embedding.table.rows)
    caches: dict[int | None, KeyValues] = {}  # the latest of each kind, by window
    for layer in model.layers:
        window = read_window(layer)
        heads = read_heads(layer, window_kind if window else kind)
        normed = layer.norm("attn_norm", x)
        if layer.index < len(model.layers) - sharing:
            caches[window] = _cache(heads, normed, window)
        elif window in caches:
            layer.weights.skip("attn_k.", "attn_k_norm.", "attn_v.")
        else:
            raise keys.invalid("attention.shared_kv_layers", sharing, "small enough to leave a layer of each kind")
        attended = heads.attend(heads.normed("attn_q_norm", heads.queries(normed)), caches[window], scale=1)
        x += layer.norm("post_attention_norm", layer.linear("attn_output", attended, x.width))
        x += layer.norm("post_ffw_norm", _feed_forward(layer, x))
        if layer_inputs:
            own = layer_inputs[layer.index]
            gated = Activation(layer.linear("inp_gate", x, own.width), "gelu") * own
            x += layer.norm("post_norm", layer.linear("proj", gated, x.width))
        if "layer_output_scale.weight" in layer.weights:
            x = scaled(x, layer.weights.floats("layer_output_scale.weight", 1).item())
    return capped_logits(model, x, embedding)


def _cache(heads: Heads, x: Node, window: int | None) -> KeyValues:
    keys = heads.keys(x)
    values = heads.values(x) if window or "attn_v.weight" in heads.layer.weights else keys
    normed_values = Norm(values, np.ones(heads.size, np.float32), heads.layer.epsilon)
    return heads.store(heads.normed("attn_k_norm", keys), normed_values, window)


def _feed_forward(layer: Scope, x: Node) -> Node:
    common = dense(layer, layer.norm("ffn_norm", x), "gelu")
    if not has_experts(layer):
        return common
    router_weight = layer.weights.floats("ffn_gate_inp.scale", x.width) * np.float32(x.width**-0.5)
    picked = route(layer, Norm(x, router_weight, layer.epsilon))
    routed = experts(layer, layer.norm("pre_ffw_norm_2", x), picked, "gelu")
    return layer.norm("post_ffw_norm_1", common) + layer.norm("post_ffw_norm_2", routed)


def _layer_inputs(model: Scope, x: Node, layers: int, vocabulary_size: int) -> list[Node]:
    """Each layer's own embedding of the token, blended with a projection of the main one."""
    size = model.keys.count("embedding_length_per_layer_input", 0, lowest=0)
    if not size:
        return []
    table = model.weights.matrix("per_layer_token_embd.weight", layers * size, vocabulary_size)
    projected = model.linear("per_layer_model_proj", x, layers * size)
    normed = model.norm("per_layer_proj_norm", projected, size, before=x.width**-0.5, after=0.5**0.5)
    blended = normed + Embedding(table) * (size / 2) ** 0.5
    return [Columns(blended, layer * size, size) for layer in range(layers)]
