"""A streaming client. It shares the cores with the server, so it only notes arrival times, and parses afterwards."""

import http.client
import json
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from perf.serving.records import Event, RequestRecord, Usage

HOST = "127.0.0.1"
SILENCE_SECONDS = 3600  # a long prompt on a slow laptop sends nothing for many minutes
ERROR_CHARACTERS = 300


@dataclass
class Stream:
    sent: float
    lines: list[tuple[float, bytes]] = field(default_factory=list)
    error: str | None = None


def receive_together(port: int, bodies: Sequence[dict[str, Any]], delays: Sequence[float]) -> list[Stream]:
    """Each body is sent its delay after one common moment."""
    streams: dict[int, Stream] = {}
    together = threading.Barrier(len(bodies))

    def fetch(index: int) -> None:
        together.wait()
        time.sleep(delays[index])
        streams[index] = _receive(port, bodies[index])

    # Daemons, so that an interrupt need not wait for a long reply.
    threads = [threading.Thread(target=fetch, args=(index,), daemon=True) for index in range(len(bodies))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [streams[index] for index in range(len(bodies))]


def _receive(port: int, body: dict[str, Any]) -> Stream:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    payload = json.dumps(body).encode()
    connection = http.client.HTTPConnection(HOST, port, timeout=SILENCE_SECONDS)
    stream = Stream(sent=time.perf_counter())
    try:
        connection.request("POST", path, payload, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            stream.error = f"HTTP {response.status}: {response.read(ERROR_CHARACTERS).decode(errors='replace')}"
            return stream
        for line in response:
            if line.startswith((b"data:", b"error:")):
                stream.lines.append((time.perf_counter(), line))
    except (OSError, http.client.HTTPException) as error:
        stream.error = f"the connection failed: {error!r}"
    finally:
        connection.close()
    return stream


def parse(stream: Stream, record: RequestRecord, count_tokens: Callable[[str], int]) -> str:
    """Fills in the record, and returns the answer without its reasoning."""
    record.sent, record.error = round(stream.sent, 6), stream.error
    answer, finished = "", False
    for arrived, line in stream.lines:
        name, _, data = line.strip().partition(b":")
        if data.strip() == b"[DONE]":
            break
        try:
            chunk = json.loads(data.decode(errors="replace"))
            if name == b"error" or chunk.get("error"):
                record.error = f"the server reported an error: {json.dumps(chunk)[:ERROR_CHARACTERS]}"
                break
            if usage := chunk.get("usage"):
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                record.usage = Usage(
                    int(usage["prompt_tokens"]), int(usage["completion_tokens"]), cached and int(cached)
                )
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {"content": choice.get("text")}
                content = delta.get("content") or ""
                text = (delta.get("reasoning_content") or "") + content
                answer += content
                finished = finished or bool(choice.get("finish_reason"))
                # An empty event in mid-reply is a token without text, such as half a character.
                if text or not (finished or "role" in delta):
                    record.events.append(Event(round(arrived - stream.sent, 6), text, count_tokens(text)))
        except ValueError, KeyError, TypeError, AttributeError:
            record.error = record.error or f"an event is malformed: {line[:ERROR_CHARACTERS]!r}"
            break
    if not finished:
        record.error = record.error or "the stream ended before the reply had finished"
    return answer
