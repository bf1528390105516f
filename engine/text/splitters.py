"""Pre-tokenizers: how byte-level BPE cuts text into words before it merges, by the file's `pre` key."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # each cuts what the one before left
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern)) for pattern in self.patterns])


# This is \s+(?!\S), in strides: the library has room to go back over only a million repetitions.
_SPACES_BUT_THE_LAST = r"(?:\s{64})*\s{1,64}(?!\S)"
_SPACES = rf"\s*[\r\n]+|{_SPACES_BUT_THE_LAST}|\s+"
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _SPACES_BUT_THE_LAST


def _words(letters: str = r"\p{L}", digits: str = r"\p{N}") -> str:
    contraction = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((contraction, word, digits, symbols, _SPACES))


def _cased_words() -> str:
    # Only ASCII letters have a case here, as in llama.cpp, whose ids are the reference.
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return "|".join((f"{lead}{upper}*{lower}+", f"{lead}{upper}+{lower}*", r"\p{N}", symbols, _SPACES))


_THREE_DIGITS = _words(digits=r"\p{N}{1,3}")
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"

_FAMILIES = {
    ("gpt-2", "mpt", "olmo"): Splitter((_GPT2,)),
    ("refact", "smollm", "starcoder"): Splitter((r"\p{N}", _GPT2)),
    ("qwen2", "deepseek-r1-qwen", "megrez"): Splitter((_words(),)),
    ("qwen35",): Splitter((_words(letters=r"\p{L}\p{M}"),)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3"): Splitter((_THREE_DIGITS,), whole_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): Splitter((_THREE_DIGITS,)),
    ("tekken", "pixtral"): Splitter((_cased_words(),), whole_words=True, adds_bos=True),
    ("deepseek-coder",): Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}
SPLITTERS = {name: splitter for names, splitter in _FAMILIES.items() for name in names}
