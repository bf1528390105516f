import json
import socket

import pytest

from pillion.api.server.guards import Guards
from pillion.api.wire.bodies import MAX_BODY_BYTES
from tests.support.serving import HELLO, PATIENCE, serving


@pytest.fixture(scope="module")
def locked(engine):
    with serving(engine, Guards(["first", "second"], ["pillion.lan"], ["https://app.example"])) as server:
        yield server


@pytest.fixture(scope="module")
def routes(server):
    paths = server.json("/openapi.json")["paths"]
    return [(method.upper(), path.format(name="main.js", slot=0)) for path in paths for method in paths[path]]


def test_every_route_refuses_a_foreign_host_or_origin(server, routes):
    for headers in ({"Host": "foreign.example"}, {"Origin": "https://foreign.example"}):
        assert {server.request(*route, headers=headers).status_code for route in [*routes, ("GET", "/absent")]} == {403}


def test_only_health_and_the_pages_files_answer_without_the_key(locked, routes):
    answering = [path for method, path in routes if locked.request(method, path).status_code != 401]
    assert sorted(answering) == ["/", "/health", "/web/main.js"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer first"}, 200),
        ({"x-api-key": "second", "Authorization": "Bearer other"}, 200),
        ({"Authorization": "Bearer firs"}, 401),
        ({"Authorization": "Bearer "}, 401),
        ({"x-api-key": "fïrst"}, 401),
    ],
)
def test_either_header_carries_the_key(locked, headers, status):
    assert locked.request("GET", "/v1/models", headers=headers).status_code == status


def test_what_answers_without_the_key_says_nothing_of_the_model_or_the_server(locked):
    assert locked.request("GET", "/health").json() == {"status": "ok"}
    assert locked.request("GET", "/health", headers={"x-api-key": "first"}).json()["backend"].startswith("cpu")
    assert {locked.request("GET", f"/web/{name}").status_code for name in ("..%2Fstatistics.py", "a/b")} <= {401, 404}
    assert locked.request("OPTIONS", "/v1/models").status_code == 401
    with serving(None) as empty:
        assert locked.request("GET", "/").content == empty.request("GET", "/").content


def test_a_refusal_is_in_the_routes_dialect(locked):
    assert locked.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert locked.post("/v1/responses").json()["error"]["code"] == "invalid_api_key"
    assert locked.post("/completion").json()["error"]["code"] == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "pillion.lan:8080", "Origin": "http://pillion.lan:8080"}, 200),
        ({"Host": "localhost.foreign.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "[::"}, 400),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
    ],
)
def test_hosts_and_origins(locked, headers, status):
    assert locked.request("GET", "/health", headers=headers).status_code == status


def test_a_server_on_the_network_answers_to_addresses_and_its_machines_name(engine):
    with serving(engine, Guards(["key"], exposed=True)) as server:
        hosts = ["192.0.2.1:8080", socket.gethostname(), "foreign.example"]
        assert [server.request("GET", "/health", headers={"Host": host}).status_code for host in hosts] == [
            200,
            200,
            403,
        ]


def test_an_admitted_origin_passes_the_browsers_check(locked):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    response = locked.request("OPTIONS", "/v1/chat/completions", headers=headers)
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
    assert response.headers["Access-Control-Allow-Headers"] == "authorization"


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b'{"messages": "\xff"}', 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", 400, "deeper than 64"),
        (b"[" * 100_000, 400, "deeper than 64"),
        (json.dumps({"messages": HELLO * 10_001}), 400, "at most 10000"),
        (json.dumps({"a": [0] * (1 << 20)}), 400, "1,048,576 values"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "32 MiB"),
    ],
    ids=["cut", "encoding", "list", "deep", "very deep", "many messages", "many values", "large"],
)
def test_limits_and_malformed_bodies(server, data, status, words):
    response = server.request("POST", "/v1/chat/completions", data=data)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_a_body_saved_on_windows_is_read(server):
    assert server.request("POST", "/tokenize", data=b'\xef\xbb\xbf{\r\n"content": "a"}\r\n').json() == {"tokens": [97]}


@pytest.mark.parametrize(
    ("method", "key", "host", "status"),
    [
        ("PUT", "first", "localhost", 100),
        ("PUT", "wrong", "localhost", 413),
        ("PUT", "first", "foreign.example", 413),
        ("POST", "first", "localhost", 413),
    ],
)
def test_only_an_upload_that_passes_the_guards_may_be_huge(locked, method, key, host, status):
    with socket.create_connection(("127.0.0.1", locked.port), PATIENCE) as connection:
        expect = "Expect: 100-continue\r\n" if status == 100 else ""
        headers = f"Host: {host}\r\nx-api-key: {key}\r\nContent-Length: {1 << 30}\r\n{expect}"
        connection.sendall(f"{method} /v1/snapshots/big/content HTTP/1.1\r\n{headers}\r\n".encode())
        assert connection.recv(12) == f"HTTP/1.1 {status}".encode()


def test_a_route_for_a_feature_that_is_lacking_names_it(server):
    lacking, unknown = server.post("/v1/embeddings", input="a"), server.post("/v1/chat")
    assert (lacking.status_code, unknown.status_code) == (400, 404)
    assert "embeddings" in lacking.json()["error"]["message"]
