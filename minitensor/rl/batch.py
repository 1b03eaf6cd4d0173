"""Batch: the tensors that one gradient step learns from."""

from __future__ import annotations

from typing import Any

from minitensor.tensor import Tensor

Losses = dict[str, Tensor]


class Batch:
    """Named tensors with a row for each step, as attributes. Each is (rows, width).

    `vars(batch)` gives them as a dict.
    """

    mask: Any = None
    """The actions that were allowed, or None without masks. It is for `actions.restricted_to`."""
    next_mask: Any = None
    """The same after the step, for an off-policy agent."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def replace(self, **fields: Any) -> Batch:
        """A batch with these fields added, or in place of its own."""
        return Batch(**(vars(self) | fields))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the batch has no field {name!r}. It has: {', '.join(vars(self))}")
