"""NumPy's `t[key]` and `t[key] = value`, as views where it can and gathers and scatters otherwise."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from minitensor.backends import dispatch, recording
from minitensor.backends.dtypes import BOOL, INT64
from minitensor.backends.memory import View
from minitensor.backends.ops import Operand

Item = int | slice | View | None


def normalised(view: View, key: Sequence[object]) -> list[Item]:
    """The key with `...` spelt out, and with masks turned into index arrays."""
    items: list[Item] = []
    ellipsis_at = None
    for item in key:
        if item is Ellipsis:
            if ellipsis_at is not None:
                raise IndexError("an index can hold only one '...'")
            ellipsis_at = len(items)
        elif isinstance(item, View) and item.dtype == BOOL:
            items.extend(_positions(view, item, key))
        elif item is None or isinstance(item, slice) or (isinstance(item, View) and item.dtype.kind != "f"):
            items.append(item)
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            items.append(operator.index(item))
        else:
            given = f"a {item.dtype} tensor" if isinstance(item, View) else repr(item)
            raise IndexError(f"an index must be made of integers, slices, None, ... or masks, got {given}")
    spare = len(view.shape) - sum(item is not None for item in items)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {view.shape}")
    at = len(items) if ellipsis_at is None else ellipsis_at
    return [*items[:at], *[slice(None)] * spare, *items[at:]]


def _positions(view: View, mask: View, key: Sequence[object]) -> list[View]:
    recording.refuse("index with a mask", "the result's shape would change between replays. Use where()")

    def axes(items: Sequence[object]) -> int:
        masks = [len(x.shape) - 1 for x in items if isinstance(x, View) and x.dtype == BOOL]
        return sum(x is not None and x is not Ellipsis for x in items) + sum(masks)

    at = next(i for i, item in enumerate(key) if item is mask)
    first = len(view.shape) - axes(key[at:]) if any(x is Ellipsis for x in key[:at]) else axes(key[:at])
    if not mask.shape or view.shape[first : first + len(mask.shape)] != mask.shape:
        raise IndexError(f"a mask of shape {mask.shape} does not fit axis {first} of shape {view.shape}")
    return [dispatch.upload(view.buffer.backend, at.astype(INT64)) for at in np.nonzero(recording.read(mask))]


def _as_rows(view: View, items: list[Item]) -> tuple[View, View]:
    """A (table, index) pair such that `table[index]` is `view[items]`, for a key with index arrays."""
    if isinstance(items[0], View) and all(item is None or isinstance(item, slice) for item in items[1:]):
        rest = [item for item in items[1:] if not isinstance(item, View)]
        return view.sliced([slice(None), *rest]), items[0]

    # In general, work out where in the buffer each element of the result lies.
    backend = view.buffer.backend
    spread = view.sliced([item if item is None or isinstance(item, slice) else slice(None) for item in items])
    indexed = [axis for axis, item in enumerate(items) if isinstance(item, int | View)]
    offsets: Operand = 0
    for axis in indexed:
        item = items[axis]
        index = item if isinstance(item, View) else recording.constant(backend, np.array(item, INT64))
        steps = recording.constant(backend, np.arange(spread.shape[axis], dtype=INT64) * spread.strides[axis])
        offsets = dispatch.map_new(INT64, "add", INT64, dispatch.gather(steps, index), offsets)
    assert isinstance(offsets, View)
    sliced = [axis for axis in range(len(items)) if axis not in indexed]
    grid = np.array(spread.offset, INT64)
    for axis in sliced:
        grid = np.add.outer(grid, np.arange(spread.shape[axis]) * spread.strides[axis])
    # As in NumPy: the index arrays' axes stay in place if they are adjacent, and go first if not.
    before = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    grid = np.expand_dims(grid, tuple(range(before, before + len(offsets.shape))))
    offsets = dispatch.reshape(offsets, offsets.shape + (1,) * (len(sliced) - before))
    positions = dispatch.map_new(INT64, "add", INT64, offsets, recording.constant(backend, grid))
    return View(view.buffer, (view.buffer.size,), (1,)), positions


def _basic(view: View, items: list[Item]) -> View | None:
    basic = [item for item in items if not isinstance(item, View)]
    return view.sliced(basic) if len(basic) == len(items) else None


def select(view: View, key: Sequence[object]) -> View:
    """view[key], which shares memory with `view` wherever NumPy's would."""
    items = normalised(view, key)
    part = _basic(view, items)
    if part is None:
        return dispatch.gather(*_as_rows(view, items))
    is_element = not part.shape and not any(item is Ellipsis for item in key)
    return dispatch.copy(part) if is_element else part  # NumPy gives a scalar, which shares nothing


def update(function: str, view: View, key: Sequence[object], values: Operand) -> None:
    """view[key] = values, or += values when `function` is "add"."""
    mask = key[0] if len(key) == 1 else None
    is_scalar = not isinstance(values, View) or values.shape == ()
    if isinstance(mask, View) and (mask.dtype, mask.shape) == (BOOL, view.shape) and is_scalar:
        # This form's shapes are fixed, so it can be recorded.
        if function == "add":
            values = dispatch.map_new(view.dtype, "add", view.dtype, view, values)
        elif not isinstance(values, View):
            values = np.array(values, view.dtype).item()
        dispatch.map_into(view, "where", view.dtype, mask, values, view)
        dispatch.note_assignment(view)
        return
    items = normalised(view, key)
    target = _basic(view, items)
    if target is None:
        dispatch.scatter(function, *_as_rows(view, items), values)
    elif function == "add":
        addend = values.broadcast(target.shape) if isinstance(values, View) else values
        dispatch.map_into(target, "add", view.dtype, target, addend)
    elif target != values:  # `t[key] += x` ends by assigning a view to itself
        dispatch.assign(target, values)
    dispatch.note_assignment(view)
