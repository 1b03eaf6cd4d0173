"""The processes that train one agent together, and one rank's share of the work. Usually there is one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from minitensor.backends import dispatch, recording
from minitensor.backends.dtypes import Array
from minitensor.functions import empty, maximum, ones_like, stack
from minitensor.state import StateDict
from minitensor.tensor import Tensor


def share_of(total: int, member: int, members: int) -> range:
    return range(total * member // members, total * (member + 1) // members)


def seed_of(seed: int, member: int, purpose: int = 0) -> int:
    """Hashed, so that the members of runs with neighbouring seeds share no stream."""
    if not (member or purpose):
        return seed
    return int(np.random.SeedSequence(seed, spawn_key=(member, purpose)).generate_state(1, np.uint64)[0])


class Ranks:
    """A process on its own. `parallel.mpi.MpiRanks` is many. All must make the same calls, in order."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.neighbours = 1  # ranks that run on this one's cores, with itself
        self.seconds = 0.0  # spent on messages, for the loop to take

    def add_up(self, array: Array) -> None:
        """In place, and with the same bits on every rank."""

    def take_largest(self, array: Array) -> None:
        """Likewise."""

    def scatter(self, parts: Sequence[StateDict]) -> StateDict:
        """Rank 0 gives a part for each rank, and each gets its own."""
        return parts[0]

    def gather(self, own: StateDict) -> list[StateDict]:
        """Rank 0 gets every rank's, and the others nothing."""
        return [own]

    def finish(self) -> None:
        """After this no rank waits for another, so one may raise without ending the rest."""

    def total(self, values: Sequence[float | None]) -> list[float]:
        self.add_up(array := np.array(values, np.float64))  # None becomes NaN
        totals: list[float] = array.tolist()
        return totals

    def largest(self, value: int) -> int:
        if self.size > 1:
            self.take_largest(array := np.array([value], np.int64))
            value = int(array[0])
        return value


class Shard:
    """A rank's copies of the environment. Its share of them is its share of everything else.

    The methods on tensors can be recorded, and record nothing where there is one rank.
    """

    def __init__(self, ranks: Ranks, envs: int) -> None:
        self.ranks, self.envs, self.copies = ranks, envs, share_of(envs, ranks.rank, ranks.size)
        self.weight, self.is_whole = len(self.copies) / envs, ranks.size == 1

    def part(self, name: str, total: int) -> int:
        """This rank's share of a setting."""
        count = total * self.copies.stop // self.envs - total * self.copies.start // self.envs
        if not count:
            raise ValueError(f"{name}={total} is too few for {self.ranks.size} ranks to share")
        return count

    def steps_by(self, step: int) -> int:
        """How many of a run's first steps are this rank's. Ranks take whole turns of all the copies."""
        return step if self.is_whole else -(-step // self.envs) * len(self.copies)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place and in one message: from means over this rank's rows, to means over everyone's."""
        if self.is_whole:
            return
        ends = np.cumsum([tensor.size for tensor in tensors]).tolist()
        flat = empty(ends[-1], tensors[0].dtype)
        parts = [
            flat[end - one.size : end].reshape(one.shape) for one, end in zip(tensors, ends, strict=True)
        ]
        for part, tensor in zip(parts, tensors, strict=True):
            dispatch.map_into(part._view, "multiply", flat.dtype, tensor._view, self.weight)
        recording.on_host(self.ranks.add_up, flat._view)
        for part, tensor in zip(parts, tensors, strict=True):  # `=` would mark a gradient as received
            dispatch.map_into(tensor._view, "copy", flat.dtype, part._view)

    def mean(self, own: Tensor) -> Tensor:
        """`average` for a tensor that nothing else needs."""
        self.average([own])
        return own

    def largest(self, own: Tensor) -> Tensor:
        if not self.is_whole:
            own = own.copy()
            recording.on_host(self.ranks.take_largest, own._view)
        return own

    def moments(self, count: int, mean: Tensor, variance: Tensor) -> tuple[int | Tensor, Tensor, Tensor]:
        """From those of this rank's rows, those of everyone's. float64 has digits enough for the squares."""
        if self.is_whole:
            return count, mean, variance
        wide = mean.astype("float64")
        sums = count * stack([ones_like(wide), wide, variance.astype("float64") + wide * wide])
        recording.on_host(self.ranks.add_up, sums._view)
        first, second = sums[1:] / sums[0]
        spread = maximum(second - first * first, 0).astype(mean.dtype)
        return sums.reshape(-1)[0].astype("int64"), first.astype(mean.dtype), spread


_shard: ContextVar[Shard | None] = ContextVar("shard", default=None)


def current_shard() -> Shard:
    return _shard.get() or Shard(Ranks(), 1)


@contextmanager
def building_for(shard: Shard) -> Iterator[None]:
    """An agent that is made in the block, whatever its constructor takes, learns with the other ranks."""
    token = _shard.set(shard)
    try:
        yield
    finally:
        _shard.reset(token)
