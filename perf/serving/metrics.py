"""The figures that each scenario's replies give."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perf.serving.checks import RejectedError, Reply
from perf.serving.records import Case, LaunchRecord


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str

    @property
    def is_rate(self) -> bool:
        return self.unit == "tokens/s"


FIRST_TOKEN = Metric("first token", "s")
PREFILL = Metric("prefill", "tokens/s")
DECODE = Metric("decode", "tokens/s")
AGGREGATE = Metric("aggregate", "tokens/s")
LATER_TURNS = Metric("first token of later turns", "s")
COLD_START = Metric("first token before it", "s")
WARM_START = Metric("first token after it", "s")
IDLE = Metric("CPU use", "% of a core")


def measure_trial(case: Case, launch: LaunchRecord, replies: Mapping[str, Sequence[Reply]]) -> dict[Metric, float]:
    """`replies` are those of one engine in one round, by role."""
    first = {role: each[0] for role, each in replies.items()}
    match case.scenario:
        case "single":
            reply = first["single"]
            prefill = reply.usage.prompt_tokens / reply.wait
            return {FIRST_TOKEN: reply.wait, PREFILL: prefill, DECODE: reply.decode_rate}
        case "clients":
            clients = replies["client"]
            seconds = max(reply.last for reply in clients) - min(reply.sent for reply in clients)
            return {AGGREGATE: sum(reply.usage.completion_tokens for reply in clients) / seconds}
        case "voice" | "agent":
            return {LATER_TURNS: statistics.median(reply.wait for role, reply in first.items() if role != "turn 1")}
        case "restart":
            if "after" not in first:
                raise RejectedError("the run was interrupted before the restart")
            return {COLD_START: first["before"].wait, WARM_START: first["after"].wait}
        case "overtake":
            if first["long"].first < first["short"].sent:
                raise RejectedError("the long prompt was done before the short request was sent; use a longer one")
            return {FIRST_TOKEN: first["short"].wait}
        case "tasks":
            return {Metric(f"decode, {role}", DECODE.unit): reply.decode_rate for role, reply in first.items()}
        case "idle":
            if launch.idle_cores is None:
                raise RejectedError("a process of the server ended while it was idle")
            return {IDLE: 100 * launch.idle_cores}
