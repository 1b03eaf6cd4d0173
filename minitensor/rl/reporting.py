"""When a run evaluates and logs, and what goes into a row of metrics."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from minitensor import state
from minitensor.envs.evaluation import evaluate
from minitensor.envs.outcome import Tally
from minitensor.processes.ranks import share_of
from minitensor.processes.workers import CAN_FORK
from minitensor.rl.assembly import Assembly
from minitensor.rl.runners.runner import Runner
from minitensor.runs.metrics import ACTIVITIES, Metrics

_SECONDS_BEFORE_ADVICE = 5.0
_SLOW_SIMULATION = 0.7  # of a run's time


def passes(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies after one step and no later than another. 0 has none."""
    return every > 0 and now // every > before // every


def heading(assembly: Assembly, folder: Path | None) -> str:
    """What a run prints as it starts."""
    plan = assembly.plan
    runner = assembly.runner
    parts = [f"{runner.settings.steps:,} steps"]
    if runner.step:
        parts.append(f"from step {runner.step:,}")
    if runner.layout.ranks.size > 1:
        parts.append(f"{runner.layout.ranks.size} ranks")
    if runner.workers:
        parts.append("1 worker" if runner.workers == 1 else f"{runner.workers} workers")
    if runner.settings.envs != plan.values.get("envs", 1) and runner.agent.needs_steps:  # it was raised
        parts.append(f"{runner.settings.envs} environments")
    parts.append(f"backend {runner.agent.own_backend.name}")
    if folder:
        parts.append(f"in {folder}")
    text = f"{runner.agent.method_name()} on {plan.env_name}: {', '.join(parts)}"
    if plan.reason:
        text += f"\n{plan.algo} was chosen for {plan.reason}; --algo names another"
    return text


def speed_advice(runner: Runner, row: Metrics) -> str:
    """The setting that would put idle cores to work, if one copy of the simulator takes most of the time."""
    seconds = row["seconds"] or 0
    simulating = row["simulation_seconds"] or 0
    if seconds < _SECONDS_BEFORE_ADVICE or simulating < _SLOW_SIMULATION * seconds:
        return ""
    cores = runner.layout.cores
    has_one_copy = runner.settings.envs == 1 and runner.layout.workers is None and not runner.workers
    if cores == 1 or not (has_one_copy and runner.factory.can_copy and CAN_FORK):
        return ""
    return (
        f"{simulating / seconds:.0%} of the time goes to the simulator, on one of {cores} cores. "
        f"In a new run, the setting envs={cores} would step a copy on each"
    )


class Reporter:
    """Every rank has one, and they report and evaluate together."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        settings = runner.settings

        def at_least_a_turn(every: int) -> int:
            """Thousands of copies would pass many multiples of a short interval in one step of each."""
            return max(every, settings.envs) if every else 0

        self._log_every = at_least_a_turn(settings.log_every)
        self._eval_every = at_least_a_turn(settings.eval_every) if settings.eval_episodes else 0
        self.checkpoint_every = at_least_a_turn(settings.checkpoint_every)
        self.reported_at = 0  # behind the runner's step only if an evaluation failed
        self._evaluated_at = 0

    def _next_multiple(self, every: int) -> int:
        step = self._runner.step
        return step + every - step % every if every else self._runner.settings.steps

    def next_pause(self) -> int:
        """The next step at which an evaluation or a checkpoint is due."""
        return min(self._next_multiple(self._eval_every), self._next_multiple(self.checkpoint_every))

    def next_row(self) -> int:
        """The next step at which a row may be due."""
        step = self._runner.step
        if self._runner.waits_for_episode_end and passes(self._eval_every, self._evaluated_at, step):
            return step + 1
        return self._next_multiple(self._log_every)

    def evaluate(self, episodes: int) -> Tally:
        """The runner must have paused."""
        runner = self._runner
        own = share_of(episodes, runner.ranks.rank, runner.ranks.size)
        policy = functools.partial(runner.agent.act, explore=False)
        played = evaluate(runner.factory.env, policy, len(own), own.start)
        tally = Tally(*runner.ranks.total(Tally.of(played)))
        runner.resume_clock()
        return tally

    def report(self) -> Metrics | None:
        """Evaluate if that is due, and return a row if one is."""
        runner = self._runner
        step = runner.step
        episodes = runner.settings.eval_episodes
        is_last = step == runner.settings.steps
        evaluation = Tally()
        is_due = is_last or passes(self._eval_every, self._evaluated_at, step)
        if episodes and is_due and runner.pause(must=is_last, eval_every=self._eval_every):
            evaluation = self.evaluate(episodes)
            self._evaluated_at = step

        before = self.reported_at
        self.reported_at = step
        if evaluation.episodes or is_last or passes(self._log_every, before, step):
            return self._row(evaluation)
        return None

    def _row(self, evaluation: Tally) -> Metrics:
        runner = self._runner
        recent, losses, seconds = runner.recent()
        row: Metrics = {
            "step": runner.step,
            "episodes": runner.episodes(),
            "updates": runner.agent.updates,
            "seconds": seconds["all"],
        }
        row["return"], row["success"] = recent.averages()
        row["eval_return"], row["eval_success"] = evaluation.averages()
        return row | losses | {f"{activity}_seconds": seconds[activity] for activity in ACTIVITIES}

    def checkpoint(self) -> state.StateDict:
        return {
            "loop.reported_at": np.array(self.reported_at),
            "loop.evaluated_at": np.array(self._evaluated_at),
        }

    def restore(self, arrays: state.StateDict) -> None:
        self.reported_at = int(arrays["loop.reported_at"])
        self._evaluated_at = int(arrays["loop.evaluated_at"])
