"""The networks that choose actions: the learner's own, or a copy of them on the CPU."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TypeVar

from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.functions import concat
from minitensor.nn.layer import Layer
from minitensor.spaces.normalizer import NetworkInput
from minitensor.tensor import COPY_TO_BACKEND, Tensor

Copied = TypeVar("Copied")


def copied_to(backend: Backend, value: Copied) -> Copied:
    return copy.deepcopy(value, {COPY_TO_BACKEND: backend})  # type: ignore[dict-item]


def acting_weights(inputs: NetworkInput, network: Layer) -> list[Tensor]:
    normalisers = inputs.observation, inputs.goal
    return [*network._tensors().values(), *(t for n in normalisers for t in (n.shift, n.scale))]


class CpuCopy:
    """A GPU is slow to answer for one observation, and cannot answer while it learns. A CPU can.

    After a round of updates the learner writes its weights to pinned memory, and the copy takes them when
    the next round starts. So the copy is always one round behind, however fast either side is, and a seed
    still decides the run.
    """

    def __init__(self, inputs: NetworkInput, network: Layer, metrics: Tensor) -> None:
        self.backend, self._learner = selection.named("cpu"), metrics._view.buffer.backend
        self.inputs, self.network = copied_to(self.backend, (inputs, network))
        sources = [*acting_weights(inputs, network), metrics]
        self._pack = Captured(lambda: concat([tensor.reshape(-1) for tensor in sources]), self._learner)
        self._unpack = Captured(self._assign, self.backend)
        self._on_its_way: Callable[[], Array] | None = None

    def _assign(self, packed: Tensor) -> Tensor:
        for tensor in acting_weights(self.inputs, self.network):
            tensor[...], packed = packed[: tensor.size].reshape(tensor.shape), packed[tensor.size :]
        return packed

    def tensors(self) -> dict[str, Tensor]:
        return {str(at): tensor for at, tensor in enumerate(acting_weights(self.inputs, self.network))}

    def send(self) -> None:
        """Queue the copy behind the learner's work, without waiting for either."""
        self._on_its_way = self._learner.read_later(self._pack()._view)

    def receive(self) -> list[float]:
        """Take what was sent, if anything was, and return the metrics that came with it."""
        if self._on_its_way is None:
            return []
        packed, self._on_its_way = self._on_its_way(), None
        metrics: list[float] = self._unpack(packed).tolist()  # type: ignore[arg-type]
        return metrics
