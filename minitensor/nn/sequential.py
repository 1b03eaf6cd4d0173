"""Chains of layers."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from minitensor.backends import recording
from minitensor.nn.activations import activation_layer, check_activation
from minitensor.nn.changes import note_new_structure, watch
from minitensor.nn.distinct_windows import with_distinct_windows
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.tangents import Moves, tangent
from minitensor.tensor import Tensor

Self = TypeVar("Self", bound="Sequential")


class Sequential(Layer):
    """Each layer's output is the next one's input; gradients go back through them in reverse.

    The first layer gets all of the arguments. A tuple is unpacked for a layer that needs that many inputs.
    """

    _faster_layers: list[Layer] | None = None  # what the latest pass ran in place of `layers`

    def __init__(self, *layers: Layer | Sequence[Layer]) -> None:
        is_one_list = len(layers) == 1 and isinstance(layers[0], list | tuple)
        self.layers = _checked(layers[0] if is_one_list else layers)

    def forward(self, x: Any, *more: Any, **options: Any) -> Any:
        """Run the layers from first to last."""
        if type(self).compute_gradient is Sequential.compute_gradient:  # a subclass's own expects `layers`
            self._faster_layers = with_distinct_windows(self.layers, x)
        if self._faster_layers:
            for layer in self.layers:  # some are not called, but their weights and settings are used
                watch(layer)
        for layer in self._faster_layers or self.layers:
            if more or options:
                x = layer(x, *more, **options)
                more, options = (), {}
            elif isinstance(x, tuple) and _required_inputs(layer) == len(x) > 1:
                x = layer(*x)
            else:
                x = layer(x)
        return x

    def compute_gradient(self, dy: Any, parameters: bool = True) -> Any:
        """Go back through the layers from last to first."""
        for layer in reversed(self._faster_layers or self.layers):
            dy = layer.compute_gradient(dy, parameters=parameters)
        return dy

    def named_members(self) -> Mapping[str, Any]:
        """A layer's name is its position, as in PyTorch."""
        lists = ("layers", "_faster_layers")
        others = {name: value for name, value in vars(self).items() if name not in lists}
        return {str(position): layer for position, layer in enumerate(self.layers)} | others

    def tangent(self, dx: Tensor, moves: Moves) -> Tensor:
        for layer in self._faster_layers or self.layers:
            dx = tangent(layer, dx, moves)
        return dx

    def __len__(self) -> int:
        return len(self._read())

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._read())

    def __getitem__(self, position: int | slice) -> Layer:
        layers = self._read()
        return Sequential(layers[position]) if isinstance(position, slice) else layers[self._index(position)]

    def __setitem__(self, position: int | slice, layer: Layer | Iterable[Layer]) -> None:
        """Replace a layer. An optimiser that was made before does not know the new parameters."""
        if isinstance(position, slice):
            self._edited()[position] = _checked(layer)
        else:
            at = self._index(position)
            self._edited()[at] = _checked([layer])[0]

    def __delitem__(self, position: int | slice) -> None:
        at = position if isinstance(position, slice) else self._index(position)
        del self._edited()[at]

    def append(self: Self, layer: Layer) -> Self:
        """Add a layer at the end."""
        self[len(self) :] = [layer]
        return self

    def _read(self) -> list[Layer]:
        if recording.active():
            watch(self)
        return self.layers

    def _edited(self) -> list[Layer]:
        note_new_structure(self)
        return self.layers

    def _index(self, position: int) -> int:
        if not -len(self.layers) <= operator.index(position) < len(self.layers):
            raise IndexError(
                f"index {position} is out of range for a Sequential of {len(self.layers)} layers"
            )
        return position

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"


def _checked(layers: Any) -> list[Layer]:
    checked = list(layers)
    for layer in checked:
        if not isinstance(layer, Layer):
            raise TypeError(f"Sequential takes Layer instances, got {layer!r}")
    return checked


def _required_inputs(layer: Layer) -> int:
    """A Sequential needs one: it takes a tuple as it is, and unpacks it for its own first layer."""
    arguments = inspect.signature(layer.forward).parameters.values()
    return sum(one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD for one in arguments)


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
