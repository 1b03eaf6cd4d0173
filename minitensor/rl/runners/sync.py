"""The usual runner: collect, store and learn in turn, in one process or in step with other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.config.run import RunSettings
from minitensor.envs import make
from minitensor.envs.changes import EnvChange
from minitensor.envs.evaluation import warn_if_overdue
from minitensor.envs.factory import EnvFactory
from minitensor.envs.outcome import Tally
from minitensor.processes.ranks import seed_of
from minitensor.processes.workers import CAN_FORK
from minitensor.rl.agent import Agent
from minitensor.rl.collect.choose import collecting, collecting_in_workers, is_recorded
from minitensor.rl.collect.collector import Collector
from minitensor.rl.overrides import actor_of, hand_over, needs_infos
from minitensor.rl.runners import resharding
from minitensor.rl.runners.runner import Layout, Runner, named_or_none
from minitensor.rl.shard import Shard
from minitensor.runs.metrics import Metrics

_MOST_TURNS = 64  # of all the copies, before the ranks ask each other whether to stop


def own_settings(settings: RunSettings, shard: Shard) -> RunSettings:
    """With this rank's copies and seed."""
    if shard.is_whole:
        return settings
    return dataclasses.replace(
        settings, envs=len(shard.copies), seed=seed_of(settings.seed, shard.ranks.rank)
    )


