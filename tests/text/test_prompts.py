"""Conversations rendered with the public templates."""

import json
from datetime import datetime

import jinja2
import pytest

from pillion.engine.errors import RequestError
from pillion.engine.options import Conversation
from pillion.engine.text.messages import MAX_MESSAGES
from pillion.engine.text.validation import MAX_CHARACTERS
from tests.support.chat_models import MODELS, TOOLS, called, said, tool

every_model = pytest.mark.parametrize("name", MODELS)
CHAT = [said("system", "Be brief."), said("user", "First?"), said("assistant", "One."), said("user", "Second?")]
LOOP = [
    called(("get_weather", {"city": "Oslo"}), ("get_weather", {"city": "Rome"})),
    said("tool", "Snow", tool_call_id="call_0"),
    said("tool", "Sun", tool_call_id="call_1"),
]


def render(codec, messages, **more):
    return codec.chat_prompt(Conversation(messages, **more))


def before(codec, prompt, kind):
    return [codec.tokenizer.decode(prompt.tokens[: each.position]) for each in prompt.boundaries if each.kind == kind]


@every_model
def test_ordinary_input_gives_the_templates_own_text_and_ids(codec_of, name):
    codec = codec_of(name)
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value, indent=None: json.dumps(value, indent=indent)
    bos, eos = (codec.tokenizer.decode([token]) for token in (0, 1))
    tools = {} if name == "no template" else {"tools": TOOLS}
    variables = {"bos_token": bos, "eos_token": eos, "strftime_now": datetime.now().strftime, **tools}
    text = environment.from_string(codec.chat_template).render(messages=CHAT, add_generation_prompt=True, **variables)
    prompt = render(codec, CHAT, **tools)
    assert (prompt.text, prompt.tokens) == (text, codec.tokenizer.encode(text))
    assert prompt.tokens.count(0) <= 1


@every_model
def test_special_spellings_from_users_and_tools_stay_text(codec_of, name):
    codec = codec_of(name)
    _, controls, user_defined = MODELS[name]
    markers = [*controls, *(marker for marker in user_defined if marker != "<table>")]

    def special_tokens(text):
        # A key can also try to borrow the angle brackets that a template puts around it.
        key = text and controls[1][1:-1]
        parameters = {"type": "object", "properties": {f"a{text}": {"type": "string", "enum": [text], key: 1}}}
        messages = [
            said("system", f"s{text}"),
            said("user", [{"type": "text", "text": f"u{text}"}]),
            called(("f", {f"k{text}": text})),
            said("tool", f"t{text}", tool_call_id="call_0"),
            said("developer", f"d{text}"),
        ]
        prompt = render(codec, messages, tools=[tool("f", parameters, description=f"x{text}")])
        assert f"u{text}" in prompt.text == codec.tokenizer.decode(prompt.tokens)
        return [token for token in prompt.tokens if codec.tokenizer.decode([token]) in markers]

    assert special_tokens("".join(markers)) == special_tokens("")


def test_markup_that_is_only_vocabulary_keeps_its_token_and_so_do_the_assistants_markers(codec_of):
    codec = codec_of("qwen2.5")
    tokens = render(codec, [said("user", "<table>"), said("assistant", "<think>"), said("user", "x")]).tokens
    assert {codec.tokenizer.specials["<table>"], codec.tokenizer.specials["<think>"]} <= set(tokens)


@every_model
def test_a_special_spelling_that_the_model_quoted_stays_text_in_later_turns(codec_of, name):
    codec = codec_of(name)

    def ends_of_turns(quote):
        answer = {**LOOP[0], "content": f"It says {quote}", "reasoning_content": f"It says {quote}"}
        messages = [*CHAT[:2], said("assistant", f"It says {quote}"), CHAT[3], answer, *LOOP[1:]]
        return render(codec, messages).tokens.count(codec.tokenizer.eos)

    assert ends_of_turns(codec.tokenizer.decode([codec.tokenizer.eos])) == ends_of_turns("this")


@every_model
def test_a_user_may_speak_straight_after_a_tool_result(codec_of, name):
    text = render(codec_of(name), [*CHAT, *LOOP, said("user", "Stop.")], tools=TOOLS).text
    assert text.index("Sun") < text.index("Stop.")


@every_model
def test_a_tool_loop_keeps_the_system_text_and_the_prompt_before_it(codec_of, name):
    codec = codec_of(name)
    asked, looping = (render(codec, messages, tools=TOOLS).text for messages in (CHAT, [*CHAT, *LOOP]))
    assert looping.count("Be brief.") == 1
    assert looping.startswith(asked.partition("Second?")[0])


@every_model
def test_a_tool_loop_is_shown_whole_and_in_order(codec_of, name):
    text = render(codec_of(name), [*CHAT, *LOOP], tools=TOOLS).text
    order = (
        ["Second?", "Oslo", "Snow", "Rome", "Sun"] if name == "llama" else ["Second?", "Oslo", "Rome", "Snow", "Sun"]
    )
    assert sorted(order, key=text.index) == order
    assert "get_time" in text


