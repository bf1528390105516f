import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of this whole API

COMPLETIONS = "/v1/completions"


def test_text_and_token_ids_give_the_librarys_reply(openai_client, engine):
    expected = engine.complete("Once", max_tokens=12, seed=3, ignore_eos=True).text()
    request = {"model": "any", "max_tokens": 12, "seed": 3, "extra_body": {"ignore_eos": True}}
    for prompt in ("Once", list(b"Once"), ["Once"], [list(b"Once")], [ord("O"), "nce"]):
        [choice] = openai_client.completions.create(prompt=prompt, **request).choices
        assert (choice.text, choice.finish_reason) == (expected, "length")


def test_a_stream_has_one_event_per_token(server):
    body = {"prompt": "Once", "max_tokens": 20, "seed": 3, "ignore_eos": True}
    *tokens, ending, usage, _ = server.events(COMPLETIONS, **body, stream_options={"include_usage": True})
    assert len(tokens) == usage["usage"]["completion_tokens"] == ending["timings"]["predicted_n"] == 20
    assert (
        "".join(token["choices"][0]["text"] for token in tokens)
        == server.json(COMPLETIONS, **body)["choices"][0]["text"]
    )


def test_each_prompt_gets_n_choices_and_counts_once(openai_client, model):
    model.say("!")
    reply = openai_client.completions.create(model="any", prompt=["a", "bcd"], n=2, echo=True)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["a!", "a!", "bcd!", "bcd!"]))
    assert reply.usage.prompt_tokens == 4


def test_echo_scores_a_prompt_as_generation_scored_it(server):
    made = server.json(COMPLETIONS, prompt="ab", regex="[a-z]{4}", max_tokens=3, logprobs=0)["choices"][0]
    scored = server.json(COMPLETIONS, prompt="ab" + made["text"], max_tokens=0, echo=True, logprobs=2)["choices"][0]
    logprobs = scored["logprobs"]
    assert logprobs["tokens"] == list(scored["text"]) == list("ab" + made["text"])
    assert logprobs["text_offset"] == [0, 1, 2, 3, 4]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["token_logprobs"][2:] == pytest.approx(made["logprobs"]["token_logprobs"], abs=1e-4)


def test_a_streamed_echo_adds_up_to_the_whole(server, model):
    model.say("cd")
    body = {"prompt": "ab", "echo": True, "logprobs": 1}
    parts = [event["choices"][0] for event in server.events(COMPLETIONS, **body)[:-1]]
    whole = server.json(COMPLETIONS, **body)["choices"][0]
    assert "".join(part["text"] for part in parts) == whole["text"] == "abcd"
    for field in ("tokens", "text_offset"):
        assert [value for part in parts for value in part["logprobs"][field]] == whole["logprobs"][field]


@pytest.mark.parametrize("bias", [{"120": 100}, [[120, 100]], [["x", 100]], {"x": 100, "y": False}])
def test_logit_bias_in_each_of_its_forms(server, bias):
    assert server.json(COMPLETIONS, prompt="a", max_tokens=3, logit_bias=bias)["choices"][0]["text"] == "xxx"


def test_a_stop_string_is_left_out(server, model):
    model.say("one two three")
    assert server.json(COMPLETIONS, prompt="a", stop=" th")["choices"][0]["text"] == "one two"


@pytest.mark.parametrize(
    "fields", [{"prompt": []}, {"prompt": [10**9]}, {"prompt": ["a"] * 65}, {"suffix": "z"}, {"best_of": 2}, {"n": 0}]
)
def test_bad_requests_are_refused(server, fields):
    assert server.post(COMPLETIONS, **{"prompt": "a", **fields}).status_code == 400
