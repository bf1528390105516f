"""One reply in the making: samples each token, and says what it adds and whether it is the last."""

import codecs
from collections import deque
from collections.abc import Set
from typing import TYPE_CHECKING

import numpy as np

from pillion.engine.events import Delta, FinishReason, Logprob
from pillion.engine.options import Options
from pillion.engine.sampling import Logits, Sampler, log_total, require_finite, top_indices
from pillion.engine.text.prompt import Prompt
from pillion.engine.text.reply_parser import ReplyParser, StopStrings
from pillion.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pillion.engine.text.guide import Guide

_NEVER = -1e20


class Generation:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Prompt, options: Options, shown: Set[int], guide: Guide | None
    ) -> None:
        """`options` have been checked. `shown` are the control tokens that the parser gets to see."""
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = "length" if options.max_tokens == 0 else None
        self._tokenizer, self._options, self._guide = tokenizer, options, guide
        self._shown = shown
        self._reply = reply = prompt.reply
        banned = [*tokenizer.vocabulary.suppressed, *(tokenizer.end_tokens if options.ignore_eos else ())]
        if reply.calls and not reply.tools:  # the prompt lists tools, but tool_choice is "none"
            banned += [tokenizer.specials[opener] for opener in reply.calls.openers]
        self._sampler = Sampler(options, prompt.tokens, banned)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = ReplyParser(reply, constrained=options.constraint is not None)
        self._stops = StopStrings((*options.stop, *reply.stop))
        self._thinking_left = reply.thinking_budget
        self._forced: deque[int] = deque()

    @property
    def stop_string(self) -> str | None:
        return self._stops.found if self.finish_reason == "stop_string" else None

    def step(self, logits: Logits, peaks: Logits | None = None) -> Delta:
        """Takes the logits that follow the last token. The delta that sets `finish_reason` holds all that is left."""
        logits = self._one_for_each_token(logits)
        token = self._next_token(logits, peaks)
        self.tokens.append(token)
        self._sampler.accept(token)
        ends = token in self._tokenizer.end_tokens
        hidden = ends or (token in self._tokenizer.controls and token not in self._shown)
        if self._guide and not ends:
            self._guide.accept(token)
            ends = self._guide.finished
        reason: FinishReason | None = None
        if ends:
            reason = "end"
        elif len(self.tokens) == self._options.max_tokens:
            reason = "length"
        logprob = None if self._options.logprobs is None else self.score(logits, token)
        return self._delta(token, b"" if hidden else self._tokenizer.vocabulary.piece(token), reason, logprob)

    def finish(self, reason: FinishReason) -> Delta:
        """Ends the reply from outside, and releases the text that was held back."""
        return Delta(None) if self.finish_reason else self._delta(None, b"", reason)

    def score(self, logits: Logits, token: int) -> Logprob:
        """The model's own log-probability of `token`, before any sampling option, and of its likeliest rivals."""
        logits = self._one_for_each_token(logits)
        require_finite(logits)
        total = log_total(logits)

        def scored(token: int, alternatives: tuple[Logprob, ...] = ()) -> Logprob:
            return Logprob(token, self._tokenizer.piece(token), float(logits[token]) - total, alternatives)

        rivals = top_indices(logits, self._options.logprobs).tolist() if self._options.logprobs else []
        return scored(token, tuple(map(scored, rivals)))

    def _one_for_each_token(self, logits: Logits) -> Logits:
        """An output matrix may be padded, or lack rows for image tokens at the vocabulary's end."""
        lacking = self._tokenizer.size - logits.size
        return np.pad(logits, (0, lacking), constant_values=_NEVER) if lacking > 0 else logits[: self._tokenizer.size]

    def _next_token(self, logits: Logits, peaks: Logits | None) -> int:
        self._spend_thinking_budget()
        if self._forced:
            return self._forced.popleft()
        # Most tokens fit the grammar unasked, and checking one is far cheaper than listing all that would.
        token = self._sampler.sample(logits, peaks=peaks)
        if self._guide and not self._guide.allows(token):
            token = self._sampler.sample(logits, self._guide.allowed())
        return token

    def _spend_thinking_budget(self) -> None:
        if self._thinking_left is None or not (self._parser.in_reasoning and self._reply.reasoning):
            return
        inside_character = self._decoder.getstate()[0]
        if self._thinking_left <= 0 and not inside_character:
            self._forced.extend(self._tokenizer.encode_continuation(self._reply.reasoning.ending))
            self._thinking_left = None
        else:
            self._thinking_left -= 1

    def _delta(
        self, token: int | None, piece: bytes, reason: FinishReason | None, logprob: Logprob | None = None
    ) -> Delta:
        last = reason is not None
        text, reasoning, calls = self._parser.feed(self._decoder.decode(piece, last), last)
        text = self._stops.feed(text, last)
        if self._stops.found is not None and reason != "cancelled":
            reason = "end" if self._stops.found in self._reply.stop else "stop_string"
        self.finish_reason = "tool_calls" if reason == "end" and self._parser.call_count else reason
        return Delta(token, text, reasoning, calls, logprob)
