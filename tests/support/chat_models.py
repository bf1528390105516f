"""Stand-ins for the models behind the public chat templates: their markers, and logits that follow a script."""

import json
from dataclasses import dataclass, field

import numpy as np

from pillion.engine.options import Conversation, Options
from pillion.engine.text import TextCodec
from tests.support.vocabularies import vocabulary

_QWEN = (
    ("<|endoftext|>", "<|im_end|>", "<|im_start|>"),
    ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<table>"),
)
_GEMMA = (
    ("<bos>", "<turn|>", "<eos>", "<|turn>", "<|tool>", "<tool|>", "<|think|>"),
    ("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>', "<|channel>", "<channel|>"),
)
_GRANITE = (("<fim_prefix>", "<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"), ())
_LLAMA = (("<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"), ())
_MISTRAL = (("<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"), ())

# The template's file, and its control and user-defined tokens.
MODELS = {
    "qwen2.5": ("Qwen-Qwen2.5-7B-Instruct", *_QWEN),
    "qwen3": ("Qwen-Qwen3-0.6B", *_QWEN),
    "qwen3-coder": ("Qwen3-Coder", *_QWEN),
    "qwen3.5": ("Qwen3.5-4B", *_QWEN),
    "gemma4": ("google-gemma-4-31B-it", *_GEMMA),
    "granite": ("ibm-granite-granite-3.3-2B-Instruct", *_GRANITE),
    "llama": ("meta-llama-Llama-3.1-8B-Instruct", *_LLAMA),
    "mistral": ("mistralai-Mistral-Nemo-Instruct-2407", *_MISTRAL),
    "no template": (None, *_QWEN),
}
_MERGED = 'the user\n\n{"name": "get_weather", "arguments": {"city": "Paris"}}]\n</parameter>\n<function=a>\n'

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "hours": {"type": "array", "items": {"type": "number"}},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "where": {"type": "object", "properties": {"zip": {"type": "string"}}, "required": ["zip"]},
    },
    "required": ["city", "unit"],
}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **more}}


TOOLS = [tool("get_weather", PARAMETERS), tool("get_time", {"type": "object", "properties": {}})]


def open_codec(name, templates):
    file, controls, user_defined = MODELS[name]
    kind = "gemma4" if name == "gemma4" else "gpt2"
    metadata = vocabulary(kind, _MERGED, controls=controls, user_defined=user_defined)
    source = (templates / f"{file}.jinja").read_text(encoding="utf-8") if file else None
    return TextCodec(metadata, chat_template=source)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(*calls, content=""):
    """An assistant's message from (name, arguments) pairs. The ids are call_0, call_1 and so on."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    tool_calls = [{"id": f"call_{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return said("assistant", content, tool_calls=tool_calls)


@dataclass
class Gathered:
    text: str = ""
    reasoning: str = ""
    spelled_calls: list = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, text, reasoning, tool_calls):
        self.text += text
        self.reasoning += reasoning
        for part in tool_calls:
            if part.name is not None:
                self.spelled_calls.append([part.name, ""])
            assert part.index == len(self.spelled_calls) - 1
            self.spelled_calls[-1][1] += part.arguments

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.spelled_calls]


def wanting(token, size):
    logits = np.zeros(size, np.float32)
    logits[token] = 50
    return logits


def gather(generation, rows):
    gathered = Gathered()
    for logits in rows:
        delta = generation.step(logits)
        gathered.add(delta.text, delta.reasoning, delta.tool_calls)
        if generation.finish_reason:
            break
    gathered.finish_reason = generation.finish_reason
    return gathered


def start(codec, options=None, messages=({"role": "user", "content": "Hi"},), **conversation):
    prompt = codec.chat_prompt(Conversation(messages, **conversation))
    return codec.generation(prompt, Options(**(options or {})))


def scripted(codec, script, options=None, **conversation):
    """The reply of a model that wants to write `script` and then stop."""
    tokenizer = codec.tokenizer
    tokens = [*tokenizer.encode(script, add_bos=False), tokenizer.eos]
    return gather(start(codec, options, **conversation), (wanting(token, tokenizer.size) for token in tokens))


def babbled(codec, seed, options=None, **conversation):
    """The reply of a model whose logits are noise, with a liking for whatever closes something."""
    tokenizer, random = codec.tokenizer, np.random.default_rng(seed)
    closing = np.array([any(byte in b'"]},</' for byte in tokenizer.piece(token)) for token in range(tokenizer.size)])
    rows = ((random.standard_normal(tokenizer.size) + 1.5 * closing).astype(np.float32) for _ in range(3000))
    return gather(start(codec, {"seed": seed, **(options or {})}, **conversation), rows)
