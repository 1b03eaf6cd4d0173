"""Optimisers whose update is a single op. `backends/reference.py` spells out the arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from minitensor.backends import recording, reference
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

    @functools.cached_property
    def _step_in_numpy(self) -> Callable[[], None]:
        return reference.optimizer_step(self._update_ops)

    def step(self) -> None:
        """Update each parameter that has had a gradient since the last step, and clear the gradients."""
        is_host = self._entries[0].parameter.view.buffer.backend.is_host
        if not is_host or recording.active() or recording.undo_log():
            super().step()
            return
        # In eager code on small tensors, emitting the ops one by one takes longer than their arithmetic.
        self._step_in_numpy()
        for entry in self._entries:
            entry.parameter.note_step()

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy has tensors of its own, so it makes its own ops."""
        cached = ("_update_ops", "_step_in_numpy")
        return {name: value for name, value in vars(self).items() if name not in cached}
