"""NumPy's `pad`."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor.backends import conversion, dispatch
from minitensor.backends.memory import Shape
from minitensor.checks import unknown
from minitensor.tensor import Tensor, as_tensor, wrap

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`x` with a border: of `constant_values`, or of its own elements in the other modes.

    `pad_width` and `constant_values` are a number, a (before, after) pair, or such a pair for each axis.
    """
    x = as_tensor(x)
    if mode not in MODES:
        raise unknown("padding mode", mode, MODES)
    widths = _widths(pad_width, x.ndim)
    values = _border_values(constant_values, x)

    inside = [slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True)]
    shape = tuple(part.stop + after for part, (_, after) in zip(inside, widths, strict=True))
    padded = wrap(dispatch.allocate_like(x.view, shape, x.dtype))
    padded[(*inside, ...)] = x

    # The axes are padded in turn, so each one's border includes the corners with the earlier ones.
    for axis, length in enumerate(x.shape):
        if shape[axis] == length:
            continue
        grown = padded[(*[slice(None)] * (axis + 1), *inside[axis + 1 :])]
        rows = grown.transpose(axis, *range(axis), *range(axis + 1, x.ndim))
        borders = (slice(inside[axis].start), slice(inside[axis].stop, None))
        if mode == "constant":
            for border, value in zip(borders, values[axis], strict=True):
                rows[border] = value
        elif length == 0:
            raise ValueError(f"cannot pad the empty axis {axis} of shape {x.shape} in mode {mode!r}")
        else:
            sources = np.pad(np.arange(length), widths[axis], mode)  # type: ignore[call-overload]
            for border in borders:
                rows[border] = rows[inside[axis]][sources[border]]
    return padded


def _check_pairs(name: str, shape: Shape, ndim: int) -> None:
    if len(shape) > 2 or shape[-1:] not in ((), (1,), (2,)) or shape[:-1] not in ((), (1,), (ndim,)):
        raise ValueError(
            f"{name} is a number, a (before, after) pair or a pair for each of {ndim} axes: got shape {shape}"
        )


def _widths(pad_width: Any, ndim: int) -> Any:
    """A (before, after) pair of widths for each axis."""
    widths = conversion.to_numpy(pad_width)
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width holds whole numbers that are not negative, got {pad_width!r}")
    _check_pairs("pad_width", widths.shape, ndim)
    return np.broadcast_to(widths, (ndim, 2)).tolist()


def _border_values(constant_values: Any, x: Tensor) -> Any:
    """A (before, after) pair of values for each axis. Under `capture`, they may be tensors."""
    if np.isscalar(constant_values):
        return [(constant_values, constant_values)] * x.ndim
    values = Tensor(constant_values, x.dtype)
    _check_pairs("constant_values", values.shape, x.ndim)
    return wrap(values.view.broadcast((x.ndim, 2)))
