"""Holds a reply to its grammar, with llguidance. Only requests that have a grammar import this module."""

import re
from collections.abc import Set
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pillion.engine.errors import GenerationError, RequestError
from pillion.engine.options import Constraint
from pillion.engine.text.constraint import FIELD
from pillion.engine.text.reply_grammar import reply_grammar
from pillion.engine.text.reply_parser import ReplyFormat
from pillion.engine.text.sandbox import Sandbox
from pillion.engine.text.tokenizer import Tokenizer

# Errors that quote the parser's state would put the reply's text into logs.
_LIMITS = LLParserLimits(verbose_errors=False)
_EXCERPT = re.compile(r"^ *\d* *\|.*|^ *\^+ *$|^at \d+\(\d+\): |<non-verbose/>", re.MULTILINE)


class _Vocabulary:
    """What llguidance asks of a tokenizer. To it, a marker is text like any other, so grammars just spell them."""

    def __init__(self, tokenizer: Tokenizer, markers: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden = (tokenizer.controls - markers) | tokenizer.end_tokens
        pieces = enumerate(map(tokenizer.vocabulary.piece, range(tokenizer.size)))
        self.tokens = [b"\xff" + piece if token in hidden else piece for token, piece in pieces]
        self.eos_token_id, self.bos_token_id = min(tokenizer.end_tokens), None
        self.special_token_ids = sorted(hidden)

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_continuation(text, self._hidden)


class Guides:
    """Makes guides for one model. Indexing its vocabulary takes a moment, so this is built once, when needed."""

    def __init__(self, tokenizer: Tokenizer, markers: Set[int], sandbox: Sandbox) -> None:
        if not tokenizer.end_tokens:
            raise RequestError("tools and constraints need a model that has an end-of-generation token")
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer, markers))
        self._vocabulary = LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))
        self._tokenizer, self._sandbox = tokenizer, sandbox

    def start(self, grammar: str, reply: ReplyFormat, constraint: Constraint | None) -> Guide:
        has_schemas = reply.must_call or any(tool.strict for tool in reply.tools.values())
        compiled = self._compile(grammar, try_first=has_schemas or constraint is not None)
        if not isinstance(compiled, str):
            return Guide(compiled, self._tokenizer)
        # Compile the parts one by one to find the field at fault.
        parts = [(FIELD, ReplyFormat(), constraint)]
        parts += [(tool.field, replace(reply, tools={name: tool}), None) for name, tool in reply.tools.items()]
        for field, part_reply, part_constraint in parts:
            part = reply_grammar(part_reply, part_constraint)
            if part and isinstance(reason := self._compile(part, try_first=True), str):
                raise RequestError(f"{field} cannot be enforced: {reason}", field)
        raise RequestError(f"the tools cannot be enforced together: {compiled}", "tools")

    def _compile(self, grammar: str, try_first: bool) -> LLMatcher | str:
        """A matcher, or the reason that there is none."""
        if try_first and not self._sandbox.survives(grammar):
            return "it is too large, or its parts refer to one another too deeply"
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # fails if the grammar allows no text at all
        return _reason(matcher) if matcher.is_error() else matcher


class Guide:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: Tokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer

    @property
    def finished(self) -> bool:
        """Nothing can follow."""
        return self._matcher.is_stopped()

    def allows(self, token: int) -> bool:
        if token in self._tokenizer.end_tokens:
            return self._matcher.is_accepting()
        return bool(self._tokenizer.piece(token)) and self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._tokenizer.size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"the reply's grammar failed: {_reason(self._matcher)}")


def _reason(matcher: LLMatcher) -> str:
    """llguidance follows its message with an excerpt of the grammar, which is ours and not the user's."""
    message = " ".join(_EXCERPT.sub("", matcher.get_error()).split())
    return message.replace("NoExtensionBias", "no text fits it")[:300]
