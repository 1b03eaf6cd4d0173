"""The recurrent layer, which all of an agent's networks share: from an episode so far to features.

Each step is stored with the state that the actor had before it. Learning runs over short sequences of steps
from those stored states, as in R2D2 (Kapturowski et al., 2019).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from minitensor.config.settings import Settings, setting, switch
from minitensor.functions import concat, zeros
from minitensor.nn.layer import Layer
from minitensor.nn.recurrent import GRU, LSTM
from minitensor.nn.recurrent_stack import Recurrent, Resets, State
from minitensor.tensor import Tensor

_CELLS: dict[str, type[Recurrent]] = {"gru": GRU, "lstm": LSTM}


@dataclass(frozen=True)
class RecurrentSettings(Settings):
    recurrent: str = setting(
        "off", "gru or lstm gives the networks a memory of the episode", switch("gru", "lstm")
    )
    recurrent_size: int = setting(64, "the width of that layer", 1)
    sequence_length: int = setting(16, "steps that its gradient goes back through", 1)


def state_width(settings: Settings) -> int:
    """Of one copy's state, or 0 if the agent has no recurrent layer."""
    if not isinstance(settings, RecurrentSettings) or settings.recurrent == "off":
        return 0
    return settings.recurrent_size * len(_CELLS[settings.recurrent].state_names)


class Sequences(NamedTuple):
    """How a batch's rows are linked. They are one sequence after another, each in the order of time."""

    states: Tensor  # (rows, state width): as stored with each step
    follows: Tensor  # (rows, 1): whether a row is the next step after the row before it
    length: int  # of each sequence, with its burn-in
    burn_in: int = 0  # steps that only bring the state up to date

    def trained(self, rows: Tensor) -> Tensor:
        """Those rows that come after the burn-in."""
        if not self.burn_in:
            return rows
        width = rows.shape[1]
        count = len(rows) // self.length
        later = rows.reshape(count, self.length, width)[:, self.burn_in :]
        return later.reshape(count * (self.length - self.burn_in), width)


class RecurrentEncoder(Layer):
    """Its features are the cell's h. A state is h, or for an LSTM h and c side by side."""

    def __init__(self, inputs: int, settings: RecurrentSettings) -> None:
        if not inputs:
            raise ValueError("recurrent needs an observation that has more than goals and privileged keys")
        self.inputs = inputs
        self.width = settings.recurrent_size
        self.cell = _CELLS[settings.recurrent](inputs, self.width)

    def _parts(self, states: Tensor) -> State:
        return tuple(
            states[..., start : start + self.width] for start in range(0, states.shape[-1], self.width)
        )

    def step(self, x: Tensor, states: Tensor) -> Tensor:
        """The states after one step of each row. Their first columns are the features."""
        weights = self.cell.sweep_weights(0)
        _, after = self.cell.sweep(weights, x[None, :, : self.inputs], self._parts(states), None)
        return concat(after, axis=1) if len(after) > 1 else after[0]

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        """(rows, inputs) to the features of the rows after the burn-in."""

        def time_first(rows: Tensor) -> Tensor:
            return rows.reshape(-1, sequences.length, rows.shape[1]).transpose(1, 0, 2)

        x = time_first(x).copy()  # (T, N, inputs)
        stored = time_first(sequences.states)
        restarts = time_first(sequences.follows == 0)

        def resets(steps: slice) -> Resets:
            """Where an episode begins, the stored state is zero."""
            return Resets(restarts[steps], self._parts(stored[steps]))

        weights = self.cell.sweep_weights(0)
        state = self._parts(stored[0])
        self.burn_in = sequences.burn_in
        if self.burn_in:
            first = slice(self.burn_in)
            _, state = self.cell.sweep(weights, x[first], state, resets(first))
        rest = slice(self.burn_in, None)
        self.latest_sweep, _ = self.cell.sweep(weights, x[rest], state, resets(rest))
        return self.latest_sweep.hidden[1:].transpose(1, 0, 2).reshape(-1, self.width)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """No gradient reaches the burn-in."""
        steps, count, _ = self.latest_sweep.x.shape
        d_output = dy.reshape(count, steps, self.width).transpose(1, 0, 2)
        d_final = tuple(zeros((count, self.width), dy.dtype) for _ in self.cell.state_names)
        weights = self.cell.sweep_weights(0)
        dx, _ = self.cell.sweep_gradient(weights, self.latest_sweep, d_output, d_final, parameters)
        if self.burn_in:
            dx = concat([zeros((self.burn_in, count, self.inputs), dy.dtype), dx])
        return dx.transpose(1, 0, 2).reshape(-1, self.inputs)
