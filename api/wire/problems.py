"""A failed request, before a dialect puts it into its own words."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field

from werkzeug.exceptions import HTTPException

from pillion.engine import (
    BusyError,
    ClosedError,
    ContextOverflowError,
    PillionError,
    RequestError,
    SnapshotNotFoundError,
    SnapshotSpaceError,
)

log = logging.getLogger(__name__)

# The first match counts, so subclasses come before their bases.
STATUSES: tuple[tuple[type[PillionError], int], ...] = (
    (SnapshotNotFoundError, 404),
    (SnapshotSpaceError, 507),
    (RequestError, 400),
    (BusyError, 429),
    (ClosedError, 503),
    (PillionError, 500),
)


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    param: str | None = None
    overflow: ContextOverflowError | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


def problem_of(error: Exception) -> Problem:
    """What to tell the client. An unexpected error is logged, and the client learns nothing of it."""
    if isinstance(error, HTTPException):
        headers = {name: value for name, value in error.get_headers() if name != "Content-Type"}
        return Problem(error.code or 500, error.description or error.name, headers=headers)
    if isinstance(error, PillionError):
        return Problem(
            status=next(status for kind, status in STATUSES if isinstance(error, kind)),
            message=str(error),
            param=error.field if isinstance(error, RequestError) else None,
            overflow=error if isinstance(error, ContextOverflowError) else None,
            headers={"Retry-After": str(error.retry_after)} if isinstance(error, BusyError) else {},
        )
    # An exception's message may quote the request, and prompts stay out of the log.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return Problem(500, "the server failed unexpectedly; its log has the cause")


def unsupported(feature: str, field: str) -> RequestError:
    return RequestError(f"{field}: {feature} is not supported", field)
