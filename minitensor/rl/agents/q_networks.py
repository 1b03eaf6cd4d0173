"""The dueling and noisy parts of a Q-network. Its output is (batch, quantiles × actions)."""

from __future__ import annotations

from minitensor.functions import sign, sqrt
from minitensor.nn.layer import Layer
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import MLP, Sequential
from minitensor.random import randn
from minitensor.tensor import Tensor


class NoisyLinear(Layer):
    """Weights μ + σ ⊙ (ε_out ε_inᵀ), with σ learnt (Fortunato et al., 2018).

    That is μ(x) + σ(x ⊙ ε_in) ⊙ ε_out, so each row gets noise of its own, and no weight is ever drawn.
    """

    def __init__(self, inputs: int, outputs: int, noise: float) -> None:
        self.mean, self.spread = Linear(inputs, outputs), Linear(inputs, outputs)
        self.spread.weight[...] = self.spread.bias[...] = noise * inputs**-0.5

    def forward(self, x: Tensor) -> Tensor:
        draws = (randn(len(x), width, dtype=x.dtype) for width in (x.shape[1], self.mean.out_features))
        self.of_inputs, self.of_outputs = (sign(draw) * sqrt(abs(draw)) for draw in draws)
        return self.mean(x) + self.spread(x * self.of_inputs) * self.of_outputs

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        through_noise = self.spread.compute_gradient(dy * self.of_outputs, parameters) * self.of_inputs
        return self.mean.compute_gradient(dy, parameters) + through_noise


class Dueling(Layer):
    """Q = V + A − the mean of A over the actions (Wang et al., 2016)."""

    def __init__(self, value: Layer, advantage: Layer) -> None:
        self.value, self.advantage = value, advantage

    def forward(self, x: Tensor) -> Tensor:
        value = self.value(x)[:, :, None]  # (batch, quantiles, 1)
        self.quantiles = value.shape[1]
        advantage = self.advantage(x).reshape(len(x), self.quantiles, -1)
        return (advantage + (value - advantage.mean(axis=2, keepdims=True))).reshape(len(x), -1)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        dq = dy.reshape(len(dy), self.quantiles, -1)
        d_value = dq.sum(axis=2)
        d_advantage = (dq - d_value[:, :, None] / dq.shape[2]).reshape(dy.shape)
        dx = self.value.compute_gradient(d_value, parameters)
        return dx + self.advantage.compute_gradient(d_advantage, parameters)


def with_noise(mlp: MLP, noise: float) -> Sequential:
    """The same structure, with a noisy last layer."""
    *hidden, last = mlp
    assert isinstance(last, Linear)
    return Sequential(*hidden, NoisyLinear(last.in_features, last.out_features, noise))


def for_ranking(network: Layer) -> Layer:
    """The parts that decide the best action: no noise and no value stream. It shares their weights."""
    if isinstance(network, NoisyLinear):
        return network.mean
    if isinstance(network, Dueling):
        return for_ranking(network.advantage)
    return Sequential([for_ranking(part) for part in network]) if type(network) is Sequential else network
