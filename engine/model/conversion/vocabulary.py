"""A checkpoint's tokenizer and chat template, spelled as GGUF keys."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from pillion.engine.errors import ModelError
from pillion.engine.model.conversion.checkpoint import read_json, read_text
from pillion.engine.model.conversion.config import Config
from pillion.engine.model.header import quoted
from pillion.engine.model.listing import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from pillion.engine.text.splitters import SPLITTERS

Json = dict[str, Any]

_CONTROL_SPELLING = re.compile(r"<[|\uff5c].*[|\uff5c]>")  # some checkpoints forget to mark these as special
_BYTE_SPELLING = re.compile(r"<0x[0-9A-F]{2}>")
# Every two splitters that differ cut this text differently.
_PROBE = "We'LL  see: it's camelCase HTTPServer,\tcafe\u0301 \u4e2d\u6587x 7  1234567 a1 $x.y ...\n/ \r\n\n  (z)  "


def read_vocabulary(folder: Path, config: Config) -> Json:
    text = read_text(folder / TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{TOKENIZER} cannot be read ({quoted(str(error))})") from None
    description = json.loads(tokenizer.to_str())  # checked, and with every default filled in
    if description["model"]["type"] != "BPE":
        raise ModelError(f"its tokenizer is {description['model']['type']}, and only BPE is supported")
    settings = read_json(folder / TOKENIZER_CONFIG)
    tokens, types = _tokens(tokenizer, description, config.vocabulary)
    falls_back = description["model"]["byte_fallback"]
    keys = {
        "tokens": tokens,
        "token_type": types,
        **(_sentencepiece(description, tokens) if falls_back else _byte_level(tokenizer, description)),
        **_special_tokens(tokenizer, settings, config, read_json(folder / GENERATION_CONFIG)),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(folder, settings)


def _tokens(tokenizer: Tokenizer, description: Json, size: int) -> tuple[list[str], list[int]]:
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    model, added = description["model"], tokenizer.get_added_tokens_decoder()
    for token, index in tokenizer.get_vocab().items():
        if index >= size:
            raise ModelError(f"its tokenizer has the token {index}, but the model has only {size}")
        if token == model["unk_token"] and model["byte_fallback"]:
            kind = TokenType.UNKNOWN
        elif index in added:
            kind = (
                TokenType.CONTROL
                if added[index].special or _CONTROL_SPELLING.fullmatch(token)
                else TokenType.USER_DEFINED
            )
        else:
            kind = TokenType.BYTE if model["byte_fallback"] and _BYTE_SPELLING.fullmatch(token) else TokenType.NORMAL
        # GGUF matches added tokens against plain text, where SentencePiece's mark is still a space.
        tokens[index] = token.replace("\u2581", " ") if kind == TokenType.USER_DEFINED else token
        types[index] = kind
    return tokens, list(types)


def _steps(description: Json, stage: str) -> list[Json]:
    step = description[stage]
    if step and step["type"] == "Sequence":
        return list(step[stage.replace("_", "") + "s"])
    return [step] if step else []


def _sentencepiece(description: Json, tokens: list[str]) -> Json:
    """GGUF's SentencePiece merges by the score of the result, so an earlier merge must score higher."""
    steps = _steps(description, "normalizer") + _steps(description, "pre_tokenizer")
    if unknown := {step["type"] for step in steps} - {"Prepend", "Replace", "Metaspace"}:
        raise ModelError(f"its tokenizer has the step {min(unknown)}, which is not supported")
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps),
    }


def _byte_level(tokenizer: Tokenizer, description: Json) -> Json:
    merges = [" ".join(pair) for pair in description["model"]["merges"]]
    name = _splitter_name(tokenizer, whole_words=description["model"]["ignore_merges"])
    if not name or not merges or any(step["type"] != "NFC" for step in _steps(description, "normalizer")):
        raise ModelError("its tokenizer splits text in a way that is not supported; use a GGUF file of this model")
    # Granite 3's vocabulary was learnt from isolated digits, though its tokenizer.json omits that step.
    if name == "gpt-2" and not re.search("[0-9]", "".join(merges)):
        name = "refact"
    return {"model": "gpt2", "pre": name, "merges": merges, "clean_spaces": False}


def _splitter_name(tokenizer: Tokenizer, whole_words: bool) -> str | None:
    """Checkpoints spell the same splitting in many ways, so it is recognised by what it does."""
    words = tokenizer.pre_tokenizer and tokenizer.pre_tokenizer.pre_tokenize_str(_PROBE)
    for name in ("smollm", *SPLITTERS):  # of the names for SmolLM's splitting, llama.cpp gives it this one
        splitter = SPLITTERS[name]
        if splitter.whole_words == whole_words and splitter.pre_tokenizer().pre_tokenize_str(_PROBE) == words:
            return name
    return None


def _special_tokens(tokenizer: Tokenizer, settings: Json, config: Config, generation: Json) -> Json:
    def listed(values: Any) -> list[int]:
        values = values if isinstance(values, list) else [values]
        return [value for value in values if type(value) is int and 0 <= value < config.vocabulary]

    def candidates(role: str) -> list[int]:
        entry = settings.get(f"{role}_token")
        spelling = entry.get("content") if isinstance(entry, dict) else entry
        named = tokenizer.token_to_id(spelling) if isinstance(spelling, str) else None
        found = (
            listed(named) + listed(config.values.get(f"{role}_token_id")) + listed(generation.get(f"{role}_token_id"))
        )
        return list(dict.fromkeys(found))

    keys: Json = {}
    roles = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    for role, names in roles.items():
        keys |= {f"{name}_token_id": token for name, token in zip(names, candidates(role), strict=False)}
    added = "bos_token_id" in keys and tokenizer.encode("").ids[:1] == [keys["bos_token_id"]]
    return keys | {"add_bos_token": added or settings.get("add_bos_token") is True}


def _chat_templates(folder: Path, settings: Json) -> Json:
    path = folder / CHAT_TEMPLATE
    found = read_text(path) if path.exists() else settings.get("chat_template", [])
    templates = {}
    for entry in found if isinstance(found, list) else [{"name": "default", "template": found}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = template
            case _:
                raise ModelError(f"the chat_template in {TOKENIZER_CONFIG} should be text")
    return templates
