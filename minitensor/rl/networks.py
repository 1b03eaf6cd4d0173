"""The layers that agents build their actors and critics from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from minitensor import flags
from minitensor.backends import recording, selection
from minitensor.functions import concat, full, log, minimum, sign, sqrt, tanh, where, zeros
from minitensor.nn.layer import Layer
from minitensor.nn.linear import Linear
from minitensor.parameter import Parameter
from minitensor.random import randn
from minitensor.rl.losses import regress
from minitensor.tensor import Tensor

Network = Layer | Callable[[int, int], Layer]  # a network, or a function of its (inputs, outputs)
_LARGEST_ACTION = 0.9999  # that atanh is taken of


def checked_network(role: str, network: Network, inputs: int, outputs: int) -> Layer:
    """The network, built if it is a function, after a trial on a small batch."""
    layer = network(inputs, outputs) if callable(network) and not isinstance(network, Layer) else network
    needs = f"the {role} must be a Layer from {inputs} inputs to {outputs} outputs"
    if not isinstance(layer, Layer):
        raise TypeError(f"{needs}, or a function of those two numbers that makes one; got {layer!r}")
    try:
        shape = layer.predict(zeros((2, inputs))).shape
    except (ValueError, TypeError) as error:
        raise ValueError(f"{needs}: {error}") from error
    if shape != (2, outputs):
        raise ValueError(f"{needs}, but a batch of 2 gave shape {shape}")
    return layer


def takes(network: Network | None, inputs: int) -> bool:
    """Whether it is a network already, and one for that many inputs."""
    if not isinstance(network, Layer):
        return False
    try:
        network.predict(zeros((2, inputs)))
    except (ValueError, TypeError):
        return False
    return True


def ends_in_tanh(network: Layer, inputs: int) -> bool:
    """This reads a recording of the network, so that a custom layer's tanh counts too."""
    with recording.record(selection.current()) as recorded:
        output = network.predict(zeros((1, inputs))).view.buffer
    writers = [op.function for op in recorded.ops if op.outputs[0].buffer is output]
    return writers[-1:] == ["tanh"]


@contextmanager
def evaluation_mode() -> Iterator[None]:
    """In the block every layer computes what `predict` would, and can still be backpropagated through."""
    token = flags.predicting.set(True)
    try:
        yield
    finally:
        flags.predicting.reset(token)


def share_parameters(first: Layer, second: Layer) -> bool:
    return not set(map(id, first.parameters())).isdisjoint(map(id, second.parameters()))


def join(observation: Tensor, action: Tensor) -> Tensor:
    """A critic's input."""
    return concat([observation, action], axis=1)


def action_gradient(critic: Layer, value: Tensor, action_size: int) -> Tensor:
    """The gradient of −mean(value) by the action, after `value = critic(...)`. The critic is unchanged."""
    d_value = full(value.shape, -1 / value.size, value.dtype)
    return critic.compute_gradient(d_value, parameters=False)[:, -action_size:]


class Without(Layer):
    """Leaves out some columns."""

    def __init__(self, columns: slice) -> None:
        self._start = columns.start
        self._stop = columns.stop

    def forward(self, x: Tensor) -> Tensor:
        return self.tangent(x, {})

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        left_out = zeros((len(dy), self._stop - self._start), dy.dtype)
        return concat([dy[:, : self._start], left_out, dy[:, self._start :]], axis=1)

    def tangent(self, dx: Tensor, moves: Mapping[int, Tensor]) -> Tensor:
        return concat([dx[:, : self._start], dx[:, self._stop :]], axis=1)


class ActionOutput(Layer):
    """Lets an actor that was trained by one kind of agent act alike in another. It changes the first columns.

    For "tanh", it applies the tanh that an agent which only clips lacks. For "clip", it clips and then
    applies atanh, which undoes an agent's own tanh.
    """

    def __init__(self, kind: str, width: int) -> None:
        self._kind = kind
        self._width = width

    def forward(self, x: Tensor) -> Tensor:
        means = x[:, : self._width]
        if self._kind == "tanh":
            y = tanh(means)
            self.slope = 1 - y * y
        else:
            clipped = means.clip(-_LARGEST_ACTION, _LARGEST_ACTION)
            y = 0.5 * log((1 + clipped) / (1 - clipped))
            self.slope = where(clipped == means, 1 / (1 - clipped * clipped), 0)
        return concat([y, x[:, self._width :]], axis=1)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        return self.tangent(dy, {})  # its Jacobian is diagonal

    def tangent(self, dx: Tensor, moves: Mapping[int, Tensor]) -> Tensor:
        return concat([dx[:, : self._width] * self.slope, dx[:, self._width :]], axis=1)


