"""NumPy's functions that rearrange a tensor's axes. Their results share its memory wherever NumPy's do."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from minitensor.backends import conversion
from minitensor.backends.conversion import Axes, ShapeLike
from minitensor.checks import whole_number
from minitensor.tensor import Tensor, as_tensor


def reshape(x: Tensor, shape: ShapeLike) -> Tensor:
    """The same elements under another shape, in which one length may be −1."""
    return as_tensor(x).reshape(shape)


def ravel(x: Tensor) -> Tensor:
    """The elements along one axis, in row-major order."""
    return as_tensor(x).ravel()


def transpose(x: Tensor, axes: ShapeLike | None = None) -> Tensor:
    """A view with the axes in the given order, or reversed."""
    return as_tensor(x).T if axes is None else as_tensor(x).transpose(axes)


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    return as_tensor(x).swapaxes(axis1, axis2)


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Drop the given axes of length 1, or all of them."""
    return as_tensor(x).squeeze(axis)


def expand_dims(x: Tensor, axis: ShapeLike) -> Tensor:
    """A view with a new axis of length 1 at each of the given positions."""
    x = as_tensor(x)
    ndim = x.ndim + len(conversion.integers([axis]))
    new_axes = conversion.to_axes(axis, ndim)
    lengths = iter(x.shape)
    return x.reshape([1 if position in new_axes else next(lengths) for position in range(ndim)])


def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Views of the parts along an axis: that number of equal parts, or those between the given indices."""
    x = as_tensor(x)
    axis = conversion.to_axis(axis, x.ndim)
    length = x.shape[axis]
    if np.iterable(indices_or_sections):
        cuts = [0, *conversion.integers([indices_or_sections]), length]
    else:
        sections = whole_number("the number of sections", indices_or_sections)
        if length % sections:
            raise ValueError(f"cannot split axis {axis} of shape {x.shape} into {sections} equal parts")
        cuts = [section * (length // sections) for section in range(sections + 1)]
    return [x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in pairwise(cuts)]
