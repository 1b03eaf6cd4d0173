"""Chains of layers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from minitensor.nn.activations import activation_layer, check_activation
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.tangents import Moves, tangent
from minitensor.tensor import Tensor


class Sequential(Layer):
    """Each layer's output is the next one's input; gradients go back through them in reverse."""

    def __init__(self, *layers: Layer | Sequence[Layer]) -> None:
        self.layers: list[Layer] = []
        if len(layers) == 1 and isinstance(layers[0], list | tuple):
            layers = tuple(layers[0])
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(f"Sequential takes Layer instances, got {layer!r}")
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        """Run the layers from first to last."""
        for layer in self.layers:
            x = layer(x)
        return x

    def compute_gradient(self, dy: Tensor, parameters: bool = True) -> Tensor:
        """Go back through the layers from last to first."""
        for layer in reversed(self.layers):
            dy = layer.compute_gradient(dy, parameters)
        return dy

    def named_members(self) -> Mapping[str, Any]:
        """A layer's name is its position, as in PyTorch."""
        return {str(position): layer for position, layer in enumerate(self.layers)} | vars(self)

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        for layer in self.layers:
            dx = tangent(layer, dx, moves)
        return dx

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __getitem__(self, position: int | slice) -> Layer:
        return Sequential(self.layers[position]) if isinstance(position, slice) else self.layers[position]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"


class MLP(Sequential):
    """Linear layers through `sizes`, from the input's width to the output's.

    `activation` follows each hidden layer, after a LayerNorm if `layer_norm` is set.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | None = "relu",
        output_activation: str | None = None,
        *,
        layer_norm: bool = False,
        dtype: Any = None,
    ) -> None:
        check_activation(activation)
        if isinstance(sizes, int) or len(sizes) < 2:
            raise ValueError(
                f"sizes needs at least an input and an output width, as in [3, 64, 1]; got {sizes}"
            )
        *hidden, last = pairwise(sizes)
        layers: list[Layer] = []
        for inputs, outputs in hidden:
            layers.append(Linear(inputs, outputs, None if layer_norm else activation, dtype=dtype))
            if layer_norm:
                layers.append(LayerNorm(outputs, dtype=dtype))
            if layer_norm and activation:
                layers.append(activation_layer(activation))
        super().__init__(*layers, Linear(*last, output_activation, dtype=dtype))
