"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for steps which an older policy took."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.config.settings import defaults, setting
from minitensor.functions import empty, exp, full, where, zeros
from minitensor.rl.agents.a2c import A2C
from minitensor.rl.agents.a3c import A3CSettings
from minitensor.rl.agents.advantages import v_trace
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(rollout=128, gae_lambda=1.0)
class IMPALASettings(A3CSettings):
    rho_clip: float = setting(1.0, "V-trace's ρ̄: the most that a step's error is weighted", "(0, inf)")
    trace_clip: float = setting(1.0, "V-trace's c̄: the most that it is weighted on its way back", "(0, inf)")
    slices: int = setting(1, "if more than 1, each update learns from one such slice of the copies", 1)


class IMPALA(A2C):
    """With `slices`, it batches as CuLE does (Dalton et al., 2020).

    All the copies step, and after each rollout one slice of them gives what it did in the last `slices`
    rollouts. So traces are that many times longer than the time between updates would allow.
    """

    settings_type = IMPALASettings
    settings: IMPALASettings
    loop_metric_names = ("lag", "dropped")

    def __init__(self, *spaces: Any, **options: Any) -> None:
        super().__init__(*spaces, **options)
        steps, slices = len(self._rows), self.settings.slices
        with self._own_context():
            self._behaviour = full((steps, 1), math.nan)  # log μ(a | s), or NaN if μ is the present policy
            self._history = zeros((slices, steps, self._columns.width + 1)) if slices > 1 else empty(0)
        self._rollouts = 0  # that have gone into the history
        self._recorded_rotate = Captured(self._rotate, self._backend)

    def _log_prob(self, rows: Tensor) -> Tensor:
        """Of steps' actions, under the policy that acts now."""
        inputs, network = self._acting
        output = network.predict(inputs(rows[:, self._columns.state]))
        log_prob: Tensor = self._distribution(output).log_prob(rows[:, self._columns.action])
        return log_prob

    def _expect(self, log_probs: Array) -> None:
        """Say how likely the policy that took the next steps found their actions, (steps, 1)."""
        self._behaviour[self._filled : self._filled + len(log_probs)] = log_probs

    def _estimate(
        self, errors: Tensor, goes_on: Tensor, longest: int, log_prob: Tensor, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        given, behaviour = self.settings, self._behaviour[rows]
        ratio = where(behaviour == behaviour, exp(log_prob - behaviour), 1)
        self._behaviour[...] = math.nan
        clips = given.rho_clip, given.trace_clip
        return v_trace(errors, goes_on, ratio, given.gamma, given.gae_lambda, *clips, longest)

    def update(self) -> dict[str, float]:
        steps, slices = len(self._rows), self.settings.slices
        if slices > 1 and self._filled == steps:
            copies = self._rows[:, self._columns.copy].numpy()
            count = int(copies.max()) + 1
            if count % slices or (copies != np.arange(steps) % count).any():
                raise ValueError(
                    f"slices={slices} needs a multiple of {slices} copies that all step at "
                    f"every turn, and there are {count}: set envs"
                )
            turn, self._rollouts = self._rollouts, self._rollouts + 1
            in_time = np.roll(np.arange(slices * steps), -(turn + 1) * steps)
            self._recorded_rotate(np.array([turn % slices]), in_time[turn % slices :: slices])  # type: ignore[arg-type]
            if self._rollouts < slices:
                self._filled = 0
        return super().update()

    def _rotate(self, newest: Tensor, chosen: Tensor) -> None:
        """Put the rollout in the history, in place of the oldest, and make the `chosen` rows the rollout."""
        entry = empty(self._history.shape[1:])
        entry[:, :-1], entry[:, -1:] = self._rows, self._log_prob(self._rows)
        self._history[newest] = entry[None]
        taken = self._history.reshape(-1, entry.shape[1])[chosen]
        self._rows[...], self._behaviour[...] = taken[:, :-1], taken[:, -1:]

    def _checkpoint(self) -> state.StateDict:
        return super()._checkpoint() | {
            "history": self._history.numpy(),
            "rollouts": np.array(self._rollouts),
        }

    def _restore(self, arrays: state.StateDict) -> None:
        super()._restore(arrays)
        state.restore({"history": self._history}, {"history": arrays["history"]})
        self._rollouts = int(arrays["rollouts"])
