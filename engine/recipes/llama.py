"""Llama and its many relatives: Mistral, Mixtral, SmolLM."""

from pillion.engine.graph import Node
from pillion.engine.recipes.attention import read_head_kind, read_heads, self_attention
from pillion.engine.recipes.ends import embed, logits
from pillion.engine.recipes.feed_forward import feed_forward
from pillion.engine.recipes.scope import Scope


def llama(model: Scope) -> Node:
    kind = read_head_kind(model, adjacent=True)
    embedding = embed(model)
    x: Node = embedding
    for layer in model.layers:
        x += self_attention(read_heads(layer, kind), layer.norm("attn_norm", x))
        x += feed_forward(layer, layer.norm("ffn_norm", x), expert_width_key="feed_forward_length")
    return logits(model, x, embedding)
