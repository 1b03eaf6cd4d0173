"""Choosing how many threads a Program gets, by timing it as it runs.

The best number depends on the Program, on how often it is called, and on what else the machine is doing now.
Every number gives the same bits, so it is safe to keep measuring and to switch at any time.
"""

from __future__ import annotations

_WINDOW_SECONDS = 0.02  # the running time of one measurement. Python also sees Ctrl-C this often
_TRIAL_SHARE = 0.015  # the fraction of time that trials may waste, once the choice has settled
_MARGIN = 1.05  # more threads must be this much faster to be worth their cores
_MAX_INTERVAL = 1024  # windows between two trials


class ThreadTuner:
    """Run `repeats_at_once()` repeats on `threads` threads, then `record` how long they took."""

    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        self.threads = 1
        powers_of_two = (2**power for power in range(max_threads.bit_length()))
        self._choices = sorted({max_threads, *powers_of_two})
        self._costs: dict[int, float] = {}  # recent seconds per repeat, by number of threads
        self._best = 1
        self._trials = 0
        self._interval = 1  # windows between two trials
        self._since_trial = 0

        # The window in progress, and the one before it.
        self._seconds = 0.0
        self._repeats = 0
        self._previous_threads = 0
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
        cost = self._seconds / self._repeats * _MARGIN ** self._choices.index(self.threads)
        if self.threads == self._previous_threads:
            # One slow window may be noise, so it takes two in a row to count against a choice.
            self._costs[self.threads] = min(cost, self._previous_cost)
        else:
            self._costs[self.threads] = cost
        self._previous_threads = self.threads
        self._previous_cost = cost
        self._seconds = 0.0
        self._repeats = 0
        self._choose()

    def _choose(self) -> None:
        """Use the best choice, and sometimes try one next to it. Trials that waste less come more often."""
        best = min(self._costs, key=self._costs.__getitem__)
        if best != self._best:  # it may be chance, so try again soon
            self._interval = 1
            self._since_trial = 0
        self.threads = self._best = best
        self._since_trial += 1

        at = self._choices.index(best)
        neighbours = self._choices[at + 1 : at + 2] + self._choices[max(at - 1, 0) : at]
        if not neighbours:
            return
        trial = neighbours[self._trials % len(neighbours)]
        wasted = 1 - self._costs[best] / self._costs.get(trial, self._costs[best])  # of the trial's window
        if self._since_trial > min(self._interval, wasted / _TRIAL_SHARE):
            self.threads = trial
            self._trials += 1
            self._interval = min(4 * self._interval, _MAX_INTERVAL)
            self._since_trial = -1  # the trial's own window does not count
