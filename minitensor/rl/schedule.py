"""A run's own settings, and when its agent learns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from minitensor.config.settings import Settings, setting
from minitensor.rl.agents.bc import BC
from minitensor.rl.agents.off_policy import OffPolicyAgent
from minitensor.rl.agents.on_policy import OnPolicyAgent


@dataclass(frozen=True)
class LoopSettings(Settings):
    steps: int = setting(100_000, "environment steps to train for", 1)
    seed: int = setting(0, "decides the weights, the exploration, the sampling and the episodes", 0)
    envs: int = setting(1, "copies of the environment, which take their steps together", 1)
    log_every: int = setting(1000, "steps between rows of metrics", 1)
    eval_every: int = setting(10_000, "steps between evaluations; 0 evaluates only at the end", 0)
    eval_episodes: int = setting(10, "episodes in an evaluation; 0 turns evaluation off", 0)
    checkpoint_every: int = setting(100_000, "steps between checkpoints; 0 saves only on stopping", 0)
    tensorboard: bool = setting(False, "also log the metrics for TensorBoard")
    worker_timeout: float = setting(
        120.0, "seconds that a worker may take to start, or for a step", "(0, inf)"
    )


@dataclass(frozen=True)
class PaceSettings(Settings):
    update_every: int = setting(50, "steps between rounds of updates", 1)
    updates_per_step: float = setting(
        1.0, "updates for each step, once the random steps are over", "[0, inf)"
    )
    policy_lag: bool = setting(False, "collect the next round of steps while learning from this one")


@dataclass(frozen=True)
class QueueSettings(Settings):
    unroll: int = setting(16, "steps of each of an actor's copies that go into the queue together", 1)
    queue_size: int = setting(16, "the most such pieces that one actor may have waiting", 1)


@dataclass(frozen=True)
class TunerSettings(Settings):
    predictors: int = setting(1, "threads that choose the simulators' actions, at first", 1)
    trainers: int = setting(1, "threads that learn, at first", 1)
    tune_every: float = setting(0.5, "seconds between the tuner's changes; 0 turns it off", "[0, inf)")


class Schedule(Protocol):
    every: int  # steps between the times that it may learn
    random_steps: int
    lagged: bool
    when: str  # the settings that decide the first update

    def learn(self, step: int) -> dict[str, float]:
        """At a multiple of `every`: do the updates that are due, and return their metrics."""


class ReplaySchedule:
    when = "random_steps, update_every"

    def __init__(self, agent: OffPolicyAgent, pace: PaceSettings) -> None:
        self._agent, self._updates_per_step = agent, pace.updates_per_step
        self.every, self.random_steps, self.lagged = (
            pace.update_every,
            agent.settings.random_steps,
            pace.policy_lag,
        )

    def learn(self, step: int) -> dict[str, float]:
        idle = max(self.random_steps - 1, 0) // self.every * self.every  # the rounds before the first one
        due = int((step - idle) * self._updates_per_step + 1e-9) - self._agent.updates
        return self._agent.update(due) if due > 0 else {}


class RolloutSchedule:
    when, random_steps, lagged = "rollout", 0, False

    def __init__(self, agent: OnPolicyAgent) -> None:
        self._agent, self.every = agent, agent.settings.rollout

    def learn(self, step: int) -> dict[str, float]:
        return self._agent.update()


class CloningSchedule:
    """A step is an update, since no environment takes any."""

    when, random_steps, lagged, every = "steps", 0, False, 1

    def __init__(self, agent: BC) -> None:
        self._agent = agent

    def learn(self, step: int) -> dict[str, float]:
        return self._agent.update(step - self._agent.updates)
