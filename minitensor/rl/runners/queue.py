"""IMPALA's runner: actors play with the latest weights that they have seen, and the leader alone learns."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from minitensor.backends import selection
from minitensor.config.settings import Settings
from minitensor.envs import make
from minitensor.envs.factory import EnvFactory
from minitensor.rl.agent import Agent
from minitensor.rl.collect.choose import collecting
from minitensor.rl.overrides import actor_of
from minitensor.rl.runners.asynchronous import NAP_SECONDS, AsyncRunner, Heartbeat
from minitensor.rl.runners.counters import Totals
from minitensor.rl.runners.runner import Layout
from minitensor.rl.runners.trajectories import (
    Consumer,
    QueueSettings,
    Trajectory,
    TrajectoryQueue,
    WholeEpisodes,
    end_to_end,
    play,
)
from minitensor.rl.weights import FlatWeights, host_backend
from minitensor.runs.metrics import Metrics

_LONGEST_EPISODE = 1000  # steps that travel together; a longer episode is cut into parts


class QueueRunner(AsyncRunner):
    """An actor that finds the queue full drops its trajectory, and plays on.

    Those steps do not count towards the run's, or more actors would mean less learning.
    """

    setting_groups: ClassVar[tuple[type[Settings], ...]] = (QueueSettings,)
    metric_names = ("lag", "dropped")
    suits_replay = True

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout) -> None:
        super().__init__(agent, factory, layout)
        agent.is_lagged = True
        queue = QueueSettings.among(layout.values)
        self._unroll = queue.unroll
        most_copies = math.ceil(self.settings.envs / (self._group.size - 1))
        self._longest = queue.unroll * most_copies  # trajectory
        if agent.needs_infos:  # hindsight draws its goals from whole episodes
            self._longest = min(make.time_limit(factory.env) or _LONGEST_EPISODE, _LONGEST_EPISODE)
        depth = queue.queue_size * (most_copies if agent.needs_infos else 1)
        self._queue = TrajectoryQueue(self._group, agent.schema, depth, self._longest, agent.needs_infos)
        self._consumer = Consumer(self._queue, agent, self._own)

        actor = actor_of(agent)
        if agent.has_replay and actor is not agent.behavior:
            raise ValueError("runner=queue cannot tell an off-policy agent's own act() how much to explore")
        self._weights = FlatWeights(actor.weights(), actor.backend)
        self._weights_table = self._group.table(1, self._weights.size, np.float32)
        self._members_actor = actor.copy_to(host_backend(actor.backend))

    @classmethod
    def count_workers(
        cls, asked: int | None, cores: int, factory: EnvFactory, values: Mapping[str, Any]
    ) -> int:
        if asked is not None:
            return asked
        steps_together = make.tensor_env(factory.env) or values.get("slices", 1) > 1
        return 0 if steps_together else max(cores - 1, 1)

    @contextlib.contextmanager
    def _member(self, member: int, heartbeat: Heartbeat) -> Iterator[Heartbeat]:
        actor = self._members_actor
        actor.reseed(self._actor_seed(member))
        settings = self._own_settings(member)
        takes_random_actions = self.agent.random_action_chance() is not None

        def work() -> None:
            own = self._shared.row(member)
            weights = FlatWeights(actor.weights(), actor.backend)
            episodes = WholeEpisodes(self._longest)
            self._queue.take_over(member)
            updates = -1
            for totals in self._turns(member, own, heartbeat):
                if updates != totals.updates:
                    updates = int(totals.updates)
                    weights.unpack(self._weights_table.read(slice(1))[0])
                    own.clock.lap("communication")
                if takes_random_actions:
                    actor.epsilon = self._random_action_chance(member)
                steps = play(self._collector, settings.envs * self._unroll)
                parts = episodes.add(steps) if self.agent.needs_infos else [end_to_end(steps)]
                own.add_collected(self._collector, sum(map(len, parts)))
                for part in parts:
                    if not self._queue.offer(member, Trajectory(part, updates)):
                        own.add(dropped=len(part), collected=-len(part))

        round_steps = self._unroll * settings.envs
        opened = collecting(
            actor,
            self.agent.schema,
            self.factory,
            settings,
            round_steps,
            keeps_infos=self.agent.needs_infos,
            heartbeat=heartbeat,
        )
        with selection.using(actor.backend), opened as self._collector:
            yield work

    def _random_action_chance(self, member: int) -> Any:
        """One for all the member's copies, or (copies, 1)."""
        return self._command.epsilon

    def _publish(self) -> None:
        self._weights_table.write(0, self._weights.pack().numpy())

    def _lead(self) -> bool:
        if not self._consumer.fill():
            self._group.sleep(NAP_SECONDS)
            return False
        step = int(self._command.start + self._own.totals["consumed"])
        self._losses.update(self._consumer.learn(step, self._updates, self._totals.updates))
        self._publish()
        return True

    def _own_metrics(self, recent: Totals) -> Metrics:
        steps = recent.dropped + recent.consumed
        return super()._own_metrics(recent) | {"dropped": recent.dropped / steps if steps else None}
