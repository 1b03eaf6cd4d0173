"""Optimisers whose update is a single op. `backends/reference.py` spells out the arithmetic."""

from __future__ import annotations

import functools
from typing import Any

from minitensor.backends import recording
from minitensor.backends.ops import Op
from minitensor.optim.groups import Settings
from minitensor.optim.optimizer import Optimizer


class FusedOptimizer(Optimizer):
    """The op takes the place of `update`. It also skips a parameter that has no gradient, and clears it."""

    def _kind_and_function(self, settings: Settings) -> tuple[str, str]:
        raise NotImplementedError

    @functools.cached_property
    def _update_ops(self) -> list[Op]:
        ops = []
        for parameter, group, steps, state in self._entries:
            outputs = tuple(tensor.view for tensor in (parameter, parameter.grad_sum, *state.values()))
            inputs = (steps.view, parameter.has_gradient.view, group.numbers.view)
            ops.append(Op(*self._kind_and_function(group), parameter.dtype, outputs, inputs))
        return ops

    def _update_parameters(self) -> None:
        for op in self._update_ops:
            recording.emit(op)

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy has tensors of its own, so it makes its own ops."""
        return {name: value for name, value in vars(self).items() if name != "_update_ops"}
