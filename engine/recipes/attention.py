"""The attention block, and its parts for the families that vary it."""

from dataclasses import dataclass

from pillion.engine.graph import Attention, KeyValues, Node, Rotary, Rotation
from pillion.engine.recipes.keys import Keys
from pillion.engine.recipes.rotation import read_rotation, read_window_rotation
from pillion.engine.recipes.scope import Scope

HEAD_STEP = 16
LARGEST_HEAD = 512
MOST_HEADS = 1024


def checked_head_size(keys: Keys, key: str, default: int | None = None) -> int:
    size = keys.count(key, default, lowest=0)
    if size % HEAD_STEP or not 0 < size <= LARGEST_HEAD:
        raise keys.invalid(key, size, f"a head size that is a multiple of {HEAD_STEP}, up to {LARGEST_HEAD}")
    return size


@dataclass(frozen=True)
class HeadKind:
    """What the heads of many layers have in common."""

    size: int
    rotation: Rotation | None


def read_head_kind(model: Scope, *, adjacent: bool = False) -> HeadKind:
    even_share = model.keys.count("embedding_length") // _query_heads(model.layers[0].keys)
    size = _key_and_value_size(model.keys, "", even_share)
    return HeadKind(size, read_rotation(model, size, adjacent=adjacent))


def read_window_head_kind(model: Scope, usual: HeadKind) -> HeadKind:
    size = _key_and_value_size(model.keys, "_swa", usual.size)
    return HeadKind(size, read_window_rotation(model, size))


def _key_and_value_size(keys: Keys, suffix: str, default: int) -> int:
    size = checked_head_size(keys, f"attention.key_length{suffix}", default)
    value_size = keys.count(f"attention.value_length{suffix}", size)
    if value_size != size:
        raise keys.invalid(f"attention.value_length{suffix}", value_size, f"{size}, the size of a key")
    return size


def _query_heads(keys: Keys) -> int:
    return keys.count("attention.head_count", highest=MOST_HEADS)


@dataclass(frozen=True)
class Heads:
    """One layer's heads: `stored` keys and values serve `count` queries."""

    layer: Scope
    count: int
    stored: int
    size: int
    rotation: Rotation | None

    def queries(self, x: Node) -> Node:
        return self.layer.linear("attn_q", x, self.count * self.size)

    def keys(self, x: Node) -> Node:
        return self.layer.linear("attn_k", x, self.stored * self.size)

    def values(self, x: Node) -> Node:
        return self.layer.linear("attn_v", x, self.stored * self.size)

    def normed(self, name: str, x: Node) -> Node:
        return self.layer.norm(name, x, self.size)

    def rotated(self, x: Node) -> Node:
        return Rotary(x, self.size, self.rotation) if self.rotation else x

    def store(self, keys: Node, values: Node, window: int | None = None) -> KeyValues:
        return KeyValues(self.rotated(keys), values, self.stored, window)

    def attend(self, queries: Node, cache: KeyValues, scale: float | None = None) -> Node:
        if cache.heads != self.stored:
            raise self.layer.keys.invalid(
                "attention.head_count_kv", self.stored, f"{cache.heads}, as in the shared cache"
            )
        return Attention(self.rotated(queries), cache, scale or self.size**-0.5)


def read_heads(layer: Scope, kind: HeadKind, *, query_parts: int = 1) -> Heads:
    """`query_parts` is how many runs of a head's size the query projection yields for each head."""
    size, count = kind.size, _query_heads(layer.keys)
    stored = layer.keys.count("attention.head_count_kv", count)
    if count % stored:
        raise layer.keys.invalid("attention.head_count_kv", stored, f"a divisor of the {count} query heads")
    rows = {"attn_q": query_parts * count * size, "attn_k": stored * size, "attn_v": stored * size}
    layer.weights.unfuse("attn_qkv", rows)
    return Heads(layer, count, stored, size, kind.rotation)


def self_attention(
    heads: Heads, x: Node, *, head_norms: bool = False, scale: float | None = None, window: int | None = None
) -> Node:
    queries, keys = heads.queries(x), heads.keys(x)
    if head_norms:
        queries, keys = heads.normed("attn_q_norm", queries), heads.normed("attn_k_norm", keys)
    cache = heads.store(keys, heads.values(x), window)
    return heads.layer.linear("attn_output", heads.attend(queries, cache, scale), x.width)
