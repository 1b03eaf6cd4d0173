"""Check a hand-written backward pass against finite differences."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minitensor import python_state, trees
from minitensor.backends import dtypes, recording, selection
from minitensor.checks import real_number
from minitensor.nn.forward_pass import tensors_in
from minitensor.nn.layer import Layer
from minitensor.random import drawing_from, new_stream, randn
from minitensor.tensor import COPY_FLOATS_AS, Tensor


def gradcheck(
    layer: Any, x: Any, *more: Any, eps: float = 1e-6, rtol: float = 1e-4, atol: float = 1e-6, **options: Any
) -> bool:
    """Compare `compute_gradient` with central differences, for every parameter and every float input.

    `layer` is a layer, in whichever mode it is in, or a loss. Its arguments are `x`, `more`, `options`.
    Works on a float64 copy, so `layer` is left as it was. Returns True, or raises an AssertionError
    that names the first parameter and index that disagree.
    """
    if isinstance(layer, type) or not callable(layer) or not hasattr(layer, "compute_gradient"):
        raise TypeError(f"gradcheck takes a Layer or a loss, got {type(layer).__name__}")
    inputs = (x, *more)
    real_number("eps", eps, "(0, inf)")
    twin = _float64_copy(layer)
    parameters = twin.parameters() if isinstance(twin, Layer) else []
    tensors = tensors_in([parameters, inputs, options])
    is_loss = not isinstance(twin, Layer) or not inspect.signature(twin.compute_gradient).parameters
    check = _check_loss if is_loss else _check_layer
    with selection.using(tensors[0].view.buffer.backend if tensors else selection.current()):
        check(twin, inputs, options, eps, rtol, atol)
    return True


def _float64_copy(layer: Any) -> Any:
    if isinstance(layer, Layer):
        return Layer.requires_grad_(layer.copy("float64"))
    memo: dict[Any, Any] = {COPY_FLOATS_AS: dtypes.FLOAT64}
    for tensor in tensors_in(python_state.attributes_of(layer)):
        if tensor.view.buffer.owner is not None:  # kept from a recording, so it has no value
            memo[id(tensor)] = tensor
    return copy.deepcopy(layer, memo)


def _check_loss(loss: Any, inputs: Any, options: Any, eps: float, rtol: float, atol: float) -> None:
    prediction = Tensor(inputs[0], "float64")
    # A list of whole numbers is labels, and stays so.
    targets = [_precise_or_setting(np.array(one) if isinstance(one, list) else one) for one in inputs[1:]]
    options = trees.map_children(_precise_or_setting, options)

    def value() -> float:
        with drawing_from(new_stream(0)):
            return float(np.sum(np.asarray(loss(prediction.copy(), *_copied(targets), **options))))

    measured = finite_differences(value, prediction, eps)
    value()
    claimed = loss.compute_gradient()
    if not isinstance(claimed, Tensor | np.ndarray) or claimed.shape != prediction.shape:
        got = getattr(claimed, "shape", claimed)
        raise AssertionError(
            f"compute_gradient must return the prediction's shape, {prediction.shape}; got {got}"
        )
    _compare("prediction", np.asarray(claimed), measured, rtol, atol)


def _check_layer(layer: Layer, given: Any, options: Any, eps: float, rtol: float, atol: float) -> None:
    arguments = _arguments(layer, given[0], given[1:])
    options = _in_signature_order(layer, trees.map_children(_precise_or_setting, options))
    start = python_state.Snapshot([("layer", layer)], follow_code=False)

    def output(called: Layer = layer) -> Any:
        with drawing_from(new_stream(0)):  # a layer that draws noise draws the same each time
            return called(*_copied(arguments), **_copied(options))

    # The loss is the sum of y · dy. Random weights keep errors from cancelling in it.
    with _undoing(start), drawing_from(new_stream(1)):
        dy = trees.map_leaves(_random_like, output())

    def loss() -> float:
        with _undoing(start):
            pairs = zip(trees.nodes(output()), trees.nodes(dy), strict=True)
            return sum((y * weight).sum().item() for y, weight in pairs if isinstance(weight, Tensor))

    second = layer.copy()  # its state may move on
    output(second)
    claimed, dx = _backpropagated(second, dy, rtol, atol)

    # A tensor that is passed by keyword is a constant, unless the layer returns a gradient for it too.
    inputs = tensors_in(arguments)
    if len(tensors_in(dx)) > sum(map(_is_float, inputs)):
        inputs = tensors_in([arguments, options])
    claimed += _input_gradients(dx, inputs)
    names = ["input"] if len(inputs) == 1 else [f"input {at}" for at in range(len(inputs))]
    floats = [(name, x) for name, x in zip(names, inputs, strict=True) if _is_float(x)]
    for (name, tensor), gradient in zip([*layer.named_parameters(), *floats], claimed, strict=True):
        _compare(name, gradient, finite_differences(loss, tensor, eps), rtol, atol)


@contextmanager
def _undoing(start: python_state.Snapshot) -> Iterator[None]:
    """A forward pass may move a layer's state, such as running statistics. Each must start from the same."""
    log = recording.UndoLog(exempt=())
    try:
        with recording.logging_to(log):
            yield
    finally:
        log.undo()
        start.restore()


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.kind == "f"


