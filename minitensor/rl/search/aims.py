"""What a search aims at: the best score, or the shortest time to a score."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

from minitensor.rl.search.jobs import Progress

_TRIALS_BEFORE_PRUNING = 5
_PATIENCE = 2.0  # a trial may take this many times as long as the quickest so far


class BestScore:
    """A trial is pruned when it falls below the median of the others at the same evaluation."""

    name = "score"
    direction = "maximize"
    evaluations = 10  # in a run
    settings: dict[str, Any]  # that it gives every run

    def __init__(self) -> None:
        self.settings = {}

    def pruner(self, optuna: Any) -> Any:
        return optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=self.evaluations // 3)

    def judge(self, trial: Any, progress: Progress, evaluation: int) -> tuple[bool, float | None]:
        """Whether the trial ends here, and its value, which is None if it is pruned."""
        trial.report(progress.score, evaluation)
        if progress.is_over:
            return True, progress.score
        return trial.should_prune(), None

    def merit(self, runs: Sequence[Progress]) -> tuple[float, ...]:
        """Of some runs with the same settings. Higher is better."""
        return (statistics.mean(run.score for run in runs),)

    def describe(self, run: Progress) -> str:
        return f"return {run.score:.4g}"


class ShortestTime(BestScore):
    """A trial that does not reach the target in time is pruned, and is ranked below those that do."""

    name = "time"
    direction = "minimize"
    evaluations = 40

    def __init__(self, target: float) -> None:
        self._target = target
        self.settings = {"stop_at_return": target}

    def pruner(self, optuna: Any) -> Any:
        return optuna.pruners.NopPruner()

    def judge(self, trial: Any, progress: Progress, evaluation: int) -> tuple[bool, float | None]:
        if progress.score >= self._target:
            return True, progress.seconds
        times = [
            other.value for other in trial.study.get_trials(deepcopy=False) if other.state.name == "COMPLETE"
        ]
        if not progress.is_over and progress.seconds < _PATIENCE * min(times, default=math.inf):
            return False, None
        trial.report(-progress.score, 0)  # the sampler ranks pruned trials by this
        return True, None

    def merit(self, runs: Sequence[Progress]) -> tuple[float, ...]:
        """How many reach the target, then their mean time, and last the mean score."""
        times = [run.seconds for run in runs if run.score >= self._target]
        return len(times), -statistics.mean(times or [0]), *super().merit(runs)

    def describe(self, run: Progress) -> str:
        return f"{run.seconds:.1f} s" if run.score >= self._target else f"only return {run.score:.4g}"
