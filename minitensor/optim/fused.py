"""Optimisers whose update is a single op. `backends/reference.py` spells out the arithmetic."""

from __future__ import annotations

from minitensor.backends import recording
from minitensor.backends.ops import Op
from minitensor.optim.groups import Settings
from minitensor.optim.optimizer import Entry, Optimizer


class FusedOptimizer(Optimizer):
    """The op takes the place of `update`. It also skips a parameter that has no gradient, and clears it."""

    def _op(self, settings: Settings) -> tuple[str, str]:
        """The op's kind and function."""
        raise NotImplementedError

    def _step_one(self, entry: Entry) -> None:
        parameter, group, steps, state = entry
        kind, function = self._op(group.fixed_settings)
        outputs = (parameter.view, parameter.grad_sum.view, *[moment.view for moment in state.values()])
        inputs = (steps.view, parameter.has_gradient.view, group.numbers.view)
        recording.emit(Op(kind, function, parameter.dtype, outputs, inputs))
