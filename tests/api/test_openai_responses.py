import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.serving import CITY, THOUGHT_TEXT_AND_CALLS, call_text

RESPONSES = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
}
FILES = {"type": "namespace", "name": "files", "description": "On disk", "tools": [PATCH, WEATHER]}


class Light(BaseModel):
    colour: Literal["red", "green"]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, openai_client):
    def streamed(**fields):
        with openai_client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    return lambda **fields: (streamed if request.param == "streamed" else openai_client.responses.parse)(
        model="any", **fields
    )


def test_reasoning_text_and_calls_are_items_that_go_back_in(respond, model):
    model.say(THOUGHT_TEXT_AND_CALLS)
    response = respond(input="Hello", instructions="Be brief.", tools=[WEATHER, {"type": "web_search"}])
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "Looking.")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sun"} for call in calls]
    respond(
        input=[{"role": "user", "content": "Hello"}, *response.output, *results],
        instructions="Be brief.",
        tools=[WEATHER],
    )
    assert model.prompt.startswith("<|im_start|>system\nBe brief.")
    assert f"<|im_start|>assistant\n{THOUGHT_TEXT_AND_CALLS}<|im_end|>" in model.prompt
    assert model.prompt.count("<tool_response>\nSun\n") == 2


def test_a_custom_tool_in_a_namespace_takes_free_text(respond, model):
    written = call_text("files__patch", input='- old\n+ "new"')
    model.say(written)
    [call] = respond(input="Hello", tools=[FILES, WEATHER]).output
    assert (call.type, call.namespace, call.name, call.input) == (
        "custom_tool_call",
        "files",
        "patch",
        '- old\n+ "new"',
    )

    result = {
        "type": "custom_tool_call_output",
        "call_id": call.call_id,
        "output": [{"type": "input_text", "text": "Done"}],
    }
    respond(input=[{"role": "user", "content": "Hello"}, call, result], tools=[FILES, WEATHER])
    assert written in model.prompt
    assert "start: /.+/" in model.prompt


def test_a_custom_tools_regex_is_enforced_on_random_weights(respond):
    tool = {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": r"\d{4}"}}
    choice = {"type": "custom", "name": "pin"}
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    [call] = respond(input="Hello", tools=[tool], tool_choice=choice, **fields).output
    assert (len(call.input), call.input.isdecimal()) == (4, True)


def test_the_structured_output_helper(respond):
    assert isinstance(respond(input="Hello", text_format=Light, reasoning={"effort": "none"}).output_parsed, Light)


def test_events_come_in_the_documented_order(server, model):
    model.say("ab")
    events = server.events(RESPONSES, input="Hello")
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(10))


def test_a_token_limit_makes_it_incomplete(openai_client, model):
    model.say("abcdef")
    response = openai_client.responses.create(model="any", input="Hello", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("abc", "incomplete")


def test_overflow_is_a_status_when_whole_and_an_event_when_streamed(server, respond):
    with pytest.raises(openai.APIError, match="exceeds the context window") as raised:
        respond(input="x" * 3000)
    assert raised.value.code == "context_length_exceeded"
    last = server.events(RESPONSES, input="x" * 3000)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"tools": [FILES, {**WEATHER, "parameters": {"required": 1}}]}, "tools['weather'].parameters.required"),
        ({"tools": [{"type": "code_interpreter"}]}, "code_interpreter"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [WEATHER, {"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].name"),
        ({"include": ["message.output_text.logprobs"]}, "probabilities"),
    ],
)
def test_a_refusal_names_its_cause(server, fields, named):
    response = server.post(RESPONSES, **{"input": "Hello", **fields})
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_input_tokens_are_those_of_the_response(openai_client):
    request = {"model": "any", "input": "Hello", "tools": [WEATHER]}
    counted = openai_client.responses.input_tokens.count(**request).input_tokens
    assert counted == openai_client.responses.create(**request, max_output_tokens=1).usage.input_tokens
