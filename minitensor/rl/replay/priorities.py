"""Prioritised replay (Schaul et al., 2016), in its proportional form."""

from __future__ import annotations

from minitensor.checks import real_number
from minitensor.functions import maximum, ones, zeros
from minitensor.rl.replay.sum_tree import SumTree
from minitensor.tensor import Tensor

_LEAST_ERROR = 1e-6  # so that every transition can come again


class Priorities:
    """A slot's mass is |error| ** alpha. A new transition gets the largest so far, so that it comes soon."""

    def __init__(self, capacity: int, alpha: float, beta: float) -> None:
        self._alpha = real_number("priority_alpha", alpha, "[0, 1]")
        self._beta = real_number("priority_beta", beta, "[0, 1]")
        self.tree, self._largest = SumTree(capacity), ones((), "float64")
        self.admitted = zeros((), "int64")  # how many transitions have had a mass

    def admit(self, slots: Tensor) -> None:
        self.tree.set(slots, self._largest)

    def update(self, slots: Tensor, errors: Tensor) -> None:
        masses = (abs(errors).astype("float64") + _LEAST_ERROR) ** self._alpha
        self._largest[...] = maximum(self._largest, masses.max())
        self.tree.set(slots, masses)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots, and weights in proportion to mass ** −beta, whose mean is 1."""
        slots = self.tree.draw(count)
        weights = self.tree.masses[slots] ** -self._beta
        return slots, (weights / weights.mean()).astype("float32")

    def filled(self, rows: int) -> dict[str, Tensor]:
        return {"masses": self.tree.masses[:rows], "largest": self._largest, "admitted": self.admitted}
