"""Small vocabularies made from a text, in which every pair of neighbours merges unless a splitter parts them."""

from itertools import pairwise

import numpy as np
from gguf.vocab import bytes_to_unicode

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
BYTE_LETTERS = bytes_to_unicode()


def spelled_by_byte(text):
    return "".join(BYTE_LETTERS[byte] for byte in text.encode())


def vocabulary(kind, text="", pre="qwen2", controls=("<s>", "</s>"), user_defined=(), words=(), **keys):
    """GGUF metadata. BOS and EOS are the first two `controls`. No merge leads to any of the `words`."""
    if kind == "gpt2":
        text, *words = map(spelled_by_byte, (text, *words))
        alphabet, fallback = list(BYTE_LETTERS.values()), []
    else:
        text = text.replace(" ", "▁")
        alphabet = sorted(character for character in {*text, "▁"} if character <= "▁")
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    pairs = [pair for pair in dict.fromkeys(pairwise(text)) if {*pair} <= {*alphabet}]
    normal = list(dict.fromkeys([*alphabet, *map("".join, pairs), *words]))
    groups = {CONTROL: controls, USER_DEFINED: user_defined, BYTE: fallback, NORMAL: normal}
    tokens = [token for group in groups.values() for token in group]
    values = {
        "model": kind,
        "tokens": tokens,
        "token_type": np.repeat(list(groups), [len(group) for group in groups.values()]).astype(np.int32),
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    if kind == "llama":
        values["scores"] = -np.arange(len(tokens), dtype=np.float32)
    else:
        values |= {"pre": pre, "merges": [" ".join(pair) for pair in pairs]}
    return {f"tokenizer.ggml.{key}": value for key, value in (values | keys).items()}
