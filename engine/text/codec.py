"""The way in and out of one model: requests become prompts, and logits become replies."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pillion.engine.errors import RequestError
from pillion.engine.model import Metadata
from pillion.engine.options import Conversation, Options
from pillion.engine.text.chat_format import ChatFormat
from pillion.engine.text.constraint import checked_constraint
from pillion.engine.text.default_templates import default_template
from pillion.engine.text.generation import Generation
from pillion.engine.text.prompt import Prompt
from pillion.engine.text.reply_grammar import reply_grammar
from pillion.engine.text.sandbox import Sandbox
from pillion.engine.text.syntax import call_syntax, reasoning_syntax
from pillion.engine.text.syntax.json_calls import HERMES
from pillion.engine.text.tokenizer import Tokenizer
from pillion.engine.text.validation import MAX_CHARACTERS, checked_options, is_list, require

if TYPE_CHECKING:
    from pillion.engine.text.guide import Guides


class TextCodec:
    """Safe to share between threads. It owns a subprocess, so close it."""

    def __init__(self, metadata: Mapping[str, Any], *, chat_template: str | None = None) -> None:
        source = chat_template or Metadata(metadata).text("tokenizer.chat_template", "")
        source = source.removeprefix("\ufeff") if source.strip() else ""
        sandbox = Sandbox(source) if source else None  # first, so that it starts while the tokenizer is built
        self.tokenizer = Tokenizer(metadata)
        self.chat_template = source or default_template(self.tokenizer.specials)
        self._sandbox = sandbox or Sandbox(self.chat_template)
        reasoning, calls = reasoning_syntax(self.chat_template), call_syntax(self.chat_template) or HERMES
        self._reasoning_markers = self._controls_in(*((reasoning.opener, reasoning.closer) if reasoning else ()))
        self._markers = self._reasoning_markers | self._controls_in(*calls.openers, *calls.markers)
        self._format = ChatFormat(self.chat_template, self._sandbox, self.tokenizer, self._markers)
        self._guides: Guides | None = None
        self._guides_lock = threading.Lock()

    def chat_prompt(self, conversation: Conversation, *, reply_header: bool = True) -> Prompt:
        """A last message from the assistant is continued. Without `reply_header`, the prompt asks for no reply."""
        return self._format.prompt(conversation, reply_header)

    def raw_prompt(self, prompt: str | Sequence[int]) -> Prompt:
        require(isinstance(prompt, str | np.ndarray) or is_list(prompt), "prompt", "text or a list of token ids")
        require(len(prompt) <= MAX_CHARACTERS, "prompt", f"at most {MAX_CHARACTERS:,} characters or tokens long")
        if isinstance(prompt, str):
            tokens, text = self.tokenizer.encode(prompt), prompt
        else:
            tokens, text = [self.tokenizer.checked(token, "prompt") for token in prompt], ""
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        return Prompt(tokens, text=text)

    def generation(self, prompt: Prompt, options: Options) -> Generation:
        """Checks the options and compiles any grammar, so call it before the request is queued."""
        options, reply = checked_options(options, self.tokenizer), prompt.reply
        constraint = options.constraint and checked_constraint(options.constraint, self._sandbox)
        grammar = reply_grammar(reply, constraint)
        guide = self._loaded_guides().start(grammar, reply, constraint) if grammar else None
        shown = self._reasoning_markers if reply.reasoning else frozenset()
        if guide or reply.tools:
            shown = self._markers
        return Generation(self.tokenizer, prompt, options, shown, guide)

    def close(self) -> None:
        self._sandbox.close()
        self.tokenizer.close()

    def _controls_in(self, *markers: str) -> frozenset[int]:
        """Without encoding, which would wait for the encoder to be built."""
        tokens = (token for marker in markers for token in self.tokenizer.specials_in(marker))
        return self.tokenizer.controls.intersection(tokens)

    def _loaded_guides(self) -> Guides:
        from pillion.engine.text.guide import Guides

        with self._guides_lock:
            self._guides = self._guides or Guides(self.tokenizer, self._markers, self._sandbox)
            return self._guides
