"""A network's structure as JSON, so that a saved policy can be rebuilt without running anyone's code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minitensor.backends import recording, selection
from minitensor.functions import zeros
from minitensor.nn.activations import ReLU, Tanh
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import MLP, Sequential

# Each built-in layer, with the attributes that are also its constructor's arguments.
_ARGUMENTS: dict[type[Layer], tuple[str, ...]] = {
    Linear: ("in_features", "out_features", "activation"),
    LayerNorm: ("features", "eps"),
    ReLU: (),
    Tanh: (),
}


def describe(layer: Layer) -> dict[str, Any]:
    kind = type(layer)
    if isinstance(layer, Sequential) and kind in (Sequential, MLP):
        return {"layer": "Sequential", "layers": [describe(part) for part in layer]}
    if kind not in _ARGUMENTS:
        return {"layer": "custom", "class": kind.__name__}
    return {"layer": kind.__name__, **{name: getattr(layer, name) for name in _ARGUMENTS[kind]}}


def parameter_count(description: Mapping[str, Any]) -> int:
    """Of the built-in layers, without making them."""
    inputs, outputs, features = (
        abs(int(description.get(name, 0))) for name in ("in_features", "out_features", "features")
    )
    return (inputs + 1) * outputs + 2 * features + sum(map(parameter_count, description.get("layers", ())))


class CustomLayerError(ValueError):
    pass


def build(description: Mapping[str, Any]) -> Layer:
    if description["layer"] == "custom":
        raise CustomLayerError(description["class"])
    if description["layer"] == "Sequential":
        return Sequential([build(part) for part in description["layers"]])
    kind = {known.__name__: known for known in _ARGUMENTS}[description["layer"]]
    return kind(**{name: description[name] for name in _ARGUMENTS[kind]})


def ends_in_tanh(layer: Layer, inputs: int) -> bool:
    """Read off a recording of it, so that a custom layer's tanh counts too."""
    with recording.record(selection.current()) as recorded:
        output = layer.predict(zeros((1, inputs)))._view.buffer
    writers = [op.function for op in recorded.ops if op.outputs[0].buffer is output]
    return writers[-1:] == ["tanh"]
