"""Text to token ids and back, from the vocabulary in the model's file."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

from pillion.engine.errors import RequestError
from pillion.engine.model import Metadata
from pillion.engine.text.bpe import build_encoder
from pillion.engine.text.spellings import SHIELD, Spellings, without_surrogates
from pillion.engine.text.vocabulary import CONTROL, KEY, UNKNOWN, USER_DEFINED, read_vocabulary

MAX_TEXT = 16 << 20
_REMEMBERED_CHARACTERS = 1 << 20


class Segment(NamedTuple):
    """One special token, or the ordinary text between two."""

    text: str
    tokens: Sequence[int]


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        metadata = Metadata(metadata)
        vocabulary, ids = read_vocabulary(metadata)
        self.vocabulary = vocabulary
        self.size = len(vocabulary.spellings)
        self.bos, self.eos, self.end_tokens = vocabulary.bos, vocabulary.eos, vocabulary.end_tokens
        self.controls = frozenset(vocabulary.ids_of_type(UNKNOWN, CONTROL))
        user_defined = vocabulary.ids_of_type(USER_DEFINED)
        self.specials = {vocabulary.spellings[token]: token for token in (*user_defined, *self.controls)}
        self._all_spellings = Spellings(self.specials)
        self._user_spellings = Spellings(vocabulary.spellings[token] for token in user_defined)
        self._encoder = build_encoder(metadata, vocabulary, ids)
        self._ending = [self.eos] if self.eos is not None and metadata.flag(KEY + "add_eos_token", False) else []
        self._remembered: dict[str, list[int]] = {}
        self._remembered_size = 0

    def wait_until_built(self) -> None:
        """The encoder is finished in the background. If its merges are wrong, this raises, as encoding would."""
        self._encoder.bpe.result()

    def close(self) -> None:
        """Leaves no thread behind, even if the encoder was never used."""
        self._encoder.bpe.wait()

    def encode(self, text: str, *, add_bos: bool = True, parse_special: bool = True) -> list[int]:
        """`add_bos` adds BOS if the model wants one and the text does not begin with it, and EOS if it wants that."""
        if len(text) > MAX_TEXT:
            raise RequestError(f"the text has {len(text):,} characters, and the limit is {MAX_TEXT:,}")
        segments = self.segments(without_surrogates(text), add_bos=add_bos, parse_special=parse_special)
        return [*chain.from_iterable(segment.tokens for segment in segments), *(self._ending if add_bos else ())]

    def segments(self, text: str, *, add_bos: bool = True, parse_special: bool = True) -> list[Segment]:
        """Encodes text that may hold shielded spellings. The segments' texts add up to `text`."""
        parts = (self._all_spellings if parse_special else self._user_spellings).split(text)
        ordinary = self._encode_ordinary(filter(None, parts[::2]))
        segments = [
            Segment(part, (self.specials[part],) if index % 2 else ordinary[part])
            for index, part in enumerate(parts)
            if part
        ]
        if add_bos and self._encoder.adds_bos and self.bos is not None:
            starts_with_bos = segments and self.bos in segments[0].tokens[:1]
            if not starts_with_bos:
                segments.insert(0, Segment("", (self.bos,)))
        return segments

    def encode_continuation(self, text: str, hidden: Container[int] = ()) -> list[int]:
        """Tokens whose pieces spell exactly `text`, with no BOS or leading space, and none of the `hidden` specials."""
        tokens: list[int] = []
        for part in filter(None, self._all_spellings.split(text)):
            if part in self.specials and self.specials[part] not in hidden:
                tokens.append(self.specials[part])
            else:
                tokens += self._encoder.encode([part], with_prefix=False)[0]
        return tokens

    def specials_in(self, text: str) -> list[int]:
        return [self.specials[spelling] for spelling in self._all_spellings.split(text)[1::2]]

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens are spelled out."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        return self.vocabulary.piece(self.checked(token))

    def checked(self, token: object, field: str = "tokens") -> int:
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < self.size:
            raise RequestError(f"{token!r:.40} is not a token id: they run from 0 to {self.size - 1}", field)
        return int(token)

    def _encode_ordinary(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Remembers recent texts, because each turn of a conversation brings all the earlier ones again."""
        remembered = self._remembered
        known = {text: remembered.get(text) for text in texts}
        unseen = [text for text, tokens in known.items() if tokens is None]
        fresh = dict(zip(unseen, self._encoder.encode([text.replace(SHIELD, "") for text in unseen]), strict=True))
        self._remembered_size += sum(map(len, unseen))
        if self._remembered_size > _REMEMBERED_CHARACTERS:
            self._remembered, self._remembered_size = {}, 0
        else:
            remembered.update(fresh)
        return {text: fresh[text] if tokens is None else tokens for text, tokens in known.items()}
