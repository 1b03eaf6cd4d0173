"""OnPolicyAgent: the base of agents that learn from their latest rollout, and then discard it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from minitensor import state
from minitensor.backends import recording
from minitensor.capture import Captured
from minitensor.config.settings import defaults, setting
from minitensor.functions import concat, empty, zeros
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import MLP
from minitensor.rl.agent import Agent, AgentSettings
from minitensor.rl.batch import Batch, Losses
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor

Learn = Callable[[Batch], Losses]


@dataclass(frozen=True)
@defaults(hidden=(64, 64), min_std=0.01)
class OnPolicySettings(AgentSettings):
    rollout: int = setting(2048, "steps for each update, over all the copies of the environment", 1)


class OnPolicyAgent(Agent):
    """Subclass it, and write `build`, `make_actor`, `prepare` and `learn`.

    When `rollout` steps are stored, `prepare` runs once on all of them. Then `learn_rollout` calls `learn`
    on what that returned.
    """

    settings_type: ClassVar[type[OnPolicySettings]] = OnPolicySettings
    preset_tables: ClassVar[tuple[str, ...]] = ("on_policy",)
    first_update_settings = "rollout"
    stores_raw_actions = True  # a Gaussian's draw is clipped on its way out, but its density is the draw's

    def _make_storage(self) -> None:
        self.steps_between_updates = self.settings.rollout
        self.rollout_steps = self.schema.allocate(
            self.shard.part("rollout", self.settings.rollout), make=empty
        )
        self.rollout_filled = 0  # steps of the rollout
        self._prepared: dict[str, Tensor] = {}  # what `prepare` returned
        self._next_batch = zeros((), "int64")
        self._recorded_prepare = Captured(self._prepare_and_keep, self.own_backend)
        self._recorded_learn = Captured(self._learn_from_next_batch, self.own_backend)

    # What an algorithm defines

    def prepare(self, steps: Batch) -> Batch:
        """From a whole rollout to the fields that `learn` needs, such as advantages. It is recorded.

        Each environment's steps are together, in order. They have `observation` and `next_observation`,
        both normalised, `action`, `reward`, `terminated`, and `goes_on`: whether the next row is the same
        episode's next step. `longest` is a plain int that no episode's run of rows exceeds.
        """
        return steps

    def learn_rollout(self) -> None:
        """Which gradient steps a rollout gets. By default it is one, on all of it."""
        self.on_rollout(self.learn)

    # What it can use for that

    def on_rollout(self, learn: Learn) -> None:
        """Call a method like `learn` once, on the whole prepared rollout."""
        self._recorded_learn(learn, None)

    def in_minibatches(self, learn: Learn, epochs: int, batch_size: int) -> None:
        """Call a method like `learn` on shuffled minibatches, `epochs` times over the prepared rollout.

        Minibatches are all of one size, so a few steps may come twice in an epoch. None is left out.
        """
        steps = len(self.rollout_steps)
        batches = math.ceil(self.settings.rollout / batch_size)
        size = math.ceil(steps / batches)
        random = np.random.default_rng([int(self._stream.numpy()[0]) % 2**64, self.updates])
        order = np.array([np.resize(random.permutation(steps), batches * size) for _ in range(epochs)])
        self._next_batch[...] = 0
        self._recorded_learn.repeat(epochs * batches, learn, order.reshape(-1, size))  # type: ignore[arg-type]

    def mlp(self, inputs: int, outputs: int) -> MLP:
        """Its weights have variance 1 / inputs, so that the signal fades less from layer to layer."""
        network = super().mlp(inputs, outputs)
        for layer in network:
            if isinstance(layer, Linear):
                layer.weight[...] *= 3**0.5
                layer.bias[...] = 0
        return network

    # Storing and updating

    def store_steps(self, steps: Steps) -> None:
        filled = self.rollout_filled + len(steps)
        if filled > len(self.rollout_steps):
            raise RuntimeError(
                f"the rollout of {len(self.rollout_steps):,} steps is full: call update() after each step. "
                "It learns only when a rollout is complete"
            )
        self.rollout_steps.assign(slice(self.rollout_filled, filled), steps)
        self.rollout_filled = filled

    def catch_up(self, step: int, updates: int) -> dict[str, float]:
        return self.update()

    def update(self) -> dict[str, float]:
        """If a rollout is complete, learn from it and return the losses. Until then it does nothing."""
        if self.rollout_filled < len(self.rollout_steps):
            return {}
        self._decay_learning_rates(self.steps)

        copies = self.rollout_steps["copy"].numpy().astype(np.int64)
        # Small integers sort fastest.
        by_copy = np.argsort(copies.astype(np.min_scalar_type(copies.max())), kind="stable")
        # Rounded up to a power of two, since each value needs a recording of its own.
        longest = int(np.bincount(copies).max())
        longest = min(1 << (longest - 1).bit_length(), len(copies))
        if not self._prepared:
            self._allocate_prepared(longest)
        self._recorded_prepare(by_copy, longest)  # type: ignore[arg-type]
        self.learn_rollout()

        self.rollout_filled = 0
        self.updates += 1
        return self._named_losses(self._metrics.tolist())

    def _prepare(self, by_copy: Tensor, longest: int) -> dict[str, Tensor]:
        steps = self.rollout_steps.select(by_copy)
        # The normaliser moves first, so that the update starts from the policy that it is to improve.
        if self.settings.normalize_inputs:
            self.input_normalizer.update(steps["observation"], self.shard.moments)
        names = ("action", "reward", "terminated", *self.extras, *self.info_keys)
        fields = {name: steps[name].reshape(len(steps), -1) for name in names}
        fields["observation"] = self.input_normalizer(steps["observation"])
        fields["next_observation"] = self.input_normalizer(steps["next_observation"])

        is_same_copy = steps["copy"][1:] == steps["copy"][:-1]
        is_cut = steps["begins"][1:] + steps["terminated"][:-1] + steps["truncated"][:-1]
        fields["goes_on"] = concat([is_same_copy & (is_cut == 0), zeros(1, "bool")])[:, None]

        with self.own_context():
            prepared = self._hook("prepare", "steps")(Batch(**fields, longest=longest))
        if not isinstance(prepared, Batch):
            raise TypeError(f"{type(self).__name__}.prepare() must return a Batch, got {prepared!r}")
        tensors = {name: value for name, value in vars(prepared).items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            if tensor.shape[:1] != (len(steps),):
                raise ValueError(f"prepare() gave {name} of shape {tensor.shape}, for {len(steps)} steps")
        return tensors

    def _allocate_prepared(self, longest: int) -> None:
        """A recording that is never run shows which fields `prepare` returns."""
        with recording.record(self.own_backend):
            fields = self._prepare(zeros(len(self.rollout_steps), "int64"), longest)
        with self.own_context():
            self._prepared = {name: empty(field.shape, field.dtype) for name, field in fields.items()}

    def _prepare_and_keep(self, by_copy: Tensor, longest: int) -> None:
        for name, field in self._prepare(by_copy, longest).items():
            self._prepared[name][...] = field

    def _learn_from_next_batch(self, learn: Learn, order: Tensor | None) -> None:
        if learn == self.learn:
            learn = self._hook("learn", "batch")
        fields = self._prepared
        if order is not None:
            rows = order[self._next_batch]
            fields = {name: field[rows] for name, field in fields.items()}
            self._next_batch += 1
        with self.own_context():
            self._record_losses(learn(Batch(**fields)))

    # Saving

    def checkpoint_arrays(self) -> state.StateDict:
        unfinished = self.rollout_steps.select(slice(self.rollout_filled))
        return super().checkpoint_arrays() | state.prefixed("rollout", state.snapshot(unfinished.tables))

    def restore_arrays(self, arrays: state.StateDict) -> None:
        super().restore_arrays(arrays)
        self.rollout_filled = 0
        self.store_steps(self.schema.read(state.under("rollout", arrays)))
