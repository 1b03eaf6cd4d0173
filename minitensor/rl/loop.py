"""What every training loop does: go on until something is due, then report and now and then evaluate."""

from __future__ import annotations

import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from minitensor import state
from minitensor.envs.evaluation import evaluate
from minitensor.envs.make import AnyEnv
from minitensor.envs.outcome import Tally
from minitensor.processes.ranks import Ranks, share_of
from minitensor.processes.workers import WorkerError
from minitensor.rl.agents.agent import Agent
from minitensor.rl.schedule import LoopSettings
from minitensor.runs.failures import error_for_exit
from minitensor.runs.metrics import ACTIVITIES, Metrics

_COUNTERS = ("step", "_reported_at", "_evaluated_at")


def passes(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies after one step and no later than another. 0 has none."""
    return bool(every) and now // every > before // every


class Stopwatch:
    """Seconds for each activity, and "all" of them."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("all", *ACTIVITIES), 0.0)
        self.skip()

    def skip(self) -> None:
        """Leave out the time since the last lap."""
        self._began = time.perf_counter()

    def lap(self, activity: str) -> None:
        now = time.perf_counter()
        self.seconds[activity] += now - self._began
        self.seconds["all"] += now - self._began
        self._began = now

    def take_from(self, activity: str | None, spent: dict[str, float]) -> None:
        """Empty `spent` into the totals. It was part of `activity`, unless it was spent in the background."""
        for name, seconds in spent.items():
            self.seconds[name] += seconds
            spent[name] = 0
            if activity:
                self.seconds[activity] -= seconds


class Loop(ABC):
    """Whenever it yields, `checkpoint` gives all that `restore` needs to go on. `env` is for evaluation.

    Every one of `ranks` runs the loop, and they report, evaluate and save together.
    """

    def __init__(self, env: AnyEnv, agent: Agent, settings: LoopSettings, ranks: Ranks) -> None:
        self.env, self.agent, self.settings, self.ranks = env, agent, settings, ranks
        self.step = self._evaluated_at = 0
        self._reported_at = 0  # behind `step` only if an evaluation failed
        self.first_step = 0  # at which the present copies began, and from which rounds are counted
        self._doing = 0  # the step that an error belongs to
        self.signal = 0  # that another process has had, and which asks the run to stop
        self.between_steps = False  # whether a step is over and the next not begun
        self.is_collecting = False  # whether it waits for steps, with nothing half stored or half learnt
        # Thousands of copies pass many multiples of these in one step of each.
        self._log_every, self._eval_every, self.checkpoint_every = (
            every and max(every, settings.envs)
            for every in (settings.log_every, settings.eval_every, settings.checkpoint_every)
        )
        self._losses: Metrics = dict.fromkeys((*agent.metric_names, *agent.loop_metric_names))
        self._clock, self._earlier_episodes = Stopwatch(), 0

    # What a kind of loop defines

    @abstractmethod
    def _advance(self) -> None:
        """Collect and learn for a short while, and move `step` on."""

    @abstractmethod
    def _episodes(self) -> int:
        """How many have ended, less `_earlier_episodes`."""

    @abstractmethod
    def _recent(self) -> tuple[Tally, Metrics, dict[str, float]]:
        """The episodes since the last call, the latest losses, and the seconds of each activity."""

    @abstractmethod
    def _pause(self, must: bool) -> bool:
        """Make way for an evaluation, if this is a time for one. Returns whether it did."""

    @abstractmethod
    def checkpoint(self) -> state.StateDict: ...

    @abstractmethod
    def restore(self, arrays: state.StateDict) -> None:
        """Only rank 0's arrays count."""

    def finish(self) -> None:
        """After the last checkpoint."""
        self.ranks.finish()

    def run(self) -> Iterator[Metrics | None]:
        """Yields after each stretch of steps, with a row of metrics if one is due."""
        self._clock.skip()
        self.ranks.seconds = 0
        if self._reported_at < self.step:
            yield self._report()
        while self.step < self.settings.steps:
            self._doing = self.step + 1
            try:
                self._advance()
                self._doing, self.between_steps = self.step, True
                row = self._report()
            except SystemExit as stop:
                raise error_for_exit(stop) from stop
            except (ValueError, FloatingPointError, WorkerError) as error:
                error.args = (f"at step {self._doing:,}: {error}",)
                raise
            yield row
            self.between_steps = False

    def _evaluation_is_due(self) -> bool:
        return bool(self.settings.eval_episodes) and passes(self._eval_every, self._evaluated_at, self.step)

    def _evaluate(self) -> Tally:
        own = share_of(self.settings.eval_episodes, self.ranks.rank, self.ranks.size)
        played = evaluate(self.env, functools.partial(self.agent.act, explore=False), len(own), own.start)
        tally, self._evaluated_at = Tally(*self.ranks.total(Tally.of(played))), self.step
        self._clock.skip()  # it counts training alone
        self.ranks.seconds = 0
        return tally

    def _report(self) -> Metrics | None:
        step, evaluation = self.step, Tally()
        finished = step == self.settings.steps
        is_due = self.settings.eval_episodes if finished else self._evaluation_is_due()
        if is_due and self._pause(must=finished):
            evaluation = self._evaluate()
        before, self._reported_at = self._reported_at, step
        if not (evaluation.episodes or finished or passes(self._log_every, before, step)):
            return None
        names, (recent, losses, spent) = ("return", "success", "eval_return", "eval_success"), self._recent()
        scores = dict(zip(names, recent.averages() + evaluation.averages(), strict=True))
        episodes = self._earlier_episodes + self._episodes()
        counts = {"step": step, "episodes": episodes, "updates": self.agent.updates}
        times = {f"{activity}_seconds": spent[activity] for activity in ACTIVITIES}
        return {**counts, "seconds": spent["all"], **scores, **losses, **times}

    def _counters(self, ranks: int, envs: int) -> state.StateDict:
        """The layout says whether a loop that finds them can take up the episodes in progress."""
        own = {name.lstrip("_"): np.array(getattr(self, name)) for name in _COUNTERS}
        own |= {
            "episodes": np.array(self._earlier_episodes + self._episodes()),
            "layout": np.array([ranks, envs]),
        }
        listed = {"losses": self._losses.values(), "seconds": self._clock.seconds.values()}
        own |= {name: np.array(list(values), np.float64) for name, values in listed.items()}  # None is NaN
        return state.prefixed("loop", own)

    def _restore_counters(self, arrays: state.StateDict) -> None:
        own = state.under("loop", arrays)
        for name in _COUNTERS:
            setattr(self, name, int(own[name.lstrip("_")]))
        self._earlier_episodes = int(own["episodes"]) - self._episodes()
        self._losses = named_or_none(self._losses, own["losses"].tolist())
        self._clock.seconds = dict(zip(self._clock.seconds, own["seconds"].tolist(), strict=True))


def named_or_none(names: Metrics, values: list[float]) -> Metrics:
    return {name: None if math.isnan(value) else value for name, value in zip(names, values, strict=True)}
