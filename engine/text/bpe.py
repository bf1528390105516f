"""Builds the encoder of ordinary text. All three kinds of vocabulary are BPE, with their own words and merges."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from threading import Thread

import numpy as np
import tokenizers
from tokenizers.models import BPE

from pillion.engine.errors import ModelError
from pillion.engine.model import Metadata
from pillion.engine.model.header import quoted
from pillion.engine.text.splitters import SPLITTERS, Splitter
from pillion.engine.text.vocabulary import (
    BYTE_OF_SPELLING,
    CONTROL,
    KEY,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    Vocabulary,
)

Merges = list[tuple[str, str]]

# Stands for a byte that the vocabulary lacks. It keeps its neighbours from merging, and is then left out.
_MISSING = "\0missing\0"
_MAX_SPELLING = 1024

# The library needs up to 500 bytes for each byte that it is working on, so it gets a long text in parts.
_BATCH = 32
_EVERYTHING = re.compile(r".+", re.DOTALL)
_LINES = re.compile(r"\n+|[^\n]+")
# Every splitter starts a word where these letters or digits give way to another kind of ASCII character.
_WORD_END = r"[A-Za-z\u0430-\u044f\u4e00-\u9fa5](?=[\0-@])|[0-9](?=[\0-/:-~])"
_PAGES = re.compile(rf".{{4096}}.*?(?:{_WORD_END})|.+", re.DOTALL)


class _Build:
    """Compiles a tokenizer on a thread of its own. The library frees the GIL, so the model loads meanwhile."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, find_fault: Callable[[], str | None]) -> None:
        self._outcome: tokenizers.CompiledTokenizer | str
        self._thread = Thread(target=self._compile, args=(tokenizer, find_fault), name="pillion-tokenizer")
        self._thread.start()

    def wait(self) -> None:
        self._thread.join()

    def result(self) -> tokenizers.CompiledTokenizer:
        self.wait()
        if isinstance(self._outcome, str):
            raise ModelError(self._outcome)
        return self._outcome

    def _compile(self, tokenizer: tokenizers.Tokenizer, find_fault: Callable[[], str | None]) -> None:
        try:
            self._outcome = tokenizer.compile()
        except BaseException as error:  # a panic in the library is no Exception
            self._outcome = find_fault() or f"the model's vocabulary cannot be used ({quoted(str(error))})"


@dataclass(frozen=True)
class Encoder:
    """Turns text into tokens, and never into a special one."""

    bpe: _Build
    size: int  # of the vocabulary; higher ids stand for bytes that it lacks
    adds_bos: bool
    parts: re.Pattern[str]  # matches stretches that can be encoded each on its own
    space: str = " "  # how the vocabulary spells a space
    prefix: str = ""  # what goes before each text
    whole_parts: Mapping[str, list[int]] = field(default_factory=dict)  # parts that skip merging

    def encode(self, texts: list[str], with_prefix: bool = True) -> list[list[int]]:
        prefix = self.prefix if with_prefix else ""
        cut = [self.parts.findall((prefix + text).replace(" ", self.space)) for text in texts]
        encoded = dict(self.whole_parts)
        parts = list(set(chain.from_iterable(cut)).difference(encoded))
        bpe = self.bpe.result()
        for start in range(0, len(parts), _BATCH):
            batch = parts[start : start + _BATCH]
            for part, encoding in zip(batch, bpe.encode_batch(batch, add_special_tokens=False), strict=True):
                encoded[part] = [token for token in encoding.ids if token < self.size]
        return [list(chain.from_iterable(map(encoded.__getitem__, each))) for each in cut]


