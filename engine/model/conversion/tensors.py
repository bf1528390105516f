"""Maps a checkpoint's tensors to GGUF's names, layouts and types."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pillion.engine.errors import ModelError
from pillion.engine.model.conversion.checkpoint import StoredTensor
from pillion.engine.model.conversion.config import Config
from pillion.engine.model.header import quoted
from pillion.engine.model.writer import PlannedTensor, row_pieces


@dataclass(frozen=True)
class _Rule:
    source: str
    target: str
    shape: tuple[int, ...]  # of the source
    required: bool = True
    full_precision: bool = False
    head_size: int = 0  # if set, the two halves of each head are interleaved, for rope on adjacent pairs
    half: int | None = None  # if set, only this half of each expert's rows is taken


def plan_tensors(config: Config, stored: Mapping[str, StoredTensor], wanted: str) -> list[PlannedTensor]:
    """The embedding comes first. Every stored tensor must be understood and have the shape that the config implies."""
    rules = list(_rules(config))
    known = {rule.source for rule in rules}
    for name in stored:
        if name not in known and not name.endswith(".rotary_emb.inv_freq"):  # the config implies those
            raise ModelError(f"the tensor {quoted(name)} is not part of a {config.architecture} model")
    planned = []
    for rule in rules:
        if rule.source in stored:
            planned.append(_plan(rule, stored[rule.source], wanted))
        elif rule.required:
            raise ModelError(f"the tensor {rule.source} is missing")
    if (divisors := config.rope_divisors) is not None:
        planned.append(PlannedTensor("rope_freqs.weight", divisors.shape, Type.F32, [divisors]))
    return planned


def _rules(c: Config) -> Iterator[_Rule]:
    yield _Rule("model.embed_tokens.weight", "token_embd.weight", (c.vocabulary, c.width))
    for layer in range(c.layers):
        yield from _layer_rules(c, f"model.layers.{layer}.", f"blk.{layer}.")
    yield _Rule("model.norm.weight", "output_norm.weight", (c.width,), full_precision=True)
    yield _Rule("lm_head.weight", "output.weight", (c.vocabulary, c.width), required=not c.tied_output)


def _layer_rules(c: Config, source: str, target: str) -> Iterator[_Rule]:
    def weight(old: str, new: str, *shape: int, **options: Any) -> _Rule:
        return _Rule(f"{source}{old}.weight", f"{target}{new}.weight", shape, **options)

    def linear(old: str, new: str, rows: int, columns: int, head_size: int = 0) -> Iterator[_Rule]:
        yield weight(old, new, rows, columns, head_size=head_size)
        names = f"{source}{old}.bias", f"{target}{new}.bias"
        yield _Rule(*names, (rows,), required=False, full_precision=True, head_size=head_size)

    queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
    yield weight("input_layernorm", "attn_norm", c.width, full_precision=True)
    yield from linear("self_attn.q_proj", "attn_q", queries, c.width, c.head_size)
    yield from linear("self_attn.k_proj", "attn_k", keys, c.width, c.head_size)
    yield from linear("self_attn.v_proj", "attn_v", keys, c.width)
    yield from linear("self_attn.o_proj", "attn_output", c.width, queries)
    yield weight("post_attention_layernorm", "ffn_norm", c.width, full_precision=True)
    if c.experts:
        yield weight("block_sparse_moe.router.layer", "ffn_gate_inp", c.experts, c.width, full_precision=True)
        for half, name in enumerate(("ffn_gate_exps", "ffn_up_exps")):
            yield weight("block_sparse_moe.input_linear", name, c.experts, 2 * c.feed_forward, c.width, half=half)
        yield weight("block_sparse_moe.output_linear", "ffn_down_exps", c.experts, c.width, c.feed_forward)
    else:
        yield from linear("mlp.gate_proj", "ffn_gate", c.feed_forward, c.width)
        yield from linear("mlp.up_proj", "ffn_up", c.feed_forward, c.width)
        yield from linear("mlp.down_proj", "ffn_down", c.width, c.feed_forward)


def _plan(rule: _Rule, tensor: StoredTensor, wanted: str) -> PlannedTensor:
    if tensor.shape != rule.shape:
        raise ModelError(f"the tensor {rule.source} has the shape {tensor.shape}, but the config implies {rule.shape}")
    kind = Type.F32 if rule.full_precision else Type[wanted] if wanted else tensor.type
    if rule.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = tensor.type
    shape = rule.shape if rule.half is None else (rule.shape[0], rule.shape[1] // 2, rule.shape[2])
    pieces = (_encode(rows, kind, rule.source) for rows in _pieces(rule, tensor))
    return PlannedTensor(rule.target, shape, kind, pieces)


def _pieces(rule: _Rule, tensor: StoredTensor) -> Iterator[NDArray[np.float32]]:
    columns = rule.shape[-1] if len(rule.shape) > 1 else 1
    rows = math.prod(rule.shape) // columns
    if rule.head_size:
        for start in range(0, rows, rule.head_size):
            halves = tensor.rows(start, rule.head_size, columns).reshape(2, -1, columns)
            yield np.stack(tuple(halves), axis=1).reshape(-1, columns)
        return
    run = rows if rule.half is None else rule.shape[1] // 2
    for start in range((rule.half or 0) * run, rows, 2 * run):
        for piece in row_pieces(run, columns):
            yield tensor.rows(start + piece.start, len(piece), columns)


def _encode(values: NDArray[np.float32], kind: Type, name: str) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return gguf.quantize(values, kind)
    except FloatingPointError:
        raise ModelError(f"the tensor {name} has values too large for {kind.name}") from None
