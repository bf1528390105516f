import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pillion.engine.errors import RequestError
from pillion.engine.options import Options
from pillion.engine.text import TextCodec
from pillion.engine.text.reply_parser import StopStrings
from tests.support.chat_models import gather, scripted, wanting
from tests.support.vocabularies import vocabulary


@pytest.fixture(scope="module")
def codec():
    controls = ("<s>", "</s>", "<|im_end|>", "<hidden>", "<never>")
    codec = TextCodec(vocabulary("gpt2", "ab ST", controls=controls, suppress_tokens=np.array([4, 9999])))
    yield codec
    codec.close()


def begin(codec, **options):
    return codec.generation(codec.raw_prompt("a"), Options(**options))


def rows(codec, text):
    return [wanting(token, codec.tokenizer.size) for token in codec.tokenizer.encode(text)]


def test_no_delta_holds_part_of_a_character(codec):
    generation = begin(codec)
    assert [generation.step(row).text for row in rows(codec, "é😀")] == ["", "é", "", "", "", "😀"]


def test_a_character_that_is_cut_off_becomes_a_replacement(codec):
    reply = gather(begin(codec, max_tokens=3), rows(codec, "x😀"))
    assert (reply.text, reply.finish_reason) == ("x\ufffd", "length")


@pytest.mark.parametrize("end", ["</s>", "<|im_end|>"])
def test_every_end_token_stops_and_control_tokens_stay_hidden(codec, end):
    generation = begin(codec)
    reply = gather(generation, rows(codec, f" x<hidden>y \n{end}z"))
    assert (reply.text, reply.finish_reason) == (" xy \n", "end")
    assert codec.tokenizer.decode(generation.tokens[-1:]) == end


def test_suppressed_tokens_and_ignored_ends_are_passed_over(codec):
    logits = np.zeros(codec.tokenizer.size + 7, np.float32)
    logits[[1, 2, 4, 50, -1]] = 20, 20, 30, 10, 40  # the last one is padding
    assert begin(codec, temperature=0).step(logits).token == 1
    assert begin(codec, temperature=0, ignore_eos=True).step(logits).token == 50


def test_a_token_that_has_no_logit_is_never_sampled(codec):
    last = codec.tokenizer.size - 1
    logits = np.full(last, -30, np.float32)
    assert begin(codec, logit_bias={last: 100}, logprobs=2).step(logits).token < last


def test_a_stop_string_is_found_across_tokens_and_never_shown(codec):
    generation = begin(codec, stop=["b STOP", "zz"])
    pieces = [generation.step(row).text for row in rows(codec, "ab STab STOP")]
    assert "".join(pieces) == "ab STa"
    assert pieces[0] == "a"
    assert (generation.finish_reason, generation.stop_string) == ("stop_string", "b STOP")


def test_held_text_is_released_by_any_ending(codec):
    assert scripted(codec, "x ST", {"stop": "STOP"}).text == "x ST"
    generation = begin(codec, stop="STOP")
    assert gather(generation, rows(codec, "x ST")).text == "x "
    last = generation.finish("cancelled")
    assert (last.token, last.text, generation.finish_reason) == (None, "ST", "cancelled")


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_stop_strings_do_not_depend_on_the_cuts(pieces, strings):
    text = "".join(pieces)
    prefixes = (text[:end] for end in range(len(text) + 1))
    cut = [prefix[: -len(s)] for prefix in prefixes for s in sorted(strings, key=len)[::-1] if prefix.endswith(s)]
    stops = StopStrings(strings)
    assert "".join(map(stops.feed, pieces)) + stops.feed("", last=True) == (cut[0] if cut else text)


def test_logprobs_are_the_models_own(codec):
    logits = np.random.default_rng(0).standard_normal(codec.tokenizer.size).astype(np.float32)
    expected = logits - np.log(np.exp(logits.astype(float)).sum())
    scored = begin(codec, logprobs=3, temperature=0.3, logit_bias={70: 50}).step(logits).logprob
    assert (scored.token, scored.piece) == (70, codec.tokenizer.piece(70))
    assert [each.token for each in scored.alternatives] == np.argsort(-logits)[:3].tolist()
    for each in (scored, *scored.alternatives):
        assert each.logprob == pytest.approx(expected[each.token], abs=1e-5)


def test_a_reply_of_no_tokens_is_finished_at_once(codec):
    assert begin(codec, max_tokens=0).finish_reason == "length"


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("temperature", value) for value in (-1, math.nan, math.inf, "hot", None)],
        *[("max_tokens", value) for value in (-1, 1.5, True)],
        *[("logit_bias", value) for value in ({10**6: 1}, {"1": 1}, {1: math.nan}, {1: math.inf}, [1])],
        *[("stop", value) for value in ([1], ["a"] * 65, ["a" * 1025], 7)],
        *[("top_p", 1.1), ("min_p", -0.1), ("top_k", -2), ("repeat_penalty", 0), ("seed", 2**64)],
        *[("logprobs", 101), ("ignore_eos", "yes"), ("constraint", "json"), ("snapshot", 1), ("priority", "high")],
    ],
)
def test_a_bad_option_is_named(codec, field, value):
    with pytest.raises(RequestError) as caught:
        begin(codec, **{field: value})
    assert caught.value.field == field


@pytest.mark.parametrize("prompt", ["", [], [10**6], [[1]], None, b"a"])
def test_a_bad_prompt_is_named(codec, prompt):
    with pytest.raises(RequestError) as caught:
        codec.raw_prompt(prompt)
    assert caught.value.field == "prompt"
