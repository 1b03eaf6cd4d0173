"""A bounded queue of short trajectories, from many actors to whoever learns."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minitensor.config.settings import Settings, setting
from minitensor.processes.group import ProcessGroup
from minitensor.rl.agent import Agent
from minitensor.rl.collect.collector import Collector
from minitensor.rl.overrides import hand_over
from minitensor.rl.runners.counters import OwnCounters
from minitensor.spaces.schema import Schema, Steps, concatenate


@dataclass(frozen=True)
class QueueSettings(Settings):
    unroll: int = setting(16, "steps of each of an actor's copies that go into the queue together", 1)
    queue_size: int = setting(16, "the most such trajectories that one actor may have waiting", 1)


class Trajectory(NamedTuple):
    steps: Steps
    updates: int  # that the weights which chose its actions had had


def unroll(collector: Collector, copies: int, length: int) -> Steps:
    """`length` steps of each copy, as if one copy had played them one after another.

    Each copy's first step is marked as a beginning, so that no return runs on from another's steps.
    """
    parts = []
    left = length * copies
    while left:
        parts.append(collector.take(left).numpy())
        left -= len(parts[-1])
    steps = concatenate(parts)
    if copies > 1:
        steps = steps.select(np.argsort(steps["copy"], kind="stable"))
        steps["begins"][1:][steps["copy"][1:] != steps["copy"][:-1]] = 1
        steps["copy"] = 0
    steps["begins"][0] = 1
    return steps


class TrajectoryQueue:
    """Each actor has a ring of `depth` slots. It counts what it puts in, and the learner what it takes."""

    def __init__(self, group: ProcessGroup, schema: Schema, depth: int, most_steps: int) -> None:
        slots = group.size * depth
        self._schema = schema
        self._depth = depth
        self._tables = {
            dtype: group.table(slots, most_steps * width, dtype) for dtype, width in schema.widths.items()
        }
        self._labels = group.table(slots, 2, np.int64)  # a slot's steps and updates
        self._put = group.table(group.size, 1, np.int64)
        self._taken = group.table(group.size, 1, np.int64)
        self._own_counts = np.zeros(group.size, np.int64)  # what this process has put, or taken
        self._taking = threading.Lock()
        self._last_member = 0

    def _next_slot(self, member: int) -> int:
        return member * self._depth + int(self._own_counts[member]) % self._depth

    def offer(self, member: int, trajectory: Trajectory) -> bool:
        """Returns whether there was room."""
        own = slice(member, member + 1)
        if self._own_counts[member] - self._taken.read(own)[0, 0] >= self._depth:
            return False
        slot = self._next_slot(member)
        for dtype, table in self._tables.items():
            table.write(slot, trajectory.steps.tables[dtype].ravel())
        self._labels.write(slot, np.array([len(trajectory.steps), trajectory.updates]))
        self._own_counts[member] += 1
        self._put.write(member, self._own_counts[own])
        return True

    def take(self) -> Trajectory | None:
        """From the actors in turn."""
        with self._taking:
            waiting = np.flatnonzero(self._put.read(slice(None))[:, 0] > self._own_counts)
            if not len(waiting):
                return None
            member = int(waiting[np.searchsorted(waiting, self._last_member + 1) % len(waiting)])
            self._last_member = member
            slot = slice(self._next_slot(member), self._next_slot(member) + 1)
            count, updates = self._labels.read(slot)[0].tolist()
            tables = {
                dtype: table.read(slot).reshape(-1, self._schema.widths[dtype])[:count]
                for dtype, table in self._tables.items()
            }
            self._own_counts[member] += 1
            self._taken.write(member, self._own_counts[member : member + 1])
        return Trajectory(Steps(self._schema, tables), updates)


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
