"""Weights that several learners update at once, with no lock (Recht et al., 2011)."""

from __future__ import annotations

from minitensor.capture import Captured
from minitensor.functions import empty, maximum
from minitensor.processes.group import ProcessGroup, Table
from minitensor.rl.agent import Agent
from minitensor.rl.weights import FlatWeights, is_running_statistic, views_into
from minitensor.tensor import Tensor


def _is_statistic(name: str) -> bool:
    return name.startswith(("input.", "returns.")) or is_running_statistic(name)


def _shared_tensors(agent: Agent) -> dict[str, Tensor]:
    """The weights, their step counts and mean square gradients; and last, the normalisers' statistics."""
    kept_apart = ("random", ".lr", ".exp_avg")  # each learner has its own streams, rates and momentum
    tensors = {
        name: tensor for name, tensor in agent.named_tensors().items() if not name.endswith(kept_apart)
    }
    return dict(sorted(tensors.items(), key=lambda entry: _is_statistic(entry[0])))


def shared_table(group: ProcessGroup, agent: Agent) -> Table:
    return group.table(1, sum(tensor.size for tensor in _shared_tensors(agent).values()), "float64")


class Replica(FlatWeights):
    """One learner's copy of the shared weights. It pulls them, updates, and pushes what changed.

    Changes to a running mean do not add up, so the normalisers are left to the one that `keeps_statistics`.
    """

    def __init__(self, table: Table, agent: Agent, keeps_statistics: bool) -> None:
        tensors = _shared_tensors(agent)
        super().__init__(list(tensors.values()), agent.own_backend, "float64")
        self._table = table
        self._mean_squares = [
            tensors[name] for name in tensors if name.endswith(("exp_avg_sq", "square_avg"))
        ]
        pushed = [tensor for name, tensor in tensors.items() if keeps_statistics or not _is_statistic(name)]
        self._pushed_size = sum(tensor.size for tensor in pushed)
        self._recorded_change = Captured(self._change, agent.own_backend)

    def publish(self) -> None:
        """Overwrite the shared weights."""
        self._table.write(0, self.pack().numpy())

    def pull(self) -> None:
        self.unpack(self._table.read(slice(1))[0])

    def push(self) -> None:
        """Add what has changed since `pull`."""
        self._table.add(0, self._recorded_change().numpy())

    def _unpack(self) -> None:
        super()._unpack()
        for mean_square in self._mean_squares:  # a very late change may take more than there is left
            mean_square[...] = maximum(mean_square, 0)

    def _change(self) -> Tensor:
        change = empty(self.size, "float64")
        pulled = views_into(self.vector, self.tensors)
        for part, now, before in zip(views_into(change, self.tensors), self.tensors, pulled, strict=True):
            part[...] = now - before.astype(now.dtype)
        return change[: self._pushed_size]
