"""Decides whether a request's stream can be believed, and reads its timings if so."""

from dataclasses import dataclass

from perf.serving.records import RequestRecord, Usage

# Some tokens have no text, and the same text can be cut into tokens in more than one way.
COUNT_TOLERANCE = 0.05
# A beginning-of-text token is the same in every prompt.
SHARED_TOKENS = 1
# Events this much closer together than the average were sent at once.
BURST_SHARE = 0.1


class RejectedError(Exception):
    """Says why some requests give no figure."""


@dataclass(frozen=True)
class Reply:
    """A request that passed every check. Times are on the launch's clock."""

    sent: float
    first: float
    last: float
    usage: Usage
    events: int
    later_tokens: int  # those that arrived after the first content
    text: str

    @property
    def wait(self) -> float:
        return self.first - self.sent

    @property
    def decode_rate(self) -> float:
        if self.later_tokens <= 0 or self.last <= self.first:
            raise RejectedError("the whole reply arrived at once, so it has no decode rate")
        return self.later_tokens / (self.last - self.first)

    @property
    def packed(self) -> bool:
        return not _close(self.events, self.usage.completion_tokens)


def accept(request: RequestRecord) -> Reply:
    usage = _checked_usage(request)
    events = request.events
    first = next(event.seconds for event in events if event.text)
    last = events[-1].seconds
    burst_end = first + BURST_SHARE * (last - first) / len(events)
    opening = [event for event in events if event.seconds <= burst_end]
    one_each = len(events) == usage.completion_tokens
    opening_tokens = len(opening) if one_each else sum(event.tokens for event in opening)
    return Reply(
        sent=request.sent,
        first=request.sent + first,
        last=request.sent + last,
        usage=usage,
        events=len(events),
        later_tokens=usage.completion_tokens - opening_tokens if len(opening) < len(events) else 0,
        text=request.text,
    )


def _checked_usage(request: RequestRecord) -> Usage:
    usage = request.usage
    if request.error:
        raise RejectedError(request.error)
    if not request.text:
        raise RejectedError("the reply has no text")
    if usage is None:
        raise RejectedError("the server reported no usage")
    reported, counted = usage.completion_tokens, sum(event.tokens for event in request.events)
    if len(request.events) != reported and not _close(counted, reported):
        raise RejectedError(
            f"usage is misreported: it says {reported} tokens, but {len(request.events)} events held {counted}"
        )
    if request.prompt_tokens is not None and not _close(request.prompt_tokens, usage.prompt_tokens):
        raise RejectedError(
            f"usage is misreported, or the prompt was cut: it says {usage.prompt_tokens} prompt tokens "
            f"of {request.prompt_tokens}"
        )
    if request.reply_tokens not in (None, reported):
        raise RejectedError(f"the reply has {reported} tokens, not the {request.reply_tokens} asked for")
    if request.fresh and (usage.cached_tokens or 0) > SHARED_TOKENS:
        raise RejectedError(f"{usage.cached_tokens} tokens of a prompt that should be cold came from a cache")
    return usage


def _close(counted: int, reported: int) -> bool:
    return abs(counted - reported) <= 1 + COUNT_TOLERANCE * reported
