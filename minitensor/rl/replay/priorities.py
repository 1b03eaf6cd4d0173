"""Prioritised replay (Schaul et al., 2016), in its proportional form."""

from __future__ import annotations

from minitensor.checks import real_number
from minitensor.functions import maximum, ones, zeros
from minitensor.rl.replay.sum_tree import SumTree
from minitensor.tensor import Tensor

_EPSILON = 1e-6  # added to each error, so that every transition can be sampled again


class Priorities:
    """A slot is sampled in proportion to its mass, (|error| + ε) ** alpha.

    A new transition gets the largest mass so far, so that it is sampled soon.
    """

    def __init__(self, capacity: int, alpha: float, beta: float) -> None:
        self._alpha = real_number("priority_alpha", alpha, "[0, 1]")
        self._beta = real_number("priority_beta", beta, "[0, 1]")
        self.tree = SumTree(capacity)
        self._largest = ones((), "float64")
        self.admitted = zeros((), "int64")  # how many transitions have been given their first mass

    def admit(self, slots: Tensor) -> None:
        """Give new transitions their first mass."""
        self.tree.set(slots, self._largest)

    def update(self, slots: Tensor, errors: Tensor) -> None:
        masses = (abs(errors).astype("float64") + _EPSILON) ** self._alpha
        self._largest[...] = maximum(self._largest, masses.max())
        self.tree.set(slots, masses)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots, and their importance weights: mass ** −beta, scaled to a mean of 1. Both are (count,)."""
        slots = self.tree.draw(count)
        weights = self.tree.masses[slots] ** -self._beta
        return slots, (weights / weights.mean()).astype("float32")

    def filled(self, rows: int) -> dict[str, Tensor]:
        """The parts in use, for a checkpoint."""
        return {"masses": self.tree.masses[:rows], "largest": self._largest, "admitted": self.admitted}
