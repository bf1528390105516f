"""The arithmetic, on streams whose arrival times are given."""

import json

import pytest

from perf.model import Traffic
from perf.serving.checks import RejectedError, accept
from perf.serving.client import Stream, parse
from perf.serving.metrics import FIRST_TOKEN, measure_trial
from perf.serving.records import Case, RequestRecord


def request(events, tokens, *, sent=100.0, cached=0, prompt_tokens=50, reply_tokens=None, extra=()):
    """`events` are (seconds after sending, text), and a character is a token."""
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": tokens,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    chunks = [(0.01, {"choices": [{"delta": {"role": "assistant", "content": None}}]})]
    chunks += [(seconds, {"choices": [{"delta": {"content": text}}]}) for seconds, text in events]
    chunks += [*extra, (99, {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": usage})]
    record = RequestRecord(1, "single", "", True, 50, reply_tokens)
    parse(Stream(sent, [(sent + at, f"data: {json.dumps(chunk)}\r\n".encode()) for at, chunk in chunks]), record, len)
    return record


STEADY = [(2 + index / 10, "x") for index in range(40)]


@pytest.mark.parametrize(
    "events",
    [
        STEADY,
        [(2 + 0.4 * index, "xxxx") for index in range(10)],
        [(2 + 0.4 * (index // 4) + index * 1e-6, "x") for index in range(40)],
        [(seconds, "" if index % 3 == 1 else text) for index, (seconds, text) in enumerate(STEADY)],
        STEADY[:20] + STEADY[21:],
    ],
    ids=["one by one", "coalesced", "in bursts", "tokens without text", "an event withheld"],
)
def test_ten_tokens_a_second_are_measured_as_ten(events):
    reply = accept(request(events, 40))
    assert reply.wait == pytest.approx(2)
    assert reply.decode_rate == pytest.approx(10, rel=1e-3)


def test_an_early_empty_event_is_not_the_first_token():
    assert accept(request([(0.1, ""), *STEADY], 40)).wait == pytest.approx(2)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (request(STEADY, 45), "misreported"),
        (request(STEADY, 20), "misreported"),
        (request([(seconds, "xx") for seconds, _ in STEADY[:10]], 40), "misreported"),
        (request(STEADY, 40, prompt_tokens=100), "100 prompt tokens of 50"),
        (request(STEADY, 40, reply_tokens=64), "not the 64 asked for"),
        (request(STEADY, 40, cached=2), "from a cache"),
        (request([], 0), "no text"),
        (request([(2, "x" * 40)], 40), "arrived at once"),
        (request(STEADY, 40, extra=[(7, {"error": {"message": "out of memory"}})]), "out of memory"),
        (request(STEADY, 40, extra=[(7, ["not", "a", "chunk"])]), "malformed"),
    ],
)
def test_what_cannot_be_believed_is_rejected(record, reason):
    with pytest.raises(RejectedError, match=reason):
        _ = accept(record).decode_rate


def test_overtaking_needs_a_prefill_to_overtake():
    def measure(short_sent):
        replies = {"long": [accept(request(STEADY, 40))], "short": [accept(request([(0.5, "x")], 1, sent=short_sent))]}
        return measure_trial(Case("overtake", 50, 40, 2), None, replies)

    assert measure(101) == {FIRST_TOKEN: pytest.approx(0.5)}
    with pytest.raises(RejectedError, match="use a longer one"):
        measure(103)


def test_a_window_bounds_the_bytes_read():
    assert Traffic(1000, 7, ((None, 10), (20, 100))).bytes_at(50) == 1000 + 7 + 50 * 10 + 20 * 100
