"""One pass of an encoder, forward before `learn` and backward after it.

`learn` sees features where it would see an observation. Each network that it trains returns the gradient of
its input. Those gradients are added up here, so no algorithm has to pass them on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minitensor.backends import recording
from minitensor.backends.memory import Buffer, View
from minitensor.backends.ops import Op
from minitensor.functions import zeros, zeros_like
from minitensor.nn.layer import Layer
from minitensor.nn.tangents import Moves
from minitensor.rl.encoder import side_by_side
from minitensor.tensor import Tensor, wrap

Weigh = Callable[[Layer, Tensor], float]  # from a network and its input, to its gradient's weight


class EncoderPass:
    """It must be made inside a recording, whose ops show where the features went."""

    def __init__(self, encoder: Any, features: Tensor, vectors: Tensor, weigh: Weigh) -> None:
        """`features` are the encoder's latest output."""
        self._encoder = encoder
        self._vectors = vectors
        self._weigh = weigh
        self._features = features
        self._first_op = len(recording.recorded_ops())
        self._gradients: dict[Buffer, Tensor] = {}  # each laid out as its buffer is
        self.observation = side_by_side(self._features, vectors)
        self.is_reached = False  # whether `learn` has trained any network on the features

    def add_gradient(self, network: Layer, x: Any, dx: Any) -> None:
        """`network` has returned dx for its input x, which may hold some of the features."""
        if not (isinstance(x, Tensor) and isinstance(dx, Tensor)):
            return
        _, holders = self._copies()
        if x.view.buffer in holders:
            self.is_reached = True
            if weight := self._weigh(network, x):
                self._gradient_of(x.view)[...] += dx * weight

    def compute_gradient(self) -> bool:
        """Backpropagate what has been added since the last call. Returns whether there was anything."""
        if not self._gradients:
            return False
        # Joining and slicing only copy, and a copy's gradient is its source's.
        copies, _ = self._copies()
        for source, target in reversed(copies):
            if target.buffer in self._gradients:
                self._gradient_of(source)[...] += self._gradient_of(target)
        self._encoder.compute_gradient(self._gradient_of(self._features.view))
        self._gradients = {}
        return True

    def tangent(self, moves: Moves) -> Tensor:
        """How the observation changes as an image encoder's parameters move."""
        return side_by_side(self._encoder.features_tangent(moves), zeros_like(self._vectors))

    def _copies(self) -> tuple[list[tuple[View, View]], set[Buffer]]:
        """The source and target of each copy of the features so far, and all the buffers that hold some."""
        copies = []
        holders = {self._features.view.buffer}
        for op in recording.recorded_ops()[self._first_op :]:
            source = _source_of_copy(op)
            if source and source.buffer in holders and source.buffer is not op.outputs[0].buffer:
                copies.append((source, op.outputs[0]))
                holders.add(op.outputs[0].buffer)
        return copies, holders

    def _gradient_of(self, view: View) -> Tensor:
        if view.buffer not in self._gradients:
            self._gradients[view.buffer] = zeros(view.buffer.size, view.dtype)
        return wrap(view._replace(buffer=self._gradients[view.buffer].view.buffer))


def _source_of_copy(op: Op) -> View | None:
    """None for any other op, and for a copy that broadcasts."""
    if (op.kind, op.function) != ("map", "copy") or not isinstance(source := op.inputs[0], View):
        return None
    repeats = any(length > 1 and not step for length, step in zip(source.shape, source.strides, strict=True))
    return None if repeats or source.shape != op.outputs[0].shape else source
