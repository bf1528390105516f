"""The official clients against trained models, with nothing scripted."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from pillion.engine import Engine
from tests.support.serving import CITY, serving

QUESTION = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
REPORT = '{"temperature_celsius": 17, "sky": "cloudy"}'
GREEDY = {"model": "any", "extra_body": {"temperature": 0, "max_tokens": 80}}


def test_clients_at_once_each_get_the_answer_that_they_get_alone(smollm):
    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
    with Engine(smollm, context=256, parallel=2) as engine, serving(engine) as server:

        def ask(country):
            messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
            events = server.events("/v1/chat/completions", messages=messages, temperature=0, max_tokens=10)
            return "".join(event["choices"][0]["delta"].get("content", "") for event in events[:-1])

        with ThreadPoolExecutor(len(capitals)) as pool:
            together = list(pool.map(ask, capitals))
        assert together == [ask(country) for country in capitals]
    assert all(capital in answer for capital, answer in zip(capitals.values(), together, strict=True))


@pytest.fixture(scope="module")
def url():
    """Too large a download for every run; granite-3.1-1b-a400m-instruct is enough."""
    if not (model := os.environ.get("PILLION_TEST_TOOL_MODEL")):
        pytest.skip("PILLION_TEST_TOOL_MODEL names no model that calls tools")
    with Engine(model, context=1024) as engine, serving(engine) as server:
        yield server.url


def test_a_tool_round_trip_in_chat_completions(url):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="-").chat.completions
    request = {**GREEDY, "tools": [{"type": "function", "function": {**WEATHER, "parameters": CITY}}]}
    with chat.stream(messages=QUESTION, **request) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
    assert "17" in chat.create(messages=[*QUESTION, message, result], **request).choices[0].message.content


def test_a_tool_round_trip_in_responses(url):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="-").responses
    request = {**GREEDY, "tools": [{"type": "function", **WEATHER, "parameters": CITY}]}
    with responses.stream(input=QUESTION, **request) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    assert "17" in responses.create(input=[*QUESTION, call, result], **request).output_text


def test_a_tool_round_trip_in_anthropic_messages(url):
    messages = anthropic.Anthropic(base_url=url, api_key="-").messages
    request = {**GREEDY, "max_tokens": 80, "tools": [{**WEATHER, "input_schema": CITY}]}
    with messages.stream(messages=QUESTION, **request) as stream:
        [call] = stream.get_final_message().content
    assert call.input == {"city": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": REPORT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in messages.create(messages=[*QUESTION, *turns], **request).content[0].text
