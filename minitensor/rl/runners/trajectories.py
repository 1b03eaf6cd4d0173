"""A bounded queue of short trajectories, from many actors to whoever learns."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minitensor.config.settings import Settings, setting
from minitensor.processes.group import ProcessGroup
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.rl.agent import Agent
from minitensor.rl.collect.collector import Collector
from minitensor.rl.overrides import hand_over
from minitensor.rl.runners.counters import OwnCounters
from minitensor.spaces.schema import Schema, Steps, concatenate

_INFO_BYTES = 2**12  # of a step, on average


@dataclass(frozen=True)
class QueueSettings(Settings):
    unroll: int = setting(16, "steps of each of an actor's copies that go into the queue together", 1)
    queue_size: int = setting(16, "the most such trajectories that one actor may have waiting", 1)


class Trajectory(NamedTuple):
    steps: Steps
    updates: int  # that the weights which chose its actions had had


def play(collector: Collector, count: int) -> Steps:
    parts = []
    while count:
        parts.append(collector.take(count).numpy())
        count -= len(parts[-1])
    return concatenate(parts)


def end_to_end(steps: Steps) -> Steps:
    """Several copies' steps, as if one copy had played them one after another.

    Each copy's first step is marked as a beginning, so that no return runs on from another's steps.
    """
    steps = steps.select(np.argsort(steps["copy"], kind="stable"))
    steps["begins"][1:][steps["copy"][1:] != steps["copy"][:-1]] = 1
    steps["begins"][0] = 1
    steps["copy"] = 0
    return steps


class WholeEpisodes:
    """Holds each copy's steps back until its episode has ended, or has `longest` steps."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._held: dict[float, list[Steps]] = {}  # by copy

    def add(self, steps: Steps) -> list[Steps]:
        """Returns the episodes that these steps complete."""
        complete = []
        for copy in np.unique(steps["copy"]).tolist():
            own = steps.select(np.flatnonzero(steps["copy"] == copy))
            held = self._held.setdefault(copy, [])
            while len(own):
                room = self._longest - sum(map(len, held))
                ends = np.flatnonzero(own["terminated"] + own["truncated"]) + 1
                length = min([room, *ends[:1].tolist()])
                held.append(own.select(slice(length)))
                if length <= len(own):
                    complete.append(end_to_end(concatenate(held)))
                    held.clear()
                own = own.select(slice(length, None))
        return complete


class TrajectoryQueue:
    """Each actor has a ring of `depth` slots. It counts what it puts in, and the learner what it takes."""

    def __init__(
        self, group: ProcessGroup, schema: Schema, depth: int, most_steps: int, has_infos: bool = False
    ) -> None:
        self.capacity = slots = group.size * depth
        self._schema = schema
        self._depth = depth
        self._tables = {
            dtype: group.table(slots, most_steps * width, dtype) for dtype, width in schema.widths.items()
        }
        self._labels = group.table(slots, 3, np.int64)  # a slot's steps, updates, and bytes of infos
        self._most_info_bytes = most_steps * _INFO_BYTES
        self._infos = group.table(slots, self._most_info_bytes, np.uint8) if has_infos else None
        self._put = group.table(group.size, 1, np.int64)
        self._taken = group.table(group.size, 1, np.int64)
        self._own_counts = np.zeros(group.size, np.int64)  # what this process has put, or taken
        self._taking = threading.Lock()
        self._last_member = 0

    def _next_slot(self, member: int) -> int:
        return member * self._depth + int(self._own_counts[member]) % self._depth

    def take_over(self, member: int) -> None:
        """An actor calls it first, since it may follow one that failed."""
        self._own_counts[member] = self._put.read(slice(member, member + 1))[0, 0]

    def offer(self, member: int, trajectory: Trajectory) -> bool:
        """Returns whether there was room."""
        own = slice(member, member + 1)
        if self._own_counts[member] - self._taken.read(own)[0, 0] >= self._depth:
            return False
        slot = self._next_slot(member)
        for dtype, table in self._tables.items():
            table.write(slot, trajectory.steps.tables[dtype].ravel())
        info_bytes = self._write_infos(slot, trajectory.steps)
        self._labels.write(slot, np.array([len(trajectory.steps), trajectory.updates, info_bytes]))
        self._own_counts[member] += 1
        self._put.write(member, self._own_counts[own])
        return True

    def _write_infos(self, slot: int, steps: Steps) -> int:
        if self._infos is None:
            return 0
        content = to_bytes(steps.infos)
        if len(content) > self._most_info_bytes:
            raise ValueError(
                f"hindsight sends each step's info to the learner, and a queue has room for {_INFO_BYTES:,} "
                f"bytes of JSON a step. These take {len(content) // len(steps):,}: put less in the info"
            )
        self._infos.write(slot, content)
        return len(content)

    def take(self) -> Trajectory | None:
        """From the actors in turn."""
        with self._taking:
            waiting = np.flatnonzero(self._put.read(slice(None))[:, 0] > self._own_counts)
            if not len(waiting):
                return None
            member = int(waiting[np.searchsorted(waiting, self._last_member + 1) % len(waiting)])
            self._last_member = member
            slot = slice(self._next_slot(member), self._next_slot(member) + 1)
            count, updates, info_bytes = self._labels.read(slot)[0].tolist()
            tables = {
                dtype: table.read(slot).reshape(-1, self._schema.widths[dtype])[:count]
                for dtype, table in self._tables.items()
            }
            infos = from_bytes(self._infos.read(slot)[0, :info_bytes]) if self._infos else None
            self._own_counts[member] += 1
            self._taken.write(member, self._own_counts[member : member + 1])
        return Trajectory(Steps(self._schema, tables, infos), updates)


class Consumer:
    """Gives one agent the queue's steps, a round at a time. A trajectory may span two rounds."""

    def __init__(self, queue: TrajectoryQueue, agent: Agent, own: OwnCounters) -> None:
        self._queue = queue
        self._agent = agent
        self._own = own
        self.unfinished: Trajectory | None = None
        self._filled = 0  # steps of the round
        self._summed_updates = 0  # over those steps, of their trajectories

    def fill(self) -> bool:
        """Hand over the steps that are waiting. Returns whether the round is complete."""
        while room := self._agent.steps_between_updates - self._filled:
            trajectory = self.unfinished or self._queue.take()
            if trajectory is None:
                return False
            steps = trajectory.steps.select(slice(room))
            rest = trajectory.steps.select(slice(room, None))
            self.unfinished = trajectory._replace(steps=rest) if len(rest) else None
            hand_over(self._agent, steps)
            self._filled += len(steps)
            self._summed_updates += len(steps) * trajectory.updates
            self._own.add(consumed=len(steps))
            self._own.clock.lap("communication")
        return True

    def learn(self, step: int, run_updates: int, group_updates: float) -> dict[str, float]:
        """End the round. The updates so far are counted since the run began, and since the group did."""
        before = self._agent.updates
        losses = self._agent.catch_up(step, run_updates)
        lag = group_updates * self._filled - self._summed_updates
        self._own.add(updates=self._agent.updates - before, lag=lag, lag_samples=self._filled)
        self._own.clock.lap("learning")
        self._filled = 0
        self._summed_updates = 0
        return losses
