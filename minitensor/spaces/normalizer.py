"""From encoded observations to what a network sees, by running means and variances."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minitensor import state
from minitensor.functions import concat, maximum, ones, sqrt, zeros
from minitensor.spaces import history
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

# Combines one process's count, mean and variance with those of the other processes.
Pool = Callable[[int, Tensor, Tensor], tuple[int | Tensor, Tensor, Tensor]]


class Normalizer:
    """Per-feature statistics of everything passed to `update`, kept in float64."""

    def __init__(self, width: int, min_std: float) -> None:
        self._min_std = min_std  # so that a constant feature stays finite, and its jitter small
        self.count = zeros((), "int64")
        self.mean = zeros(width, "float64")
        self.variance = zeros(width, "float64")
        # The mean and 1 / std in float32, which are what `__call__` applies.
        self.shift = zeros(width)
        self.scale = ones(width)

    def update(self, rows: Tensor, pool: Pool | None = None) -> None:
        """Merge in rows (n, width) by Chan's formula, which never subtracts two large squares."""
        if not rows.size:
            return
        features = rows.T.astype("float64")  # (width, n): long rows suit the kernels
        mean = features.mean(axis=1)
        variance = ((features - mean[:, None]) ** 2).mean(axis=1)
        count: int | Tensor = len(rows)
        if pool:
            count, mean, variance = pool(len(rows), mean, variance)

        self.count += count
        weight = count / self.count.astype("float64")  # of the new rows, among all so far
        delta = mean - self.mean
        self.variance[...] = (1 - weight) * (self.variance + weight * delta**2) + weight * variance
        self.mean += weight * delta
        scale = 1 / maximum(sqrt(self.variance), self._min_std)
        self.shift[...] = self.mean
        self.scale[...] = scale

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.shift) * self.scale

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("count", "mean", "variance", "shift", "scale")}


class NetworkInput:
    """Normalised: any earlier observations, the present one, the goal, and the desired − achieved goal.

    The last is there only with `relative_goal`.
    """

    def __init__(self, observations: Observations, clip: float, min_std: float, relative_goal: bool) -> None:
        self.observations = observations
        if not observations.proper.stop:
            relative_goal = True  # the achieved goal is the only state, so the network must see it
        self._clip = clip
        self._min_std = min_std
        self._relative_goal = relative_goal
        self.observation = Normalizer(observations.proper.stop, min_std)
        self.goal = Normalizer(observations.goal_width, min_std)
        history_width = (observations.additions.history - 1) * observations.shared.stop
        self.goal_width = observations.goal_width * (2 if relative_goal else 1)
        self.width = history_width + observations.proper.stop + self.goal_width
        # Its columns that only a critic sees.
        self.privileged = slice(history_width + observations.shared.stop, self.width - self.goal_width)

    def describe(self) -> dict[str, Any]:
        return {"clip": self._clip, "min_std": self._min_std, "relative_goal": self._relative_goal}

    def update(self, vectors: Tensor, pool: Pool | None = None) -> None:
        layout = self.observations
        self.observation.update(vectors[:, layout.proper], pool)
        # Relabelling makes goals out of achieved goals, so the statistics cover both.
        self.goal.update(concat([vectors[:, layout.desired], vectors[:, layout.achieved]]), pool)

    def __call__(self, vectors: Tensor) -> Tensor:
        """(batch, observations.width) to (batch, width)"""
        layout = self.observations
        parts = [self.observation(vectors[:, layout.proper])]
        if layout.additions.history > 1:
            shift = self.observation.shift[layout.shared]
            scale = self.observation.scale[layout.shared]
            parts.insert(0, ((history.earlier(layout, vectors) - shift) * scale).reshape(len(vectors), -1))
        if layout.goal_width:
            parts.append(self.goal(vectors[:, layout.desired]))
        if layout.goal_width and self._relative_goal:
            parts.append((vectors[:, layout.desired] - vectors[:, layout.achieved]) * self.goal.scale)
        joined = concat(parts, axis=1) if len(parts) > 1 else parts[0]
        return joined.clip(-self._clip, self._clip)

    def coefficients(self) -> list[Tensor]:
        """The tensors that normalising reads."""
        return [self.observation.shift, self.observation.scale, self.goal.shift, self.goal.scale]

    def tensors(self) -> dict[str, Tensor]:
        observation = state.prefixed("observation", self.observation.tensors())
        return observation | state.prefixed("goal", self.goal.tensors())
