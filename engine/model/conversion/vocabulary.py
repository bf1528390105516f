"""A checkpoint's tokenizer and chat template, spelled as GGUF keys."""

import json
import re
from copy import deepcopy
from itertools import combinations
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import CompiledTokenizer, Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import PreTokenizer

from pillion.engine.errors import ModelError
from pillion.engine.model.conversion.checkpoint import read_json, read_text
from pillion.engine.model.conversion.config import Config
from pillion.engine.model.header import quoted
from pillion.engine.model.listing import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from pillion.engine.text.splitters import SPLITTERS
from pillion.engine.text.vocabulary import BYTE_OF_SPELLING, SPACE

Json = dict[str, Any]

_CONTROL_SPELLING = re.compile(r"<[|\uff5c].*[|\uff5c]>")  # some checkpoints forget to mark these as special
# Every two splitters that differ cut this text differently.
_PROBE = "We'LL  see: it's camelCase HTTPServer,\tcafe\u0301 \u4e2d\u6587x 7  1234567 a1 $x.y ...\n/ \r\n\n  (z)  "


def read_vocabulary(folder: Path, config: Config) -> Json:
    text = read_text(folder / TOKENIZER)
    try:
        parts = Tokenizer.from_str(text)
        tokenizer = parts.compile()
    except ValueError as error:
        raise ModelError(f"{TOKENIZER} cannot be read ({quoted(str(error))})") from None
    description = json.loads(parts.to_str())  # checked, and in the newest layout
    if description["model"]["type"] != "BPE":
        raise ModelError(f"its tokenizer is {description['model']['type']}, and only BPE is supported")
    settings = read_json(folder / TOKENIZER_CONFIG)
    tokens, types = _tokens(tokenizer, description, config.vocabulary)
    falls_back = description["model"].get("byte_fallback")
    keys = {
        "tokens": tokens,
        "token_type": types,
        **(_sentencepiece(description, tokens) if falls_back else _byte_level(description)),
        **_special_tokens(tokenizer, settings, config, read_json(folder / GENERATION_CONFIG)),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(folder, settings)


def _tokens(tokenizer: CompiledTokenizer, description: Json, size: int) -> tuple[list[str], list[int]]:
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    model, added = description["model"], tokenizer.added_tokens
    falls_back = model.get("byte_fallback")
    for token, index in tokenizer.get_vocab().items():
        if index >= size:
            raise ModelError(f"its tokenizer has the token {index}, but the model has only {size}")
        if token == model.get("unk_token") and falls_back:
            kind = TokenType.UNKNOWN
        elif index in added:
            kind = (
                TokenType.CONTROL
                if added[index].special or _CONTROL_SPELLING.fullmatch(token)
                else TokenType.USER_DEFINED
            )
        else:
            kind = TokenType.BYTE if falls_back and token in BYTE_OF_SPELLING else TokenType.NORMAL
        # GGUF matches added tokens against plain text, where SentencePiece's mark is still a space.
        tokens[index] = token.replace(SPACE, " ") if kind == TokenType.USER_DEFINED else token
        types[index] = kind
    return tokens, list(types)


def _steps(description: Json, stage: str) -> list[Json]:
    step = description[stage]
    if step and step["type"] == "Sequence":
        return list(step[stage.replace("_", "") + "s"])
    return [step] if step else []


def _sentencepiece(description: Json, tokens: list[str]) -> Json:
    """GGUF's SentencePiece merges by the score of the result, so an earlier merge must score higher."""
    steps = _steps(description, "normalizer") + _steps(description, "piece_normalizer")
    # Cutting before each mark changes nothing that SentencePiece has learnt to merge.
    steps += [step for step in _steps(description, "pre_tokenizer") if step.get("pattern") != {"String": SPACE}]
    if unknown := {step["type"] for step in steps} - {"Prepend", "Replace", "Metaspace"}:
        raise ModelError(f"its tokenizer has the step {min(unknown)}, which is not supported")
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": any(step.get("prepend", "never") != "never" for step in steps),
    }


def _byte_level(description: Json) -> Json:
    model = description["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    name = _splitter_name(_exact_pre_tokenizer(description), whole_words=model.get("ignore_merges", False))
    steps = _steps(description, "normalizer") + _steps(description, "piece_normalizer")
    if not (name and merges and model.get("byte_level")) or any(step["type"] != "NFC" for step in steps):
        raise ModelError("its tokenizer splits text in a way that is not supported; use a GGUF file of this model")
    # Granite 3's vocabulary was learnt from isolated digits, though its tokenizer.json omits that step.
    if name == "gpt-2" and not re.search("[0-9]", "".join(merges)):
        name = "refact"
    return {"model": "gpt2", "pre": name, "merges": merges, "clean_spaces": False}


def _exact_pre_tokenizer(description: Json) -> PreTokenizer | None:
    """Unless a pattern is in a group, tokenizers 1.0.1 swaps it for a built-in one that it merely resembles."""
    exact = json.loads(Tokenizer(WordLevel()).to_str()) | {"pre_tokenizer": deepcopy(description["pre_tokenizer"])}
    for step in _steps(exact, "pre_tokenizer"):
        if regex := step.get("pattern", {}).get("Regex"):
            regex["pattern"] = f"(?:{regex['pattern']})"
    return Tokenizer.from_str(json.dumps(exact)).pre_tokenizer


def _splitter_name(pre_tokenizer: PreTokenizer | None, whole_words: bool) -> str | None:
    """Checkpoints spell the same splitting in many ways, so it is recognised by what it does."""
    words = _probe_words(pre_tokenizer)
    for name in ("smollm", *SPLITTERS):  # of the names for SmolLM's splitting, llama.cpp gives it this one
        splitter = SPLITTERS[name]
        if splitter.whole_words == whole_words and _probe_words(splitter.pre_tokenizer()) == words:
            return name
    return None


def _probe_words(pre_tokenizer: PreTokenizer | None) -> list[int]:
    """The library runs no pre-tokenizer alone, so it gets a model in which each stretch of the probe is a word."""
    stretches = dict.fromkeys(_PROBE[start:stop] for start, stop in combinations(range(len(_PROBE) + 1), 2))
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(stretches)}, unk_token=_PROBE))
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer.compile().encode(_PROBE).ids


def _special_tokens(tokenizer: CompiledTokenizer, settings: Json, config: Config, generation: Json) -> Json:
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
