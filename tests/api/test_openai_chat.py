import json
import math
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.serving import CITY, HELLO, THOUGHT_TEXT_AND_CALLS, call_text

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}


class Verdict(BaseModel):
    colour: Literal["red", "green"]
    safe: bool


def test_any_model_name_and_unknown_fields_are_served(openai_client, model):
    model.say("Grüß dich")
    reply = openai_client.chat.completions.create(
        model="gpt-4o", messages=HELLO, extra_body={"novelty": 1, "seed": None}
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Grüß dich", "stop")
    assert reply.usage.prompt_tokens == len(model.engine.tokenize(model.prompt))
    assert reply.usage.completion_tokens == len("Grüß dich".encode()) + 1


def test_a_stream_has_one_event_per_token_then_the_ending_and_usage(server, model):
    model.say("a€b")
    *tokens, ending, usage, done = server.events(CHAT, messages=HELLO, stream_options={"include_usage": True})
    assert [token["choices"][0]["delta"]["content"] for token in tokens] == ["a", "", "", "€", "b", ""]
    assert tokens[0]["choices"][0]["delta"]["role"] == "assistant"
    assert ending["choices"][0]["finish_reason"] == "stop"
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 6, "[DONE]")


def test_a_repeated_prompt_reports_its_cached_tokens(server):
    body = {"messages": [{"role": "user", "content": "A question asked twice. " * 5}], "max_tokens": 1}
    first, second = server.json(CHAT, **body), server.json(CHAT, **body)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] < 20
    assert cached == second["usage"]["prompt_tokens"] - 1
    assert (second["timings"]["cache_n"], second["timings"]["prompt_n"]) == (cached, 1)


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_text_and_calls_arrive_apart(openai_client, model, streamed):
    model.say(THOUGHT_TEXT_AND_CALLS)
    request = {"model": "any", "messages": HELLO, "tools": [WEATHER]}
    if streamed:
        with openai_client.chat.completions.stream(**request) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        choice = openai_client.chat.completions.create(**request).choices[0]
    calls = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("Two cities.", "Looking.")
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)


def test_a_returned_message_goes_back_in_with_its_result(openai_client, model):
    model.say(call_text("weather", city="Oslo"))
    message = openai_client.chat.completions.create(model="any", messages=HELLO, tools=[WEATHER]).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "Snow"}]}
    openai_client.chat.completions.create(model="any", messages=[*HELLO, message, result], tools=[WEATHER])
    assert message.content is None
    assert call_text("weather", city="Oslo") in model.prompt
    assert "<tool_response>\nSnow\n</tool_response>" in model.prompt


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "function": {"name": "clock"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}},
    ],
)
def test_tool_choice_makes_random_weights_call_the_tool(openai_client, choice):
    reply = openai_client.chat.completions.create(
        model="any",
        messages=HELLO,
        tools=[WEATHER, CLOCK],
        tool_choice=choice,
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=1,
    )
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("clock", {})


def test_a_strict_tool_holds_a_free_call_to_its_schema(openai_client, model):
    model.say(call_text("Verdict", colour="blue", safe=True))
    tools = [openai.pydantic_function_tool(Verdict)]
    reply = openai_client.chat.completions.parse(
        model="any", messages=HELLO, tools=tools, parallel_tool_calls=False, seed=1
    )
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Verdict)


def test_the_structured_output_helpers_get_their_type_from_random_weights(openai_client):
    request = {"model": "any", "messages": HELLO, "response_format": Verdict, "reasoning_effort": "none", "seed": 1}
    parsed = openai_client.chat.completions.parse(**request).choices[0].message.parsed
    with openai_client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Verdict)


def test_choices_differ_and_stream_as_they_come_whole(openai_client):
    request = {
        "model": "any",
        "messages": HELLO,
        "n": 3,
        "seed": 5,
        "max_tokens": 8,
        "extra_body": {"ignore_eos": True},
    }
    whole = openai_client.chat.completions.create(**request)
    streamed = ["", "", ""]
    for chunk in openai_client.chat.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == [choice.message.content for choice in whole.choices]
    assert (len(set(streamed)), whole.usage.completion_tokens) == (3, 24)


def test_logprobs_describe_each_token(openai_client, model):
    model.say("ok")
    reply = openai_client.chat.completions.create(model="any", messages=HELLO, logprobs=True, top_logprobs=2)
    first, second, _ = reply.choices[0].logprobs.content
    assert (first.token, second.bytes) == ("o", [ord("k")])
    assert [math.floor(entry.logprob + 0.5) for entry in first.top_logprobs] == [0, -30]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": "Hello"}, "messages", "list"),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user", "content": [{"text": 3}]}]}, "messages[0].content[0].text", "string"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]", "image"),
        ({"temperature": "warm"}, "temperature", "number"),
        ({"logit_bias": [[0]]}, "logit_bias[0]", "required"),
        ({"top_p": 7}, "top_p", "1"),
        ({"audio": {"voice": "ash"}}, "audio", "audio output"),
        ({"top_n_sigma": 1}, "top_n_sigma", "not supported"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "not supported"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        ({"response_format": {"json_schema": CITY}}, "response_format.json_schema.schema", "required"),
        ({"mirostat": 2}, "mirostat", "not supported"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema", "grammar"),
        ({"response_format": {"type": "json_schema", "schema": {"type": "wrong"}}}, "response_format.type", "among"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param, words):
    response = server.post(CHAT, **{"messages": HELLO, **fields})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert words in error["message"]


def test_overflow_has_the_code_and_words_that_agents_compact_on(openai_client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048 tokens") as raised:
        openai_client.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "x" * 3000}], stream=True
        )
    assert raised.value.code == "context_length_exceeded"


def test_both_clients_list_the_model(openai_client, anthropic_client):
    assert [entry.id for entry in openai_client.models.list()] == ["tiny"]
    assert [entry.max_input_tokens for entry in anthropic_client.models.list()] == [2048]
    assert openai_client.models.retrieve("owner/other").id == "owner/other"
