"""How a network's latest output moves as its parameters move: the forward twin of `compute_gradient`."""

from __future__ import annotations

from collections.abc import Mapping

from minitensor.nn.activations import ReLU, Tanh, activation_gradient
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import MLP, Sequential
from minitensor.tensor import Tensor


def tangent(layer: Layer, dx: Tensor, moves: Mapping[int, Tensor]) -> Tensor:
    """The output's change, for a change dx of the input, and moves[id(p)] of each parameter p.

    A layer that is not built in needs a method `tangent(dx, moves)`.
    """
    if hasattr(layer, "tangent"):
        own: Tensor = layer.tangent(dx, moves)
        return own
    if isinstance(layer, Sequential) and type(layer) in (Sequential, MLP):
        for part in layer:
            dx = tangent(part, dx, moves)
        return dx
    if type(layer) is Linear:
        dz = dx @ layer.weight.T + (layer.x @ moves[id(layer.weight)].T + moves[id(layer.bias)])
        return dz if layer.y is None else activation_gradient(layer.activation, layer.y, dz)
    if type(layer) is ReLU or type(layer) is Tanh:
        return activation_gradient(layer.activation, layer.y, dx)
    if type(layer) is LayerNorm:
        along_unit = layer.unit * (dx * layer.unit).mean(axis=-1, keepdims=True)
        d_unit = (dx - dx.mean(axis=-1, keepdims=True) - along_unit) * layer.inverse_std
        return d_unit * layer.weight + layer.unit * moves[id(layer.weight)] + moves[id(layer.bias)]
    raise TypeError(
        f"Fisher-vector products need a network of built-in layers, and {type(layer).__name__} is not one"
    )