def _random_like(value: Any) -> Tensor | None:
    return randn(value.shape, dtype=value.dtype) if _is_float(value) else None


def _copied(tree: Any) -> Any:
    return trees.map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, Tensor) else leaf, tree)


def _precise(value: Any) -> Any:
    """Data as a float64 tensor. An integer array stays so, for a layer that takes indices."""
    if hasattr(value, "__array__") and not isinstance(value, Tensor):
        value = np.asarray(value)
    if isinstance(value, Tensor | np.ndarray):
        return Tensor(value, "float64" if value.dtype.kind == "f" else None)
    has_arrays = isinstance(value, tuple) and any(isinstance(item, np.ndarray) for item in value)
    if isinstance(value, dict) or has_arrays or tensors_in(value):
        return trees.map_children(_precise_or_setting, value)
    is_mask = np.asarray(value).dtype.kind == "b"
    return Tensor(value, None if is_mask else "float64")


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


def _in_signature_order(layer: Layer, options: dict[str, Any]) -> dict[str, Any]:
    """The order in which the layer returns their gradients."""
    names = inspect.signature(layer.forward).parameters
    return {name: options[name] for name in names if name in options} | options


def _backward(layer: Layer, dy: Any) -> Any:
    """One backward pass, which must leave its argument as it was."""
    given = _copied(dy)
    dx = layer.compute_gradient(given)
    for before, after in zip(tensors_in(dy), tensors_in(given), strict=True):
        if after.view.buffer.version or not np.array_equal(before.numpy(), after.numpy()):
            raise AssertionError(
                "compute_gradient changed dy in place, and its caller may still need dy: "
                "write `dy = dy * mask` instead of `dy *= mask`"
            )
    return dx


def _backpropagated(layer: Layer, dy: Any, rtol: float, atol: float) -> tuple[list[Any], Any]:
    """The gradients that the layer claims for its parameters, and what it returns."""
    _backward(layer, dy)
    once = {name: parameter.grad.numpy() for name, parameter in layer.named_parameters()}
    dx = _backward(layer, dy)
    for name, parameter in layer.named_parameters():
        if not np.allclose(parameter.grad.numpy(), 2 * once[name], rtol, atol, equal_nan=True):
            raise AssertionError(f"a second compute_gradient did not double {name}.grad: add to it with +=")
    return list(once.values()), dx


def _input_gradients(dx: Any, inputs: Sequence[Tensor]) -> list[Any]:
    """What `dx` holds for each float input."""
    floats = list(filter(_is_float, inputs))
    if not floats:
        return []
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
    return [gradient.numpy() for gradient in returned]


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
