"""Qwen2 and Qwen3, dense or with experts. Qwen3 adds a norm of each query and key head."""

from pillion.engine.graph import Node
from pillion.engine.recipes.attention import read_head_kind, read_heads, self_attention
from pillion.engine.recipes.ends import embed, logits
from pillion.engine.recipes.feed_forward import feed_forward
from pillion.engine.recipes.scope import Scope


def qwen2(model: Scope, head_norms: bool = False) -> Node:
    kind = read_head_kind(model)
    embedding = embed(model)
    x: Node = embedding
    for layer in model.layers:
        x += self_attention(read_heads(layer, kind), layer.norm("attn_norm", x), head_norms=head_norms)
        x += feed_forward(layer, layer.norm("ffn_norm", x))
    return logits(model, x, embedding)


def qwen3(model: Scope) -> Node:
    return qwen2(model, head_norms=True)
