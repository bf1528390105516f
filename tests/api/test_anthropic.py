from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from tests.support.serving import CITY, HELLO, THOUGHT_TEXT_AND_CALLS, call_text

WEATHER = {"name": "weather", "input_schema": CITY}


class Light(BaseModel):
    colour: Literal["red", "green"]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_client):
    def streamed(**fields):
        with anthropic_client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    send = streamed if request.param == "streamed" else anthropic_client.messages.parse
    return lambda **fields: send(**{"model": "any", "max_tokens": 500, "messages": HELLO, **fields})


def test_thinking_text_and_tool_blocks_go_back_in(ask, model):
    model.say(THOUGHT_TEXT_AND_CALLS)
    message = ask(tools=[WEATHER], thinking={"type": "adaptive"})
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Looking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
    assert thinking.signature

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Snow"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "no such city", "is_error": True},
    ]
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    ask(tools=[WEATHER], messages=[*HELLO, *turns])
    assert f"<|im_start|>assistant\n{THOUGHT_TEXT_AND_CALLS}<|im_end|>" in model.prompt
    assert "<tool_response>\nSnow\n</tool_response>\n<tool_response>\nError:" in model.prompt


def test_the_result_of_a_tool_search_is_text(ask, model):
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Edit"}]}
    ask(
        max_tokens=1, messages=[*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    )
    assert "<tool_response>\nThe tool Edit is available." in model.prompt


def test_the_structured_output_helper(ask):
    assert isinstance(ask(output_format=Light, thinking={"type": "disabled"}).parsed_output, Light)


def test_a_stop_sequence_is_reported(ask, model):
    model.say("one, two")
    message = ask(stop_sequences=[","])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", ",")


def test_a_call_cut_short_keeps_the_arguments_that_are_whole(ask, model):
    written = call_text("weather", city="Oslo", detail="everything there is to know")
    model.say(written)
    message = ask(tools=[WEATHER], max_tokens=written.index("there"))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"city": "Oslo"})


def test_a_reply_that_fills_the_context_says_so(ask, model):
    model.say("y" * 100)
    assert ask(messages=[{"role": "user", "content": "x" * 2000}]).stop_reason == "model_context_window_exceeded"


def test_a_changing_billing_stamp_leaves_the_prompt_cached_and_counted(ask, anthropic_client):
    def system(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch={stamp};"
        return [
            {"type": "text", "text": header},
            {"type": "text", "text": "Be careful.", "cache_control": {"type": "ephemeral"}},
        ]

    ask(system=system("a5145"), max_tokens=1)
    usage = ask(system=system("0f3c2"), max_tokens=1).usage
    counted = anthropic_client.messages.count_tokens(model="any", messages=HELLO, system=system("77777")).input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, counted - 1)


def test_overflow_has_the_words_that_agents_compact_on(ask):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 3\d{3} tokens > 2047 maximum") as raised:
        ask(messages=[{"role": "user", "content": "x" * 3000}])
    assert raised.value.body["type"] == "error"


def test_an_image_is_named(ask):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image"):
        ask(messages=[{"role": "user", "content": [image]}])


def test_an_invalid_schema_is_named_as_the_client_spelled_it(ask):
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[1\].input_schema.properties.a.type must be"):
        ask(tools=[WEATHER, {"name": "bad", "input_schema": {"properties": {"a": {"type": "text"}}}}])


def test_an_effort_bounds_thinking_and_does_not_ask_for_it(ask, model):
    ask(max_tokens=1, output_config={"effort": "low"}, thinking={"type": "adaptive"})
    ask(max_tokens=1, output_config={"effort": "low"})
    assert [(asked.thinking, asked.thinking_budget) for asked, _ in model.asked] == [(True, 1024), (None, None)]
