"""Where an op goes: straight to its backend, or onto the list of the recording in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array, DType
from minitensor.backends.memory import Shape, View
from minitensor.backends.ops import Op

HOST = "host"  # the kind of an op that no backend sees: a Program is cut there


class Recording:
    """The ops of one captured call. None of them runs until the Program does."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.ops: list[Op] = []
        self.host_calls: dict[View, Callable[[Array], object]] = {}  # by the view that each works on
        self.identity = object()  # marks intermediates, which must not keep the op list alive


_active: ContextVar[Recording | None] = ContextVar("recording", default=None)


active = _active.get  # the recording in progress, or None


def identity() -> object | None:
    """What marks the recording in progress, or None when ops run at once."""
    recording = _active.get()
    return None if recording is None else recording.identity


def recorded_ops() -> Sequence[Op]:
    """The live list of the recording in progress; empty when there is none."""
    recording = _active.get()
    return () if recording is None else recording.ops


@contextmanager
def record(backend: Backend) -> Iterator[Recording]:
    recording = Recording(backend)
    token = _active.set(recording)
    try:
        with selection.using(backend):
            yield recording
    finally:
        _active.reset(token)


def refuse(action: str, advice: str) -> None:
    """Raise if a recording is in progress: `action` would happen once, and never on replay."""
    if _active.get() is not None:
        raise RuntimeError(f"cannot {action} inside a captured function: {advice}")


def check_usable(view: View, backend: Backend) -> None:
    buffer = view.buffer
    if buffer.backend is not backend:
        raise ValueError(
            f"mixed backends: a tensor on {buffer.backend.name!r} met work on {backend.name!r}. Choose the "
            "backend before making tensors and networks, or copy to the current one with Tensor(t)"
        )
    if buffer.owner is not None and buffer.owner is not identity():
        raise RuntimeError(
            "this tensor is an intermediate that escaped from a captured function, and holds no value. "
            "Return it from the function, or assign it into a tensor made outside: kept[...] = value"
        )


def allocate(backend: Backend, shape: Shape, dtype: DType) -> View:
    return View.new(backend, shape, dtype, identity())


def emit(op: Op) -> None:
    recording = _active.get()
    backend = op.outputs[0].buffer.backend if recording is None else recording.backend
    for view in op.views():
        check_usable(view, backend)
    if 0 in op.outputs[0].shape:
        return
    if recording is None:
        backend.execute(op)
    else:
        recording.ops.append(op)


def call_with_array(function: Callable[[Array], object], view: View) -> None:
    backend = view.buffer.backend
    function(array := backend.native_array(view) if backend.is_host else backend.read(view))
    if not backend.is_host:
        backend.write(view, array)


def on_host(function: Callable[[Array], object], view: View) -> None:
    """Let Python change a fresh, contiguous tensor in place. A Program stops for that at every replay."""
    recording = _active.get()
    if recording is None:
        call_with_array(function, view)
    elif view.size:
        recording.host_calls[view] = function
        recording.ops.append(Op(HOST, "", view.dtype, (view,), ()))


def constant(backend: Backend, values: Array) -> View:
    """Host values in memory of their own, even while recording. No recorded op may write to it."""
    view = View.new(backend, values.shape, values.dtype)
    backend.write(view, values)
    return view


def check_readable(view: View) -> None:
    refuse(
        "read a tensor's value on the host",
        "a replay runs no Python. Return the tensor and read it outside, or branch with where()",
    )
    check_usable(view, view.buffer.backend)


def read(view: View) -> Array:
    if _active.get() is not None or view.buffer.owner is not None:
        check_readable(view)
    return view.buffer.backend.read(view)
