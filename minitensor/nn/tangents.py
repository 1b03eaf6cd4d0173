"""How a network's latest output moves as its parameters move: the forward twin of `compute_gradient`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from minitensor.nn.layer import Layer
from minitensor.tensor import Tensor

Moves = Mapping[int, Tensor]  # the change of each parameter p, under id(p)


def tangent(layer: Layer, dx: Tensor, moves: Moves) -> Tensor:
    """The output's change, for a change dx of the input, and moves[id(p)] of each parameter p.

    It calls the layer's own `tangent(dx, moves)`, which every built-in layer has.
    """
    method = getattr(layer, "tangent", None)
    if method is None or _outdates_built_in_tangent(layer):
        raise TypeError(
            f"Fisher-vector products need a network of built-in layers, and {type(layer).__name__} is not "
            "one. Give it a method tangent(dx, moves)"
        )
    change: Tensor = method(dx, moves)
    return change


def _outdates_built_in_tangent(layer: Layer) -> bool:
    """Whether it inherits a built-in layer's tangent, but not the forward pass that the tangent is for."""
    if "tangent" in vars(layer):
        return False
    author: Any = next(base for base in type(layer).__mro__ if "tangent" in vars(base))
    return author.__module__.startswith("minitensor.") and type(layer).forward is not author.forward
