"""What a device does for the runner: it turns its stretches of the graph into native calls, and holds their state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from pillion.engine.backend import StateStore
from pillion.engine.batch import Batch
from pillion.engine.graph import Floats, Node


class Segment(NamedTuple):
    """A native function of one integer, which returns zero on success, and that integer."""

    entry: int
    argument: int


class Device(StateStore, Protocol):
    """Its pages and slots have the whole state layout; the parts of layers placed elsewhere are never used."""

    def lower(
        self, stretches: Sequence[Sequence[Node]], batch: Batch, exchange: Mapping[Node, Floats]
    ) -> list[Segment]:
        """One segment for each stretch of nodes; called once.

        `exchange` holds host rows for the logits and for each value that passes between devices. A segment
        reads those it needs and writes those it makes. Rows are aligned and padded to 64 bytes.
        """

    def begin_step(self) -> None:
        """The batch has been filled, and the segments are about to run."""

    def peaks(self) -> Floats | None:
        """As `Backend.peaks`, with perhaps more rows. Only the device that makes the logits is asked."""

    def end_step(self, status: int) -> None:
        """Raises if `status` is one of this device's failures."""
