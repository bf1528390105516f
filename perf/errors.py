"""The harness's own failure."""

from pillion.engine.errors import PillionError


class BenchmarkError(PillionError):
    """A benchmark cannot give figures that deserve trust."""
