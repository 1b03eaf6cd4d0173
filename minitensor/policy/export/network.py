"""`export`: any layer or function of tensors, as an ONNX model or a C header."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state, trees
from minitensor.backends import conversion, recording, selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import FLOAT64, Array
from minitensor.nn.layer import Layer
from minitensor.policy.export import batch_axes, c_header, onnx_model
from minitensor.policy.export.model import identifier
from minitensor.random import drawing_from, new_stream
from minitensor.tensor import Tensor, wrap

_RENDERERS = {".onnx": onnx_model.render_network, ".h": c_header.render_network}


def export(network: Layer | Callable[..., Any], example: Any, path: state.PathLike) -> None:
    """Write what `network.predict` computes to `path`, which ends in `.onnx` or `.h`.

    `network` may also be a function of tensors. `example` is an input, or a tuple of the arguments, and gives
    the shapes and dtypes. The ONNX model takes a batch of any size if its rows are independent.
    """
    recording.refuse("export", "call export() outside the function")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"export(network, example, path) takes the path last, got {type(path).__name__}")
    path = Path(path)
    if path.suffix.lower() not in _RENDERERS:
        raise ValueError(f"cannot export to {path}: its name must end in .onnx for ONNX, or in .h for C")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot export to {path}: there is no folder {path.parent}")
    if isinstance(network, type) or not callable(network):
        raise TypeError(f"export takes a layer or a function of tensors, got {network!r}")

    layer = getattr(network, "__self__", network)  # `net.predict` is a function, of a layer
    tensors = layer.named_tensors() if isinstance(layer, Layer) else {}
    if isinstance(layer, Layer):
        _check_finite(layer)
    arguments = _arguments(example)
    given = list(filter(_is_data, trees.nodes(arguments)))
    arrays = _arrays(given, has_float64=any(tensor.dtype == FLOAT64 for tensor in tensors.values()))
    prediction = _Prediction(network.predict if isinstance(network, Layer) else network, arguments)
    function: Callable[..., Any] = prediction.predict

    backend = _backend_of([*tensors.values(), *given])
    with selection.using(backend), drawing_from(new_stream(0)):  # the caller's random stream stays as it is
        results = function([wrap(recording.constant(backend, array)) for array in arrays])
        model = batch_axes.model_of(function, arrays, [result.numpy() for result in results])
    content = _RENDERERS[path.suffix.lower()](model, identifier(path.stem, "network"))
    state.write_atomically(path, lambda draft: draft.write_bytes(content))


class _Prediction(Layer):
    """A function of nested arguments, as one from a flat list of tensors to another.

    It is a layer for the sake of `predict`, under which the layers that the function calls are in evaluation
    mode, and nothing that it writes to stays changed.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.function = function
        self.arguments = arguments

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        remaining = iter(inputs)
        arguments = trees.map_leaves(lambda leaf: next(remaining) if _is_data(leaf) else leaf, self.arguments)
        result = self.function(*arguments)
        leaves = [node for node in trees.nodes(result) if not isinstance(node, tuple | list | dict | None)]
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            got = next((type(leaf).__name__ for leaf in leaves if not isinstance(leaf, Tensor)), "none")
            raise TypeError(f"an exported network must return a Tensor, or tuples of them, but gave {got}")
        if any(leaf.size == 0 for leaf in leaves):
            raise ValueError(
                f"cannot export an empty result: the shapes are {[leaf.shape for leaf in leaves]}"
            )
        return leaves


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array__")


def _arguments(example: Any) -> tuple[Any, ...]:
    """A list of numbers is one array. A tuple, or a list of arrays, holds the arguments."""
    if isinstance(example, list) and not any(map(_is_data, trees.nodes(example))):
        return (np.asarray(example),)
    return tuple(example) if isinstance(example, tuple | list) else (example,)


def _arrays(given: Sequence[Any], has_float64: bool) -> list[Array]:
    """A tensor keeps its dtype. An array's floats become float32, unless the layer is float64 too."""
    if not given:
        raise TypeError("the example must be a tensor or an array, or a tuple of the network's arguments")
    arrays = []
    for value in given:
        array = value.numpy() if isinstance(value, Tensor) else conversion.to_numpy(value)
        stays_precise = array.dtype == FLOAT64 and (has_float64 or isinstance(value, Tensor))
        if array.size == 0:
            raise ValueError(f"the example must not be empty, got shape {array.shape}")
        arrays.append(array if stays_precise else conversion.to_array(array))
    return arrays


def _backend_of(values: Sequence[Any]) -> Backend:
    backends = (value.view.buffer.backend for value in values if isinstance(value, Tensor))
    return next(backends, None) or selection.current()


def _check_finite(layer: Layer) -> None:
    for name, parameter in layer.named_parameters():
        if not np.isfinite(parameter.numpy()).all():
            raise ValueError(f"the network's parameter {name} is not finite, so it cannot be exported")
