"""`predict`: a forward pass that leaves nothing behind."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from minitensor import flags, python_state, trees
from minitensor.backends import recording
from minitensor.nn.forward_pass import NO_PASS, PREDICTED, note_source, running, tensors_in
from minitensor.parameter import Parameter
from minitensor.tensor import Tensor

_COPIED = frozenset((list, dict, set, MethodType))


def predict(layer: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `forward`, then undo its writes. Those to the arguments after `x` stay: they are the caller's."""
    callers = tensors_in([args, kwargs]) if args or kwargs else ()
    log = recording.UndoLog(exempt=[tensor.view.buffer for tensor in callers])
    if outer_log := recording.undo_log():  # the outer call must still see those writes
        for tensor in callers:
            outer_log.save(tensor.view)
    was_predicting = flags.predicting.set(True)
    was_running = running.set((None, NO_PASS))
    try:
        with recording.logging_to(log):
            output = layer.forward(x, *args, **kwargs)
        if not log.old_values:
            return output
        overwritten = {view.buffer for view in log.old_values}

        def rescued(value: Any) -> Any:
            return value.copy() if isinstance(value, Tensor) and value.view.buffer in overwritten else value

        return trees.map_leaves(rescued, output)
    finally:
        running.reset(was_running)
        flags.predicting.reset(was_predicting)
        if log.old_values:
            log.undo()


def forward_without_keeping(forward: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    """One layer's part in `predict`."""
    stand_in = _stand_in_for(layer)
    # The stand-in shares what lies deeper: nested containers, NumPy arrays and helper objects.
    shared = None
    if not type(layer).__module__.startswith("minitensor."):
        shared = python_state.Snapshot(vars(stand_in).items(), follow_code=False)
    token = running.set((stand_in, NO_PASS))
    try:
        output = forward(stand_in, *args, **kwargs)
        if shared and (isinstance(output, tuple) or type(output) in (list, dict)):
            output = trees.map_leaves(lambda leaf: leaf, output)  # it may be a container that gets restored
    finally:
        running.reset(token)
        if shared and shared.changes() and not python_state.other_threads_may_write():
            shared.restore()
    # A view of an input keeps the sources that the input has.
    inputs = tensors_in(args)
    for tensor in tensors_in(output):
        for x in inputs:
            if x.view.buffer is tensor.view.buffer:
                break
        else:
            if not isinstance(tensor, Parameter):
                note_source(tensor.view.buffer, layer, PREDICTED)
    return output


def _stand_in_for(layer: Any) -> Any:
    """A shallow copy, which takes whatever `forward` keeps and is then thrown away."""
    stand_in = object.__new__(type(layer))
    attributes = stand_in.__dict__
    attributes.update(layer.__dict__)
    if not _COPIED.isdisjoint(map(type, attributes.values())):
        for name, value in layer.__dict__.items():
            if type(value) in (list, dict, set):
                attributes[name] = value.copy()
            elif type(value) is MethodType and value.__self__ is layer:
                attributes[name] = MethodType(value.__func__, stand_in)
    return stand_in
