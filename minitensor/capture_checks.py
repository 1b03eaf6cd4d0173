"""What a replay would lose: state that a captured function keeps in Python variables.

When recording a function changes a variable, the function is recorded a second time, as its next call would
run. If that gives other ops, replaying the first recording would be wrong. The second one leaves no trace.
"""

from __future__ import annotations

import contextlib
import io
import random
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from minitensor import python_state, trees
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.backends.recording import EscapedError, Recording
from minitensor.flags import Conditions
from minitensor.python_state import MISSING, PLAIN, Change, Snapshot, Stream
from minitensor.tensor import Tensor

_CALLER = 6  # how many frames above `verify` the captured function is called


class Trace(NamedTuple):
    """One run of a function while recording."""

    recording: Recording
    slots: list[View]  # where its inputs go
    arguments: list[Any]  # every node of the arguments that the function was given, as they were before it
    contents: list[Any]  # a shallow copy of each of those that is a list or a dict
    result: Any
    conditions: Conditions


class StateCheck:
    """Make it before recording `function`, and call `verify` after."""

    def __init__(self, function: Callable[..., Any], objects: list[tuple[str, Any]]) -> None:
        """`objects` are the arguments that are not inputs, by name."""
        self._name = f"{getattr(function, '__name__', type(function).__name__)}()"
        self._objects = objects
        self._roots = [("self", function), *objects]
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._package = "" if package in ("minitensor", "functools", "builtins") else package
        self._before = Snapshot(self._roots, package=self._package)
        self._global_streams = Snapshot([("np.random", np.random.rand), ("random", random.random)])
        self._changes: list[Change] = []

    def verify(self, first: Trace, trace_again: Callable[[], Trace]) -> None:
        """Raise if replaying `first` would be wrong, and warn if it may be."""
        self._changes = self._before.changes()
        is_alone = not python_state.other_threads_may_write()
        streams = [change for change in self._changes if isinstance(change.holder, Stream)]
        if is_alone:
            streams += self._global_streams.changes()
        if streams:
            warnings.warn(
                f"{self._name} draws from {streams[0].name}, which a captured function does only once, so "
                "every call gets the same values. Pass them as arguments, or use minitensor's rand and randn",
                stacklevel=_CALLER,
            )
        if not self._changes:
            return
        # A second run would move a stream on, or undo another thread's work.
        can_run_again = is_alone and not streams
        suspect = self._compare_with_next_call(first, trace_again) if can_run_again else self._suspect(first)
        if suspect:
            warnings.warn(self._message(suspect), stacklevel=_CALLER)

    def _suspect(self, trace: Trace) -> Change | None:
        """A number that has changed, or a tensor that was read and then replaced."""
        read = {view.buffer for op in trace.recording.ops for view in op.views()}
        for change in self._changes:
            is_replaced = not read.isdisjoint(_buffers(change.old))
            if not isinstance(change.holder, Stream) and (is_replaced or _is_new_value(change)):
                return change
        return None

    def _compare_with_next_call(self, first: Trace, trace_again: Callable[[], Trace]) -> Change | None:
        """Raise on a change that makes the next call differ for certain. Return one that may."""
        after = Snapshot(self._roots, package=self._package)
        failure = None
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                differs = _description(first) != _description(trace_again())
        except Exception as error:
            differs = True
            failure = error
        finally:
            changed_again = after.changes()
            after.restore()

        if isinstance(failure, EscapedError):  # the next call reads a tensor that this one made
            carriers = [change for change in self._changes if failure.buffer in _buffers(change.new)]
            carrier = (carriers or self._changes)[0]
            if failure.buffer in _varying(first, self._changes):
                self._refuse(carrier)
            return carrier
        advancing = [change for change in changed_again if _is_new_value(change)]
        if not differs:
            return advancing[0] if advancing else None
        advancing += filter(_is_swap, changed_again)
        if advancing and failure is None:
            self._refuse(advancing[0])
        return (advancing or self._changes)[0]

    def _message(self, change: Change) -> str:
        return (
            f"{self._name} changes {change.name}, which a captured function does only once. Keep it in a "
            f"tensor made outside the function, and assign into it, as {change.name}[...] = value"
        )

    def _refuse(self, change: Change) -> None:
        self._before.restore()
        raise RuntimeError(self._message(change))

    def watch_arguments(self) -> Callable[[], bool] | None:
        """A test of whether the objects among the arguments have changed since, or None if none can."""
        if not self._objects:
            return None
        names = self._before.names_in_use()
        holders = Snapshot(self._objects, only=names, package=self._package).holders
        holders = [holder for holder in holders if holder.has_data and not isinstance(holder, Stream)]
        # What the function itself assigns, such as a layer's activations, is no input to it.
        assigned = {(id(change.holder.target), change.key) for change in self._changes}
        logs = {id(change.holder.target) for change in self._changes if isinstance(change.key, int)}
        holders = [holder for holder in holders if id(holder.target) not in logs]

        def has_changed() -> bool:
            changes = (change for holder in holders for change in holder.changes())
            return any((id(change.holder.target), change.key) not in assigned for change in changes)

        return has_changed if holders else None


def _buffers(value: Any) -> list[Buffer]:
    return [node.view.buffer for node in trees.nodes(value) if isinstance(node, Tensor)]


def _plain_values(value: Any) -> list[str]:
    return [repr(node) for node in trees.nodes(value) if isinstance(node, PLAIN)]


def _is_new_value(change: Change) -> bool:
    """Whether a number, a flag or an array has moved on. An item added to a log does not count."""
    return change.old is not MISSING and _plain_values(change.old) != _plain_values(change.new)


def _is_swap(change: Change) -> bool:
    """Whether a variable now points to another tensor that was made outside the function."""
    old = _buffers(change.old)
    new = _buffers(change.new)
    return bool(old and new) and old != new and all(buffer.owner is None for buffer in new)


def _varying(trace: Trace, changes: Iterable[Change]) -> set[Buffer]:
    """The buffers that hold other values on each call, unlike a cached constant."""
    varying = {slot.buffer for slot in trace.slots}
    varying.update(buffer for change in changes for buffer in _buffers(change.old))
    for op in trace.recording.ops:
        varying.update(view.buffer for view in op.outputs if view.buffer.owner is None)
        varying.update(view.buffer for view in op.views() if view.buffer.write_flag is not None)  # gradients
    for op in trace.recording.ops:
        if any(view.buffer in varying for view in op.views()):
            varying.update(view.buffer for view in op.outputs)
    return varying


def _description(trace: Trace) -> list[Any]:
    """The ops and the result, in a form that is equal for two recordings that compute the same."""
    numbers = {slot.buffer: number for number, slot in enumerate(trace.slots)}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.view
        if not isinstance(value, View):
            return repr(value) if isinstance(value, PLAIN) else type(value)
        buffer, *layout = value
        if buffer.owner is not None:
            return numbers.setdefault(buffer, len(numbers)), layout
        if buffer in trace.recording.constants:
            return buffer.backend.read(value).tobytes(), layout
        return buffer, layout

    def describe_op(op: Op) -> Any:
        return op.kind, op.function, op.dtype, [describe(operand) for operand in op.outputs + op.inputs]

    results = [node for node in trees.nodes(trace.result) if not trees.children(node)]
    return [*map(describe_op, trace.recording.ops), *map(describe, results)]
