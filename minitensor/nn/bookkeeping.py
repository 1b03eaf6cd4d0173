"""The bookkeeping around a layer's `forward` and `compute_gradient`, which its author never sees.

What `forward` assigns to `self` is what the backward pass needs. This module notes it, so that a
backward pass whose inputs have since been replaced or changed raises or warns, and is never silently wrong.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from minitensor import flags, python_state, trees
from minitensor.backends import recording
from minitensor.backends.memory import Buffer
from minitensor.backends.ops import Op
from minitensor.parameter import Parameter, discarding_gradients
from minitensor.tensor import ArrayArgument, Tensor, as_tensor, wrap

# A buffer's `sources` map each layer's id to the number of the forward pass that its values come from.
_pass_numbers = itertools.count(1)
_PREDICTED = 0  # in place of a pass's number
LOSS = 0  # in place of a layer's id: the values come from a loss's gradient


@dataclass(eq=False)
class ForwardPass:
    """What one call of a layer or a loss leaves for its backward pass."""

    number: int = field(default_factory=lambda: next(_pass_numbers))
    recorded_in: object = field(default_factory=recording.identity)
    kept: dict[str, Any] = field(default_factory=dict)  # the attributes that it assigned
    versions: list[tuple[Buffer, int]] = field(default_factory=list)  # of the tensors among them
    writes: list[tuple[Buffer, int]] = field(default_factory=list)  # of those, and of the parameters
    inner: list[tuple[Any, ForwardPass]] = field(default_factory=list)  # the layers that it called
    output: Any = None  # its shape and dtype
    sources: Mapping[int, int] = field(default_factory=dict)  # of a loss's prediction

    def keep(self, layer: Any, assigned: dict[str, Any]) -> None:
        """Note the tensors that the backward pass may read, as they are now."""
        self.kept = assigned
        state = [vars(layer).get(name) for name in layer.state_tensor_names]
        kept = [t.view.buffer for t in tensors_in([assigned, state]) if not isinstance(t, Parameter)]
        weights = [t.view.buffer for t in tensors_in(vars(layer)) if isinstance(t, Parameter)]
        self.versions = [(buffer, buffer.version) for buffer in kept]
        self.writes = [(buffer, buffer.writes) for buffer in kept + weights]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, (Tensor, list, tuple, dict)):
                yield from tensors_in(item)


def pending(owner: Any) -> ForwardPass:
    """The forward pass that a backward pass of `owner`, a layer or a loss, belongs to."""
    name = type(owner).__name__
    forward: ForwardPass | None = owner.latest_forward_pass
    if forward is None:
        raise RuntimeError(
            f"{name}.compute_gradient() has no forward pass to go back through: "
            "call it on an input first (predict() keeps nothing)"
        )
    if forward.recorded_in is not recording.identity():
        raise RuntimeError(
            f"{name}'s latest forward pass and this compute_gradient() are not in the same captured "
            "function: what a forward pass keeps cannot escape from one, or enter it"
        )
    if any(buffer.version != version for buffer, version in forward.versions):
        raise RuntimeError(
            f"a tensor that {name} kept for its backward pass has been changed in place since the "
            "forward pass: write `y = y + z` instead of `y += z`, or pass a copy()"
        )
    for layer, inner in forward.inner:
        if layer.latest_forward_pass is not inner:
            raise RuntimeError(
                f"a {type(layer).__name__} inside {name} is shared, or has run again since, and keeps only "
                "its latest forward pass. Use two layers, or predict() for calls that need no gradient"
            )
    if any(buffer.writes != writes for buffer, writes in forward.writes):
        warnings.warn(
            f"{name}'s weights, or a tensor that it kept, have changed since its forward pass, so this "
            "gradient mixes old values with new ones. Call compute_gradient() before optimizer.step(), "
            "or run the forward pass again",
            stacklevel=3,
        )
    return forward


# The layer whose method is running, with its pass. The pass is None under `predict`.
_running: ContextVar[tuple[Any, ForwardPass | None] | None] = ContextVar("layer", default=None)
_is_going_back: ContextVar[bool] = ContextVar("inside a backward pass", default=False)


@contextmanager
def running(layer: Any, forward: ForwardPass | None) -> Iterator[None]:
    """Within the block, the layers that run are part of this forward pass."""
    token = _running.set((layer, forward))
    try:
        yield
    finally:
        _running.reset(token)


def is_running(layer: Any) -> bool:
    """Whether the innermost `forward` in progress is this layer's."""
    current = _running.get()
    return current is not None and current[0] is layer


