"""One engine's turn at one case: launches its server, sends requests, and records both."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perf import load
from perf.prose import PromptWriter
from perf.serving import client
from perf.serving.engines import EngineSpec
from perf.serving.records import WARM_UP, Case, LaunchRecord, RequestRecord, RunFolder
from perf.serving.server import LaunchError, Server, free_port, running

Messages = Sequence[Mapping[str, str]]
WARM_UP_PROMPT_TOKENS = 48
WARM_UP_REPLY_TOKENS = 4
CONTEXT_STEP = 256  # the peers pad a slot to this


@dataclass
class Run:
    """What all the trials of a run share."""

    folder: RunFolder
    threads: int
    seed: int
    programs: set[str]
    cold_turns: int
    request_fields: Mapping[str, Any]
    launches: int = 0


@dataclass(frozen=True)
class Request:
    """A text prompt gets exactly `reply_tokens`; a chat may end sooner."""

    role: str
    prompt: str | Messages
    reply_tokens: int
    fresh: bool = True
    delay: float = 0.0


@dataclass
class Launch:
    trial: Trial
    server: Server
    record: LaunchRecord
    requests: list[RequestRecord]

    def send(self, *requests: Request) -> list[str]:
        """Sends the requests side by side, and returns their answers."""
        bodies = [self._body(request) for request in requests]
        # Over a whole launch, a load that fell on one short request would average out.
        watch = load.Watch()
        streams = client.receive_together(self.server.port, bodies, [request.delay for request in requests])
        if requests[0].role != WARM_UP:
            self.record.disturbance = self.record.disturbance or watch.disturbance()
        self.server.find_children()
        return [self._note(*each) for each in zip(requests, bodies, streams, strict=True)]

    def _note(self, request: Request, body: dict[str, Any], stream: client.Stream) -> str:
        model, name = self.trial.engine.model, self.trial.run.folder.add_body(body)
        record = RequestRecord(self.record.number, request.role, name, request.fresh)
        if isinstance(request.prompt, str):
            record.prompt_tokens, record.reply_tokens = model.count_prompt(request.prompt), request.reply_tokens
        answer = client.parse(stream, record, model.count_piece)
        if record.error:
            record.error += f"; its log ends: {self.server.log_ending()}"
        self.requests.append(record)
        return answer

    def _body(self, request: Request) -> dict[str, Any]:
        prompt = request.prompt
        return {
            "model": self.trial.engine.model.path.name,
            **({"prompt": prompt, "ignore_eos": True} if isinstance(prompt, str) else {"messages": list(prompt)}),
            "max_tokens": request.reply_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.trial.run.request_fields,
        }


class Trial:
    def __init__(self, run: Run, engine: EngineSpec, case: Case, round_number: int) -> None:
        self.run, self.engine, self.case, self.round = run, engine, case, round_number
        # The seed leaves out the engine, so all engines get the same prompts.
        self.writer = PromptWriter(engine.model.count_prompt, (run.seed, case, round_number))

    @contextlib.contextmanager
    def launch(self, context: int, *, timed: bool = True, state: Path | None = None) -> Iterator[Launch]:
        """A warmed-up server with room for `context` tokens per client, and an empty state folder unless given one."""
        load.require_quiet_machine(self.run.programs)
        warm_up = Request(WARM_UP, self.writer.prompt(WARM_UP_PROMPT_TOKENS), WARM_UP_REPLY_TOKENS)
        context = (context // CONTEXT_STEP + 1) * CONTEXT_STEP
        slots, port, model = self.case.clients, free_port(), self.engine.model.path
        values = {"host": client.HOST, "port": port, "threads": self.run.threads, "slots": slots}
        values |= {"context": context, "total_context": context * slots}
        # A run folder is made to be shared, so it names files without their folders.
        shown = self.engine.shown(values | {"model": model.name, "state": "STATE"})
        self.run.launches += 1
        record = LaunchRecord(self.run.launches, self.engine.name, self.case, self.round, timed, shown)
        requests: list[RequestRecord] = []
        watch = load.Watch()
        try:
            with tempfile.TemporaryDirectory() as empty:
                arguments = self.engine.arguments(values | {"model": model, "state": state or empty})
                with running([*self.engine.program, *arguments], port, record) as server:
                    launch = Launch(self, server, record, requests)
                    launch.send(warm_up)
                    yield launch
        except LaunchError as error:
            record.error = str(error)
            self.run.folder.add_launch(record, requests)
            raise
        record.disturbance = record.disturbance or watch.disturbance()
        self.run.folder.add_launch(record, requests)
