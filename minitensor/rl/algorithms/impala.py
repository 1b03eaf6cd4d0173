"""IMPALA (Espeholt et al., 2018): an actor-critic that corrects for steps which an older policy took."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from minitensor import state
from minitensor.capture import Captured
from minitensor.config.settings import defaults, setting
from minitensor.functions import exp, ones_like, where, zeros
from minitensor.rl.algorithms.a2c import A2C
from minitensor.rl.algorithms.a3c import A3CSettings
from minitensor.rl.batch import Batch
from minitensor.rl.losses import v_trace
from minitensor.tensor import Tensor


@dataclass(frozen=True)
@defaults(rollout=128, gae_lambda=1.0)
class IMPALASettings(A3CSettings):
    rho_clip: float = setting(
        1.0, "V-trace's ρ̄: the most that a step's error is weighted", "(0, inf)", tunable=True
    )
    trace_clip: float = setting(
        1.0, "V-trace's c̄: the most that it is weighted on its way back", "(0, inf)", tunable=True
    )
    slices: int = setting(1, "if more than 1, each update learns from one such slice of the copies", 1)


class IMPALA(A2C):
    """A2C with V-trace in place of GAE. With `slices`, it batches as CuLE does (Dalton et al., 2020).

    Then all the copies step, and after each rollout one slice of them gives what it did in the last `slices`
    rollouts. So traces are that many times longer than the time between updates would allow.
    """

    settings_type = IMPALASettings
    preset_tables = ("on_policy", "impala")
    runner = "queue"
    extras: ClassVar[Mapping[str, int]] = {"log_prob": 1}  # log μ(a | s), of the policy that acted

    def estimate_advantages(self, steps: Batch, errors: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.settings
        ratio = ones_like(errors)
        if self.is_lagged or settings.slices > 1:
            is_known = steps.log_prob == steps.log_prob  # it is NaN for an action that the actor did not draw
            ratio = where(is_known, exp(log_prob - steps.log_prob), 1)
        return v_trace(
            errors,
            steps.goes_on,
            ratio,
            settings.gamma,
            settings.gae_lambda,
            settings.rho_clip,
            settings.trace_clip,
            steps.longest,
        )

    # Slices

    def _make_storage(self) -> None:
        super()._make_storage()
        kept = self.settings.slices if self.settings.slices > 1 else 0
        self._history = self.schema.allocate(kept, len(self.rollout_steps), make=zeros)  # a ring of rollouts
        self._rollouts = 0  # that have gone into the history
        self._recorded_swap = Captured(self._swap, self.own_backend)

    def update(self) -> dict[str, float]:
        if self.settings.slices > 1 and self.rollout_filled == len(self.rollout_steps):
            self._take_next_slice()
        return super().update()

    def _take_next_slice(self) -> None:
        slices = self.settings.slices
        steps = len(self.rollout_steps)
        copies = self.rollout_steps["copy"].numpy()
        count = int(copies.max()) + 1
        if count % slices or (copies != np.arange(steps) % count).any():
            raise ValueError(
                f"slices={slices} needs a multiple of {slices} copies that all step at "
                f"every turn, and there are {count}: set envs"
            )
        if np.isnan(self.rollout_steps["log_prob"].numpy()).any():
            self._fill_in_log_probs()
        newest = self._rollouts % slices
        oldest_first = np.roll(np.arange(slices * steps), -(newest + 1) * steps)
        self._recorded_swap(np.array([newest]), oldest_first[newest::slices])  # type: ignore[arg-type]
        self._rollouts += 1
        if self._rollouts < slices:  # the history is not full yet
            self.rollout_filled = 0

    def _fill_in_log_probs(self) -> None:
        """For actions that came with none. The weights have not changed since they were taken."""
        with self.own_context():
            steps = self.rollout_steps
            layout = self.schema.observations
            inputs, _ = self._actor.network_input(steps["observation"], steps.get("pixels"))
            mask = steps["observation"][:, layout.mask] if layout.additions.mask else None
            policy = self.distribution(self.actor.predict(inputs), Batch(mask=mask))
            steps["log_prob"] = policy.log_prob(steps["action"])

    def _swap(self, newest: Tensor, chosen: Tensor) -> None:
        """Put the rollout in the history, and make the `chosen` steps of the history the rollout."""
        self._history.assign(newest, self.rollout_steps.reshape(1, -1))
        self.rollout_steps.assign(..., self._history.reshape(-1).select(chosen))

    def checkpoint_arrays(self) -> state.StateDict:
        history = state.prefixed("history", state.snapshot(self._history.tables))
        return super().checkpoint_arrays() | history | {"rollouts": np.array(self._rollouts)}

    def restore_arrays(self, arrays: state.StateDict) -> None:
        super().restore_arrays(arrays)
        if self.settings.slices > 1:
            state.restore(self._history.tables, state.under("history", arrays))
        self._rollouts = int(arrays["rollouts"])
