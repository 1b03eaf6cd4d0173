"""Dropout (Srivastava et al., 2014)."""

from __future__ import annotations

from minitensor.backends.memory import CHANNELS_FIRST, CHANNELS_LAST
from minitensor.checks import real_number
from minitensor.nn.layer import Layer, check_tensor
from minitensor.nn.tangents import Moves
from minitensor.random import rand
from minitensor.tensor import Tensor


class Dropout(Layer):
    """In training mode, zeroes each element with probability `p` and scales the rest by 1 / (1 − p).

    In evaluation mode it returns its input.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = real_number("p", p, "[0, 1]")

    def forward(self, x: Tensor) -> Tensor:
        """Any shape, to the same shape."""
        check_tensor(self, x)
        self.mask = self._draw_mask(x) if self.training and self.p > 0 else None
        return self._masked(x)

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """y = mask · x, so dx = mask · dy."""
        return self._masked(dy)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        return self._masked(dx if self.mask is None else dx.reshape(self.mask.shape))

    def _masked(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x * self.mask

    def _draw_mask(self, x: Tensor) -> Tensor:
        """0 where an element is dropped, and 1 / (1 − p) where it is kept."""
        if x.dtype.kind != "f":
            raise TypeError(f"{self} takes float inputs, got {x.dtype}: use x.astype('float32')")
        scale = 1 / (1 - self.p) if self.p < 1 else 0.0
        return (_uniform_like(x) >= self.p).astype(x.dtype) * scale

    def __repr__(self) -> str:
        return f"Dropout({self.p})"


def _uniform_like(x: Tensor) -> Tensor:
    """Draws in the order of x's memory, so that the product runs through both in order."""
    if x.ndim == 4 and not x.view.contiguous:
        channels_last = x.transpose(CHANNELS_LAST)
        if channels_last.view.contiguous:
            return rand(channels_last.shape).transpose(CHANNELS_FIRST)
    return rand(x.shape)
