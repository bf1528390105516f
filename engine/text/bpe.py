"""Builds the encoder of ordinary text. All three kinds of vocabulary are BPE, with their own words and merges."""

from dataclasses import dataclass

import numpy as np
import tokenizers
from tokenizers import Regex, pre_tokenizers
from tokenizers.models import BPE

from pillion.engine.errors import ModelError
from pillion.engine.model import Metadata
from pillion.engine.model.header import quoted
from pillion.engine.text.splitters import SPLITTERS, Splitter
from pillion.engine.text.vocabulary import CONTROL, KEY, NORMAL, SPACE, UNKNOWN, USER_DEFINED, Vocabulary

Merges = list[tuple[str, str]]

# Stands for a byte that the vocabulary lacks. It keeps its neighbours from merging, and is then left out.
_MISSING = "\0missing\0"
_MAX_SPELLING = 1024


@dataclass(frozen=True)
class Encoder:
    """Turns text into tokens, and never into a special one."""

    bpe: tokenizers.Tokenizer
    missing: int
    space: str  # how the vocabulary spells a space
    prefix: str  # what goes before each stretch of text
    adds_bos: bool

    def encode(self, texts: list[str], with_prefix: bool = True) -> list[list[int]]:
        prefix = self.prefix if with_prefix else ""
        spelled = [(prefix + text).replace(" ", self.space) for text in texts]
        encodings = self.bpe.encode_batch_fast(spelled, add_special_tokens=False)
        return [[token for token in encoding.ids if token != self.missing] for encoding in encodings]


def build_encoder(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int]) -> Encoder:
    if max(map(len, vocabulary.spellings)) > _MAX_SPELLING:
        raise ModelError(f"the model's vocabulary has a token of more than {_MAX_SPELLING} characters")
    for key in ("normalizer.lowercase", "remove_extra_whitespaces"):
        if metadata.flag(KEY + key, False):
            raise ModelError(f"the tokenizer option {KEY + key} is not supported")
    missing = len(vocabulary.spellings)

    def bpe(merges: Merges, splits: list[pre_tokenizers.PreTokenizer], **options: bool) -> tokenizers.Tokenizer:
        built = tokenizers.Tokenizer(BPE(ids | {_MISSING: missing}, merges, unk_token=_MISSING, **options))
        built.pre_tokenizer = pre_tokenizers.Sequence(splits)
        return built

    if vocabulary.kind == "llama":
        prefix = " " if metadata.flag(KEY + "add_space_prefix", True) else ""
        built = bpe(_merges_from_scores(metadata, vocabulary), [], byte_fallback=True)
        return Encoder(built, missing, SPACE, prefix, metadata.flag(KEY + "add_bos_token", True))
    if vocabulary.kind == "gemma4":
        built = bpe(_listed_merges(metadata, vocabulary, ids), [_split(r"\n+")], byte_fallback=True)
        # Early files say not to add BOS, and the model cannot do without it.
        return Encoder(built, missing, SPACE, "", adds_bos=True)
    splitter = _splitter(metadata)
    splits = [*map(_split, splitter.patterns), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    built = bpe(_listed_merges(metadata, vocabulary, ids), splits, ignore_merges=splitter.whole_words)
    return Encoder(built, missing, " ", "", metadata.flag(KEY + "add_bos_token", splitter.adds_bos))


def _split(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def _splitter(metadata: Metadata) -> Splitter:
    name = metadata.text(KEY + "pre")
    if name not in SPLITTERS:
        known = ", ".join(sorted(SPLITTERS))
        raise ModelError(f"the pre-tokenizer {quoted(name)} is not supported; Pillion knows {known}")
    return SPLITTERS[name]


def _listed_merges(metadata: Metadata, vocabulary: Vocabulary, ids: dict[str, int]) -> Merges:
    special = {vocabulary.spellings[token] for token in vocabulary.ids_of_type(UNKNOWN, CONTROL, USER_DEFINED)}
    merges = []
    for merge in metadata.texts(KEY + "merges"):
        left, _, right = merge.partition(" ")
        whole = left + right
        if not (right and left in ids and right in ids and whole in ids):
            raise ModelError(f"the model's merge {quoted(merge)} does not join two of its tokens into a third")
        if whole not in special:
            merges.append((left, right))
    return merges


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
