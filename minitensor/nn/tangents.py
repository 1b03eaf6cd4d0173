"""How a network's latest output moves as its parameters move: the forward twin of `compute_gradient`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from itertools import cycle
from typing import Any

from minitensor.nn.forward_pass import ForwardPass
from minitensor.nn.layer import Layer
from minitensor.tensor import Tensor

Moves = Mapping[int, Tensor]  # the change of each parameter p, under id(p)

# The calls that the enclosing layer made of each inner one, by id. Tangents take them from first to last.
_inner_calls: ContextVar[Mapping[int, Iterator[ForwardPass]] | None] = ContextVar("calls", default=None)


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
    calls = (_inner_calls.get() or {}).get(id(layer))
    call = next(calls) if calls else layer.latest_forward_pass
    if call is None:
        raise RuntimeError(f"{type(layer).__name__} has had no forward pass to take a tangent of")
    token = _inner_calls.set({key: cycle(inner) for key, (_, inner) in call.inner.items()})
    try:
        with call.restored(layer):
            change: Tensor = method(dx, moves)
    finally:
        _inner_calls.reset(token)
    return change


def _outdates_built_in_tangent(layer: Layer) -> bool:
    """Whether it inherits a built-in layer's tangent, but not the forward pass that the tangent is for."""
    if "tangent" in vars(layer):
        return False
    author: Any = next(base for base in type(layer).__mro__ if "tangent" in vars(base))
    return author.__module__.startswith("minitensor.") and type(layer).forward is not author.forward
