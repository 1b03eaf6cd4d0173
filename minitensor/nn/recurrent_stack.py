"""What GRU and LSTM share: their arguments and shapes, and the stacking of layers and directions.

A sweep is one layer running over the sequence in one direction. recurrent.py has each kind's arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from minitensor.backends import selection
from minitensor.backends.memory import Shape
from minitensor.checks import real_number, unknown, whole_number
from minitensor.functions import concat, stack, zeros, zeros_like
from minitensor.nn.dropout import Dropout
from minitensor.nn.layer import Layer, check_input
from minitensor.parameter import Parameter
from minitensor.random import rand
from minitensor.tensor import Tensor, as_tensor

State = tuple[Tensor, ...]  # (h,) or (h, c)
_RETURNS = ("both", "output", "last")
_MOST_LAYERS = 1000


class Weights(NamedTuple):
    """One sweep's parameters. Their rows hold one gate after another."""

    weight_ih: Parameter  # (gates · H, F)
    weight_hh: Parameter  # (gates · H, H)
    bias_ih: Parameter | None  # (gates · H,)
    bias_hh: Parameter | None


class Resets(NamedTuple):
    """Where a sequence starts anew, and from which state. No gradient passes back from there."""

    flags: Tensor  # (T, N, 1)
    states: State | None = None  # each part is (T, N, H). None stands for zeros


class Sweep(NamedTuple):
    """What a sweep keeps for its backward pass, in the order in which it took the steps."""

    x: Tensor  # (T, N, F)
    resets: Resets | None
    hidden: Tensor  # (T + 1, N, H): the initial h, then each step's
    steps: list[Any]  # each step's gates


