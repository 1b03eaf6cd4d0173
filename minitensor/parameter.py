"""Parameter: a tensor with a gradient."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from minitensor import flags
from minitensor.backends import dispatch, dtypes, recording, selection
from minitensor.functions import zeros, zeros_like
from minitensor.tensor import Tensor

# While it is set, `.grad` is a throwaway. Recording drops the work that only feeds it.
discarding: ContextVar[bool] = ContextVar("discarding gradients", default=False)
_REQUIRES_GRAD = flags.Flag("requires_grad", True)


@contextmanager
def discarding_gradients(discard: bool) -> Iterator[None]:
    """Set `discarding` within the block, if `discard` says so."""
    token = discarding.set(discard or discarding.get())
    try:
        yield
    finally:
        discarding.reset(token)


class Parameter(Tensor):
    """A float tensor that an optimiser trains. A backward pass adds to its `grad`."""

    __slots__ = ("_flags", "_writes_at_step", "grad_sum", "has_gradient")

    def __init__(self, data: Any, dtype: Any = None) -> None:
        recording.refuse("create a Parameter", "build layers outside it")
        super().__init__(data, dtypes.parse_float(dtype))
        self.grad_sum = zeros_like(self)
        # Whether a gradient has come since the last step. It is a tensor so that the backward pass and
        # the step may be in different recordings, or one of them in none.
        self.has_gradient = zeros((), "int64")
        self.grad_sum.view.buffer.write_flag = self.has_gradient.view
        self._writes_at_step = 0  # to the gradient
        self._flags = SimpleNamespace()

    @property
    def requires_grad(self) -> bool:
        """Set it to False to freeze the parameter: it gets no gradient, and so optimisers skip it."""
        requires_grad: bool = _REQUIRES_GRAD.get(self._flags)
        return requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad not in (True, False):
            raise TypeError(f"requires_grad takes True or False, got {requires_grad!r}")
        _REQUIRES_GRAD.set(self._flags, bool(requires_grad))

    def requires_grad_(self, requires_grad: bool = True) -> Parameter:
        """Set `requires_grad`, and return the parameter."""
        self.requires_grad = requires_grad
        return self

    def note_step(self) -> None:
        """An optimiser has used the gradient up. If there was one, a pending backward pass is now stale."""
        writes = self.grad_sum.view.buffer.writes
        if writes != self._writes_at_step:
            dispatch.note_assignment(self.view)
        self._writes_at_step = writes
        dispatch.note_replays_write(self.view)

    @property
    def grad(self) -> Tensor:
        """The sum of the gradients since the last step. Assigning None clears it."""
        return zeros_like(self) if discarding.get() or not _REQUIRES_GRAD.get(self._flags) else self.grad_sum

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is self.grad_sum or discarding.get():  # `p.grad += g` ends by assigning it to itself
            return
        if value is None:
            dispatch.assign(self.grad_sum.view, 0)
            dispatch.assign(self.has_gradient.view, 0)
        elif self.requires_grad:
            self.grad_sum[...] = value

    def __deepcopy__(self, memo: dict[Any, Any]) -> Parameter:
        """The value, and whether it is frozen; the copy has had no gradient."""
        value = super().__deepcopy__(memo)
        with selection.using(value.view.buffer.backend):
            return Parameter(value, value.dtype).requires_grad_(self.requires_grad)
