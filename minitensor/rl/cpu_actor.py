"""A copy of the actor on the CPU, which chooses actions while a GPU learns."""

from __future__ import annotations

from collections.abc import Callable

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.rl.actor import Actor
from minitensor.rl.weights import FlatWeights
from minitensor.tensor import Tensor


class CpuActor:
    """A GPU is slow to answer for one observation, and cannot answer while it learns. A CPU can.

    After a round of updates the learner writes its weights to pinned memory, and the copy takes them when
    the next round starts. So the copy is always one round behind, however fast either side is, and a seed
    still decides the run.
    """

    def __init__(self, actor: Actor, metrics: Tensor) -> None:
        self.actor = actor.copy_to(selection.named("cpu"))
        self._learner = actor.backend
        self._source = FlatWeights([*actor.weights(), metrics], actor.backend)
        self._target = FlatWeights(self.actor.weights(), self.actor.backend)
        self._on_its_way: Callable[[], Array] | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {str(at): tensor for at, tensor in enumerate(self._target.tensors)}

    def send(self) -> None:
        """Queue the transfer behind the learner's work, without waiting for either."""
        self._on_its_way = self._learner.read_later(self._source.pack().view)

    def receive(self) -> list[float]:
        """Take what was sent, if anything was, and return the metrics that came with it."""
        if self._on_its_way is None:
            return []
        values = self._on_its_way()
        self._on_its_way = None
        self._target.unpack(values[: self._target.size])
        metrics: list[float] = values[self._target.size :].tolist()
        return metrics
