"""Qwen3.5 and later, dense or with experts: gated delta nets, with gated attention in every few layers."""

from pillion.engine.graph import Activation, Columns, Node
from pillion.engine.recipes.attention import Heads, read_head_kind, read_heads
from pillion.engine.recipes.delta_net import delta_net
from pillion.engine.recipes.ends import embed, logits
from pillion.engine.recipes.feed_forward import dense, experts, has_experts, route, shared_expert
from pillion.engine.recipes.scope import Scope


def qwen35(model: Scope) -> Node:
    kind = read_head_kind(model)
    embedding = embed(model)
    x: Node = embedding
    for layer in model.layers:
        normed = layer.norm("attn_norm", x)
        if _is_recurrent(layer):
            x += delta_net(layer, normed)
        else:
            x += _gated_attention(read_heads(layer, kind, query_parts=2), normed)
        normed = layer.norm("post_attention_norm", x)
        if has_experts(layer):
            x += experts(layer, normed, route(layer, normed))
            x += shared_expert(layer, normed) * Activation(layer.linear("ffn_gate_inp_shexp", normed, 1), "sigmoid")
        else:
            x += dense(layer, normed)
    return logits(model, x, embedding)


def _is_recurrent(layer: Scope) -> bool:
    keys = layer.keys
    recurrent = (layer.index + 1) % keys.count("full_attention_interval", 4) != 0
    stored_heads = keys.count("attention.head_count_kv", 1, lowest=0)
    if keys.is_array("attention.head_count_kv") and "attention.recurrent_layers" not in keys:
        return stored_heads == 0  # Ollama's way of saying it
    return keys.flag("attention.recurrent_layers", recurrent)


def _gated_attention(heads: Heads, x: Node) -> Node:
    layer, size = heads.layer, heads.size
    both = layer.linear("attn_q", x, 2 * heads.count * size)  # each head's query, then its gate
    queries, gate = (Columns(both, start, size, runs=heads.count, stride=2 * size) for start in (0, size))
    cache = heads.store(heads.normed("attn_k_norm", heads.keys(x)), heads.values(x))
    attended = heads.attend(heads.normed("attn_q_norm", queries), cache)
    return layer.linear("attn_output", attended * Activation(gate, "sigmoid"), x.width)