def _as_input(value: Any) -> Any:
    if isinstance(value, ArrayArgument):
        return as_tensor(value)
    if isinstance(value, Tensor):  # a Parameter that a layer kept would pass for one of its own
        return wrap(value.view) if isinstance(value, Parameter) else value
    return Tensor(value) if hasattr(value, "__array__") else value


def _stand_in_for(layer: Any) -> Any:
    """A shallow copy, which takes whatever `forward` keeps and is then thrown away."""
    stand_in = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if type(value) in (list, dict, set):
            value = value.copy()
        elif type(value) is MethodType and value.__self__ is layer:
            value = MethodType(value.__func__, stand_in)
        vars(stand_in)[name] = value
    return stand_in


def predict(layer: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `forward`, then undo its writes. Those to the arguments after `x` stay: they are the caller's."""
    log = recording.UndoLog(exempt=(tensor.view.buffer for tensor in tensors_in([args, kwargs])))
    outer_log = recording.undo_log()
    if outer_log:  # the outer call must still see those writes
        for tensor in tensors_in([args, kwargs]):
            outer_log.save(tensor.view)
    token = flags.predicting.set(True)
    try:
        with running(None, None), recording.logging_to(log):
            output = layer.forward(x, *args, **kwargs)
        if not log.old_values:
            return output
        overwritten = {view.buffer for view in log.old_values}

        def rescued(value: Any) -> Any:
            return value.copy() if isinstance(value, Tensor) and value.view.buffer in overwritten else value

        return trees.map_leaves(rescued, output)
    finally:
        flags.predicting.reset(token)
        if log.old_values:
            log.undo()


def _forward_without_keeping(forward: Callable[..., Any], layer: Any, args: Any, kwargs: Any) -> Any:
    stand_in = _stand_in_for(layer)
    # The stand-in shares what lies deeper: nested containers, NumPy arrays and helper objects.
    shared = None
    if not type(layer).__module__.startswith("minitensor."):
        shared = python_state.Snapshot(vars(stand_in).items(), follow_code=False)
    try:
        with running(stand_in, None):
            output = forward(stand_in, *args, **kwargs)
        is_nested = isinstance(output, tuple) or type(output) in (list, dict)
        if shared and is_nested:  # it may be one of the containers that are about to be restored
            output = trees.map_leaves(lambda leaf: leaf, output)
        return output
    finally:
        if shared and shared.changes() and not python_state.other_threads_may_write():
            shared.restore()


def _note_source(output: Any, layer: Any, number: int) -> None:
    for tensor in tensors_in(output):
        buffer = tensor.view.buffer
        if not isinstance(tensor, Parameter):
            buffer.sources = {**buffer.sources, id(layer): number}


def _refuse_rebound_state(layer: Any, before: dict[str, Any], args: Any, ops: Sequence[Op]) -> None:
    """A replay would read the old tensor for ever, as with `self.mean = 0.9 * self.mean + ...`."""
    read = {view.buffer for op in ops for view in op.views() if view.buffer.owner is None}
    read -= {tensor.view.buffer for tensor in tensors_in([args, vars(layer)])}
    for name, old in before.items():
        if isinstance(old, Tensor) and old.view.buffer in read:
            vars(layer)[name] = old
            raise RuntimeError(
                f"{type(layer).__name__}.forward() replaces self.{name} with a value made from it, which a "
                f"captured function would do only once: assign into it, as self.{name}[...] = value"
            )


def managed_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, noting what it keeps. Under `predict`, it keeps nothing."""

    @functools.wraps(forward)
    def managed(layer: Any, *args: Any, **kwargs: Any) -> Any:
        caller, callers_pass = _running.get() or (None, ForwardPass())
        if caller is layer:  # super().forward()
            return forward(layer, *args, **kwargs)
        args = tuple(map(_as_input, args))
        if callers_pass is None:
            output = _forward_without_keeping(forward, layer, args, kwargs)
            if not any(output is arg for arg in args):  # an input keeps the sources that it has
                _note_source(output, layer, _PREDICTED)
            return output

        before = dict(vars(layer))
        kept_earlier = layer.latest_forward_pass.kept if layer.latest_forward_pass else {}
        first_op = len(recording.recorded_ops())
        this_pass = ForwardPass()
        with running(layer, this_pass):
            output = forward(layer, *args, **kwargs)
        if ops := recording.recorded_ops()[first_op:]:
            _refuse_rebound_state(layer, before, (args, kwargs), ops)
        assigned = {
            name: value
            for name, value in vars(layer).items()
            if name in kept_earlier or name not in before or before[name] is not value
        }
        this_pass.keep(layer, assigned)
        if isinstance(output, Tensor):
            this_pass.output = (output.shape, output.dtype)
        _note_source(output, layer, this_pass.number)
        layer.latest_forward_pass = this_pass
        callers_pass.inner.append((layer, this_pass))
        return output

    return managed


def _check_like_output(layer: Any, dy: Any, forward: ForwardPass) -> None:
    if forward.output is None:
        return
    shape, dtype = forward.output
    name = f"{type(layer).__name__}.compute_gradient()"
    if not isinstance(dy, Tensor) or dy.dtype != dtype:
        given = dy.dtype if isinstance(dy, Tensor) else type(dy).__name__
        raise TypeError(f"{name} needs a {dtype} tensor, like the output, got {given}")
    if dy.shape != shape:
        raise ValueError(f"{name} needs the latest output's shape, {shape}, got {dy.shape}")


def _warn_if_of_another_output(layer: Any, gradients: Any, forward: ForwardPass) -> None:
    """A loss's gradient belongs to the prediction of its latest call, which may not be this pass's output."""
    for tensor in tensors_in(gradients):
        sources = tensor.view.buffer.sources
        is_traced = LOSS in sources and len(sources) > 1
        if is_traced and sources.get(id(layer)) != forward.number:
            name = type(layer).__name__
            warnings.warn(
                f"{name}.compute_gradient() got the gradient of a loss whose latest call was not on {name}'s "
                "latest forward pass, but on the output of predict(), an earlier pass or another network. "
                "Backpropagate before calling either again, or give validation a loss object of its own",
                stacklevel=3,
            )
            return


def gradients_taken(backward: Callable[..., Any]) -> int:
    """How many outputs' gradients a `compute_gradient` takes as arguments of their own."""
    _, *arguments = inspect.signature(backward).parameters.values()
    positional = [one for one in arguments if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    required = [one for one in positional if one.default is one.empty and one.name != "parameters"]
    return max(len(required), 1)


def managed_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`compute_gradient`, checked against the latest forward pass, and with `parameters=False` working."""
    takes_flag = "parameters" in inspect.signature(backward).parameters
    count = gradients_taken(backward)

    @functools.wraps(backward)
    def managed(layer: Any, dy: Any, *more: Any, parameters: bool = True) -> Any:
        gradients = [dy, *more]
        if len(gradients) == count + 1:
            parameters = gradients.pop()
        gradients = [_as_input(gradient) for gradient in gradients]
        forward = pending(layer)
        _check_like_output(layer, gradients[0], forward)
        if not _is_going_back.get():
            _warn_if_of_another_output(layer, gradients, forward)
        flag = {"parameters": parameters} if takes_flag else {}
        token = _is_going_back.set(True)
        try:
            with discarding_gradients(not parameters):
                dx = backward(layer, *gradients, **flag)
        finally:
            _is_going_back.reset(token)
        for tensor in tensors_in(dx):  # it is no longer a loss's own gradient
            tensor.view.buffer.sources = {}
        return dx

    return managed
