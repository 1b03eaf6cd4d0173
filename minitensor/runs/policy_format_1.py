"""A policy file of format 1 named its layers. This builds them again, and records their ops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minitensor import state
from minitensor.backends import selection
from minitensor.functions import tanh
from minitensor.nn.activations import ReLU, Tanh
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import MLP, Sequential
from minitensor.policy.policy import Policy
from minitensor.random import drawing_from, new_stream
from minitensor.spaces.actions import actions_described
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

# Each layer that format 1 knew, with the attributes that are also its constructor's arguments.
_ARGUMENTS: dict[type[Layer], tuple[str, ...]] = {
    Linear: ("in_features", "out_features", "activation"),
    LayerNorm: ("features", "eps"),
    ReLU: (),
    Tanh: (),
}


class CustomLayerError(ValueError):
    """Format 1 kept only the name of a custom layer's class."""


def _describe(layer: Layer) -> dict[str, Any]:
    kind = type(layer)
    if isinstance(layer, Sequential) and kind in (Sequential, MLP):
        return {"layer": "Sequential", "layers": [_describe(part) for part in layer]}
    if kind not in _ARGUMENTS:
        return {"layer": "custom", "class": kind.__name__}
    return {"layer": kind.__name__, **{name: getattr(layer, name) for name in _ARGUMENTS[kind]}}


def _build(description: Mapping[str, Any]) -> Layer:
    if description["layer"] == "custom":
        raise CustomLayerError(description["class"])
    if description["layer"] == "Sequential":
        return Sequential([_build(part) for part in description["layers"]])
    kind = {known.__name__: known for known in _ARGUMENTS}[description["layer"]]
    return kind(**{name: description[name] for name in _ARGUMENTS[kind]})


def _parameter_count(description: Mapping[str, Any]) -> int:
    """Of the built-in layers, without making them."""
    names = "in_features", "out_features", "features"
    inputs, outputs, features = (abs(int(description.get(name, 0))) for name in names)
    return (inputs + 1) * outputs + 2 * features + sum(map(_parameter_count, description.get("layers", ())))


def rebuilt(arrays: state.StateDict, description: Mapping[str, Any], actor: Layer | None) -> Policy:
    """`actor` stands for a network with custom layers. A copy of it takes the weights."""
    observations = Observations.from_description(description["observations"])
    actions = actions_described(description["actions"])
    claimed = observations.width + _parameter_count(description["actor"])
    if claimed > (held := sum(array.size for array in arrays.values())):
        raise ValueError(f"it describes {claimed:,} numbers, and holds {held:,}")
    # The actor gives groups of outputs, which are summed with these weights: (1, 0) takes a Gaussian's
    # mean and leaves its spread, and equal ones average quantiles.
    readout = [[float(weight)] for weight in description["readout"]]

    def outputs(vectors: Tensor) -> Tensor:
        output = network.predict(inputs(vectors))
        if len(readout) > 1:
            groups = output.reshape(len(output), len(readout), actions.outputs)
            output = (groups * readout).sum(axis=1)
        output = output.reshape(len(output), actions.outputs)  # which checks the width that it claims
        return tanh(output) if description["adds_tanh"] else output

    backend = (
        next((parameter.backend for parameter in actor.parameters()), "numpy")
        if actor is not None
        else "numpy"
    )
    # Building layers draws weights, which must not move the caller's random stream.
    with selection.using(selection.named(backend)), drawing_from(new_stream(0)):
        network = _build(description["actor"]) if actor is None else actor.copy()
        if _describe(network) != description["actor"]:
            raise ValueError(f"it has the layers {description['actor']}")
        network.load_state_dict(state.under("actor", arrays))
        inputs = NetworkInput(observations, **description["input"])
        state.restore(inputs.tensors(), state.under("input", arrays))
        return Policy.traced(observations, actions, outputs)
