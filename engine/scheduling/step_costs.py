"""How long a step with drafts takes, in plain steps of the same replies. Medians, since any step may be held up."""

from collections import defaultdict, deque
from statistics import median_low

STEP_ROWS = (2, 4, 6, 8, 12, 16)  # kernels take rows in groups, so a size between these costs as much as the next
_GUESSED_ROW_COST = 0.13  # of a step with one row
_TIMES_KEPT = 5
_STEPS_REMEMBERED = 256
_STEPS_COMPARED = 32


class StepCosts:
    def __init__(self) -> None:
        self._plain: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))
        self._ratios: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))
        self._row_costs = deque([_GUESSED_ROW_COST], _TIMES_KEPT)
        self._steps = 0

    def of(self, replies: int, rows: int) -> float:
        """What other sizes suggest counts as one measurement of this one."""
        row_cost = median_low(self._row_costs)
        return median_low([(1 + row_cost * (rows - 1)) / (1 + row_cost * (replies - 1)), *self._ratios[replies, rows]])

    def plain_seconds(self, replies: int) -> float | None:
        return median_low(self._plain[replies]) if self._plain[replies] else None

    def record(self, replies: int, rows: int, seconds: float) -> None:
        self._steps += 1
        if self._steps % _STEPS_COMPARED == 0:
            self.forget_plain_steps()
        if self._steps % _STEPS_REMEMBERED == 0:
            self._ratios.clear()  # a size that once looked dear would never be measured again
            self._row_costs.append(_GUESSED_ROW_COST)
        if rows == replies:
            self._plain[replies].append(seconds)
        elif plain := self.plain_seconds(replies):
            self._ratios[replies, rows].append(ratio := max(1.0, seconds / plain))
            if replies == 1:
                self._row_costs.append((ratio - 1) / (rows - 1))

    def forget_plain_steps(self) -> None:
        """Their time changes with the replies' depth and the machine's load, so only recent ones are a measure."""
        self._plain.clear()