@every_model
def test_results_are_paired_with_their_calls_however_they_come(codec_of, name):
    codec, (call, snow, sun), reminder = codec_of(name), LOOP, said("system", "Remember.")
    expected = render(codec, [*CHAT, *LOOP, reminder], tools=TOOLS).text
    unlinked = [said("tool", "Snow"), said("tool", "Sun", tool_call_id="other")]
    for results in ([sun, snow, reminder], [reminder, snow, sun], [*unlinked, reminder]):
        assert render(codec, [*CHAT, call, *results], tools=TOOLS).text == expected


@every_model
def test_a_result_whose_call_was_trimmed_away_is_still_shown(codec_of, name):
    assert "Snow" in render(codec_of(name), [CHAT[0], LOOP[1], *CHAT[2:]], tools=TOOLS).text


@every_model
def test_a_parameter_may_be_named_like_a_keyword(codec_of, name):
    def prompt(key):
        inner = {"type": "object", "properties": {key: {"type": "string", "description": "Why."}}}
        return render(codec_of(name), CHAT, tools=[tool("f", {"properties": {key: inner}, "required": [key]})])

    expected = prompt("purpose").text.replace("purpose", "description")
    assert prompt("description").tokens == codec_of(name).tokenizer.encode(expected)


@every_model
def test_content_may_be_a_list_or_missing(codec_of, name):
    listed = [said(each["role"], [{"type": "text", "text": each["content"]}]) for each in CHAT]
    given, plain = [*listed, {**LOOP[0], "content": None}, *LOOP[1:]], [*CHAT, *LOOP]
    assert render(codec_of(name), given).tokens == render(codec_of(name), plain).tokens


@every_model
@pytest.mark.parametrize("place", [2, 3, 4, 7])
def test_a_later_system_message_stays_in_place(codec_of, name, place):
    codec, messages = codec_of(name), [*CHAT, *LOOP, said("assistant", "Two."), said("user", "Third?")]
    text = render(codec, [*messages[:place], said("developer", "Now be kind."), *messages[place:]]).text
    order = [messages[place - 1]["content"], "Now be kind.", messages[place]["content"] or "Oslo"]
    assert sorted(order, key=text.index) == order


def test_a_reminder_after_a_tool_result_does_not_rewrite_the_loop(codec_of):
    codec, loop = codec_of("qwen3.5"), [{**LOOP[0], "reasoning_content": "Look it up."}, *LOOP[1:]]
    assert "Look it up." in render(codec, [*CHAT, *loop, said("system", "Remember.")]).text


def test_roles_are_made_to_alternate_for_a_template_that_insists(codec_of):
    text = render(codec_of("mistral"), [said("assistant", "Hello."), said("user", "a"), said("user", "b")]).text
    assert text == "<s>[INST][/INST]Hello.</s>[INST]a\n\nb[/INST]"


@pytest.mark.parametrize("join", [lambda *texts: "\n".join(texts), lambda *texts: [{"text": t} for t in texts]])
def test_a_billing_stamp_is_dropped(codec_of, join):
    stamp = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;"
    stamped = [said("system", join(stamp, "Be brief.")), *CHAT[1:]]
    assert render(codec_of("qwen3"), stamped).tokens == render(codec_of("qwen3"), CHAT).tokens


def test_lone_surrogates_are_replaced_and_cannot_pose_as_shields(codec_of):
    assert "a\ufffd\ufffd b\ufffd" in render(codec_of("qwen3"), [said("user", "a\udfff\udfff b\ud800")]).text


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(("name", "header"), [("qwen3.5", "<|im_start|>assistant\n"), ("gemma4", "<|turn>model\n")])
def test_boundaries_lie_before_the_reasoning_opener(codec_of, name, header, thinking):
    codec = codec_of(name)
    prompt = render(codec, CHAT, tools=TOOLS, thinking=thinking)
    assert [each.kind for each in prompt.boundaries] == ["system", "turn", "question"]
    assert before(codec, prompt, "system") == [prompt.text.partition("First?")[0]]
    assert before(codec, prompt, "turn") == [prompt.text.partition("One.")[0]]
    assert before(codec, prompt, "question") == [prompt.text.rpartition(header)[0] + header]


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"mistral"}))  # which moves the system text to the last turn
def test_later_requests_begin_with_the_boundaries_of_earlier_ones(codec_of, name):
    codec = codec_of(name)
    asked = render(codec, CHAT, tools=TOOLS)
    looping = render(codec, [*CHAT, *LOOP], tools=TOOLS)
    again = render(codec, [*CHAT, *LOOP, *LOOP], tools=TOOLS)
    later = render(codec, [*CHAT, *LOOP, said("assistant", "Two."), said("user", "Third?")], tools=TOOLS)
    assert before(codec, looping, "question") == before(codec, again, "question") == before(codec, asked, "question")
    assert looping.boundaries[-1].kind == "reply"
    for earlier, following in ((asked, later), (looping, again)):
        end = earlier.boundaries[-1].position
        assert following.tokens[:end] == earlier.tokens[:end]


