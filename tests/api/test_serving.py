"""The server under load, with clients that leave, and around the engine's start and end."""

import http.client
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pillion.api.wire import replies
from pillion.engine import Engine, Reply
from tests.support.serving import HELLO, PATIENCE, serving, wait_until

ENDLESS = {
    "/v1/completions": {"prompt": "a", "ignore_eos": True},
    "/v1/chat/completions": {"messages": HELLO, "ignore_eos": True},
    "/v1/responses": {"input": HELLO, "ignore_eos": True},
    "/v1/messages": {"messages": HELLO, "ignore_eos": True},
    "/completion": {"prompt": "a", "ignore_eos": True},
}


def start(server, path, **body):
    """Sends a request, and leaves reading the answer or hanging up to the caller."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=PATIENCE)
    connection.request("POST", path, json.dumps(body))
    return closing(connection)


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.request("GET", "/metrics").text)
    return sum(s.value for family in families for s in family.samples if (s.name, s.labels) == (name, labels))


def test_while_loading_health_and_requests_get_503_and_the_page_loads():
    with serving(None) as server:
        health = server.request("GET", "/health")
        assert (health.status_code, health.json()["error"]["message"]) == (503, "Loading model")
        assert server.post("/v1/messages", messages=HELLO).json()["error"]["type"] == "overloaded_error"
        assert server.request("GET", "/").status_code == 200


def test_a_stopped_server_takes_no_connection():
    with serving(None) as server:
        pass
    with pytest.raises(ConnectionRefusedError):
        start(server, "/completion")


def test_with_every_slot_and_the_queue_full_health_answers_and_the_next_request_gets_429(server, model):
    model.hold()
    with ExitStack() as stack:
        accepted = [stack.enter_context(start(server, "/v1/completions", prompt="a", max_tokens=2)) for _ in range(4)]
        wait_until(lambda: len(server.engine.status().requests) == 4)
        refused = server.post("/v1/completions", prompt="a")
        assert (refused.status_code, int(refused.headers["Retry-After"]) >= 1) == (429, True)
        assert server.json("/health") == {"status": "ok", "backend": server.engine.status().backend}
        model.release()
        assert [connection.getresponse().status for connection in accepted] == [200] * 4


def test_choices_that_do_not_all_fit_are_all_given_up(server, model):
    model.hold()
    before = server.engine.status().totals.requests.get("length", 0)
    with server.engine.complete("b", max_tokens=1) as other:
        assert server.post("/v1/completions", prompt="a", ignore_eos=True, n=4).status_code == 429
        model.release()
        other.wait()
    wait_until(lambda: not server.engine.status().requests)
    assert server.engine.status().totals.requests["length"] == before + 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_client_that_leaves_cancels_its_reply_alone(server, model, monkeypatch, path, stream):
    cancelled, cancel = [], Reply.cancel
    monkeypatch.setattr(Reply, "cancel", lambda reply: cancel(reply) or cancelled.append(reply))
    model.hold()
    with start(server, "/v1/completions", prompt="b", max_tokens=5, ignore_eos=True) as staying:
        assert model.holding.wait(PATIENCE)
        with start(server, path, **ENDLESS[path], stream=stream, id_slot=1):
            wait_until(lambda: len(server.engine.status().requests) == 2)
        wait_until(lambda: server.service.slots.get(1) in cancelled)
        model.release()
        assert json.load(staying.getresponse())["usage"]["completion_tokens"] == 5
    assert server.service.slots[1].outcome.finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("/v1/chat/completions", b": keep-alive"),
        ("/v1/messages", b"event: ping"),
        ("/v1/responses", b"event: response.in_progress"),
    ],
)
def test_a_waiting_stream_gets_its_headers_at_once_and_then_keep_alives(server, model, monkeypatch, path, line):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 1e9)
    model.hold()
    with start(server, path, **ENDLESS[path], stream=True) as connection:
        response = connection.getresponse()
        assert response.status == 200
        monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0)
        assert [response.readline().strip() for _ in range(12)].count(line) >= 2


def test_streams_that_share_their_writes_keep_one_event_per_token(server, model, monkeypatch):
    monkeypatch.setattr(replies, "WRITES_PER_SECOND", 1)
    text = "Many tokens. " * 20
    model.say(text)
    model.hold()
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(server.events, "/completion", prompt=prompt) for prompt in "abc"]
        wait_until(lambda: len(server.engine.status().requests) == 3)
        model.release()
    for stream in streams:
        assert [event["content"] for event in stream.result()] == [*text, "", ""]


@pytest.mark.parametrize("path", ENDLESS)
def test_a_reply_that_fails_midway_ends_in_an_error(server, model, monkeypatch, path):
    monkeypatch.setattr(model, "logits", lambda position, logits: logits * np.nan if position == 2 else logits)
    last = server.events(path, **ENDLESS[path])[-1]
    assert last.get("response", last)["error"]["message"]
    assert server.post(path, **ENDLESS[path]).status_code == 500


def test_a_reply_that_a_shutdown_cuts_off_does_not_pass_for_complete(tiny_model, model):
    model.hold(after_tokens=2)
    with Engine(tiny_model(layers=1), threads=1) as engine, serving(engine) as server:
        assert server.json("/health") == {"status": "ok", "backend": server.engine.status().backend}
        with start(server, "/v1/completions", prompt="a", ignore_eos=True) as connection:
            assert model.holding.wait(PATIENCE)
            assert not engine.drain(0)
            assert server.request("GET", "/health").status_code == 503
            wait_until(lambda: server.service.slots)
            server.service.slots[0].cancel()
            model.release()
            assert connection.getresponse().status == 503


def test_metrics_add_up_the_replies(server):
    def totals():
        names = ["pillion_prompt_tokens_total", "pillion_completion_tokens_total"]
        return np.array(
            [*(metric(server, name) for name in names), metric(server, "pillion_requests_total", ending="length")]
        )

    before = totals()
    server.json("/v1/completions", prompt="abc", max_tokens=7, ignore_eos=True)
    assert (totals() - before).tolist() == [3, 7, 1]
    assert metric(server, "pillion_request_seconds_total", phase="decode") > 0


def test_the_log_has_counts_and_no_text(server, model, caplog, monkeypatch):
    monkeypatch.setattr(server.engine, "render", lambda conversation: int(str(conversation.messages)))
    model.say("private answer")
    with caplog.at_level(logging.DEBUG, "pillion"):
        server.json("/v1/completions", prompt="private question")
        server.post("/v1/completions", prompt="private question", grammar="private")
        failed = server.post("/apply-template", messages=[{"role": "user", "content": "private question"}])
    assert failed.status_code == 500
    assert "prompt: 16 tokens" in caplog.text
    assert "ValueError" in caplog.text
    assert "private" not in caplog.text