class SyncRunner(Runner):
    """A seed decides its run, and it goes on from a checkpoint with the same bits."""

    def __init__(self, agent: Agent, factory: EnvFactory, layout: Layout) -> None:
        super().__init__(agent, factory, layout)
        self._shard = agent.shard
        self._actor = actor_of(agent)
        self._collector = Collector(agent.schema)
        self._has_warned = False  # of an evaluation that waits
        self.workers = self._count_workers()
        if not self._shard.is_whole:  # each rank drew weights of its own
            self._adopt(self.ranks.scatter([state.prefixed("agent", agent.state_dict())] * self.ranks.size))

    def _count_workers(self) -> int:
        agent = self.agent
        asked = self.layout.workers
        cores = self.layout.cores
        envs = len(self._shard.copies)
        if not agent.needs_steps:
            return 0
        if is_recorded(self._actor, agent.schema, self.factory.env):
            acts_on_cpu = self.layout.values.get("act_on_cpu")
            on_host = {"workers": asked, "policy_lag": agent.collects_ahead, "act_on_cpu": acts_on_cpu}
            for name in filter(on_host.get, on_host):
                raise ValueError(
                    f"{make.id_of(self.factory.env)} steps inside the recorded program, so {name} does not "
                    "apply to it"
                )
            return 0
        if asked is not None:
            self.factory.check_can_fork(asked)
            if asked > envs:
                warnings.warn(
                    f"workers={asked}, but envs={envs}, and each worker needs a copy of the environment: "
                    "raise envs to use them all",
                    stacklevel=2,
                )
            return min(asked, envs)
        if not (self.factory.can_copy and CAN_FORK) or cores == 1:
            return 0
        if agent.collects_ahead:  # the learner works meanwhile, and needs cores too unless it has a GPU
            return min(envs, cores // 2 if agent.own_backend.is_host else cores - 1)
        return min(envs, cores) if envs > 1 and not self.factory.steps_in_threads else 0

    def busy_workers(self) -> int:
        return self.workers if self.agent.collects_ahead else 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        agent = self.agent
        if not agent.needs_steps:
            yield
            return
        settings = own_settings(self.settings, self._shard)
        round_steps = self._shard.steps_by(agent.steps_between_updates)
        options: dict[str, Any] = {"collects_ahead": agent.collects_ahead}
        options["keeps_infos"] = self.keeps_infos or needs_infos(agent)
        open_collector: Any = functools.partial(collecting, is_alone=self._shard.is_whole)
        if self.workers:
            open_collector = functools.partial(collecting_in_workers, workers=self.workers)
        opened = open_collector(self._actor, agent.schema, self.factory, settings, round_steps, **options)
        with opened as self._collector:
            self._collector.infos.keeps_all = self.keeps_infos
            self.waits_for_episode_end = self._collector.waits_for_episode_end
            yield

    def advance(self, stop: int, report_at: int) -> None:
        agent = self.agent
        agent.steps = self.step  # the run's count holds, whatever state the agent has loaded
        other_updates = agent.updates - self._updates
        count = self._steps_until(min(stop, report_at))
        if self._shard.is_whole:  # it may take fewer, so that Ctrl-C is heard
            self.step += self._collect(count)
        else:
            done = self.step - self.first_step
            left = self._shard.steps_by(done + count) - self._shard.steps_by(done)
            while left:
                left -= self._collect(left)
                self._lap("learning")
            self.step += count
            agent.steps = self.step

        self.step_in_progress = self.step
        if (self.step - self.first_step) % agent.steps_between_updates == 0:
            self._learn(agent.updates - other_updates)
        self._updates = agent.updates - other_updates
        self._lap("learning")

    def _steps_until(self, stop: int) -> int:
        """How many steps can be collected before something else must happen."""
        every = self.agent.steps_between_updates
        count = min(stop - self.step, every - (self.step - self.first_step) % every)
        if self.step < self.agent.steps_before_updates:
            count = min(count, self.agent.steps_before_updates - self.step)
        return count if self._shard.is_whole else min(count, _MOST_TURNS * self._shard.envs)

    def _collect(self, most: int) -> int:
        collector = self._collector
        self._actor.epsilon = self.agent.random_action_chance()
        self.is_collecting = True
        steps = collector.take(most)
        self.is_collecting = False
        self._lap("waiting")  # for workers, and for whatever the caller did: files, the display, a callback
        self.clock.take_from(None if collector.in_background else "waiting", collector.seconds)
        hand_over(self.agent, steps)
        return len(steps)

    def _learn(self, updates: int) -> None:
        if not self.agent.own_backend.is_host:
            self._lap("learning")
            self.agent.own_backend.synchronize()  # a GPU may still be busy with the round before
            self._lap("waiting")
        self._losses.update(self.agent.catch_up(self.step, updates))

    def _lap(self, activity: str) -> None:
        self.clock.lap(activity)
        if self.ranks.seconds:
            self.clock.take_from(activity, {"communication": self.ranks.seconds})
            self.ranks.seconds = 0

    def pause(self, must: bool, eval_every: int) -> bool:
        has_paused = self._collector.pause(must)
        if not (has_paused or self._has_warned):
            self._has_warned = warn_if_overdue(
                self.factory.env, eval_every, self._collector.longest_episode()
            )
        return has_paused

    def change(self, settings: Mapping[str, float], envs: Iterable[EnvChange]) -> None:
        self.agent.retune(**settings)
        for change in envs:
            if not self._collector.shares_env:
                change.apply([self.factory.env])
            self._collector.change_envs(change)

    def info_sums(self) -> Array:
        sums = np.zeros((2, len(self.settings.log_info)))
        if self.agent.needs_steps and sums.size:
            sums += self._collector.infos.sums
            self.ranks.add_up(sums)
        return sums

    def take_infos(self) -> list[Mapping[str, Any]]:
        return self._collector.infos.take()

    def _collected_episodes(self) -> int:
        return int(self.ranks.total([self._collector.episodes()])[0])

    def recent(self) -> tuple[Tally, Metrics, dict[str, float]]:
        seconds = self.clock.seconds
        losses = self.ranks.total([loss and loss * self._shard.weight for loss in self._losses.values()])
        mean_seconds = self.ranks.total([spent / self.ranks.size for spent in seconds.values()])
        tally = Tally(*self.ranks.total(self._collector.recent()))
        return tally, named_or_none(self._losses, losses), dict(zip(seconds, mean_seconds, strict=True))

    def checkpoint(self) -> state.StateDict:
        # The collector comes first, since the round that it waits for moves the actor's random stream.
        own = state.prefixed("collector", self._collector.checkpoint())
        own |= self._counters(self.ranks.size, self._shard.envs)
        own |= self.agent.checkpoint_arrays()
        if self.ranks.rank:
            own = {name: array for name, array in own.items() if not resharding.is_common(name)}
        return resharding.joined(self.ranks.gather(own))

    def restore(self, arrays: state.StateDict) -> None:
        own = self.ranks.scatter([] if self.ranks.rank else resharding.parts(arrays, self.agent))
        if collector := state.under("collector", own):
            self._collector.restore(collector)
            self.agent.restore_arrays(own)
            self.first_step = int(own["loop.origin"])
        else:  # other ranks or copies than before: episodes in progress end here, as does a rollout
            self._check_is_new("a state with another number of envs or ranks")
            self._adopt(own)
            self.first_step = int(own["loop.step"])
            self._collector.skip_episodes(self.first_step)
        self._restore_counters(own)
