"""Gemma 3: mostly sliding windows, and a norm on both sides of each branch."""

from pillion.engine.graph import Node
from pillion.engine.recipes.attention import read_head_kind, read_heads, read_window_head_kind, self_attention
from pillion.engine.recipes.ends import capped_logits, embed
from pillion.engine.recipes.feed_forward import dense
from pillion.engine.recipes.keys import Keys
from pillion.engine.recipes.scope import EPSILON, Scope

LAYERS_OF_1B, LAYERS_OF_4B, LAYERS_OF_12B, LAYERS_OF_27B = 26, 34, 48, 62


def gemma3(model: Scope) -> Node:
    _mend_ollama_keys(model.keys, len(model.layers))
    kind = read_head_kind(model)
    window_kind = read_window_head_kind(model, kind)
    embedding = embed(model)
    x = embedding * embedding.width**0.5
    for layer in model.layers:
        window = read_window(layer)
        heads = read_heads(layer, window_kind if window else kind)
        scale = (x.width / heads.count if len(model.layers) == LAYERS_OF_27B else heads.size) ** -0.5  # not stored
        attended = self_attention(heads, layer.norm("attn_norm", x), head_norms=True, scale=scale, window=window)
        x += layer.norm("post_attention_norm", attended)
        x += layer.norm("post_ffw_norm", dense(layer, layer.norm("ffn_norm", x), "gelu"))
    return capped_logits(model, x, embedding)


def read_window(layer: Scope) -> int | None:
    """The pattern is a flag for each layer, or the interval between the layers that see everything."""
    keys, pattern = layer.keys, "attention.sliding_window_pattern"
    slides = keys.flag(pattern) if keys.is_array(pattern) else (layer.index + 1) % keys.count(pattern, 6) != 0
    window = keys.count("attention.sliding_window", 0, lowest=0)
    return window if slides and window else None


def _mend_ollama_keys(keys: Keys, layers: int) -> None:
    """Ollama's files leave out what its own code knew, and its 1B has a cap on logits that the model lacks."""
    nested_bases = any(".rope.local." in name or ".rope.global." in name for name in keys.spelled.values())
    if EPSILON in keys and "mm.tokens_per_image" not in keys and not nested_bases:
        return
    keys.assume({EPSILON: 1e-6, "rope.freq_base": 1e6})
    if layers in (LAYERS_OF_4B, LAYERS_OF_12B, LAYERS_OF_27B) or keys.count("context_length") >= 131_072:
        keys.assume({"rope.scaling.factor": 8.0})
    if layers == LAYERS_OF_1B:
        keys.values.pop("final_logit_softcapping", None)
