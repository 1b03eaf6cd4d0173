"""Random tensors, from a counter-based stream that is the same on every backend.

The counter lives in a tensor, so each replay of a captured step draws afresh.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from minitensor.backends import conversion, dispatch, dtypes, recording, selection
from minitensor.backends.base import Backend
from minitensor.backends.conversion import ShapeLike
from minitensor.backends.dtypes import Array
from minitensor.checks import whole_number
from minitensor.tensor import Tensor, as_tensor, wrap


def _initial_state(seed: int | None, purpose: int) -> Array:
    # Hashed, so that neighbouring seeds and purposes give unrelated streams.
    entropy = None if seed is None else whole_number("seed", seed, least=0)
    (key,) = np.random.SeedSequence(entropy, spawn_key=(purpose,)).generate_state(1, np.uint64).view(np.int64)
    return np.array([key, 0], np.int64)


def new_stream(seed: int | None, purpose: int = 0) -> Tensor:
    """A (key, counter) state for `drawing_from`. With no seed, the key comes from the default stream."""
    if seed is None:
        seed = randint(0, 2**53).item()
    return wrap(recording.constant(selection.current(), _initial_state(seed, purpose)))


_default_state = _initial_state(None, 0)
_default_streams: dict[Backend, Tensor] = {}
_override: ContextVar[Tensor | None] = ContextVar("stream", default=None)


def seed(seed: int) -> None:
    """Restart the default stream, which initialises layers and feeds `rand` and the other draws."""
    recording.refuse("seed", "call seed() before the function")
    set_rng_state(_initial_state(seed, 0))


def get_rng_state() -> Array:
    """How far the default stream has gone on the current backend, as an array to keep in a checkpoint."""
    return _default_stream().numpy()


def set_rng_state(state: Any) -> None:
    """Put the default stream back to what `get_rng_state()` gave."""
    global _default_state
    recording.refuse("set the random state", "call set_rng_state() before the function")
    array = np.array(state)
    if array.shape != (2,) or array.dtype != np.int64:
        raise ValueError(
            f"set_rng_state takes what get_rng_state() gave, two int64 numbers; got {array.dtype} of shape "
            f"{array.shape}"
        )
    _default_state = array
    for stream in _default_streams.values():
        stream[...] = _default_state  # in place, since recorded programs hold its address


@contextmanager
def drawing_from(stream: Tensor) -> Iterator[None]:
    """Within the block, this thread draws from `stream` and leaves the default one alone."""
    token = _override.set(stream)
    try:
        yield
    finally:
        _override.reset(token)


def _default_stream() -> Tensor:
    backend = selection.current()
    if backend not in _default_streams:
        _default_streams[backend] = wrap(recording.constant(backend, _default_state))
    return _default_streams[backend]


def _draw(function: str, shape: tuple[ShapeLike, ...], dtype: Any) -> Tensor:
    stream = _override.get()
    if stream is None:
        stream = _default_stream()
    return wrap(
        dispatch.random(function, stream.view, conversion.to_shape(*shape), dtypes.parse_float(dtype))
    )


def rand(*shape: ShapeLike, dtype: Any = None) -> Tensor:
    """Uniform in [0, 1)."""
    return _draw("uniform", shape, dtype)


def randn(*shape: ShapeLike, dtype: Any = None) -> Tensor:
    """Standard normal."""
    return _draw("normal", shape, dtype)


def randint(low: int | Tensor, high: int | Tensor | None = None, size: ShapeLike = ()) -> Tensor:
    """int64, uniform in [low, high). A bound may be a tensor, and so may change between replays."""
    if high is None:
        low, high = 0, low
    for bound in (low, high):
        if (bound.dtype if isinstance(bound, Tensor) else np.asarray(bound).dtype).kind not in "iu":
            raise TypeError(f"randint takes whole-number bounds, got {bound!r}")
    span = high - low
    if not isinstance(span, Tensor) and span <= 0:
        raise ValueError(f"randint needs low < high, got {low} and {high}")
    shapes = [conversion.to_shape(size), span.shape if isinstance(span, Tensor) else ()]
    return (rand(dispatch.broadcast_shapes(*shapes), dtype="float64") * span).astype("int64") + low


def permutation(x: int | Tensor) -> Tensor:
    """The numbers 0 to x − 1 in a random order, or a copy of a tensor with its rows in a random order."""
    if np.isscalar(x):
        return rand(whole_number("the length of a permutation", x, least=0), dtype="float64").argsort()
    rows = as_tensor(x)
    if not rows.shape:
        raise TypeError("permutation takes a whole number, or a tensor with rows to shuffle; got a scalar")
    return rows[permutation(len(rows))]
