"""The residual block (He et al., 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.nn.layer import Layer, check_tensor
from minitensor.nn.sequential import Sequential
from minitensor.nn.tangents import Moves, tangent
from minitensor.tensor import Tensor


class Residual(Sequential):
    """y = x + f(x), where f is the layers in turn. With a `shortcut` layer, y = shortcut(x) + f(x)."""

    def __init__(self, *layers: Layer | Sequence[Layer], shortcut: Layer | None = None) -> None:
        super().__init__(*layers)
        if not self.layers:
            raise ValueError("Residual needs at least one layer")
        if not isinstance(shortcut, Layer | None):
            raise TypeError(f"Residual's shortcut must be a Layer or None, got {shortcut!r}")
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        """Both paths must give one shape, since a sum that broadcasts would hide a mistake."""
        check_tensor(self, x)
        change: Tensor = super().forward(x)
        if self.shortcut is not None:
            x = self.shortcut(x)
            self.shortcut_call = self.shortcut.latest_forward_pass  # it may be among the layers too
        if not isinstance(change, Tensor) or not isinstance(x, Tensor):
            raise TypeError(f"{self} adds two tensors, but one of its paths has several outputs")
        if change.shape != x.shape:
            other = "its input has" if self.shortcut is None else "its shortcut gives"
            raise ValueError(
                f"{self} cannot add its paths: its layers give shape {change.shape}, and {other} shape "
                f"{x.shape}. Pass a shortcut= layer that gives the same shape"
            )
        return x + change

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Any:
        """dy goes back along both paths, and what they give adds up."""
        direct = dy
        if self.shortcut is not None:
            direct = self.shortcut.compute_gradient(dy, parameters, forward_pass=self.shortcut_call)
        through_layers: Tensor | None = super().compute_gradient(dy, parameters)
        return None if through_layers is None else direct + through_layers  # None for an integer input

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        change = super().tangent(dx, moves)
        return change + (dx if self.shortcut is None else tangent(self.shortcut, dx, moves))

    def __repr__(self) -> str:
        shortcut = "" if self.shortcut is None else f", shortcut={self.shortcut!r}"
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))}{shortcut})"