class LogStd(Layer):
    """Appends a learnt log deviation for each mean, the same in every state."""

    def __init__(self, width: int, std: float) -> None:
        self.log_std = Parameter(np.full(width, math.log(std)))

    def forward(self, x: Tensor) -> Tensor:
        return concat([x, full((len(x), self.log_std.size), self.log_std, x.dtype)], axis=1)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        self.log_std.grad += dy[:, -self.log_std.size :].sum(axis=0)
        return dy[:, : -self.log_std.size]

    def tangent(self, dx: Tensor, moves: Mapping[int, Tensor]) -> Tensor:
        return concat([dx, full((len(dx), self.log_std.size), moves[id(self.log_std)], dx.dtype)], axis=1)


class TwinCritic(Layer):
    """min(Q₁, Q₂). Both learn the same targets, and the smaller of their values is seldom too high."""

    def __init__(self, first: Layer, second: Layer) -> None:
        if share_parameters(first, second):
            raise ValueError(
                "this agent has two critics, so critic must be a function of (inputs, outputs) that makes "
                "a new network each time"
            )
        self.first = first
        self.second = second

    def forward(self, x: Tensor) -> Tensor:
        first = self.first(x)
        second = self.second(x)
        self.first_is_smaller = first <= second
        return minimum(first, second)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """Each row's gradient goes through the critic that gave its value."""
        d_first = where(self.first_is_smaller, dy, 0)
        dx = self.first.compute_gradient(d_first, parameters)
        return dx + self.second.compute_gradient(dy - d_first, parameters)

    def regress(self, x: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
        """Backpropagate the sum of both critics' squared errors. Returns it, and each row's mean error."""
        first_loss, first_error = regress(self.first, x, target, weight)
        second_loss, second_error = regress(self.second, x, target, weight)
        return first_loss + second_loss, 0.5 * (abs(first_error) + abs(second_error))


class DistanceCritic(Layer):
    """−‖f(state, action) − g(state, goal)‖²: how far the action leaves the agent from its goal.

    It is the symmetric part of a metric residual network (Liu et al., 2023). f never sees the goal, so what
    it learns of an action from one goal holds for every other. The input's columns are the state, then the
    goal, then the action. `make_encoder` makes f and g from their inputs' widths.
    """

    def __init__(self, states: int, goals: int, actions: int, make_encoder: Callable[[int], Layer]) -> None:
        self._states = states
        self._inputs = states + goals
        self.of_action = make_encoder(states + actions)
        self.of_goal = make_encoder(states + goals)

    def forward(self, x: Tensor) -> Tensor:
        state = x[:, : self._states]
        action = x[:, self._inputs :]
        self.gap = self.of_action(join(state, action)) - self.of_goal(x[:, : self._inputs])
        return -(self.gap * self.gap).sum(axis=1, keepdims=True)  # (batch, 1)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """Without `parameters` only the action's columns are right, since the others would cost g's pass."""
        d_gap = self.gap * (-2 * dy)  # (batch, embedding)
        through_f = self.of_action.compute_gradient(d_gap, parameters)  # (batch, states + actions)
        d_inputs = zeros((len(dy), self._inputs), dy.dtype)
        if parameters:
            d_inputs[:, : self._states] = through_f[:, : self._states]
            d_inputs = d_inputs + self.of_goal.compute_gradient(-d_gap)
        return concat([d_inputs, through_f[:, self._states :]], axis=1)


class NoisyLinear(Layer):
    """Weights μ + σ ⊙ (ε_out ε_inᵀ), with σ learnt (Fortunato et al., 2018).

    That is μ(x) + σ(x ⊙ ε_in) ⊙ ε_out, so each row gets noise of its own, and no weight is ever drawn.
    """

    def __init__(self, inputs: int, outputs: int, noise: float) -> None:
        self.mean = Linear(inputs, outputs)
        self.spread = Linear(inputs, outputs)
        self.spread.weight[...] = noise * inputs**-0.5
        self.spread.bias[...] = noise * inputs**-0.5

    def forward(self, x: Tensor) -> Tensor:
        self.input_noise = self._noise(x, self.mean.in_features)
        self.output_noise = self._noise(x, self.mean.out_features)
        return self.mean(x) + self.spread(x * self.input_noise) * self.output_noise

    def _noise(self, x: Tensor, width: int) -> Tensor:
        draw = randn(len(x), width, dtype=x.dtype)
        return sign(draw) * sqrt(abs(draw))

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        through_noise = self.spread.compute_gradient(dy * self.output_noise, parameters) * self.input_noise
        return self.mean.compute_gradient(dy, parameters) + through_noise


class Dueling(Layer):
    """Q = V + A − the mean of A over the actions (Wang et al., 2016). Q is (batch, quantiles × actions)."""

    def __init__(self, value: Layer, advantage: Layer) -> None:
        self.value = value
        self.advantage = advantage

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
