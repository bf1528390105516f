import pytest

from tests.support.serving import CITY, HELLO

SYSTEM = [{"role": "system", "content": "You keep the house and answer by voice. " * 6}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def test_a_snapshot_from_creation_to_deletion(server):
    created = server.json("/v1/snapshots", name="house", messages=SYSTEM, tools=TOOLS)
    assert created == server.json("/v1/snapshots/house") == server.post("/v1/snapshots/house/restore").json()
    assert created in server.json("/v1/snapshots")["data"]
    usage = server.json("/v1/chat/completions", messages=SYSTEM + HELLO, tools=TOOLS, max_tokens=1)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= created["tokens"] > 240
    assert server.request("DELETE", "/v1/snapshots/house").json()["deleted"]
    assert server.request("GET", "/v1/snapshots/house").status_code == 404


def test_an_imported_snapshot_serves_only_requests_that_name_it(server):
    prompt = "Text that leaves this server and comes back. " * 6

    def cached(**fields):
        server.engine.forget(server.engine.tokenize(prompt))
        return server.json("/v1/completions", prompt=prompt, max_tokens=0, **fields)["timings"]["cache_n"]

    size = server.json("/v1/snapshots", name="leaving", prompt=prompt)["bytes"]
    exported = server.request("GET", "/v1/snapshots/leaving/content")
    assert int(exported.headers["Content-Length"]) == len(exported.content) == size
    server.request("DELETE", "/v1/snapshots/leaving")
    assert server.request("PUT", "/v1/snapshots/cut/content", data=exported.content[:-9]).status_code == 400
    assert server.request("PUT", "/v1/snapshots/back/content", data=exported.content).json()["imported"]
    assert cached() < 20
    assert cached(snapshot="back") > 200


@pytest.mark.parametrize(
    "body", [{"name": "../up", "prompt": "a"}, {"name": "a"}, {"name": "a", "prompt": "a", "messages": HELLO}]
)
def test_a_bad_snapshot_request_is_refused(server, body):
    assert server.post("/v1/snapshots", **body).status_code == 400
