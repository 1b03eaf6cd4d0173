"""What the optimisers share. Each one's arithmetic is a single op; `backends/reference.py` spells it out."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import recording, selection
from minitensor.backends.ops import Op
from minitensor.checks import real_number
from minitensor.functions import zeros, zeros_like
from minitensor.parameter import Parameter
from minitensor.tensor import Number, Tensor, wrap


def parameter_list(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Each parameter once, in order."""
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        raise TypeError(
            f"expected a list of Parameters, like net.parameters(); got {type(parameters).__name__}"
        )
    unique = list({id(parameter): parameter for parameter in parameters}.values())
    if not unique:
        raise ValueError("the list of parameters is empty")
    for parameter in unique:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"expected Parameters, like net.parameters(); got a {type(parameter).__name__}")
        recording.check_usable(parameter.view, unique[0].view.buffer.backend)
    return unique


class Optimizer:
    """Steps each parameter with one op. `kind` and `function` name it, and `moments` names its state."""

    def __init__(
        self,
        parameters: Iterable[Parameter],
        kind: str,
        function: str,
        settings: Sequence[float],
        moments: Sequence[str],
    ) -> None:
        recording.refuse("create an optimiser", "build it outside")
        self._parameters = parameter_list(parameters)
        self._kind = kind
        self._function = function
        with selection.using(self._parameters[0].view.buffer.backend):
            self._settings = Tensor(np.array(settings), "float64")  # a tensor, so that a replay sees a new lr
            self._steps = [zeros((), "int64") for _ in self._parameters]
        self._moments = [{name: zeros_like(parameter) for name in moments} for parameter in self._parameters]

    def parameters(self) -> list[Parameter]:
        """Those that it trains."""
        return list(self._parameters)

    @property
    def lr(self) -> float:
        """Inside a captured function it is a scalar tensor, so that `opt.lr *= 0.99` is recorded."""
        if recording.identity() is not None:
            return wrap(self._settings[0].view, Number)  # type: ignore[return-value]
        return float(self._settings[0])

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        self._settings[0] = value if isinstance(value, Tensor) else real_number("lr", value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr" and not name.startswith("_") and name in inspect.signature(type(self)).parameters:
            raise AttributeError(f"only lr can be changed; {name} is fixed when the optimiser is made")
        super().__setattr__(name, value)

    def step(self) -> None:
        """Update each parameter that has had a gradient since the last step, and clear the gradients."""
        # Three loops and not one, so that threads need not wait for each other at every parameter.
        for parameter, steps in zip(self._parameters, self._steps, strict=True):
            steps += parameter.has_gradient
        for parameter, steps, moments in zip(self._parameters, self._steps, self._moments, strict=True):
            outputs = tuple(tensor.view for tensor in (parameter, parameter.grad_sum, *moments.values()))
            inputs = (steps.view, parameter.has_gradient.view, self._settings.view)
            recording.emit(Op(self._kind, self._function, parameter.dtype, outputs, inputs))
        for parameter in self._parameters:
            parameter.note_step()

    def zero_grad(self) -> None:
        """Discard the gradients without a step. After `step()` there are none to discard."""
        for parameter in self._parameters:
            parameter.grad = None

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensors of `state_dict`."""
        tensors = {"lr": self._settings[0, ...]}
        for position, (steps, moments) in enumerate(zip(self._steps, self._moments, strict=True)):
            tensors |= state.prefixed(str(position), {"step": steps, **moments})
        return tensors

    def state_dict(self) -> state.StateDict:
        """The learning rate, and each parameter's step count and moments under its position."""
        return state.snapshot(self.named_tensors())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take what `state_dict()` gave. A state that does not fit changes nothing."""
        state.restore(self.named_tensors(), state_dict)