def build_encoder(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int]) -> Encoder:
    if max(map(len, vocabulary.spellings)) > _MAX_SPELLING:
        raise ModelError(f"the model's vocabulary has a token of more than {_MAX_SPELLING} characters")
    for key in (KEY + "normalizer.lowercase", KEY + "remove_extra_whitespaces"):
        if metadata.flag(key, False):
            raise ModelError(f"the tokenizer option {key} is not supported")
    if vocabulary.kind != "llama" and metadata.text(key := KEY + "metaspace.prepend_scheme", "never") != "never":
        raise ModelError(f"the tokenizer option {key} is not supported")

    size = len(vocabulary.spellings)
    if vocabulary.kind == "llama":
        merges = _merges_from_scores(metadata, vocabulary)
        parts = _EVERYTHING if any("\n" in left + right for left, right in merges) else _LINES
        prefix = " " if metadata.flag(KEY + "add_space_prefix", True) else ""
        adds_bos = metadata.flag(KEY + "add_bos_token", True)
        return Encoder(_start_building(ids, size, merges), size, adds_bos, parts, SPACE, prefix)
    if vocabulary.kind == "gemma4":
        built = _start_building(ids, size, _listed_merges(metadata, vocabulary))
        runs = {run: [ids[run]] for length in range(1, _MAX_SPELLING + 1) if (run := "\n" * length) in ids}
        # Early files say not to add BOS, and the model cannot do without it.
        return Encoder(built, size, adds_bos=True, parts=_LINES, space=SPACE, whole_parts=runs)
    splitter = _splitter(metadata, ids)
    built = _start_building(ids, size, _listed_merges(metadata, vocabulary), splitter)
    return Encoder(built, size, metadata.flag(KEY + "add_bos_token", splitter.adds_bos), _PAGES)


def _start_building(ids: dict[str, int], size: int, merges: Merges, splitter: Splitter | None = None) -> _Build:
    """It merges the bytes of a splitter's words, or else characters."""
    lacking = [_MISSING, *(() if splitter else (each for each in BYTE_OF_SPELLING if each not in ids))]
    model = BPE(
        ids | dict(zip(lacking, count(size))),
        merges,
        unk_token=_MISSING,
        byte_level=splitter is not None,
        byte_fallback=splitter is None,
        ignore_merges=splitter is not None and splitter.whole_words,
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = splitter.pre_tokenizer() if splitter else None
    return _Build(tokenizer, lambda: _merge_fault(merges, ids))


def _splitter(metadata: Metadata, ids: dict[str, int]) -> Splitter:
    # Early Llama 3 files predate the key. This id belongs to their vocabulary alone.
    if metadata.text(KEY + "pre", "default") == "default" and ids.get("<|eot_id|>") == 128_009:
        return SPLITTERS["llama-bpe"]
    name = metadata.text(KEY + "pre")
    if name not in SPLITTERS:
        known = ", ".join(sorted(SPLITTERS))
        raise ModelError(f"the pre-tokenizer {quoted(name)} is not supported; Pillion knows {known}")
    return SPLITTERS[name]


def _listed_merges(metadata: Metadata, vocabulary: Vocabulary) -> Merges:
    """Looking each one up would take as long as the library does to build the encoder, so that is left to it."""
    special = {vocabulary.spellings[token] for token in vocabulary.ids_of_type(UNKNOWN, CONTROL, USER_DEFINED)}
    listed = metadata.texts(KEY + "merges")
    return [merge.partition(" ")[::2] for merge in listed if merge.replace(" ", "", 1) not in special]


def _merge_fault(merges: Merges, ids: dict[str, int]) -> str | None:
    for left, right in merges:
        if not (left in ids and right in ids and left + right in ids):
            merge = quoted(f"{left} {right}".rstrip())
            return f"the model's merge {merge} does not join two of its tokens into a third"
    return None


def _merges_from_scores(metadata: Metadata, vocabulary: Vocabulary) -> Merges:
    """SentencePiece joins the neighbours that make the best token, so every way to cut a token in two is a merge.

    Among equal scores it takes the leftmost pair. In a run of one character that is the longest, so those go first.
    """
    scores = metadata.reals(KEY + "scores")
    if len(scores) != len(vocabulary.spellings):
        raise ModelError(f"the model's vocabulary has {len(vocabulary.spellings)} tokens but {len(scores)} scores")
    normal = vocabulary.ids_of_type(NORMAL)
    spellings = [vocabulary.spellings[token] for token in normal]
    known = set(spellings)
    order = np.lexsort((-np.fromiter(map(len, spellings), int), -scores[normal]))
    return [
        (left, right)
        for spelling in map(spellings.__getitem__, order.tolist())
        for cut in range(len(spelling) - 1, 0, -1)
        if (left := spelling[:cut]) in known and (right := spelling[cut:]) in known
    ]
