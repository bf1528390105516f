"""A model file's tokens: how each is spelled, what it stands for, and which ones end a reply."""

from dataclasses import dataclass

import numpy as np

from pillion.engine.errors import ModelError
from pillion.engine.model import Metadata
from pillion.engine.model.header import quoted

KEY = "tokenizer.ggml."
SPACE = "▁"
KINDS = ("gpt2", "llama", "gemma4")

# GGUF's token types.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Files name one or two end tokens, and models use several more.
_END_SPELLINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<EOT>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)


def _alphabet() -> dict[int, int]:
    """GPT-2 spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = (byte for byte in range(256) if byte not in printable)
    return {byte: byte for byte in printable} | dict(enumerate(others, 0x100))


_BYTE_OF_CHARACTER = _alphabet()
BYTE_OF_SPELLING = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


@dataclass(frozen=True)
class Vocabulary:
    kind: str
    spellings: list[str]
    types: bytes
    bos: int | None
    eos: int | None
    end_tokens: frozenset[int]
    suppressed: tuple[int, ...]

    def ids_of_type(self, *types: int) -> list[int]:
        return [int(token) for token in np.flatnonzero(np.isin(np.frombuffer(self.types, np.uint8), types))]

    def piece(self, token: int) -> bytes:
        spelling, token_type = self.spellings[token], self.types[token]
        if token_type == UNUSED:
            return b""
        if token_type == BYTE and spelling in BYTE_OF_SPELLING:
            return BYTE_OF_SPELLING[spelling]
        if token_type != NORMAL:
            return spelling.encode()
        if self.kind != "gpt2":
            return spelling.replace(SPACE, " ").encode()
        return spelling.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")


def read_vocabulary(metadata: Metadata) -> tuple[Vocabulary, dict[str, int]]:
    """The vocabulary, and the id of each spelling, which is too large to keep once the encoder is built."""
    # Ollama's Gemma 4 files call their tokenizer "llama".
    kind = "gemma4" if metadata.text(KEY + "pre", "") == "gemma4" else metadata.text(KEY + "model")
    if kind not in KINDS:
        raise ModelError(f"the tokenizer {quoted(kind)} is not supported; Pillion knows {', '.join(KINDS)}")
    spellings = metadata.texts(KEY + "tokens")
    if not spellings:
        raise ModelError("the model's vocabulary is empty")
    ids = dict(zip(spellings, range(len(spellings)), strict=True))
    types = _read_types(metadata, len(spellings))

    def named(name: str, default: int | None = None) -> int | None:
        key = f"{KEY}{name}_token_id"
        return metadata.integer(key, maximum=len(spellings) - 1) if key in metadata else default

    bos = named("bos", ids.get("<s>") if kind == "llama" else None)
    eos = named("eos", ids.get("</s>") if kind == "llama" else None)
    # Gemma, which ends with <eos>, has </s> as an HTML tag.
    end_spellings = _END_SPELLINGS if "<eos>" in ids else (*_END_SPELLINGS, "</s>")
    spelled_ends = {ids[spelling] for spelling in end_spellings if spelling in ids}
    for token in spelled_ends:
        if types[token] != USER_DEFINED:
            types[token] = CONTROL
    named_ends = {token for token in (eos, *map(named, _END_KEYS)) if token is not None}

    def listed(name: str) -> tuple[int, ...]:
        tokens = metadata.integers(KEY + name).tolist() if KEY + name in metadata else []
        return tuple(token for token in tokens if 0 <= token < len(spellings))

    end_tokens = frozenset((*spelled_ends, *named_ends, *listed("eos_token_ids")))
    return Vocabulary(kind, spellings, bytes(types), bos, eos, end_tokens, listed("suppress_tokens")), ids


def _read_types(metadata: Metadata, size: int) -> bytearray:
    if KEY + "token_type" not in metadata:
        return bytearray([NORMAL]) * size
    types = metadata.integers(KEY + "token_type")
    if len(types) != size:
        raise ModelError(f"the model's vocabulary has {size} tokens but {len(types)} token types")
    if types.min() < 0 or types.max() > BYTE:
        raise ModelError("the model's vocabulary has a token of an unknown type")
    return bytearray(np.where(types == 0, UNUSED, types).astype(np.uint8))
