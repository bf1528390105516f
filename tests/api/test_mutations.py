"""Requests that are right but for one value reach deeper than those generated from the OpenAPI document."""

import copy
import json
import random

import pytest

from tests.support.serving import CITY

SAMPLE = 40
ODD_VALUES = [None, True, 0, -1, 1.5, 10**30, float("nan"), "", "x", "\ud800", [], [0], [[]], ["x"], {}, {"type": "x"}]
SAMPLING = {
    "max_tokens": 2,
    "temperature": 1,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "stop": ["z"],
    "logit_bias": [[1, 2]],
    "repeat_last_n": 8,
    "priority": 1,
    "id_slot": 1,
    "stream": False,
    "snapshot": None,
}
THINKING = {
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "chat_template_kwargs": {"enable_thinking": True, "a": 1},
}
FUNCTION = {"name": "f", "description": "d", "parameters": CITY, "strict": True}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "s"}]},
        {"role": "user", "content": "u", "name": "n"},
        {
            "role": "assistant",
            "reasoning_content": "r",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "t"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"function": {"name": "f"}},
    **THINKING,
}
BODIES = {
    "/v1/chat/completions": {**CHAT, **SAMPLING, "n": 2, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {**SAMPLING, "prompt": [[1, "a"], "b"], "echo": True, "logprobs": 1, "json_schema": CITY},
    "/completion": {**SAMPLING, "prompt": "a", "n_probs": 1, "regex": "a+", "response_fields": ["content"]},
    "/v1/responses": {
        "instructions": "i",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]},
            {"type": "custom_tool_call", "call_id": "c", "name": "g", "namespace": "n", "input": "a"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "t"},
        ],
        "tools": [FUNCTION, {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "g"}]},
        "text": {"format": {"type": "json_schema", "schema": CITY}},
        "max_output_tokens": 2,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {"role": "user", "content": "u"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"city": "a"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "t"}]},
        ],
        "tools": [{"name": "f", "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "f"},
        "max_tokens": 2,
        **THINKING,
    },
    "/v1/snapshots": {"name": "mutated", **CHAT},
    "/tokenize": {"content": "a", "with_pieces": True},
    "/detokenize": {"tokens": [1]},
}


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (key,)
            yield from ((key, *rest) for rest in places(node[key]))


def changed(node, place, value):
    node = copy.copy(node)
    node[place[0]] = changed(node[place[0]], place[1:], value) if place[1:] else value
    return node


@pytest.mark.parametrize("path", BODIES)
def test_one_odd_value_is_served_or_refused(server, model, path):
    model.say("")
    body = BODIES[path]
    server.json(path, **body)
    mutations = [(place, value) for place in places(body) for value in ODD_VALUES]
    for place, value in random.Random(0).sample(mutations, min(SAMPLE, len(mutations))):
        response = server.request("POST", path, data=json.dumps(changed(body, place, value)))
        assert response.status_code in (200, 400, 404), (place, value, response.text)
