"""Check a hand-written backward pass against finite differences."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor import trees
from minitensor.backends import selection
from minitensor.checks import real_number
from minitensor.nn.bookkeeping import gradients_taken, tensors_in
from minitensor.nn.layer import Layer
from minitensor.random import drawing_from, new_stream, randn
from minitensor.tensor import Tensor


def gradcheck(
    layer: Layer, x: Any, *more: Any, eps: float = 1e-6, rtol: float = 1e-4, atol: float = 1e-6
) -> bool:
    """Compare `compute_gradient` with central differences, for every parameter and every float input.

    Works on a float64 copy, so `layer` is left as it was. Returns True, or raises an AssertionError
    that names the first parameter and index that disagree.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"gradcheck takes a Layer, got {type(layer).__name__}")
    real_number("eps", eps, "(0, inf)")
    twin = layer.copy("float64")
    first_tensor = next(tensors_in([twin.parameters(), x, more]), None)
    backend = selection.current() if first_tensor is None else first_tensor.view.buffer.backend
    with selection.using(backend):
        arguments = _arguments(twin, x, more)

        def output(run: Callable[..., Any]) -> Any:
            with drawing_from(new_stream(0)):  # a layer that draws noise draws the same each time
                return run(*_copied(arguments))

        # The loss is the sum of y · dy. Random weights keep errors from cancelling in it.
        y = output(twin.predict)
        with drawing_from(new_stream(1)):
            dy = trees.map_leaves(_random_like, y)

        def loss() -> float:
            pairs = zip(trees.nodes(output(twin.predict)), trees.nodes(dy), strict=True)
            return sum((y * weight).sum().item() for y, weight in pairs if isinstance(weight, Tensor))

        # The differences come first, since a forward pass may move a layer's running statistics.
        inputs = list(tensors_in(arguments))
        names = ["input"] if len(inputs) == 1 else [f"input {at}" for at in range(len(inputs))]
        floats = {name: one for name, one in zip(names, inputs, strict=True) if _is_float(one)}
        variables = [*twin.named_parameters(), *floats.items()]
        measured = [finite_differences(loss, tensor, eps) for _, tensor in variables]

        output(twin)
        claimed = _backpropagated(twin, dy, inputs, rtol, atol)
        for (name, _), ours, theirs in zip(variables, claimed, measured, strict=True):
            _compare(name, ours, theirs, rtol, atol)
    return True


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.kind == "f"


def _random_like(value: Any) -> Tensor | None:
    return randn(value.shape, dtype=value.dtype) if _is_float(value) else None


def _copied(tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, Tensor) else leaf, tree)


def _precise(value: Any) -> Any:
    """Data as a float64 tensor. An integer array stays so, for a layer that takes indices."""
    if isinstance(value, Tensor | np.ndarray):
        return Tensor(value, "float64" if value.dtype.kind == "f" else None)
    if isinstance(value, dict) or list(tensors_in(value)):
        return trees.map_children(_precise_or_setting, value)
    return Tensor(value, "float64")


def _precise_or_setting(value: Any) -> Any:
    is_setting = isinstance(value, int | float | str | None)
    return value if is_setting else _precise(value)


def _arguments(layer: Layer, x: Any, more: tuple[Any, ...]) -> tuple[Any, ...]:
    """What to call the layer with. Several inputs may also come as one tuple."""
    arguments = inspect.signature(layer.forward).parameters.values()
    required = [one for one in arguments if one.default is one.empty and one.kind < one.VAR_POSITIONAL]
    takes_any_number = any(one.kind == one.VAR_POSITIONAL for one in arguments)
    if isinstance(x, tuple | list) and not more:
        has_tensors = all(isinstance(item, Tensor) for item in x)
        takes_several = takes_any_number or len(arguments) >= len(x)
        if len(required) > 1 or (has_tensors and takes_several and len(x) > 1):
            x, *rest = x
            more = tuple(rest)
    return _precise(x), *map(_precise_or_setting, more)


def _backward(layer: Layer, dy: Any) -> Any:
    """One backward pass, which must leave its argument as it was."""
    given = _copied(dy)
    is_spread = gradients_taken(type(layer).compute_gradient) > 1
    dx = layer.compute_gradient(*given) if is_spread else layer.compute_gradient(given)
    for before, after in zip(tensors_in(dy), tensors_in(given), strict=True):
        if after.view.buffer.version or not np.array_equal(before.numpy(), after.numpy()):
            raise AssertionError(
                "compute_gradient changed dy in place, and its caller may still need dy: "
                "write `dy = dy * mask` instead of `dy *= mask`"
            )
    return dx


def _backpropagated(layer: Layer, dy: Any, inputs: list[Tensor], rtol: float, atol: float) -> list[Any]:
    """The gradients that the layer claims: its parameters', then its float inputs'."""
    _backward(layer, dy)
    once = {name: parameter.grad.numpy() for name, parameter in layer.named_parameters()}
    dx = _backward(layer, dy)
    for name, parameter in layer.named_parameters():
        if not np.allclose(parameter.grad.numpy(), 2 * once[name], rtol, atol, equal_nan=True):
            raise AssertionError(f"a second compute_gradient did not double {name}.grad: add to it with +=")

    floats = list(filter(_is_float, inputs))
    if not floats:
        return list(once.values())
    returned = [node for node in trees.nodes(dx) if not isinstance(node, tuple | list | dict)]
    if len(returned) == len(inputs):  # whatever stands for an integer input is ignored
        returned = [gradient for gradient, x in zip(returned, inputs, strict=True) if _is_float(x)]
    else:
        returned = [gradient for gradient in returned if gradient is not None]
    shapes = [gradient.shape if isinstance(gradient, Tensor) else gradient for gradient in returned]
    if shapes != [x.shape for x in floats]:
        wanted = " and ".join(str(x.shape) for x in floats)
        got = " and ".join(map(str, shapes)) or None
        raise AssertionError(f"compute_gradient must return dx, of shape {wanted}; got {got}")
    return [*once.values(), *(gradient.numpy() for gradient in returned)]


def _compare(name: str, claimed: Any, measured: Any, rtol: float, atol: float) -> None:
    wrong = np.argwhere(~np.isclose(claimed, measured, rtol, atol))
    if len(wrong):
        index = tuple(wrong[0].tolist())
        raise AssertionError(
            f"wrong gradient for {name}{list(index)}: compute_gradient gave {claimed[index]:.8g}, "
            f"finite differences {measured[index]:.8g} ({len(wrong)} of {claimed.size} differ)"
        )


def finite_differences(loss: Callable[[], float], tensor: Tensor, eps: float = 1e-6) -> Any:
    """d(loss)/d(tensor), by moving each element up and down by `eps`."""
    values = tensor.numpy()
    gradient = np.empty_like(values)
    for index in np.ndindex(*values.shape):
        tensor[index] = values[index] + eps
        above = loss()
        tensor[index] = values[index] - eps
        gradient[index] = (above - loss()) / (2 * eps)
        tensor[index] = values[index]
    return gradient
