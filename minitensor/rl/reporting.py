"""When a run evaluates and logs, and what goes into a row of metrics."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.config.run import RunSettings
from minitensor.envs.evaluation import evaluate
from minitensor.envs.make import AnyEnv
from minitensor.envs.outcome import Tally
from minitensor.processes.ranks import share_of
from minitensor.processes.workers import CAN_FORK
from minitensor.rl.agent import Agent
from minitensor.rl.assembly import Assembly
from minitensor.rl.overrides import sees_only_observations
from minitensor.rl.runners.runner import Runner
from minitensor.runs.metrics import ACTIVITIES, COUNTS, Metrics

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


def has_reached_score(settings: RunSettings, row: Metrics) -> bool:
    pairs = [(row["eval_return"], settings.stop_at_return), (row["eval_success"], settings.stop_at_success)]
    return any(score is not None and score >= wanted for score, wanted in pairs)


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


def _match_scores(against: Mapping[str, Tally]) -> Metrics:
    scores: Metrics = {}
    for name, tally in against.items():
        scores[f"return_against_{name}"], scores[f"success_against_{name}"] = tally.averages()
    return scores


class _Deterministic:
    """An agent's `act` without exploring, as evaluation wants a policy."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        layout = agent.schema.observations
        self.uses_masks = layout.additions.mask > 0 and not sees_only_observations(type(agent))
        self.has_memory = layout.remembered_width > 0

    def __call__(self, observation: Any, **mask: Any) -> Any:
        return self._agent.act(observation, explore=False, **mask)

    def reset(self, rows: Any = None) -> None:
        self._agent.reset(rows)


class Reporter:
    """Every rank has one, and they report and evaluate together."""

    def __init__(self, runner: Runner, eval_env: AnyEnv | None, matches: Mapping[str, AnyEnv]) -> None:
        self._runner = runner
        self._matches = matches
        self._is_env_apart = eval_env is not None
        self.env = runner.factory.env if eval_env is None else eval_env  # for evaluation
        self._info_sums = np.zeros((2, len(runner.settings.log_info)))  # as of the last row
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
        waits = self._runner.waits_for_episode_end and not self._is_env_apart
        if waits and passes(self._eval_every, self._evaluated_at, step):
            return step + 1
        return self._next_multiple(self._log_every)

    def pause(self, must: bool) -> bool:
        """Make way for an evaluation, if this is a time for one or it `must`. Returns whether it did."""
        return self._is_env_apart or self._runner.pause(must, self._eval_every)

    def evaluate(self, episodes: int, env: AnyEnv | None = None) -> Tally:
        """Call `pause` first."""
        runner = self._runner
        own = share_of(episodes, runner.ranks.rank, runner.ranks.size)
        played = evaluate(env or self.env, _Deterministic(runner.agent), len(own), own.start)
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
        against = dict.fromkeys(self._matches, Tally())
        is_due = is_last or passes(self._eval_every, self._evaluated_at, step)
        if episodes and is_due and self.pause(must=is_last):
            evaluation = self.evaluate(episodes)
            against = {name: self.evaluate(episodes, env) for name, env in self._matches.items()}
            self._evaluated_at = step
            if is_last and runner.settings.stop_at_success <= 1 and not evaluation.judged:
                warnings.warn('stop_at_success is set, but no episode had info["is_success"]', stacklevel=2)

        before = self.reported_at
        self.reported_at = step
        if evaluation.episodes or is_last or passes(self._log_every, before, step):
            return self._row(evaluation) | _match_scores(against)
        return None

    def columns(self) -> list[str]:
        """The names in metrics.csv that are the run's own."""
        runner = self._runner
        scores = ["return", "success", "eval_return", "eval_success"]
        timings = ["seconds", *(f"{activity}_seconds" for activity in ACTIVITIES)]
        infos = [f"info_{key}" for key in runner.settings.log_info]
        return [
            *COUNTS,
            *scores,
            *runner.agent.metric_names,
            *runner.layout.metric_names,
            *timings,
            *infos,
            *_match_scores(dict.fromkeys(self._matches, Tally())),
            "format",
        ]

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
        row |= losses | {f"{activity}_seconds": seconds[activity] for activity in ACTIVITIES}
        return row | self._info_means()

    def _info_means(self) -> Metrics:
        """Over the steps since the last row whose infos had each key."""
        runner = self._runner
        keys = runner.settings.log_info
        before = self._info_sums
        self._info_sums = runner.info_sums()
        unseen = [key for key, count in zip(keys, self._info_sums[1], strict=True) if not count]
        if unseen and runner.step == runner.settings.steps:
            warnings.warn(f"log_info names {unseen}, which no step's info had", stacklevel=2)
        sums, counts = (self._info_sums - before).tolist()
        means = [total / count if count else None for total, count in zip(sums, counts, strict=True)]
        return {f"info_{key}": mean for key, mean in zip(keys, means, strict=True)}

    def checkpoint(self) -> state.StateDict:
        return {
            "loop.reported_at": np.array(self.reported_at),
            "loop.evaluated_at": np.array(self._evaluated_at),
        }

    def restore(self, arrays: state.StateDict) -> None:
        self.reported_at = int(arrays["loop.reported_at"])
        self._evaluated_at = int(arrays["loop.evaluated_at"])
