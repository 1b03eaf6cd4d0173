"""An agent's tensors as one shared vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor.capture import Captured
from minitensor.functions import empty, maximum, zeros
from minitensor.rl.agents.agent import Agent
from minitensor.rl.parallel.crew import Crew, Table
from minitensor.tensor import Tensor


class Mirror:
    """Keeps some tensors like a table's one row."""

    def __init__(self, table: Table, tensors: Sequence[Tensor], dtype: str = "float32") -> None:
        self._table, self._tensors = table, tensors
        backend = tensors[0]._view.buffer.backend
        self._recorded_pack: Any = Captured(self._pack, backend)
        self._recorded_unpack: Any = Captured(self._unpack, backend)
        self._flat = zeros(sum(tensor.size for tensor in tensors), dtype)

    def _parts(self) -> list[Tensor]:
        parts, rest = [], self._flat
        for tensor in self._tensors:
            parts.append(rest[: tensor.size].reshape(tensor.shape))
            rest = rest[tensor.size :]
        return parts

    def _pack(self) -> None:
        for part, tensor in zip(self._parts(), self._tensors, strict=True):
            part[...] = tensor

    def _unpack(self) -> None:
        for part, tensor in zip(self._parts(), self._tensors, strict=True):
            tensor[...] = part

    def publish(self) -> None:
        self._recorded_pack()
        self._table.write(0, self._flat.numpy())

    def pull(self) -> None:
        self._flat[...] = self._table.read(slice(1))[0]
        self._recorded_unpack()


def _learnt(agent: Agent) -> dict[str, Tensor]:
    """Weights, and each one's step count and mean square gradient; then the normalisers."""
    private = ("random", "lr", "exp_avg")  # without momentum, the last is only the latest gradient
    tensors = {name: tensor for name, tensor in agent._tensors().items() if not name.endswith(private)}
    return dict(sorted(tensors.items(), key=lambda entry: _is_statistic(entry[0])))


def _is_statistic(name: str) -> bool:
    return name.startswith(("input.", "returns."))


def table_to_learn_in(crew: Crew, agent: Agent) -> Table:
    return crew.table(1, sum(tensor.size for tensor in _learnt(agent).values()), "float64")


class Replica(Mirror):
    """One of several agents that learn at once. Each adds what its update changed (Recht et al., 2011).

    Changes to a running mean do not add up, so the normalisers are left to the one that `keeps_statistics`.
    """

    def __init__(self, table: Table, agent: Agent, keeps_statistics: bool) -> None:
        tensors = _learnt(agent)
        with agent._own_context():
            super().__init__(table, list(tensors.values()), "float64")
        self._squares = [tensor for name, tensor in tensors.items() if name.endswith("exp_avg_sq")]
        self._own = sum(t.size for name, t in tensors.items() if keeps_statistics or not _is_statistic(name))
        self._recorded_change = Captured(self._change, agent._backend)

    def _unpack(self) -> None:
        super()._unpack()
        for square in self._squares:  # a very late change may take more than there is left
            square[...] = maximum(square, 0)

    def _change(self) -> Tensor:
        change, first = empty(self._flat.size, "float64"), 0
        for part, tensor in zip(self._parts(), self._tensors, strict=True):
            change[first : first + tensor.size].reshape(tensor.shape)[...] = tensor - part.astype(
                tensor.dtype
            )
            first += tensor.size
        return change[: self._own]

    def push(self) -> None:
        """What has changed since `pull`."""
        self._table.add(0, self._recorded_change().numpy())
