"""Drawing slots in proportion to their masses, in Tensor code, so that it can be recorded."""

from __future__ import annotations

import math

import numpy as np

from minitensor.functions import arange, minimum, zeros
from minitensor.random import rand
from minitensor.tensor import Tensor

_CHILDREN = 16  # a level costs a few ops however wide it is, so the tree is wide and shallow
_RUNNING_SUMS = np.triu(np.ones((_CHILDREN, _CHILDREN)))  # masses @ this = their running sums


class SumTree:
    """Each level is (nodes, children). A node's mass is always summed afresh, so no rounding builds up."""

    BYTES = 9  # for each slot

    def __init__(self, slots: int) -> None:
        self._levels: list[Tensor] = []  # from the leaves up
        while not self._levels or slots > 1:
            slots = math.ceil(slots / _CHILDREN)
            self._levels.append(zeros((slots, _CHILDREN), "float64"))
        self.masses = self._levels[0].reshape(-1)

    def set(self, slots: Tensor, masses: Tensor) -> None:
        """Set the leaves' masses, and recompute their ancestors."""
        for level in self._levels:
            level.reshape(-1)[slots] = masses
            slots = slots // _CHILDREN
            masses = level[slots].sum(axis=1)

    def rebuild(self) -> None:
        """Recompute the sums, after `masses` was written directly."""
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            parents.reshape(-1)[: len(children)] = children.sum(axis=1)

    def draw(self, count: int) -> Tensor:
        """From the root down, take the first child whose running sum reaches the rest of the draw."""
        remaining = (1 - rand(count, 1, dtype="float64")) * self._levels[-1].sum()  # above 0
        nodes = zeros(count, "int64")
        row_starts = arange(count) * _CHILDREN  # in `running`, flattened
        for level in reversed(self._levels):
            running = level[nodes] @ _RUNNING_SUMS  # (count, children)
            # Rounding must not lead past the last child that has mass.
            remaining = minimum(remaining, running[:, -1:])
            child = (running < remaining).sum(axis=1)
            # A recording cannot branch, so a mask gives the first child no mass before it.
            mass_before = (child > 0) * running.reshape(-1)[row_starts + child - 1]
            remaining = remaining - mass_before[:, None]
            nodes = nodes * _CHILDREN + child
        return nodes
