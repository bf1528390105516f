"""Failures that are the user's to fix. Each message is one line and names the cause."""


class PillionError(Exception):
    """The base of every error that is shown as a message and not as a traceback."""


class ModelError(PillionError):
    """The model cannot be found, read or run."""


class SettingError(PillionError):
    """An engine option is invalid or asks for more than the machine has."""


class RequestError(PillionError):
    """A request is invalid. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextOverflowError(RequestError):
    """The prompt does not fit in the context."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(f"the prompt has {tokens} tokens, but the context holds {context}, reply included")
        self.tokens, self.context = tokens, context


class BusyError(PillionError):
    """The queue is full; the same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ClosedError(PillionError):
    """The engine is shutting down and takes no more requests."""


class GenerationError(PillionError):
    """One reply failed after it was accepted. The engine goes on serving."""


class SnapshotError(RequestError):
    """A snapshot has a bad name, is damaged or belongs to another model."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "snapshot")


class SnapshotNotFoundError(SnapshotError):
    """No snapshot of this model has that name."""


class SnapshotSpaceError(SnapshotError):
    """The quota or the disk is full."""


class StateLostError(PillionError):
    """A backend lost its device, and every page and slot with it. Its next forward pass works again."""
