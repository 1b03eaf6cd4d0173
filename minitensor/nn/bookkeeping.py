"""The wrappers around a layer's `forward` and `compute_gradient`, which its author never sees.

What `forward` assigns to `self` is what the backward pass needs. Each call notes it in a ForwardPass, so that
a backward pass gets the values of its own call, or raises or warns, and is never silently wrong.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from minitensor.backends import conversion, recording
from minitensor.backends.dtypes import FLOAT64
from minitensor.backends.ops import Op
from minitensor.nn.backward_pass import BackwardPass, warn_if_meant_for_earlier_call
from minitensor.nn.changes import is_layer, watch
from minitensor.nn.forward_pass import (
    LOSS,
    NO_PASS,
    PREDICTED,
    ForwardPass,
    latest_pass,
    note_source,
    running,
    sources_of,
    tensors_in,
)
from minitensor.nn.output_gradients import Like, Signature, describe
from minitensor.nn.prediction import forward_without_keeping
from minitensor.parameter import Parameter, discarding_gradients
from minitensor.tensor import ArrayArgument, Tensor, as_tensor, wrap

__all__ = [
    "LOSS",
    "ForwardPass",
    "managed_backward",
    "managed_forward",
    "pending",
    "reporting_input_gradients",
]

Listener = Callable[[Any, Any, Any], None]  # of a layer, its input, and that input's gradient
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting_input_gradients(listener: Listener) -> Iterator[None]:
    """In the block, each outermost backward pass that trains its layer is reported to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def pending(loss: Any) -> ForwardPass:
    """The call that a loss's `compute_gradient` belongs to."""
    forward = latest_pass(loss)
    forward.check(loss)
    return forward


def _as_input(layer: Any, value: Any) -> Any:
    """An array becomes a tensor. Its floats become float32, unless they and the layer are float64."""
    if isinstance(value, ArrayArgument):
        is_precise = value.view.dtype == FLOAT64 and _is_float64(layer)
        return wrap(value.view) if is_precise else as_tensor(value)
    if isinstance(value, Tensor):  # a Parameter that a layer kept would pass for one of its own
        return wrap(value.view) if isinstance(value, Parameter) else value
    if not hasattr(value, "__array__"):
        return value
    array = conversion.to_numpy(value)
    return Tensor(array, FLOAT64 if array.dtype == FLOAT64 and _is_float64(layer) else None)


def _is_float64(layer: Any) -> bool:
    """Whether the layer's first parameter is float64."""
    waiting = [layer]
    seen = set()
    while waiting:
        member = waiting.pop()
        if isinstance(member, Parameter):
            return member.dtype == FLOAT64
        if id(member) in seen:
            continue
        seen.add(id(member))
        if is_layer(member):
            member = vars(member)
        if isinstance(member, (list, tuple, dict)):
            waiting += reversed(member.values() if isinstance(member, dict) else member)
    return False


