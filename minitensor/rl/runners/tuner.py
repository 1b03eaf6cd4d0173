"""GA3C's tuner: it changes one count at a time, and keeps the change if training got faster."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

_MARGIN = 1.02  # of speed, which a change must gain, or else chance would decide


class Tuner:
    """Periods alternate between the counts that stand and a trial, so a drifting machine favours neither."""

    def __init__(self, counts: Mapping[str, int], most: Mapping[str, int]) -> None:
        self.counts = dict(counts)
        self._most = most
        self._moves = itertools.cycle(itertools.product((1, -1), counts))  # a direction, and which count
        self._move = next(self._moves)
        # During a trial: the counts from before it, and their rate.
        self._standing: tuple[dict[str, int], float] | None = None

    def end_period(self, rate: float) -> None:
        """Given the steps a second that `counts` gave, set those for the next period."""
        if self._standing is None:
            self._standing = dict(self.counts), rate
            self._try_a_move()
            return
        counts, earlier = self._standing
        self._standing = None
        if rate <= earlier * _MARGIN:  # a move that paid is tried again
            self.counts = counts
            self._move = next(self._moves)

    def _try_a_move(self) -> None:
        for _ in range(2 * len(self.counts)):
            direction, name = self._move
            count = self.counts[name] + direction * max(self.counts[name] // 4, 1)
            if (count := min(max(count, 1), self._most[name])) != self.counts[name]:
                self.counts = self.counts | {name: count}
                return
            self._move = next(self._moves)
