"""Trainer: a run as an object, which can be advanced, inspected, changed, saved and cloned."""

from __future__ import annotations

import contextlib
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.checks import whole_number
from minitensor.envs import make
from minitensor.envs.changes import EnvChange
from minitensor.policy.policy import Policy
from minitensor.processes import launcher
from minitensor.processes.stopping import deferred_signals
from minitensor.processes.workers import WorkerError
from minitensor.rl.agent import Agent
from minitensor.rl.assembly import assembled
from minitensor.rl.callbacks import AnyCallback, Callbacks, asks_to_stop
from minitensor.rl.configuration import Configuration
from minitensor.rl.reporting import Reporter, has_reached_score, heading, passes, speed_advice
from minitensor.rl.saving import Saver
from minitensor.runs import failures, resuming
from minitensor.runs import folder as run_folder
from minitensor.runs.metrics import Metrics
from minitensor.runs.progress import display, say

NETWORKS = ("actor", "critic", "encoder")  # the arguments that may hold a user's own
_LOGGED_NAME = re.compile(r"[^\W\d][\w ./-]*")  # which is safe as a column of a CSV file
_STOPPING = "stopping, with a checkpoint. Ctrl-C again stops at once, without one"


class Trainer:
    """A run, at step 0 or where the checkpoint in `out` left it. Use it in a `with` block, or `close` it.

    It takes the arguments of `train`, but without `out` it writes no files. With `out=True` it makes a new
    folder under runs/. `steps` is how far it can go.

    Under mpiexec every rank must make the same calls. The callback runs on rank 0, and only rank 0's
    calls of `retune`, `set_envs` and `call_envs` count.
    """

    def __init__(
        self,
        env: make.EnvSource | None = None,
        algo: str | type[Agent] | None = None,
        steps: int | None = None,
        seed: int | None = None,
        out: state.PathLike | Literal[True] | None = None,
        *,
        config: state.PathLike | None = None,
        callback: AnyCallback | Sequence[AnyCallback] | None = None,
        progress: bool = False,
        mpi: bool = True,
        **settings: Any,
    ) -> None:
        self.folder: Path | None = None
        """The run's folder, if it has one."""
        self._opened_at = time.monotonic()
        self._has_started = False  # whether the callbacks' `on_start` has been called
        self._is_in_callback = False
        self._wants_to_stop = False
        self._logged: Metrics = {}  # by `log`, for the next row
        self._shows_progress = progress
        self._unsent: list[Any] = []  # rank 0's changes, which the other ranks have yet to get
        self._is_finished = False  # with the other ranks
        self._is_closed = False
        self._has_advised = False  # on speed
        self._has_failed = False  # in `run_until`, which has then saved all that it could

        with contextlib.ExitStack() as stack:
            self._launched = stack.enter_context(launcher.joined(mpi))
            self._callbacks = Callbacks(callback)
            networks = {name: settings.pop(name, None) for name in NETWORKS}
            networks = {name: network for name, network in networks.items() if network is not None}
            resumed = resuming.saved_settings(None if out is True else out, self._launched)
            named = {"algo": algo, "steps": steps, "seed": seed, **settings}
            self._open(stack, Configuration(env, config, named, networks, resumed), networks, out)
            self._stack = stack.pop_all()

    def _open(
        self, stack: contextlib.ExitStack, given: Configuration, networks: Mapping[str, Any], out: Any
    ) -> None:
        if given.population.population > 1:
            raise ValueError("a Trainer is one run, and a population is many: use rl.train(population=...)")
        name = given.execution["backend"]
        self._backend = selection.current() if name is None else selection.named(name)
        self._options = {key: given.execution[key] for key in ("threads", "executor", "threads_per_block")}
        with self._on_backend():
            self._assembly = stack.enter_context(assembled(given, self._launched, networks))
        self._runner = runner = self._assembly.runner
        self._ranks = runner.ranks
        self._reporter = Reporter(runner, self._assembly.eval_env, self._assembly.matches)
        runner.keeps_infos = self._callbacks.want_infos and not self._ranks.rank
        if self._backend.name == "cpu" and self._options["threads"] is None:
            self._options["threads"] = max(runner.layout.cores - runner.busy_workers(), 1)

        plan = self._assembly.plan
        if out is not None:
            new_name = f"{plan.env_name}-{plan.algo}-seed{runner.settings.seed}"
            self.folder = stack.enter_context(run_folder.shared_by(self._launched, out, new_name))
        self._saver = Saver(self._assembly, self._reporter, self.folder)

        with self._on_backend():
            # Workers are forked first, so that they hold neither the folder's lock nor a restored buffer.
            stack.enter_context(runner.running())
            if self._launched.rank and self._ranks.size == 1:  # it was a worker, and its work is over
                self._finish()
                return
            if self.folder and not self._launched.rank:
                stack.enter_context(run_folder.claimed(self.folder))
            stack.callback(self._saver.close)
            self._saver.begin()
            if self._shows_progress and not self._ranks.rank:
                print(heading(self._assembly, self.folder), flush=True)
            with self._saver.guarding():
                self._backend.load_kernels()  # before the clock starts
            self._ranks.barrier()

    def _on_backend(self) -> contextlib.AbstractContextManager[None]:
        return selection.configured(self._backend, **self._options)

    # Inspecting

    @property
    def agent(self) -> Agent:
        """The agent, as it is now."""
        return self._runner.agent

    @property
    def env(self) -> make.AnyEnv:
        """The environment that evaluation uses."""
        return self._reporter.env

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._runner.step

    @property
    def steps(self) -> int:
        """How many it may take."""
        return self._runner.settings.steps

    @property
    def metrics(self) -> list[Metrics]:
        """The rows of metrics so far. Under mpiexec only rank 0 has them."""
        return self._saver.rows

    def policy(self) -> Policy:
        """A copy of the deterministic policy as it is now."""
        return self._saver.policy()

    def evaluate(self, episodes: int | None = None) -> dict[str, float | None]:
        """The deterministic policy's mean `return` and `success`, on `eval_episodes` unseen episodes."""
        episodes = whole_number("episodes", episodes or self._runner.settings.eval_episodes or 10)
        self._check_is_open()
        self._check_every_rank_calls("evaluate")
        with self._on_backend():
            self._send_changes()
            self._reporter.pause(must=True)
            mean_return, success = self._reporter.evaluate(episodes).averages()
        return {"return": mean_return, "success": success}

    def log(self, values: Mapping[str, float] | None = None, /, **more: float) -> None:
        """Add numbers of your own to the next row of metrics. Each name becomes a column."""
        for name, value in {**(values or {}), **more}.items():
            if not _LOGGED_NAME.fullmatch(name) or name in self._reporter.columns():
                raise ValueError(
                    f"cannot log under {name!r}: a name must start with a letter, have only letters, digits "
                    "and the signs _ . / -, and not be one of the run's own columns"
                )
            array = np.asarray(value)
            if array.size != 1 or array.dtype.kind not in "fiub":
                raise TypeError(f"only numbers can be logged, and {name} is {value!r}")
            self._logged[name] = float(array.item())

    # Changing

    def stop(self) -> None:
        """From a callback, end `run_until` after the present steps, with a checkpoint."""
        self._wants_to_stop = True

    def retune(self, **settings: float) -> None:
        """Change tunable settings of the agent, in every process. A checkpoint keeps the new values."""
        self._change(settings, [])

    def set_envs(self, **attributes: Any) -> None:
        """Set attributes of every copy of the environment, in workers and ranks too; not an `eval_env`'s."""
        self._change({}, [EnvChange.of(False, name, [value], {}) for name, value in attributes.items()])

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call a method of every copy of the environment, as `set_envs` sets an attribute."""
        self._change({}, [EnvChange.of(True, method, args, kwargs)])

    def _change(self, settings: dict[str, float], envs: list[Any]) -> None:
        if self._launched.rank:
            return
        self._check_is_open()
        self._apply(settings, envs)
        self._saver.saved_at = None
        if self._ranks.size > 1:
            self._unsent.append([settings, envs])

    def _apply(self, settings: dict[str, float], envs: list[Any]) -> None:
        with selection.using(self._backend):
            self._runner.change(settings, [EnvChange(*change) for change in envs])

    def _send_changes(self) -> None:
        for settings, envs in self._ranks.broadcast(self._unsent):
            if self._ranks.rank:
                self._apply(settings, envs)
        self._unsent = []

    # Running

    def run_until(self, step: int | None = None) -> bool:
        """Train up to that step, or to `steps`. Returns False if a callback, a score or the time stopped it.

        Where it stops does not change what is learnt. Ctrl-C saves a checkpoint before it is raised.
        """
        stop = self.steps if step is None else whole_number("step", step, least=0)
        if stop > self.steps:
            raise ValueError(f"this run ends at steps={self.steps:,}, before {stop:,}: give it more steps")
        self._check_is_open()
        if self._is_in_callback:
            raise RuntimeError("a callback cannot call run_until, which is what calls it")
        if self._is_finished:  # this rank was an asynchronous worker, for as long as rank 0 trained
            return self.step >= stop
        notice = "" if self._ranks.rank else _STOPPING
        with (
            self._on_backend(),
            self._saver.guarding(),
            self._display() as show,
            deferred_signals(notice) as signals,
        ):
            self._has_failed = True  # unless it returns
            has_arrived = self._run(stop, signals, show)
            self._has_failed = False
        return has_arrived

    def _display(self) -> contextlib.AbstractContextManager[Callable[[Metrics], None] | None]:
        if self._shows_progress and not self._ranks.rank:
            return display(self.steps, self.metrics)
        return contextlib.nullcontext()

    def _run(self, stop: int, signals: list[int], show: Callable[[Metrics], None] | None) -> bool:
        """Every rank takes this path, so that they save and stop at the same steps."""
        runner = self._runner
        reporter = self._reporter
        self._wants_to_stop = bool(self.metrics) and has_reached_score(runner.settings, self.metrics[-1])
        if not self._has_started:
            self._has_started = True
            self._call_back("on_start")
        self._send_changes()
        runner.resume_clock()
        signal = 0
        is_asked_to_stop = self._ranks.largest(self._wants_to_stop)
        while (runner.step < stop or reporter.reported_at < runner.step) and not (signal or is_asked_to_stop):
            before = runner.step
            row = self._advance(stop)
            if runner.keeps_infos and runner.step > before:
                self._call_back("on_steps", runner.take_infos())
            if row is not None and not self._ranks.rank:
                self._log(row, show)
            if time.monotonic() - self._opened_at >= 60 * runner.settings.max_minutes:
                self._stop_because(f"max_minutes={runner.settings.max_minutes:g} have passed")
            is_checkpoint_due = passes(reporter.checkpoint_every, before, runner.step)
            # One message tells every rank what any of them has seen.
            signal, is_asked_to_stop, has_changes, saves = self._ranks.largest_of_each(
                signals[0] if signals else runner.signal,
                self._wants_to_stop,
                len(self._unsent),
                is_checkpoint_due and self._saver.wants_checkpoint(),
            )
            if has_changes:
                self._send_changes()
            if saves or signal or is_asked_to_stop or runner.step == self.steps:
                self._saver.save()

        if signal and not signals:  # only another process has had it
            if not self._ranks.rank:
                print(f"minitensor: {_STOPPING}", file=sys.stderr)
            signals.append(signal)
        if signal and self._launched.size > 1:
            self._finish()
        return not is_asked_to_stop

    def _advance(self, stop: int) -> Metrics | None:
        """A short stretch of steps, and the row of metrics after it if one is due."""
        runner = self._runner
        reporter = self._reporter
        try:
            if reporter.reported_at == runner.step:
                runner.step_in_progress = runner.step + 1
                runner.is_between_steps = False
                runner.advance(min(stop, reporter.next_pause()), reporter.next_row())
                runner.is_between_steps = True
            runner.step_in_progress = runner.step
            return reporter.report()
        except SystemExit as exit_:
            raise failures.error_for_exit(exit_) from exit_
        except (ValueError, FloatingPointError, WorkerError) as error:
            error.args = (f"at step {runner.step_in_progress:,}: {error}",)
            raise

    def _call_back(self, method: str, *arguments: Any) -> None:
        if not self._ranks.rank:
            for callback in self._callbacks.objects:
                self._call(getattr(callback, method), self, *arguments)

    def _call(self, function: Callable[..., object], *arguments: Any) -> None:
        self._is_in_callback = True
        try:
            if asks_to_stop(function(*arguments)):
                self.stop()
        finally:
            self._is_in_callback = False

    def _stop_because(self, reason: str) -> None:
        self.stop()
        if self._shows_progress and not self._ranks.rank:
            say(f"stopping at step {self.step:,}: {reason}")

    def _log(self, row: Metrics, show: Callable[[Metrics], None] | None) -> None:
        try:
            self._saver.save_if_best(row)  # before a callback can change the agent
            for callback in self._callbacks.objects:
                self._call(callback.on_row, self, row | self._logged)
        finally:
            row |= self._logged
            self._logged = {}
            self._saver.log(row)
        if show:
            with contextlib.suppress(OSError):  # a closed pipe or terminal must not cost the run
                show(row)
                if not self._has_advised and (advice := speed_advice(self._runner, row)):
                    self._has_advised = True
                    print(advice, flush=True)
        if row["eval_return"] is not None:
            self._saver.save_policy()
        if has_reached_score(self._runner.settings, row):
            self._stop_because("the evaluation has reached the score")
        for function in self._callbacks.functions:
            self._call(function, dict(row))

    # Saving

    def save(self) -> None:
        """Write the policy and a checkpoint now, if there is a folder."""
        self._check_every_rank_calls("save")
        self._check_is_open()
        with self._on_backend():
            self._send_changes()
            self._saver.save()

    def state_dict(self) -> state.StateDict:
        """All that a checkpoint holds, the replay buffer included. Under mpiexec, use rank 0's."""
        self._check_every_rank_calls("state_dict")
        with self._on_backend():
            return self._saver.copy_of_arrays()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state of this run, or of another with the same agent, spaces and sizes."""
        self._check_every_rank_calls("load_state_dict")
        self._check_is_open()
        with self._on_backend():
            self._send_changes()
            self._saver.load(dict(state_dict))

    # Closing

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this Trainer is closed")

    def _check_every_rank_calls(self, name: str) -> None:
        if self._is_in_callback and self._ranks.size > 1:
            raise RuntimeError(f"{name} needs every rank, and a callback runs on rank 0 alone")

    def _finish(self) -> None:
        self._is_finished = True
        self._runner.finish()

    def close(self) -> None:
        """Save a checkpoint if there is a folder, and end the workers and the environments."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Trainer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            self._shut_down(kind, error, trace)
        finally:
            if self._has_started:
                self._call_back("on_end")

    def _shut_down(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is not None or self._is_finished:
            # Other ranks would not join in a checkpoint.
            if not (self._is_finished or self._has_failed or self._ranks.size > 1):
                with contextlib.suppress(Exception), self._on_backend():
                    self._save_if_changed()
            self._stack.__exit__(kind, error, trace)
            return
        with self._stack, self._on_backend():
            self._save_if_changed()
            self._finish()

    def _save_if_changed(self) -> None:
        if self._ranks.largest(self._runner.is_between_steps and not self._saver.is_up_to_date()):
            self._saver.save()
