"""Running a loop inside its folder: metrics, checkpoints, and stopping and going on without loss."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitensor.policy.policy import Policy
from minitensor.processes.stopping import deferred_signals
from minitensor.rl.configuration import FREE
from minitensor.rl.loop import Loop, passes
from minitensor.runs import checkpoint, failures, resuming
from minitensor.runs.folder import CHECKPOINT_FILE, POLICY_FILE, abandon
from minitensor.runs.metrics import Metrics, MetricsLog
from minitensor.runs.progress import display
from minitensor.runs.settings_file import write_settings

Callback = Callable[[Metrics], object]
_ASKED = 1000  # by the callback, as a reason to stop; the others are signals' numbers
_STOPPING = "stopping, with a checkpoint. Ctrl-C again stops at once, without one"


def _follow(
    loop: Loop, on_row: Callable[[Metrics], bool], save: Callable[[], object], may_save: Callable[[], bool]
) -> None:
    """Every rank takes this path, so that they save and stop at the same steps."""
    ranks, before = loop.ranks, loop.step
    with deferred_signals("" if ranks.rank else _STOPPING) as signals:
        reason = 0
        for row in loop.run():
            asked = row is not None and on_row(row)
            reason = ranks.largest(signals[0] if signals else loop.signal or _ASKED * asked)
            if reason or loop.step == loop.settings.steps:
                break
            if passes(loop.checkpoint_every, before, loop.step) and ranks.largest(int(may_save())):
                save()
            before = loop.step
        elsewhere = reason not in (0, _ASKED) and not signals  # only another rank has had the signal
        if elsewhere and not ranks.rank:
            print(f"minitensor: {_STOPPING}", file=sys.stderr)
        save()
        loop.finish()
        if elsewhere:
            signals.append(reason)


def assist(loop: Loop) -> None:
    """The part of a rank that has no folder: to do as rank 0's `Supervisor` does."""
    if loop.ranks.size == 1:  # it was in an asynchronous crew, whose work is over
        loop.finish()
        return
    if loop.ranks.largest(0):
        loop.restore({})
    else:
        loop.checkpoint()
    loop.agent._backend.load_kernels()
    loop.ranks.largest(0)
    _follow(loop, lambda _: False, loop.checkpoint, lambda: False)


class Supervisor:
    """`saved` goes into settings.toml. `identity` goes into checkpoints, and must match to go on from one."""

    def __init__(
        self,
        folder: Path,
        loop: Loop,
        saved: Mapping[str, Any],
        identity: checkpoint.Identity,
        defaults: Mapping[str, Any],
        statistics_wrappers: Mapping[str, str],
    ) -> None:
        self._statistics_wrappers = statistics_wrappers
        self._folder, self._loop, self._saved, self._identity = folder, loop, saved, identity
        self._rows: list[Metrics] = []
        self._pacer = checkpoint.Pacer(folder)
        found = checkpoint.read(folder)
        self._is_new = found is None
        loop.ranks.largest(not self._is_new)  # which tells the others
        if found is None:
            return
        resuming.check_same_run(folder, found.identity, identity, defaults, FREE)
        if (done := found.arrays.get("loop.step", 0)) > loop.settings.steps:
            raise ValueError(
                f"{folder} is already at step {done:,}, past steps={loop.settings.steps:,}: ask for more"
            )
        try:
            loop.restore(found.arrays)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"{folder / CHECKPOINT_FILE} is damaged, or is for other networks or spaces: {error!r}"
            ) from None
        self._rows = found.rows

    def run(self, callback: Callback | None, progress: bool) -> list[Metrics]:
        try:
            if self._is_new:
                self._save_checkpoint()
            write_settings(self._folder, self._saved)
            with contextlib.closing(
                MetricsLog(self._folder, self._rows, self._loop.settings.tensorboard)
            ) as log:
                self._rows = log.rows
                self._loop.agent._backend.load_kernels()  # before the clock starts
                self._loop.ranks.largest(0)
                self._follow(log, callback, progress)
        except BaseException as error:
            # Other ranks would not join in a checkpoint.
            if isinstance(error, Exception) and self._can_save_after(error) and self._loop.ranks.size == 1:
                with contextlib.suppress(Exception):
                    self._save_progress()
            if self._is_new and not self._rows:  # so that the folder is free for other settings
                abandon(self._folder)
            elif isinstance(error, Exception) and not isinstance(error, FloatingPointError):
                with contextlib.suppress(Exception):
                    self._save_policy()  # the fault lay elsewhere, so the weights are worth keeping
            raise
        return self._rows

    def _can_save_after(self, error: Exception) -> bool:
        """An error from evaluation, a callback or the environment leaves the loop's state whole."""
        loop = self._loop
        if loop.between_steps:
            return True
        if isinstance(error, ConnectionError):
            return loop.step > 0
        has_work = bool(self._rows) or not self._is_new
        return has_work and loop.is_collecting and failures.is_from_outside(error)

    def _follow(self, log: MetricsLog, callback: Callback | None, progress: bool) -> None:
        def on_row(row: Metrics) -> bool:
            log.append(row)
            if show:
                with contextlib.suppress(OSError):  # a closed pipe or terminal must not cost the run
                    show(row)
            if row["eval_return"] is not None:
                self._save_policy()
            answer = callback(dict(row)) if callback else None
            return isinstance(answer, bool | np.bool_) and bool(answer)

        with display(self._loop.settings.steps, log.rows) if progress else contextlib.nullcontext() as show:
            _follow(self._loop, on_row, self._save_progress, self._pacer.is_ready)

    def _check_sound(self) -> None:
        """A loss is measured before its update, so the last update may have diverged unseen."""
        for name, values in self._loop.agent.state_dict().items():
            if not np.isfinite(values).all():
                raise FloatingPointError(
                    f"at step {self._loop.step:,}: {name} is not finite: learning diverged"
                )

    def policy(self) -> Policy:
        policy = self._loop.agent.policy()
        policy.statistics_wrappers = dict(self._statistics_wrappers)
        return policy

    def _save_policy(self) -> None:
        self._check_sound()
        self.policy().save(self._folder / POLICY_FILE)

    def _save_checkpoint(self) -> None:
        with self._pacer.saving():
            checkpoint.write(self._folder, self._identity, self._loop.checkpoint(), self._rows)

    def _save_progress(self) -> None:
        self._save_policy()
        self._save_checkpoint()
        self._is_new = False
