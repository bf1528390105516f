"""Everything between a request's text and the model's tokens."""

from pillion.engine.text.codec import TextCodec
from pillion.engine.text.generation import Generation
from pillion.engine.text.prompt import Boundary, Prompt
from pillion.engine.text.tokenizer import Tokenizer

__all__ = ["Boundary", "Generation", "Prompt", "TextCodec", "Tokenizer"]
