"""A run's state and its files: saving them as it goes, and going on from them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minitensor import state
from minitensor.config.live import changed
from minitensor.envs.preprocessed import preprocessing_of
from minitensor.policy.policy import Networks, Policy
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.rl import fine_tuning
from minitensor.rl.assembly import Assembly
from minitensor.rl.configuration import FREE
from minitensor.rl.registry import defaults_of
from minitensor.rl.reporting import Reporter
from minitensor.runs import checkpoint, failures, migrations, resuming, segments
from minitensor.runs.folder import BEST_FILE, CHECKPOINT_FILE, POLICY_FILE, abandon
from minitensor.runs.metrics import Metrics, MetricsLog
from minitensor.runs.settings_file import write_settings


def _score(row: Metrics) -> tuple[float, float]:
    return row["eval_success"] or 0, row["eval_return"] or 0


class Saver:
    """Every rank has one, since a checkpoint needs them all. Only rank 0 writes, and only with a folder."""

    def __init__(self, assembly: Assembly, reporter: Reporter, folder: Path | None) -> None:
        self._assembly = assembly
        self._runner = assembly.runner
        self._reporter = reporter
        self._has_folder = folder is not None
        self._folder = None if self._runner.layout.ranks.rank else folder  # to write in
        self._pacer = checkpoint.Pacer(self._folder) if self._folder else None
        self._log: MetricsLog | None = None
        self._first_settings = self._runner.agent.settings
        self._is_worth_keeping = False  # whether the folder holds more than a run at step 0
        self.rows: list[Metrics] = []
        self.saved_at: int | None = None  # the step of the latest checkpoint, if nothing has changed since

    # The state

    def policy(self) -> Policy:
        policy = self._runner.agent.policy()
        policy.statistics_wrappers = dict(self._assembly.statistics_wrappers)
        policy.preprocessing = preprocessing_of(self._runner.factory.env)
        return policy

    def arrays(self) -> state.StateDict:
        """What a checkpoint holds, on rank 0. Some of the arrays are the replay buffer's own memory."""
        arrays = self._runner.checkpoint()
        if not arrays:
            return {}
        retuned = changed(self._first_settings, self._runner.agent.settings)
        return arrays | self._reporter.checkpoint() | {"loop.retuned": to_bytes(retuned)}

    def copy_of_arrays(self) -> state.StateDict:
        return {name: np.array(array) for name, array in self.arrays().items()}

    def load(self, arrays: state.StateDict) -> None:
        """Go on from such arrays, and drop the later rows. If they do not fit, nothing changes."""
        self._check_not_past_the_end(arrays, "the state")
        # With several ranks, an error ends the whole job.
        own = self.copy_of_arrays() if self._runner.ranks.size == 1 else None
        try:
            self._restore(arrays)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            if own is not None:
                with contextlib.suppress(ValueError):  # it was refused before the runner changed
                    self._restore(own)
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"this is not the state of a Trainer like this one: {cause}") from None
        self.rows = [row for row in self.rows if (row["step"] or 0) <= self._runner.step]
        self.saved_at = None
        self._start_log()

    def _restore(self, arrays: state.StateDict) -> None:
        runner = self._runner
        counters = {name: array for name, array in arrays.items() if name.startswith("loop.")}
        counters = runner.ranks.scatter([counters] * runner.ranks.size)
        retuned = from_bytes(counters["loop.retuned"])
        runner.agent.settings = self._first_settings
        runner.agent.retune(**retuned)
        runner.restore(arrays)
        self._reporter.restore(counters)

    def _check_not_past_the_end(self, arrays: Mapping[str, Any], name: object) -> None:
        steps = self._runner.settings.steps
        if (done := arrays.get("loop.step", 0)) > steps:
            raise ValueError(f"{name} is already at step {done:,}, past steps={steps:,}: ask for more")

    # The folder

    def begin(self) -> None:
        """Go on from the folder's checkpoint, or write the first one."""
        found = checkpoint.read(self._folder) if self._folder else None
        is_resumed = self._runner.ranks.largest(found is not None)
        if self._folder and found:
            self._resume(self._folder, found)
        elif is_resumed:
            self._restore({})
        if is_resumed:
            self._is_worth_keeping = True
            self.saved_at = self._runner.step

        with self.guarding():
            if not is_resumed:
                self._save_checkpoint()
            if self._folder:
                write_settings(self._folder, self._assembly.saved)
            self._start_log()

    def _resume(self, folder: Path, found: checkpoint.Checkpoint) -> None:
        if "population" in found.arrays:
            raise ValueError(
                f"{folder} holds a population: go on with it by `train`, or choose another folder"
            )
        plan = self._assembly.plan
        defaults = defaults_of(plan.agent_class, plan.runner, plan.is_game)
        resuming.check_same_run(folder, found.identity, self._assembly.identity, defaults, FREE)
        self._check_not_past_the_end(found.arrays, folder)
        try:
            self._restore(migrations.run_state(found.arrays, found.version, self._runner.agent.schema))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(
                f"{folder / CHECKPOINT_FILE} is damaged, or is for other networks or spaces: {error!r}"
            ) from None
        self.rows = found.rows
        segments.remove_unused(folder, found.arrays)  # those that are left have just been checked

    def _start_log(self) -> None:
        self.close()
        if self._folder:
            self._log = MetricsLog(self._folder, self.rows, self._runner.settings.tensorboard)

    def log(self, row: Metrics) -> None:
        self.rows.append(row)
        self._is_worth_keeping = True
        if self._log:
            self._log.append(row)

    def wants_checkpoint(self) -> bool:
        """Whether a periodic checkpoint is worth its time now."""
        return self._pacer is not None and self._pacer.is_ready()

    def save_policy(self) -> None:
        # A loss is measured before its update, so the last update may have diverged unseen.
        for name, values in self._runner.agent.state_dict().items():
            if not np.isfinite(values).all():
                raise FloatingPointError(
                    f"at step {self._runner.step:,}: {name} is not finite: learning diverged"
                )
        if self._folder:
            self.policy().save(self._folder / POLICY_FILE)

    def save_if_best(self, row: Metrics) -> None:
        """If the next row has the best evaluation so far: the highest success, and then return.

        The file also carries the networks, since the checkpoint will move on from them.
        """
        if self._folder is None or row["eval_return"] is None:
            return
        if all(_score(row) >= _score(earlier) for earlier in self.rows if earlier["eval_return"] is not None):
            identity = self._assembly.identity
            policy = self.policy()
            arrays = fine_tuning.without_optimizers(self._runner.agent)
            policy.networks = Networks(checkpoint.as_json(identity.settings), identity.spaces, arrays)
            policy.save(self._folder / BEST_FILE)

    def _save_checkpoint(self) -> None:
        if not self._has_folder:
            return
        saved = self._runner.ranks.broadcast(segments.saved_in(self._folder) if self._folder else [])
        with segments.leaving_out(saved):
            if self._folder and self._pacer:
                with self._pacer.saving():
                    checkpoint.write(self._folder, self._assembly.identity, self.arrays(), self.rows)
            else:
                self.arrays()  # rank 0 gathers them

    def save(self) -> None:
        self.save_policy()
        self._save_checkpoint()
        self._is_worth_keeping = True
        self.saved_at = self._runner.step

    def is_up_to_date(self) -> bool:
        lacks_policy = self._folder is not None and not (self._folder / POLICY_FILE).exists()
        return self.saved_at == self._runner.step and not lacks_policy

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """After an error, keep what is sound. A run that never got going leaves its folder free."""
        try:
            yield
        except BaseException as error:
            if self._folder is None:
                raise
            is_alone = self._runner.ranks.size == 1  # other ranks would not join in a checkpoint
            if isinstance(error, Exception) and is_alone and self._is_whole_after(error):
                with contextlib.suppress(Exception):
                    self.save()
            if not self._is_worth_keeping:
                abandon(self._folder)
            elif isinstance(error, Exception) and not isinstance(error, FloatingPointError):
                with contextlib.suppress(Exception):
                    self.save_policy()  # the fault lay elsewhere, so the weights are worth keeping
            raise

    def _is_whole_after(self, error: Exception) -> bool:
        """An error from evaluation, a callback or the environment leaves the run's state whole."""
        runner = self._runner
        if runner.is_between_steps or isinstance(error, ConnectionError):
            return runner.step > 0
        return self._is_worth_keeping and runner.is_collecting and failures.is_from_outside(error)

    def close(self) -> None:
        if self._log:
            self._log.close()
            self._log = None
