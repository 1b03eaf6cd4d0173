"""A policy as plain arrays and a flat list of stages, which each format then spells out."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.nn.activations import ReLU, Tanh
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import Sequential
from minitensor.policy.policy import Policy
from minitensor.spaces.actions import Actions
from minitensor.spaces.observations import Leaf


class Dense(NamedTuple):
    weight: Array  # (out, in), float32 or int8
    row_scales: Array | None  # what an int8 weight is multiplied by
    bias: Array


class Norm(NamedTuple):
    weight: Array
    bias: Array
    eps: float


Stage = Dense | Norm | str  # the last is "relu" or "tanh"


class Blueprint(NamedTuple):
    """Input i is clip((v[plus[i]] − v[minus[i]]) scales[i]); v is the encoded observation, then `shifts`."""

    fields: dict[str, Leaf]  # in their order in v, under names that are safe in any format
    shifts: Array
    plus: Array
    minus: Array
    scales: Array
    clip: float
    stages: list[Stage]
    actions: Actions

    def weight_bytes(self) -> int:
        parts = (part for stage in self.stages if not isinstance(stage, str) for part in stage)
        return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


def identifier(text: str, fallback: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter. No other text reaches a file."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40].rstrip("_")
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")


def _layers(layer: Layer) -> Iterator[Layer]:
    if isinstance(layer, Sequential):
        for part in layer:
            yield from _layers(part)
    else:
        yield layer


def _in_int8(weight: Array) -> tuple[Array, Array]:
    """Each row has a scale of its own, which puts its largest weight at ±127."""
    scales = np.abs(weight).max(axis=1) / 127
    scales = np.where(scales > 0, scales, 1).astype(np.float32)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def with_int8_weights(policy: Policy) -> Policy:
    """A policy that acts as its int8 export does."""
    rounded = copy.deepcopy(policy)
    for layer in _layers(rounded._actor):
        if isinstance(layer, Linear):
            whole, scales = _in_int8(layer.weight.numpy())
            layer.weight[...] = whole * scales[:, None]
    return rounded


def _dense(weight: Array, bias: Array, int8: bool) -> Dense:
    return Dense(*_in_int8(weight), bias) if int8 else Dense(weight, None, bias)


def _stages(layer: Layer, int8: bool) -> Iterator[Stage]:
    if isinstance(layer, Linear):
        yield _dense(layer.weight.numpy(), layer.bias.numpy(), int8)
    if isinstance(layer, LayerNorm):
        yield Norm(layer.weight.numpy(), layer.bias.numpy(), layer.eps)
    if isinstance(layer, Linear | ReLU | Tanh) and layer.activation:
        yield layer.activation


def blueprint_of(policy: Policy, int8: bool) -> Blueprint:
    """For a policy from `load_policy`, which has only built-in layers."""
    for name, tensor in policy._tensors().items():
        if not np.isfinite(tensor.numpy()).all():
            raise ValueError(f"the policy's {name} is not finite, so it cannot be exported")
    inputs, layout = policy._inputs, policy._inputs.observations
    fields: dict[str, Leaf] = {}
    for leaf in layout.leaves:
        name = identifier("_".join(map(str, leaf.path)), "observation")
        while name.lower() in ("action", *map(str.lower, fields)):
            name += f"_{len(fields)}"
        fields[name] = leaf

    positions, normalised = np.arange(layout.width), layout.desired.stop
    plus, minus = [positions[:normalised]], [layout.width + positions[:normalised]]
    scales = [inputs.observation.scale.numpy(), inputs.goal.scale.numpy()]
    if inputs.describe()["relative_goal"]:
        plus, minus, scales = (
            [*plus, positions[layout.desired]],
            [*minus, positions[layout.achieved]],
            [*scales, scales[1]],
        )
    shifts = np.concatenate([inputs.observation.shift.numpy(), inputs.goal.shift.numpy()])
    stages = [stage for layer in _layers(policy._actor) for stage in _stages(layer, int8)]
    if len(policy._readout) > 1:
        readout = np.kron([policy._readout], np.eye(policy._actions.outputs)).astype(np.float32)
        stages.append(_dense(readout, np.zeros(len(readout), np.float32), int8))
    stages += ["tanh"] * policy._adds_tanh
    joined = (np.concatenate(parts) for parts in (plus, minus, scales))
    return Blueprint(
        fields,
        shifts,
        next(joined),
        next(joined),
        next(joined),
        inputs.describe()["clip"],
        stages,
        policy._actions,
    )
