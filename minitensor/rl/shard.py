"""One rank's share of a run, and the averages that make the ranks learn as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from minitensor.backends import dispatch, recording
from minitensor.functions import empty, maximum, ones_like, stack
from minitensor.processes.ranks import Ranks, share_of
from minitensor.rl.weights import views_into
from minitensor.tensor import Tensor


class Shard:
    """The environments that one rank steps. Batch, buffer and rollout are split in the same proportion.

    The methods on tensors can be recorded. With a single rank they record nothing.
    """

    def __init__(self, ranks: Ranks, envs: int) -> None:
        self.ranks = ranks
        self.envs = envs  # of all the ranks
        self.copies = share_of(envs, ranks.rank, ranks.size)
        self.weight = len(self.copies) / envs
        self.is_whole = ranks.size == 1

    def part(self, name: str, total: int) -> int:
        """This rank's share of a setting."""
        count = total * self.copies.stop // self.envs - total * self.copies.start // self.envs
        if not count:
            raise ValueError(f"{name}={total} is too few for {self.ranks.size} ranks to share")
        return count

    def steps_by(self, step: int) -> int:
        """How many of a run's first steps are this rank's. Ranks step all their copies at once."""
        if self.is_whole:
            return step
        turns = (step + self.envs - 1) // self.envs
        return turns * len(self.copies)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Turn means over this rank's rows into means over every rank's, in place and in one message."""
        if self.is_whole:
            return
        flat = empty(sum(tensor.size for tensor in tensors), tensors[0].dtype)
        parts = views_into(flat, tensors)
        for part, tensor in zip(parts, tensors, strict=True):
            dispatch.map_into(part.view, "multiply", flat.dtype, tensor.view, self.weight)
        recording.on_host(self.ranks.add_up, flat.view)
        # Plain assignment would mark a parameter as having had a gradient.
        for part, tensor in zip(parts, tensors, strict=True):
            dispatch.map_into(tensor.view, "copy", flat.dtype, part.view)

    def mean(self, own: Tensor) -> Tensor:
        """The mean over every rank's rows, from the mean over this rank's."""
        if not self.is_whole:
            own = own.copy()
            self.average([own])
        return own

    def largest(self, own: Tensor) -> Tensor:
        if not self.is_whole:
            own = own.copy()
            recording.on_host(self.ranks.take_largest, own.view)
        return own

    def moments(self, count: int, mean: Tensor, variance: Tensor) -> tuple[int | Tensor, Tensor, Tensor]:
        """The count, mean and variance of every rank's rows, from those of this rank's."""
        if self.is_whole:
            return count, mean, variance
        wide = mean.astype("float64")  # it has digits enough for the squares
        sums = count * stack([ones_like(wide), wide, variance.astype("float64") + wide * wide])
        recording.on_host(self.ranks.add_up, sums.view)
        total_count = sums.reshape(-1)[0].astype("int64")
        total_mean, mean_square = sums[1:] / sums[0]
        total_variance = maximum(mean_square - total_mean * total_mean, 0)
        return total_count, total_mean.astype(mean.dtype), total_variance.astype(mean.dtype)


_shard: ContextVar[Shard | None] = ContextVar("shard", default=None)


def current_shard() -> Shard:
    return _shard.get() or Shard(Ranks(), 1)


@contextmanager
def building_for(shard: Shard) -> Iterator[None]:
    """An agent that is made in the block learns with the other ranks, whatever its constructor takes."""
    token = _shard.set(shard)
    try:
        yield
    finally:
        _shard.reset(token)
