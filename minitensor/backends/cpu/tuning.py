"""Choosing how a Program is shared among threads, by timing it as it runs.

The best plan depends on the Program, on how often it is called, and on what else the machine is doing now.
Every plan gives the same bits, so it is safe to keep measuring and to switch at any time.
"""

from __future__ import annotations

from collections.abc import Collection

from minitensor.backends.cpu.compiled_ops import Plan

_WINDOW_SECONDS = 0.02  # the running time of one measurement. Python also sees Ctrl-C this often
_TRIAL_SHARE = 0.015  # the fraction of time that trials may waste, once the choice has settled
_MARGIN = 1.05  # more threads must be this much faster to be worth their cores
_MAX_INTERVAL = 1024  # windows between two trials


class Tuner:
    """Run `repeats_at_once()` repeats by `plan`, then `record` how long they took."""

    def __init__(self, plans: Collection[Plan]) -> None:
        self._plans = sorted(plans)
        thread_counts = sorted({plan.threads for plan in plans})
        self._levels = {plan: thread_counts.index(plan.threads) for plan in plans}
        self.plan = self._best = self._plans[0]
        self._costs: dict[Plan, float] = {}  # recent seconds per repeat
        self._trials = 0
        self._interval = 1  # windows between two trials
        self._since_trial = 0

        # The window in progress, and the one before it.
        self._seconds = 0.0
        self._repeats = 0
        self._previous_plan: Plan | None = None
        self._previous_cost = 0.0

    def repeats_at_once(self) -> int:
        """Enough to fill the window, but at most 8 times those so far, in case they have become slower."""
        if not self._seconds:
            return 1
        remaining = int((_WINDOW_SECONDS / self._seconds - 1) * self._repeats) + 1
        return min(remaining, 8 * self._repeats)

    def record(self, repeats: int, seconds: float) -> None:
        self._seconds += seconds
        self._repeats += repeats
        if self._seconds < _WINDOW_SECONDS:
            return
        cost = self._seconds / self._repeats * _MARGIN ** self._levels[self.plan]
        if self.plan == self._previous_plan:
            # One slow window may be noise, so it takes two in a row to count against a plan.
            self._costs[self.plan] = min(cost, self._previous_cost)
        else:
            self._costs[self.plan] = cost
        self._previous_plan = self.plan
        self._previous_cost = cost
        self._seconds = 0.0
        self._repeats = 0
        self._choose()

    def _choose(self) -> None:
        """Use the best plan, and sometimes try one next to it. Trials that waste less come more often."""
        best = min(self._costs, key=self._costs.__getitem__)
        if best != self._best:  # it may be chance, so try again soon
            self._interval = 1
            self._since_trial = 0
        self.plan = self._best = best
        self._since_trial += 1

        near = (plan for plan in reversed(self._plans) if abs(self._levels[plan] - self._levels[best]) <= 1)
        neighbours = [plan for plan in near if plan != best]
        if not neighbours:
            return
        untried = [plan for plan in neighbours if plan not in self._costs]
        trial = untried[0] if untried else neighbours[self._trials % len(neighbours)]
        wasted = 1 - self._costs[best] / self._costs.get(trial, self._costs[best])  # of the trial's window
        if self._since_trial > min(self._interval, wasted / _TRIAL_SHARE):
            self.plan = trial
            self._trials += 1
            self._interval = min(4 * self._interval, _MAX_INTERVAL)
            self._since_trial = -1  # the trial's own window does not count