def managed_forward(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, noting what it keeps. Under `predict`, it keeps nothing."""

    @functools.wraps(forward)
    def managed(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller, callers_pass = running.get()
        if caller is layer and type(callers_pass) is not BackwardPass:  # super().forward()
            return forward(layer, *args, **kwargs)
        # The usual call has one tensor in and one out. It takes short cuts, for eager code's sake.
        has_one_input = len(args) == 1 and type(args[0]) is Tensor and not kwargs
        if not has_one_input:
            args = tuple([_as_input(layer, arg) for arg in args])
        recorded = recording.active()
        if recorded:
            watch(layer)
        if callers_pass is NO_PASS:
            return forward_without_keeping(forward, layer, args, kwargs)

        this_pass = ForwardPass()
        this_pass.layer_id = id(layer)
        if has_one_input:
            this_pass.inputs = ((id(args[0]), args[0].view.buffer.sources),)
        else:
            this_pass.inputs = [(id(x), x.view.buffer.sources) for x in tensors_in((args, kwargs))]
        if _listener.get() and args:
            this_pass.input = args[0]
        before = layer.__dict__.copy()
        first_op = len(recorded.ops) if recorded else 0
        token = running.set((layer, this_pass))
        try:
            output = forward(layer, *args, **kwargs)
        finally:
            running.reset(token)
        if recorded:
            _refuse_rebound_state(layer, before, (args, kwargs), recorded.ops[first_op:])
        this_pass.keep(layer, before)
        if type(output) is Tensor:
            buffer, shape, _, _ = output.view
            this_pass.output = tuple.__new__(Like, (shape, buffer.dtype, buffer.backend))
            note_source(buffer, layer, this_pass.number)
            this_pass.sources = buffer.sources
        else:
            this_pass.output = describe(output)
            for tensor in tensors_in(output):
                if not isinstance(tensor, Parameter):
                    note_source(tensor.view.buffer, layer, this_pass.number)
            this_pass.sources = sources_of(output)

        layer.__dict__["latest_forward_pass"] = this_pass
        if callers_pass is not None:
            callers_pass.note_call(layer, this_pass)
        return output

    return managed


def _refuse_rebound_state(layer: Any, before: dict[str, Any], inputs: Any, ops: Sequence[Op]) -> None:
    """A replay would read the old tensor for ever, as with `self.mean = 0.9 * self.mean + ...`."""
    read = {view.buffer for op in ops for view in op.views() if view.buffer.owner is None}
    read -= {tensor.view.buffer for tensor in tensors_in([inputs, vars(layer)])}
    for name, old in before.items():
        if isinstance(old, Tensor) and old.view.buffer in read:
            vars(layer)[name] = old
            raise RuntimeError(
                f"{type(layer).__name__}.forward() replaces self.{name} with a value made from it, which a "
                f"captured function would do only once: assign into it, as self.{name}[...] = value"
            )


def managed_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """`compute_gradient`, checked against its forward pass, and with `parameters=False` working."""
    signature = Signature.of(backward)
    takes_flag = signature.takes_flag

    def run(layer: Any, gradients: Any, parameters: bool, options: dict[str, Any]) -> Any:
        if takes_flag:
            options["parameters"] = parameters
        with discarding_gradients(not parameters):
            return backward(layer, *gradients, **options)

    @functools.wraps(backward)
    def managed(
        layer: Any, /, *gradients: Any, parameters: bool = True, forward_pass: Any = None, **options: Any
    ) -> Any:
        # The usual call has one tensor, for the latest pass. As in `forward`, it takes short cuts.
        has_one_gradient = len(gradients) == 1 and type(gradients[0]) is Tensor and not options
        if not has_one_gradient:
            if signature.ends_in_flag(gradients):
                parameters = gradients[-1]
                gradients = gradients[:-1]
            gradients = tuple([_as_input(layer, dy) for dy in signature.in_order(gradients, options)])
        if forward_pass is not None:
            _check_belongs(layer, forward_pass)
        caller, outer = running.get()
        is_inner = type(outer) is BackwardPass
        if is_inner and caller is layer and forward_pass is None:  # super().compute_gradient()
            return run(layer, gradients, parameters, options)

        forward = outer.take(layer, forward_pass) if is_inner else forward_pass or latest_pass(layer)
        forward.check(layer)
        output = forward.output
        if not (has_one_gradient and type(output) is Like and output.fits(gradients[0])):
            if type(output) is Like and output.dtype.kind != "f" and gradients and gradients[0] is None:
                return None  # whole numbers have no gradient
            gradients = signature.fitted(layer, gradients, output)
        earlier_calls = {}
        if not is_inner:
            _warn_if_of_another_output(layer, gradients, forward, forward_pass is not None)
            earlier_calls = _earlier_calls(forward, gradients)
            if forward.has_had_backward and forward_pass is None:
                warn_if_meant_for_earlier_call(layer, forward, earlier_calls)
        forward.has_had_backward = True
        if forward is not (latest := layer.latest_forward_pass):
            latest.latest_finished = max(latest.latest_finished, forward.number)

        this_pass = BackwardPass()
        this_pass.forward = forward
        token = running.set((layer, this_pass))
        try:
            if not forward.is_current(layer):
                with forward.restored(layer):
                    dx = run(layer, gradients, parameters, options)
            elif parameters is True and not options and takes_flag:
                dx = backward(layer, *gradients, parameters=True)
            else:
                dx = run(layer, gradients, parameters, options)
        finally:
            running.reset(token)
        if this_pass.remaining:
            this_pass.check_order(layer, dx)
        if is_inner and outer.remaining and forward_pass is None:
            outer.note_step(layer, forward, dx)
        for tensor in (dx,) if type(dx) is Tensor else tensors_in(dx):
            tensor.view.buffer.sources = earlier_calls  # it is no longer a loss's own gradient
        if not is_inner and parameters and (listener := _listener.get()):
            listener(layer, forward.input, dx)
        return dx

    return managed


def _earlier_calls(forward: ForwardPass, gradients: Any) -> dict[int, int]:
    """The sources that say which layers have fed the loss more than once. They travel back with dx."""
    earlier: dict[int, int] = {}
    for sources in (forward.sources, sources_of(gradients)):
        for key, number in sources.items():
            if key < 0:
                earlier[key] = max(number, earlier.get(key, 0))
    return earlier


def _check_belongs(layer: Any, forward_pass: object) -> None:
    if not isinstance(forward_pass, ForwardPass):
        raise TypeError(
            f"forward_pass takes a layer's latest_forward_pass, got {type(forward_pass).__name__}"
        )
    if forward_pass.layer_id != id(layer):
        raise ValueError(f"{type(layer).__name__}.compute_gradient() got the forward_pass of another layer")


def _warn_if_of_another_output(layer: Any, gradients: Any, forward: ForwardPass, is_named: bool) -> None:
    """A loss's gradient belongs to the prediction of its latest call, which may not be this pass's output."""
    for tensor in tensors_in(gradients):
        sources = tensor.view.buffer.sources
        if LOSS not in sources or len(sources) == 1:
            continue
        number = sources.get(id(layer), PREDICTED)  # of the latest pass that the prediction comes from
        if number == PREDICTED or (number != forward.number and not is_named):
            name = type(layer).__name__
            warnings.warn(
                f"{name}.compute_gradient() got the gradient of a loss whose latest call was not on {name}'s "
                "latest forward pass, but on the output of predict(), an earlier pass or another network. "
                "Backpropagate before calling either again, or give validation a loss object of its own",
                stacklevel=3,
            )
            return
