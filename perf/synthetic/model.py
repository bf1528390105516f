"""Puts a family's weights and a vocabulary into a file."""

from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from perf.synthetic.families import FAMILIES
from perf.synthetic.shapes import Mix, Shape
from perf.synthetic.weights import Weights
from pillion.engine.model.writer import write_gguf

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
CHAT_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"""


def write_model(path: Path, shape: Shape, matrix_type: str | None = None, seed: int = 0) -> None:
    """With a `matrix_type`, every matrix but the routers has that type."""
    if matrix_type:
        shape = replace(shape, mix=Mix.only(matrix_type))
    weights = Weights(shape, seed)
    weights.keys(
        {
            "block_count": shape.layers,
            "context_length": shape.context,
            "embedding_length": shape.width,
            "feed_forward_length": shape.feed_forward,
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": shape.head_size,
            "attention.value_length": shape.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.dimension_count": shape.head_size,
            "rope.freq_base": 1e6,
        }
    )
    FAMILIES[shape.architecture](weights)
    values = {"general.name": f"random-weight {shape.architecture}", **weights.values, **vocabulary(shape.vocabulary)}
    write_gguf(path, shape.architecture, values, weights.tensors)


def vocabulary(size: int) -> dict[str, Any]:
    """A byte's token is its value, so text costs one token a byte. The control tokens follow, from 256.

    The rest are words that a model can write but that no text is tokenised to.
    """
    alphabet = bytes_to_unicode()
    merged = (alphabet[0xFE], alphabet[0xFF])  # a vocabulary needs a merge, and UTF-8 never has these bytes
    tokens = [*(alphabet[byte] for byte in range(256)), *CONTROL_TOKENS, "".join(merged)]
    words = (alphabet[ord(" ")] + "".join(reversed(letters)) for letters in product(ascii_lowercase, repeat=4))
    tokens += islice(words, size - len(tokens))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [TokenType.CONTROL if t in CONTROL_TOKENS else TokenType.NORMAL for t in tokens],
        "tokenizer.ggml.merges": [" ".join(merged)],
        "tokenizer.ggml.bos_token_id": tokens.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }
