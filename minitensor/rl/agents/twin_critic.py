"""Two critics that learn the same targets. The smaller of their values is seldom too high."""

from __future__ import annotations

from collections.abc import Callable

from minitensor.functions import minimum, where
from minitensor.nn.layer import Layer
from minitensor.rl.agents.agent import Network
from minitensor.rl.agents.off_policy import regress
from minitensor.tensor import Tensor


class TwinCritic(Layer):
    """min(Q₁, Q₂), of two networks that `build` makes from `critic`."""

    def __init__(self, critic: Network | None, build: Callable[[Network | None], Layer]) -> None:
        self.first, self.second = build(critic), build(critic)
        if set(map(id, self.first.parameters())) & set(map(id, self.second.parameters())):
            raise ValueError(
                "this agent has two critics, so critic must be a function of (inputs, outputs) that makes "
                "a new network each time"
            )

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.first(x), self.second(x)
        self.first_is_smaller = first <= second
        return minimum(first, second)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """Each row's gradient goes through the critic that gave its value."""
        d_first = where(self.first_is_smaller, dy, 0)
        dx = self.first.compute_gradient(d_first, parameters)
        return dx + self.second.compute_gradient(dy - d_first, parameters)

    def regress(self, x: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
        """Backpropagate the sum of both critics' squared errors. Returns it, and each row's mean error."""
        (first, error), (second, other) = (regress(q, x, target, weight) for q in (self.first, self.second))
        return first + second, 0.5 * (abs(error) + abs(other))
