"""The training loop, for every agent: collect, observe, learn, and now and then report and evaluate."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator

import numpy as np

from minitensor import state
from minitensor.envs.evaluation import evaluate
from minitensor.envs.make import AnyEnv
from minitensor.envs.outcome import averages
from minitensor.envs.workers import WorkerError
from minitensor.experiment.metrics import ACTIVITIES, Metrics
from minitensor.rl.agents.agent import Agent
from minitensor.rl.feed import Feed
from minitensor.rl.recorded_feed import RecordedFeed
from minitensor.rl.schedule import LoopSettings, Schedule

_COUNTERS = ("step", "_reported_at", "_evaluated_at")


class Loop:
    """Whenever it yields, `checkpoint` gives all that `restore` needs to go on with the same bits.

    `env` is for evaluation. The feed may step it too.
    """

    def __init__(
        self, env: AnyEnv, agent: Agent, settings: LoopSettings, schedule: Schedule, feed: Feed | RecordedFeed
    ) -> None:
        self.env, self.agent, self.settings, self._schedule, self._feed = env, agent, settings, schedule, feed
        self.step = self._evaluated_at = 0
        self._reported_at = 0  # behind `step` only if an evaluation failed
        self.between_steps = False  # whether a step is over and the next not begun
        # Thousands of copies pass many multiples of these in one step of each.
        self._log_every, self._eval_every, self.checkpoint_every = (
            every and max(every, settings.envs)
            for every in (settings.log_every, settings.eval_every, settings.checkpoint_every)
        )
        self._losses: Metrics = dict.fromkeys(agent.metric_names)
        self._seconds, self._lap_began = dict.fromkeys(("all", *ACTIVITIES), 0.0), 0.0

    def run(self) -> Iterator[Metrics | None]:
        """Yields after each stretch of steps, with a row of metrics if one is due."""
        self._lap_began = time.perf_counter()
        if self._reported_at < self.step:
            yield self._report()
        while self.step < self.settings.steps:
            doing = self.step + 1
            try:
                self._take_steps()
                doing = self.step
                self._learn()
                self.between_steps = True
                row = self._report()
            except (ValueError, FloatingPointError, WorkerError) as error:
                error.args = (f"at step {doing:,}: {error}",)
                raise
            yield row
            self.between_steps = False

    def _lap(self, activity: str) -> None:
        now = time.perf_counter()
        for name in (activity, "all"):
            self._seconds[name] += now - self._lap_began
        self._lap_began = now

    def _evaluation_is_due(self) -> bool:
        every = self._eval_every
        return bool(
            self.settings.eval_episodes and every and self.step // every > self._evaluated_at // every
        )

    def _stretch(self) -> int:
        """How many steps there are until something else must happen."""
        if self._feed.stops_for_episodes and self._evaluation_is_due():
            return 1
        intervals = self._schedule.every, self._log_every, self._eval_every, self.checkpoint_every
        lengths = [every - self.step % every for every in intervals if every]
        lengths += [
            end - self.step for end in (self.settings.steps, self._schedule.random_steps) if end > self.step
        ]
        return min(lengths)

    def _take_steps(self) -> None:
        feed = self._feed
        steps = feed.take(self._stretch())
        self._lap("waiting")  # for workers, and for whatever the caller did: files, the display, a callback
        for activity, seconds in feed.seconds.items():
            self._seconds[activity] += seconds
            self._seconds["waiting"] -= 0 if feed.in_background else seconds
            feed.seconds[activity] = 0
        self.agent._observe_steps(steps)
        self.step += len(steps.rows)

    def _learn(self) -> None:
        if self.step % self._schedule.every == 0 and self.step >= self._schedule.random_steps:
            self._lap("learning")
            self.agent._backend.synchronize()  # a GPU may still be busy with the round before
            self._lap("waiting")
            self._losses.update(self._schedule.learn(self.step))
        self._lap("learning")

    def _report(self) -> Metrics | None:
        settings, step, evaluation = self.settings, self.step, []
        finished = step == settings.steps
        if (finished and settings.eval_episodes) or (self._evaluation_is_due() and self._feed.can_pause()):
            policy = functools.partial(self.agent.act, explore=False)
            self._feed.pause()
            evaluation, self._evaluated_at = evaluate(self.env, policy, settings.eval_episodes), step
            self._lap_began = time.perf_counter()  # the clock counts training alone
        self._reported_at = step
        if not (evaluation or finished or step % self._log_every == 0):
            return None
        names = ("return", "success", "eval_return", "eval_success")
        scores = dict(zip(names, self._feed.recent_scores() + averages(evaluation), strict=True))
        counts = {"step": step, "episodes": self._feed.episodes, "updates": self.agent.updates}
        times = {f"{activity}_seconds": self._seconds[activity] for activity in ACTIVITIES}
        return {**counts, "seconds": self._seconds["all"], **scores, **self._losses, **times}

    def checkpoint(self) -> state.StateDict:
        feed = self._feed.checkpoint()  # first, since the round that it waits for moves the agent's stream
        own = {name.lstrip("_"): np.array(getattr(self, name)) for name in _COUNTERS}
        listed = {"losses": self._losses.values(), "seconds": self._seconds.values()}
        own |= {name: np.array(list(values), np.float64) for name, values in listed.items()}  # None is NaN
        return state.prefixed("loop", own) | state.prefixed("feed", feed) | self.agent._checkpoint()

    def restore(self, arrays: state.StateDict) -> None:
        self.agent._restore(arrays)
        own = state.under("loop", arrays)
        for name in _COUNTERS:
            setattr(self, name, int(own[name.lstrip("_")]))
        self._feed.restore(state.under("feed", arrays))
        losses = (None if math.isnan(value) else value for value in own["losses"].tolist())
        self._losses = dict(zip(self._losses, losses, strict=True))
        self._seconds = dict(zip(self._seconds, own["seconds"].tolist(), strict=True))