class Recurrent(Layer):
    """A subclass defines `sweep` and `sweep_gradient`."""

    gate_count: ClassVar[int]
    state_names: ClassVar[tuple[str, ...]]
    weight_ih_l0: Parameter  # the others are named likewise: see `_parameter_names`

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        returns: str = "both",
        dtype: Any = None,
    ) -> None:
        self.input_size = whole_number("input_size", input_size)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.num_layers = whole_number("num_layers", num_layers)
        if self.num_layers > _MOST_LAYERS:
            raise ValueError(f"num_layers must be at most {_MOST_LAYERS:,}, got {num_layers:,}")
        if returns not in _RETURNS:
            raise unknown("value for returns:", returns, _RETURNS)
        self.bias = bool(bias)
        self.batch_first = bool(batch_first)
        self.dropout = real_number("dropout", dropout, "[0, 1]")
        self.bidirectional = bool(bidirectional)
        self.returns = returns
        self._directions = 2 if bidirectional else 1
        self._dropouts = [Dropout(dropout) for _ in range(self.num_layers - 1)]  # between the layers

        rows = self.gate_count * self.hidden_size
        bound = self.hidden_size**-0.5
        for at in range(self.num_layers * self._directions):
            features = self.input_size if at < self._directions else self._directions * self.hidden_size
            shapes: list[Shape] = [(rows, features), (rows, self.hidden_size)]
            if bias:
                shapes += [(rows,), (rows,)]
            for name, shape in zip(self._parameter_names(at), shapes, strict=False):
                setattr(self, name, Parameter((2 * rand(*shape, dtype=dtype) - 1) * bound, dtype))

    def sweep(self, weights: Weights, x: Tensor, state: State, resets: Resets | None) -> tuple[Sweep, State]:
        """Run over x (T, N, F) from a state of (N, H) tensors. Returns what it kept, and the final state."""
        raise NotImplementedError

    def sweep_gradient(
        self, weights: Weights, sweep: Sweep, d_output: Tensor | None, d_state: State, parameters: bool
    ) -> tuple[Tensor, State]:
        """From the gradients of the output and of the final state, those of x and of the initial state."""
        raise NotImplementedError

    def zero_state(self, batch_size: int | None = None) -> Any:
        """The state that a sequence starts from by default. With no `batch_size`, it is unbatched."""
        batch = () if batch_size is None else (whole_number("batch_size", batch_size, 0),)
        parts = tuple(self._zeros(self._state_shape(batch)) for _ in self.state_names)
        return parts if len(parts) > 1 else parts[0]

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`."""
        return self.forward(x, *args, **kwargs)

    def forward(self, x: Tensor, state: Any = None, resets: Any = None) -> Any:
        """Return the last layer's h at every step, and the final state; or the part that `returns` names.

        x is (T, N, F), or (N, T, F) with `batch_first`, or (T, F). A state is (layers · directions, N, H),
        and zero by default. `resets` has x's shape without F. Where it is set, a new sequence starts.
        """
        self._check_sequence(x)
        self._is_batched = x.ndim == 3
        self._was_given_state = state is not None
        if resets is not None:
            resets = self._time_first(self._checked_resets(resets, x))
        x = self._time_first(x)
        initial = self._state_of_each_sweep("a state", state, x.shape[1])

        # Each layer's output is the next one's input.
        self._sweeps: list[Sweep] = []
        final: list[State] = []
        for layer in range(self.num_layers):
            if layer > 0:
                x = self._dropouts[layer - 1](x)
            outputs = []
            for direction in range(self._directions):
                at = layer * self._directions + direction
                ordered = _in_order(x, direction)
                sweep, end = self.sweep(
                    self.sweep_weights(at), ordered, initial[at], _boundaries(resets, direction)
                )
                self._sweeps.append(sweep)
                final.append(end)
                outputs.append(_in_order(sweep.hidden[1:], direction))
            x = _side_by_side(outputs)

        output = self._as_given(x)
        self._output_shape = output.shape
        if self.returns == "last":
            last = _side_by_side([h for h, *_ in final[-self._directions :]])  # (N, directions · H)
            return last if self._is_batched else last[0]
        return output if self.returns == "output" else (output, self._joined(final))

    def compute_gradient(  # type: ignore[override]
        self, d_output: Any, d_state: Any = None, parameters: bool = True
    ) -> Any:
        """Backpropagate through time. Return dx, or (dx, d_initial_state) if `forward` was given a state.

        A gradient of None stands for zeros: that output was not used.
        """
        if d_output is None and d_state is None:
            raise ValueError(f"{self}.compute_gradient() needs the gradient of the output or of the state")
        batch_size = self._sweeps[0].x.shape[1]
        d_states = self._state_of_each_sweep("a state's gradient", d_state, batch_size)
        dy = None
        if d_output is not None and self.returns == "last":  # that output is the last layer's final h
            d_last = d_output.reshape(batch_size, self._directions, self.hidden_size)
            for direction in range(self._directions):
                dh, *rest = d_states[direction - self._directions]
                d_states[direction - self._directions] = (dh + d_last[:, direction], *rest)
        elif d_output is not None:
            dy = self._time_first(self._checked("an output's gradient", d_output, self._output_shape))

        # Going down the layers, each sweep's d_state becomes the gradient of its initial state.
        for layer in reversed(range(self.num_layers)):
            dxs = []
            for direction in range(self._directions):
                at = layer * self._directions + direction
                columns = slice(direction * self.hidden_size, (direction + 1) * self.hidden_size)
                own = None if dy is None else _in_order(dy[:, :, columns], direction)
                dx, d_states[at] = self.sweep_gradient(
                    self.sweep_weights(at), self._sweeps[at], own, d_states[at], parameters
                )
                dxs.append(_in_order(dx, direction))
            dy = sum(dxs[1:], dxs[0])  # both directions read the same input
            if layer > 0:
                dy = self._dropouts[layer - 1].compute_gradient(dy)

        assert dy is not None
        dx = self._as_given(dy)
        return (dx, self._joined(d_states)) if self._was_given_state else dx

    # Parameters. Sweeps are numbered as the state's first axis is.

    def _parameter_names(self, at: int) -> list[str]:
        layer, direction = divmod(at, self._directions)
        return [f"{kind}_l{layer}{'_reverse' if direction else ''}" for kind in Weights._fields]

    def sweep_weights(self, at: int) -> Weights:
        found: list[Any] = [getattr(self, name, None) for name in self._parameter_names(at)]
        return Weights(*found)

    # Shapes. Inside, a sequence is always (T, N, features).

    def _time_first(self, sequence: Tensor) -> Tensor:
        if not self._is_batched:
            return sequence[:, None]
        return sequence.transpose(1, 0, 2) if self.batch_first else sequence

    def _as_given(self, sequence: Tensor) -> Tensor:
        """Undoes `_time_first`."""
        return self._time_first(sequence) if self._is_batched else sequence[:, 0]

    def _state_shape(self, batch: Shape) -> Shape:
        return (self.num_layers * self._directions, *batch, self.hidden_size)

    def _zeros(self, shape: Shape) -> Tensor:
        with selection.using(self.weight_ih_l0.view.buffer.backend):
            return zeros(shape, self.weight_ih_l0.dtype)

    def _state_of_each_sweep(self, what: str, state: Any, batch_size: int) -> list[State]:
        """Split a state, or its gradient, into (N, H) tensors. None, for all of it or a part, is zeros."""
        count = len(self.state_names)
        if state is None or count == 1:
            state = [state] * count
        elif not isinstance(state, tuple | list) or len(state) != count:
            raise TypeError(f"{self} takes {what} that is a pair (h, c), got {type(state).__name__}")
        shape = self._state_shape((batch_size,) if self._is_batched else ())
        parts = []
        for part in state:
            # It is copied, so that the caller may overwrite a state before the backward pass.
            part = self._zeros(shape) if part is None else self._checked(what, part, shape).copy()
            parts.append(part if self._is_batched else part[:, None])
        return list(zip(*parts, strict=True))

    def _joined(self, states: Sequence[State]) -> Any:
        """Undoes `_state_of_each_sweep`."""
        parts = [stack(part) for part in zip(*states, strict=True)]
        if not self._is_batched:
            parts = [part[:, 0] for part in parts]
        return tuple(parts) if len(parts) > 1 else parts[0]

    # Checks

    def _check_sequence(self, x: Tensor) -> None:
        if isinstance(x, Tensor) and (x.ndim not in (2, 3) or x.shape[-1] != self.input_size):
            axes = "N, T" if self.batch_first else "T, N"
            raise ValueError(
                f"{self} takes sequences of shape ({axes}, {self.input_size}) or (T, {self.input_size}), "
                f"got shape {x.shape}"
            )
        check_input(self, x, self.input_size, self.weight_ih_l0)
        if x.shape[-2 if self.batch_first else 0] == 0:
            raise ValueError(f"{self} needs at least one step, got shape {x.shape}")

    def _checked(self, what: str, value: Any, shape: Shape) -> Tensor:
        like = self.weight_ih_l0
        if not hasattr(value, "__array__"):
            raise TypeError(f"{self} takes {what} that is a Tensor, got {type(value).__name__}")
        tensor = as_tensor(value, like)
        if tensor.shape != shape:
            raise ValueError(f"{self} takes {what} of shape {shape} for this input, got shape {tensor.shape}")
        if tensor.dtype != like.dtype:
            raise TypeError(f"{self} takes {what} of dtype {like.dtype}, got {tensor.dtype}")
        return tensor

    def _checked_resets(self, resets: Any, x: Tensor) -> Tensor:
        """As booleans, with a last axis of length 1."""
        flags = as_tensor(resets, x)
        if flags.shape != x.shape[:-1]:
            raise ValueError(
                f"{self} takes resets of shape {x.shape[:-1]} for an input of shape {x.shape}, "
                f"got shape {flags.shape}"
            )
        return (flags != 0)[..., None]

    def __repr__(self) -> str:
        defaults = {
            "num_layers": 1,
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
            "returns": "both",
        }
        options = [
            f", {name}={vars(self)[name]!r}" for name in defaults if vars(self)[name] != defaults[name]
        ]
        return f"{type(self).__name__}({self.input_size}, {self.hidden_size}{''.join(options)})"


def _in_order(sequence: Tensor, direction: int) -> Tensor:
    """The second direction takes the steps from last to first. Doing this twice undoes it."""
    return sequence[::-1] if direction else sequence


def _boundaries(resets: Tensor | None, direction: int) -> Resets | None:
    """A reset at step t parts it from step t − 1. Going backwards, it therefore comes before step t − 1."""
    if resets is None:
        return None
    return Resets(concat([zeros_like(resets[:1]), resets[:0:-1]]) if direction else resets)


def _side_by_side(directions: Sequence[Tensor]) -> Tensor:
    return concat(directions, axis=-1) if len(directions) > 1 else directions[0]