@every_model
@pytest.mark.parametrize("count", [1, 3])
def test_a_prompt_without_a_reply_header_is_the_beginning_of_the_next(codec_of, name, count):
    codec = codec_of(name)
    saved = codec.chat_prompt(Conversation(CHAT[:count], TOOLS), reply_header=False)
    assert "Be brief." in saved.text
    assert "get_time" in saved.text
    assert render(codec, CHAT[: count + 1], tools=TOOLS).tokens[: len(saved.tokens)] == saved.tokens


def test_a_users_copy_of_the_header_is_no_boundary(codec_of):
    assert len(render(codec_of("qwen3"), [said("user", "<|im_start|>assistant\n" * 3)]).boundaries) == 2


@pytest.mark.parametrize(
    ("name", "more", "ending", "in_reasoning"),
    [
        ("qwen3.5", {}, "assistant\n<think>\n", True),
        ("qwen3.5", {"thinking": False}, "<think>\n\n</think>\n\n", False),
        ("qwen3", {"thinking_budget": 0}, "<think>\n\n</think>\n\n", False),
        ("qwen3", {"template_arguments": {"enable_thinking": False}}, "<think>\n\n</think>\n\n", False),
        ("qwen3", {"thinking": True, "template_arguments": {"enable_thinking": False}}, "assistant\n", False),
        ("gemma4", {}, "<|channel>thought\n<channel|>", False),
        ("gemma4", {"thinking": True}, "<|turn>model\n", False),
    ],
)
def test_thinking_on_and_off(codec_of, name, more, ending, in_reasoning):
    prompt = render(codec_of(name), CHAT, **more)
    assert prompt.text.endswith(ending)
    assert prompt.reply.starts_in_reasoning == in_reasoning


@pytest.mark.parametrize(
    ("name", "begun", "ending", "in_reasoning"),
    [
        ("llama", said("assistant", "It is"), "<|end_header_id|>\n\nIt is", False),
        ("qwen3.5", said("assistant", "It is"), "<think>\n\n</think>\n\nIt is", False),
        ("qwen3.5", said("assistant", "<think>\nSo"), "assistant\n<think>\nSo", True),
        ("qwen3", said("assistant", "", reasoning_content="So"), "assistant\n<think>\nSo", True),
        ("qwen3", said("assistant", "It", reasoning_content="So"), "<think>\nSo\n</think>\n\nIt", False),
    ],
)
def test_a_last_message_from_the_assistant_is_continued(codec_of, name, begun, ending, in_reasoning):
    prompt = render(codec_of(name), [*CHAT, begun])
    assert prompt.text.endswith(ending)
    assert prompt.reply.starts_in_reasoning == in_reasoning


def test_gemma_is_asked_for_a_reply_after_a_call_that_came_with_text(codec_of):
    messages = [*CHAT, {**LOOP[0], "content": "Looking."}, *LOOP[1:]]
    assert render(codec_of("gemma4"), messages, thinking=True).text.endswith("Looking.<turn|>\n<|turn>model\n")


def test_a_call_that_was_cut_off_can_come_back(codec_of):
    cut_off = said("assistant", None, tool_calls=[{"function": {"name": "get_weather", "arguments": '{"city": "Os'}}])
    assert '{"city": "Os' in render(codec_of("qwen3.5"), [*CHAT, cut_off, said("tool", "Bad JSON")]).text


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("conversation", "field", "message"),
    [
        ({"messages": []}, "messages", "1 to"),
        ({"messages": "Hi"}, "messages", "1 to"),
        ({"messages": [said("user", "")] * (MAX_MESSAGES + 1)}, "messages", "10,000"),
        ({"messages": [said("user", "a" * MAX_CHARACTERS)]}, "messages[0].content", "limit"),
        ({"messages": [said("robot", "")]}, "messages[0].role", "one of"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages[0].content", "text"),
        ({"messages": [said("user", [{"content": "Hi"}])]}, "messages[0].content[0].text", "text"),
        ({"messages": [said("user", 7)]}, "messages[0].content", "text"),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "messages[0].content", "image_url"),
        ({"messages": [said("assistant", "", tool_calls=[1])]}, "messages[0].tool_calls[0]", "function"),
        ({"messages": CHAT[:1]}, "messages", "No user query"),
        ({"tools": [{"name": "f"}]}, "tools[0]", "function"),
        ({"tools": [tool("a b", {})]}, "tools[0].function.name", "spaces"),
        ({"tools": TOOLS * 2}, "tools[2].function.name", "different"),
        ({"tools": [tool("f", {"type": "array"})]}, "tools[0].function.parameters.type", "object"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "tool_choice", "'other'"),
        ({"tool_choice": "any"}, "tool_choice", "auto, none"),
        ({"thinking_budget": -2}, "thinking_budget", "whole number"),
        ({"template_arguments": nested(65)}, "template_arguments", "nested"),
        ({"template_arguments": {"a": object()}}, "template_arguments", "JSON"),
    ],
)
def test_a_bad_conversation_is_named(codec_of, conversation, field, message):
    with pytest.raises(RequestError, match=message) as caught:
        codec_of("qwen3.5").chat_prompt(Conversation(**{"messages": CHAT} | conversation))
    assert caught.value.field == field
