"""Granite, dense or with experts: Llama with a scale on the embedding, the branches, attention and the logits."""

from pillion.engine.graph import Node
from pillion.engine.recipes.attention import HeadKind, read_head_kind, read_heads, self_attention
from pillion.engine.recipes.ends import embed, logits
from pillion.engine.recipes.feed_forward import feed_forward, shared_expert
from pillion.engine.recipes.scope import Scope, scaled


def granite(model: Scope) -> Node:
    keys = model.keys
    kind = read_head_kind(model, adjacent=True)
    if not keys.flag("rope.scaling.finetuned", True):  # Granite borrows this key as a switch
        kind = HeadKind(kind.size, rotation=None)
    attention_scale = keys.factor("attention.scale")
    # The stream is kept in units of the branches' scale, which only the norms then need to know.
    unit = keys.factor("residual_scale") or 1
    embedding = embed(model)
    x = scaled(embedding, (keys.factor("embedding_scale") or 1) / unit)
    for layer in model.layers:
        heads = read_heads(layer, kind)
        x += self_attention(heads, layer.norm("attn_norm", x, before=unit), scale=attention_scale)
        normed = layer.norm("ffn_norm", x, before=unit)
        x += feed_forward(layer, normed, expert_width_key="feed_forward_length")
        if "ffn_down_shexp.weight" in layer.weights:
            x += shared_expert(layer, normed)
    return logits(model, x, embedding, before=unit, after=1 / keys.real("logit_scale", 1.0))
