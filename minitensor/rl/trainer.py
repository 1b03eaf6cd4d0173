"""Trainer: a run as an object, which can be advanced, inspected, changed, saved and cloned."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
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
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.stopping import deferred_signals
from minitensor.processes.workers import WorkerError
from minitensor.rl.agent import Agent
from minitensor.rl.assembly import assembled
from minitensor.rl.configuration import FREE, Configuration
from minitensor.rl.registry import defaults_of
from minitensor.rl.reporting import Reporter, passes
from minitensor.runs import checkpoint, failures, migrations, resuming
from minitensor.runs import folder as run_folder
from minitensor.runs.metrics import Metrics
from minitensor.runs.progress import display
from minitensor.runs.run_files import NoFiles, RunFiles

Callback = Callable[[Metrics], object]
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
        callback: Callback | None = None,
        progress: bool = False,
        mpi: bool = True,
        **settings: Any,
    ) -> None:
        self.metrics: list[Metrics] = []
        """The rows of metrics so far. Under mpiexec only rank 0 has them."""
        self.folder: Path | None = None
        """The run's folder, if it has one."""
        self._callback = callback
        self._shows_progress = progress
        self._files = NoFiles()
        self._unsent: list[Any] = []  # rank 0's changes, which the other ranks have yet to get
        self._saved_at: int | None = None  # the step of the latest checkpoint that is worth keeping
        self._is_between_steps = True  # so nothing is half stored or half learnt
        self._is_finished = False

        with contextlib.ExitStack() as stack:
            self._launched = stack.enter_context(launcher.joined(mpi))
            if callback is not None and not callable(callback):
                raise TypeError(f"callback must be a function of a row of metrics, got {callback!r}")
            networks = {name: settings.pop(name, None) for name in ("actor", "critic")}
            networks = {name: network for name, network in networks.items() if network is not None}
            resumed = resuming.saved_settings(None if out is True else out, self._launched)
            named = {"algo": algo, "steps": steps, "seed": seed, **settings}
            self._open(stack, Configuration(env, config, named, networks, resumed), networks, out)
            self._stack = stack.pop_all()

    def _open(
        self, stack: contextlib.ExitStack, given: Configuration, networks: Mapping[str, Any], out: Any
    ) -> None:
        name = given.execution["backend"]
        self._backend = selection.current() if name is None else selection.named(name)
        self._options = {key: given.execution[key] for key in ("threads", "executor", "threads_per_block")}
        with self._on_backend():
            self._assembly = stack.enter_context(assembled(given, self._launched, networks))
        self._runner = runner = self._assembly.runner
        self._ranks = runner.ranks
        self._reporter = Reporter(runner)
        self._first_settings = runner.agent.settings
        if self._backend.name == "cpu" and self._options["threads"] is None:
            self._options["threads"] = max(runner.layout.cores - runner.busy_workers(), 1)

        plan = self._assembly.plan
        if out is not None:
            new_name = f"{plan.env_name}-{plan.algo}-seed{runner.settings.seed}"
            self.folder = stack.enter_context(run_folder.shared_by(self._launched, out, new_name))
        with self._on_backend():
            # Workers are forked first, so that they hold neither the folder's lock nor a restored buffer.
            stack.enter_context(runner.running())
            if self._launched.rank and self._ranks.size == 1:  # it was a worker, and its work is over
                self._finish()
                return
            if self.folder and not self._launched.rank:
                stack.enter_context(run_folder.claimed(self.folder))
                self._files = stack.enter_context(RunFiles(self.folder, self._assembly.identity))
            self._begin()

    def _on_backend(self) -> contextlib.AbstractContextManager[None]:
        return selection.configured(self._backend, **self._options)

    def _begin(self) -> None:
        """Go on from the folder's checkpoint, or write the first one."""
        found = checkpoint.read(self.folder) if self.folder and not self._launched.rank else None
        is_resumed = self._ranks.largest(found is not None)
        if found is not None:
            self._resume(found)
        elif is_resumed:
            self._restore({})
        if self._shows_progress and not self._ranks.rank:
            print(self._heading(), flush=True)
        with self._guarding_the_folder():
            if self.folder and not is_resumed:
                self._files.save_checkpoint(self._checkpoint(), self.metrics)
            self._files.begin(self._assembly.saved, self.metrics)
            self._backend.load_kernels()  # before the clock starts
            self._ranks.barrier()

    def _resume(self, found: checkpoint.Checkpoint) -> None:
        assert self.folder is not None
        plan = self._assembly.plan
        defaults = defaults_of(plan.agent_class, plan.runner)
        resuming.check_same_run(self.folder, found.identity, self._assembly.identity, defaults, FREE)
        self._check_not_past_the_end(found.arrays, self.folder)
        try:
            self._restore(migrations.run_state(found.arrays, found.version, self.agent.schema))
        except (KeyError, IndexError, TypeError, ValueError) as error:
            path = self.folder / run_folder.CHECKPOINT_FILE
            raise ValueError(f"{path} is damaged, or is for other networks or spaces: {error!r}") from None
        self.metrics = found.rows
        self._saved_at = self.step

    def _check_not_past_the_end(self, arrays: Mapping[str, Any], name: object) -> None:
        if (done := arrays.get("loop.step", 0)) > self.steps:
            raise ValueError(f"{name} is already at step {done:,}, past steps={self.steps:,}: ask for more")

    def _heading(self) -> str:
        plan = self._assembly.plan
        envs = self._runner.settings.envs
        parts = [f"{self.steps:,} steps"]
        if self.step:
            parts.append(f"from step {self.step:,}")
        if self._launched.size > 1:
            parts.append(f"{self._launched.size} ranks")
        if workers := self._runner.workers:
            parts.append("1 worker" if workers == 1 else f"{workers} workers")
        if envs != plan.values.get("envs", 1) and self.agent.needs_steps:  # it was raised
            parts.append(f"{envs} environments")
        parts.append(f"backend {self._backend.name}")
        if self.folder:
            parts.append(f"in {self.folder}")
        heading = f"{self.agent.describe()} on {plan.env_name}: {', '.join(parts)}"
        if plan.reason:
            heading += f"\n{plan.algo} was chosen for {plan.reason}; --algo names another"
        return heading

    # Inspecting

    @property
    def agent(self) -> Agent:
        """The agent, as it is now."""
        return self._runner.agent

    @property
    def env(self) -> make.AnyEnv:
        """The environment that evaluation uses."""
        return self._runner.factory.env

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._runner.step

    @property
    def steps(self) -> int:
        """How many it may take."""
        return self._runner.settings.steps

    def policy(self) -> Policy:
        """A copy of the deterministic policy as it is now."""
        policy = self.agent.policy()
        policy.statistics_wrappers = dict(self._assembly.statistics_wrappers)
        return policy

    def evaluate(self, episodes: int | None = None) -> dict[str, float | None]:
        """The deterministic policy's mean `return` and `success`, on `eval_episodes` unseen episodes."""
        episodes = whole_number("episodes", episodes or self._runner.settings.eval_episodes or 10)
        with self._on_backend():
            self._runner.pause(must=True, eval_every=0)
            mean_return, success = self._reporter.evaluate(episodes).averages()
        return {"return": mean_return, "success": success}

    # Changing

    def retune(self, **settings: float) -> None:
        """Change tunable settings of the agent, in every process. A checkpoint keeps the new values."""
        self._change(settings, [])

    def set_envs(self, **attributes: Any) -> None:
        """Set attributes of every copy of the environment, in workers and ranks too, and the evaluation's."""
        self._change({}, [EnvChange.of(False, name, [value], {}) for name, value in attributes.items()])

    def call_envs(self, method: str, *args: Any, **kwargs: Any) -> None:
        """Call a method of every copy of the environment, as `set_envs` sets an attribute."""
        self._change({}, [EnvChange.of(True, method, args, kwargs)])

    def _change(self, settings: dict[str, float], envs: list[Any]) -> None:
        if self._launched.rank:
            return
        self._apply(settings, envs)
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
        """Train up to that step, or to `steps`. Returns False if the callback stopped it sooner.

        Where it stops does not change what is learnt. Ctrl-C saves a checkpoint before it is raised.
        """
        stop = self.steps if step is None else whole_number("step", step, least=0)
        if stop > self.steps:
            raise ValueError(f"this run ends at steps={self.steps:,}, before {stop:,}: give it more steps")
        if self._is_finished:
            if self._launched.rank:
                return True
            raise RuntimeError("this Trainer is closed")
        notice = "" if self._ranks.rank else _STOPPING
        with self._on_backend(), self._guarding_the_folder(), self._display() as show:  # noqa: SIM117
            with deferred_signals(notice) as signals:
                return self._run(stop, signals, show)

    def _display(self) -> contextlib.AbstractContextManager[Callable[[Metrics], None] | None]:
        if self._shows_progress and not self._ranks.rank:
            return display(self.steps, self.metrics)
        return contextlib.nullcontext()

    def _run(self, stop: int, signals: list[int], show: Callable[[Metrics], None] | None) -> bool:
        """Every rank takes this path, so that they save and stop at the same steps."""
        runner = self._runner
        reporter = self._reporter
        self._send_changes()
        runner.resume_clock()
        signal = is_asked_to_stop = 0
        while (runner.step < stop or reporter.reported_at < runner.step) and not (signal or is_asked_to_stop):
            before = runner.step
            row = self._advance(stop)
            wants_to_stop = row is not None and not self._ranks.rank and self._log(row, show)
            is_checkpoint_due = passes(reporter.checkpoint_every, before, runner.step)
            signal, is_asked_to_stop, has_changes, saves = self._ranks.largest_of_each(
                signals[0] if signals else runner.signal,
                wants_to_stop,
                len(self._unsent),
                is_checkpoint_due and self._files.wants_checkpoint(),
            )
            if has_changes:
                self._send_changes()
            if saves or signal or is_asked_to_stop or runner.step == self.steps:
                self._save()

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
                self._is_between_steps = False
                runner.advance(min(stop, reporter.next_pause()), reporter.next_row())
                self._is_between_steps = True
            runner.step_in_progress = runner.step
            return reporter.report()
        except SystemExit as exit_:
            raise failures.error_for_exit(exit_) from exit_
        except (ValueError, FloatingPointError, WorkerError) as error:
            error.args = (f"at step {runner.step_in_progress:,}: {error}",)
            raise

    def _log(self, row: Metrics, show: Callable[[Metrics], None] | None) -> bool:
        """Returns whether the callback asks to stop."""
        self.metrics.append(row)
        self._files.append(row)
        if show:
            with contextlib.suppress(OSError):  # a closed pipe or terminal must not cost the run
                show(row)
        if row["eval_return"] is not None:
            self._save_policy()
        answer = self._callback(dict(row)) if self._callback else None
        return isinstance(answer, bool | np.bool_) and bool(answer)

    # Saving

    def state_dict(self) -> state.StateDict:
        """All that a checkpoint holds, the replay buffer included. Under mpiexec only rank 0 gets it."""
        with self._on_backend():
            return {name: np.array(array) for name, array in self._checkpoint().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a state of this run, or of another with the same agent, spaces and sizes."""
        self._check_not_past_the_end(state_dict, "the state")
        with self._on_backend():
            try:
                self._restore(dict(state_dict))
            except KeyError as error:
                raise ValueError(
                    f"this is not the state of a Trainer with this agent: it lacks {error}"
                ) from None
        self.metrics = [row for row in self.metrics if (row["step"] or 0) <= self.step]
        self._files.begin(self._assembly.saved, self.metrics)
        self._saved_at = None

    def _checkpoint(self) -> state.StateDict:
        arrays = self._runner.checkpoint()
        if not arrays:  # only rank 0 has them
            return {}
        first = vars(self._first_settings)
        retuned = {name: value for name, value in vars(self.agent.settings).items() if value != first[name]}
        return arrays | self._reporter.checkpoint() | {"loop.retuned": to_bytes(retuned)}

    def _restore(self, arrays: state.StateDict) -> None:
        counters = {name: array for name, array in arrays.items() if name.startswith("loop.")}
        common = self._ranks.scatter([counters] * self._ranks.size)
        self.agent.settings = self._first_settings
        self.agent.retune(**from_bytes(common["loop.retuned"]))
        self._runner.restore(arrays)
        self._reporter.restore(common)

    def _save_policy(self) -> None:
        # A loss is measured before its update, so the last update may have diverged unseen.
        for name, values in self.agent.state_dict().items():
            if not np.isfinite(values).all():
                raise FloatingPointError(f"at step {self.step:,}: {name} is not finite: learning diverged")
        if self.folder and not self._launched.rank:
            self._files.save_policy(self.policy())

    def _save(self) -> None:
        self._save_policy()
        if self.folder:
            self._files.save_checkpoint(self._checkpoint(), self.metrics)
        self._saved_at = self.step

    @contextlib.contextmanager
    def _guarding_the_folder(self) -> Iterator[None]:
        """After an error, keep what is sound. A run that never got going leaves its folder free."""
        try:
            yield
        except BaseException as error:
            if not self.folder or self._launched.rank:
                raise
            # Other ranks would not join in a checkpoint.
            if isinstance(error, Exception) and self._is_whole_after(error) and self._ranks.size == 1:
                with contextlib.suppress(Exception):
                    self._save()
            if self._saved_at is None and not self.metrics:
                run_folder.abandon(self.folder)
            elif isinstance(error, Exception) and not isinstance(error, FloatingPointError):
                with contextlib.suppress(Exception):
                    self._save_policy()  # the fault lay elsewhere, so the weights are worth keeping
            raise

    def _is_whole_after(self, error: Exception) -> bool:
        """An error from evaluation, a callback or the environment leaves the run's state whole."""
        if self._is_between_steps or isinstance(error, ConnectionError):
            return self.step > 0
        has_work = bool(self.metrics) or self._saved_at is not None
        return has_work and self._runner.is_collecting and failures.is_from_outside(error)

    # Closing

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
        if error is not None or self._is_finished:
            self._is_finished = True
            self._stack.__exit__(kind, error, trace)
            return
        with self._stack, self._on_backend():
            if self._ranks.largest(self._is_between_steps and self._saved_at != self.step):
                self._save()
            self._finish()
