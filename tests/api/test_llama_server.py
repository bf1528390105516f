import pytest

from tests.support.serving import HELLO


def test_completion_whole_and_streamed(server, model):
    model.say("one, two")
    body = {"prompt": "Count", "stop": [","], "n_predict": -1, "seed": -1, "mirostat": 0, "cache_prompt": True}
    whole = server.json("/completion", **body, n_probs=2, return_tokens=True)
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == ("one", "word", ",")
    assert (whole["tokens"], whole["tokens_evaluated"], whole["tokens_predicted"]) == (list(b"one,"), 5, 4)
    assert [len(entry["top_logprobs"]) for entry in whole["completion_probabilities"]] == [2] * 4
    timings = whole["timings"]
    assert timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"] == 9
    assert timings["predicted_per_token_ms"] == pytest.approx(timings["predicted_ms"] / 3)

    *parts, last = server.events("/completion", **body)
    assert [(part["content"], part["stop"]) for part in parts] == [(text, False) for text in ("o", "n", "e", "")]
    assert (last["content"], last["stop"], last["stop_type"]) == ("", True, "word")


def test_several_prompts_give_a_list_with_the_chosen_fields(server):
    fields = ["prompt", "generation_settings/n_predict", "absent"]
    results = server.json("/completion", prompt=["a", [98]], n_predict=0, response_fields=fields)
    assert results == [{"prompt": prompt, "generation_settings/n_predict": 0} for prompt in "ab"]


def test_cache_prompt_off_computes_the_whole_prompt_again(server):
    body = {"prompt": "A prompt that a benchmark repeats. " * 4, "n_predict": 3, "temperature": 0}
    replies = [server.json("/completion", **body, cache_prompt=cache) for cache in (True, False, True)]
    assert [reply["timings"]["cache_n"] for reply in replies[1:]] == [0, len(body["prompt"]) - 1]
    assert len({reply["content"] for reply in replies}) == 1


def test_a_grammar_is_enforced(server):
    assert server.json("/completion", prompt="a", grammar='root ::= "yes" | "no"')["content"] in ("yes", "no")


def test_overflow_is_llama_servers_error(server):
    response = server.post("/completion", prompt="x" * 3000)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "exceed_context_size_error")
    assert (error["n_prompt_tokens"], error["n_ctx"]) == (3000, 2048)


def test_tokenize_and_back(server):
    assert server.json("/tokenize", content="a<|im_end|>")["tokens"] == [97, 258]
    assert server.json("/tokenize", content="<|im_end|>", parse_special=False)["tokens"] == list(b"<|im_end|>")
    pieces = server.json("/tokenize", content="aá", with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in pieces] == ["a", [0xC3], [0xA1]]
    assert server.json("/detokenize", tokens=[entry["id"] for entry in pieces]) == {"content": "aá"}


def test_the_template_and_the_properties(server):
    prompt = server.json("/apply-template", messages=HELLO)["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    properties = server.json("/props")
    assert (properties["default_generation_settings"]["n_ctx"], properties["total_slots"]) == (2048, 2)
    assert "enable_thinking" in properties["chat_template"]


def test_slots_show_what_is_running(server, model):
    model.hold(after_tokens=2)
    with server.request("POST", "/completion", json={"prompt": "a", "stream": True, "ignore_eos": True}, stream=True):
        assert model.holding.wait(60)
        assert [slot["is_processing"] for slot in server.json("/slots")] == [True, False]


def test_a_slot_is_saved_erased_and_restored(server):
    prompt = "Something that only this slot has seen. " * 8

    def cached():
        return server.json("/completion", prompt=prompt, n_predict=2, ignore_eos=True, id_slot=1)["timings"]["cache_n"]

    cached()
    saved = server.json("/slots/1?action=save", filename="slot_1.bin")
    assert saved["n_saved"] == server.json("/v1/snapshots/slot_1.bin")["tokens"] == len(prompt) + 2
    assert server.post("/slots/1?action=erase").json() == {"id_slot": 1, "n_erased": len(prompt) + 2}
    assert server.post("/slots/1?action=save", filename="empty").status_code == 400
    assert server.json("/slots/1?action=restore", filename="slot_1.bin")["n_restored"] == saved["n_saved"]
    assert cached() == len(prompt) - 1
    assert server.post("/slots/1?action=save", filename="../outside").status_code == 400
    assert server.post("/slots/2?action=erase").status_code == 400
