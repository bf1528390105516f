"""An OpenAI-compatible server with known timing, a token per byte, and one fault of the caller's choice."""

import argparse
import json
import os
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path

FIRST_TOKEN_SECONDS = 0.05
TOKEN_SECONDS = 0.01


def shared_length(first, second):
    return sum(takewhile(bool, map(str.__eq__, first, second, strict=False)))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        chat, count = "messages" in body, body["max_tokens"]
        prompt = (
            "".join(f"<{m['role']}>{m['content']}" for m in body["messages"]) + "<assistant>"
            if chat
            else body["prompt"]
        )
        faulty = options.fault if history else None  # the warm-up goes well
        if faulty == "refuses":
            self.send_error(500)
            return
        cached = max((shared_length(prompt, earlier) for earlier in history), default=0)
        if faulty == "cache":
            cached = len(prompt) // 2
        seed = zlib.crc32(prompt.encode()) + (cached if faulty == "drifts" else 0)
        reply = (f"{seed % 1000:03} " * count)[:count]
        history.append(prompt + reply)
        if options.state:
            with (options.state / "history").open("a") as stream:
                print(json.dumps(prompt + reply), file=stream)

        self.do_GET()
        self.emit({"choices": [{"delta": {"role": "assistant", "content": ""}}]} if chat else None)
        time.sleep(FIRST_TOKEN_SECONDS)
        step = 4 if faulty == "coalesces" else 1
        for start in range(0, count // 2 if faulty == "misreports" else count, step):
            if faulty == "dies" and start > count // 2:
                os._exit(1)
            time.sleep(step * TOKEN_SECONDS)
            text = reply[start : start + step]
            self.emit({"choices": [{"delta": {"content": text}} if chat else {"text": text}]})
        self.emit({"choices": [{"finish_reason": "length"}]})
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        self.emit({"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}})
        self.wfile.write(b"data: [DONE]\n\n")

    def emit(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode() if chunk else b": keep-alive\n\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 64


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--version", action="version", version="version: 7 (fake)")
    parser.add_argument("--port", type=int)
    parser.add_argument("--state", type=Path, help="keeps the cache across launches")
    parser.add_argument("--fault")
    options = parser.parse_args()
    if options.fault == "cannot-start":
        raise SystemExit("no such tensor")
    history = []
    if options.state and (options.state / "history").exists():
        history += map(json.loads, (options.state / "history").read_text().splitlines())
    Server(("127.0.0.1", options.port), Handler).serve_forever()
