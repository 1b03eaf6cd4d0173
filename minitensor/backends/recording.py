"""Where an op goes: straight to its backend, or onto the list of the recording in progress."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from minitensor.backends import dtypes, selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array, DType
from minitensor.backends.memory import Buffer, Shape, View
from minitensor.backends.ops import Op

HOST = "host"  # the kind of an op that calls Python. A Program is split into stages around it


class Recording:
    """The ops of one captured call. None of them runs until the Program does."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.ops: list[Op] = []
        self.is_for_export = False  # then it may hold only ops that every backend and format has
        self.host_calls: dict[View, Callable[[Array], object]] = {}  # by the view that each works on
        self.constants: set[Buffer] = set()  # host values that it uploaded
        self.assigned: set[Buffer] = set()  # the tensors from outside that the user's code assigns to
        self.identity = object()  # its intermediates' `owner`. `self` there would keep the op list alive


class EscapedError(RuntimeError):
    """A tensor of one recording was used outside it."""

    buffer: Buffer | None = None


class UndoLog:
    """The old values of whatever is overwritten, to put back later."""

    def __init__(self, exempt: Iterable[Buffer]) -> None:
        self.exempt = set(map(id, exempt))  # writes to these stay. New buffers join them
        self.old_values: dict[View, View] = {}

    def covers(self, buffer: Buffer) -> bool:
        """Whether a write to `buffer` will be undone."""
        return id(buffer) not in self.exempt

    def save(self, view: View) -> None:
        """Call it before writing to `view`."""
        if self.covers(view.buffer) and view not in self.old_values:
            self.old_values[view] = allocate(view.buffer.backend, view.shape, view.dtype)
            _copy(self.old_values[view], view)

    def undo(self) -> None:
        """Put the old values back. The latest goes first, since views may overlap."""
        with logging_to(None):
            for view, old in reversed(self.old_values.items()):
                _copy(view, old)


def _copy(target: View, source: View) -> None:
    emit(Op("map", "copy", dtypes.arithmetic(source.dtype), (target,), (source,)))


_active: ContextVar[Recording | None] = ContextVar("recording", default=None)
_undo_log: ContextVar[UndoLog | None] = ContextVar("undo log", default=None)

active = _active.get  # the recording in progress, or None
undo_log = _undo_log.get  # the log of the `predict` in progress, or None


@contextmanager
def logging_to(log: UndoLog | None) -> Iterator[None]:
    """Within the block, `log` saves what is overwritten. With None, every write stays."""
    token = _undo_log.set(log)
    try:
        yield
    finally:
        _undo_log.reset(token)


def identity() -> object | None:
    """The `identity` of the recording in progress, or None when ops run at once."""
    recording = _active.get()
    return None if recording is None else recording.identity


def recorded_ops() -> Sequence[Op]:
    """The live list of the recording in progress; empty when there is none."""
    recording = _active.get()
    return () if recording is None else recording.ops


@contextmanager
def record(backend: Backend) -> Iterator[Recording]:
    """Within the block, ops are listed and not run."""
    recording = Recording(backend)
    token = _active.set(recording)
    try:
        with selection.using(backend), logging_to(None):
            yield recording
    finally:
        _active.reset(token)


def refuse(action: str, advice: str) -> None:
    """Raise if a recording is in progress: `action` would happen once, and never on replay."""
    if _active.get() is not None:
        raise RuntimeError(f"cannot {action} inside a captured function: {advice}")


def check_usable(view: View, backend: Backend) -> None:
    """Raise unless work on `backend` can use the view here and now."""
    buffer = view.buffer
    if buffer.backend is not backend:
        raise ValueError(
            f"mixed backends: a tensor on {buffer.backend.name!r} met work on {backend.name!r}. Choose the "
            "backend before making tensors and networks, or copy to the current one with Tensor(t)"
        )
    if buffer.owner is not None and buffer.owner is not identity():
        error = EscapedError(
            "this tensor is an intermediate that escaped from a captured function, and holds no value. "
            "Return it from the function, or assign it into a tensor made outside: kept[...] = value"
        )
        error.buffer = buffer
        raise error


def allocate(backend: Backend, shape: Shape, dtype: DType) -> View:
    """Uninitialised memory, which is an intermediate while recording."""
    view = View.new(backend, shape, dtype, identity())
    if log := _undo_log.get():
        log.exempt.add(id(view.buffer))
    return view


def merged_sources(first: Mapping[int, int], second: Mapping[int, int]) -> Mapping[int, int]:
    """The sources of what is computed from two buffers: each layer's latest forward pass.

    Where two passes of one layer meet, the earlier is noted too, under the negative of the layer's id.
    """
    if not first or not second or first is second:
        return first or second
    merged = dict(first)
    for layer, number in second.items():
        known = merged.setdefault(layer, number)
        if known != number:
            merged[layer] = max(known, number)
            if layer > 0:
                merged[-layer] = max(merged.get(-layer, 0), min(known, number))
    return merged


def emit(op: Op) -> None:
    """Run the op, or add it to the recording in progress."""
    recording = _active.get()
    out = op.outputs[0]
    backend = out.buffer.backend if recording is None else recording.backend
    for view in op.outputs + op.inputs:
        if not isinstance(view, View):
            continue
        buffer = view.buffer
        if buffer.backend is not backend or buffer.owner is not None:
            check_usable(view, backend)
        # Gradients take no sources, or the weights would pass them on to every later result.
        if buffer.sources and out.buffer.write_flag is None:
            out.buffer.sources = merged_sources(out.buffer.sources, buffer.sources)
    if 0 in out.shape:
        return
    if log := _undo_log.get():
        for view in op.outputs:
            log.save(view)
    if recording is None:
        backend.execute(op)
    else:
        recording.ops.append(op)


def call_with_array(function: Callable[[Array], object], view: View) -> None:
    """Let `function` change the view's values, as a NumPy array."""
    backend = view.buffer.backend
    if backend.is_host:
        function(backend.native_array(view))
    else:
        array = backend.read(view)
        function(array)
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
    if recording := _active.get():
        recording.constants.add(view.buffer)
    if log := _undo_log.get():
        log.exempt.add(id(view.buffer))
    return view


def check_readable(view: View) -> None:
    """Raise unless the view has values that the host may read."""
    refuse(
        "read a tensor's value on the host",
        "a replay runs no Python. Return the tensor and read it outside, or branch with where()",
    )
    check_usable(view, view.buffer.backend)


def read(view: View) -> Array:
    """A copy of the view's values on the host."""
    if _active.get() is not None or view.buffer.owner is not None:
        check_readable(view)
    return view.buffer.backend.read(view)
