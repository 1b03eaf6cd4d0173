"""OnPolicyAgent: the base of agents that learn from their latest rollout, and then discard it."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from minitensor import state
from minitensor.backends import recording
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.config.settings import defaults, setting
from minitensor.functions import concat, empty, zeros
from minitensor.nn.linear import Linear
from minitensor.nn.sequential import MLP
from minitensor.rl.agent import Agent
from minitensor.rl.agent_settings import AgentSettings, CriticSettings
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.encoder import side_by_side
from minitensor.rl.encoder_training import training_encoders
from minitensor.rl.recurrent import RecurrentSettings
from minitensor.rl.rollout_features import RolloutFeatures
from minitensor.rl.rollout_sequences import RolloutSequences
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor

Learn = Callable[[Batch], Losses]


@dataclass(frozen=True)
@defaults(hidden=(64, 64), min_std=0.01)
class OnPolicySettings(CriticSettings, RecurrentSettings, AgentSettings):
    rollout: int = setting(2048, "steps for each update, over all the copies of the environment", 1)


def _goes_on(steps: Steps) -> Tensor:
    """Whether each row is followed by the same episode's next step: (steps, 1)."""
    is_same_copy = steps["copy"][1:] == steps["copy"][:-1]
    is_cut = steps["begins"][1:] + steps["terminated"][:-1] + steps["truncated"][:-1]
    return concat([is_same_copy & (is_cut == 0), zeros(1, "bool")])[:, None]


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
        self._recorded_single_pass = Captured(self._prepare_and_learn, self.own_backend)
        self._recorded_goes_on = Captured(self._goes_on, self.own_backend)
        self._features: RolloutFeatures | None = None
        if self.image_encoder:
            self._features = RolloutFeatures(self.image_encoder, self.rollout_steps, self.own_backend)
        self._sequences: RolloutSequences | None = None
        if self.recurrent_encoder:
            self._sequences = RolloutSequences(
                self.recurrent_encoder, self.rollout_steps, self.settings.sequence_length
            )
        self._encodes_batches = (
            False  # whether each batch's features are computed anew, to train the encoders
        )

    # What an algorithm defines

    def prepare(self, steps: Batch) -> Batch:
        """From a whole rollout to the fields that `learn` needs, such as advantages. It is recorded.

        Each environment's steps are together, in order. They have `observation` and `next_observation`,
        both normalised, `action`, `reward`, `terminated`, and `goes_on`: whether the next row is the same
        episode's next step. `longest` is a plain int that no episode's run of rows exceeds. Any `mask` is
        passed on to `learn`.
        """
        return steps

    def learn_rollout(self) -> None:
        """Which gradient steps a rollout gets. By default it is one, on all of it."""
        self.on_rollout(self.learn)

    # What it can use for that

    def on_rollout(self, learn: Learn) -> None:
        """Call a method like `learn` once, on the whole prepared rollout."""
        if self._sequences:
            self._learn_in_order(learn, np.arange(self._sequences.count)[None])
        else:
            self._recorded_learn(learn, None)

    def in_minibatches(
        self, learn: Learn, epochs: int, batch_size: int, until: Callable[[], bool] | None = None
    ) -> None:
        """Call a method like `learn` on shuffled minibatches, `epochs` times over the prepared rollout.

        Minibatches are all of one size, so a few steps may come twice in an epoch. None is left out. With
        `recurrent`, they are made of whole sequences. It stops as soon as `until` returns True.
        """
        units = len(self.rollout_steps)
        if self._sequences:
            units = self._sequences.count
            batch_size = max(batch_size, self.settings.sequence_length)
        batches = math.ceil(self.settings.rollout / batch_size)
        size = math.ceil(units / batches)
        random = np.random.default_rng([int(self._stream.numpy()[0]) % 2**64, self.updates])
        order = np.array([np.resize(random.permutation(units), batches * size) for _ in range(epochs)])
        if until is None:
            self._learn_in_order(learn, order.reshape(-1, size))
            return
        for minibatch in order.reshape(-1, 1, size):
            self._learn_in_order(learn, minibatch)
            if until():
                break

    def _learn_in_order(self, learn: Learn, order: Array) -> None:
        """Each row of `order` is a minibatch: the numbers of its steps, or of its sequences."""
        rows = self._sequences.rows_of(order) if self._sequences else order
        self._next_batch[...] = 0
        self._recorded_learn.repeat(len(rows), learn, rows)  # type: ignore[arg-type]

    def mlp(self, inputs: int, outputs: int, hidden: Sequence[int] | None = None) -> MLP:
        """Its weights have variance 1 / inputs, so that the signal fades less from layer to layer."""
        network = super().mlp(inputs, outputs, hidden)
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
        self._follow_schedules(self.steps)

        copies = self.rollout_steps["copy"].numpy().astype(np.int64)
        # Small integers sort fastest.
        by_copy = np.argsort(copies.astype(np.min_scalar_type(copies.max())), kind="stable")
        # Rounded up to a power of two, since each value needs a recording of its own.
        longest = int(np.bincount(copies).max())
        longest = min(1 << (longest - 1).bit_length(), len(copies))
        self._learn_from_rollout(by_copy, longest)

        self.rollout_filled = 0
        self.updates += 1
        return self._named_losses(self._metrics.tolist())

    def _learn_from_rollout(self, by_copy: Any, longest: int) -> None:
        if self._features:
            goes_on = self._recorded_goes_on(by_copy).numpy()[:, 0]
            self._features.encode("next_pixels", by_copy[~goes_on])
            if type(self).learn_rollout is OnPolicyAgent.learn_rollout and not self._sequences:
                self._recorded_single_pass(by_copy, longest)
                return
            self._features.encode("pixels", by_copy)
        if not self._prepared:
            self._allocate_prepared(longest)
        self._recorded_prepare(by_copy, longest)
        self.learn_rollout()

    def _goes_on(self, by_copy: Tensor) -> Tensor:
        return _goes_on(self.rollout_steps.without_pixels().select(by_copy))

    def _rollout_batch(self, by_copy: Tensor, longest: int) -> Batch:
        """The argument of `prepare`, without the encoders' features."""
        steps = self.rollout_steps.without_pixels().select(by_copy)
        # The normaliser moves first, so that the update starts from the policy that it is to improve.
        if self._moves_normalizer:
            self.input_normalizer.update(steps["observation"], self.shard.moments)
        names = ("action", "reward", "terminated", *self.extras, *self.info_keys)
        fields = {name: steps[name].reshape(len(steps), -1) for name in names}
        if self.schema.observations.additions.mask:
            fields["mask"] = steps["observation"][:, self.schema.observations.mask]
        fields["observation"] = self.input_normalizer(steps["observation"])
        fields["next_observation"] = self.input_normalizer(steps["next_observation"])
        return Batch(**fields, goes_on=_goes_on(steps), longest=longest)

    def _with_features(self, steps: Batch, by_copy: Tensor, observation: Tensor | None = None) -> Batch:
        """`observation` has its images' features already, if it is given."""
        if self._features:
            if observation is None:
                observation = side_by_side(self._features.at(by_copy), steps.observation)
            features = observation[:, : observation.shape[1] - self.input_normalizer.width]
            next_features = self._features.after(by_copy, features, steps.goes_on)
            next_observation = side_by_side(next_features, steps.next_observation)
            steps = steps.replace(observation=observation, next_observation=next_observation)
        return self._sequences.with_features(steps, by_copy) if self._sequences else steps

    def _prepare(self, steps: Batch) -> dict[str, Tensor]:
        count = len(self.rollout_steps)
        with self.own_context():
            prepared = self._hook("prepare", "steps")(steps)
        if not isinstance(prepared, Batch):
            raise TypeError(f"{type(self).__name__}.prepare() must return a Batch, got {prepared!r}")
        tensors = {name: value for name, value in vars(prepared).items() if isinstance(value, Tensor)}
        if steps.mask is not None:
            tensors.setdefault("mask", steps.mask)
        for name, tensor in tensors.items():
            if tensor.shape[:1] != (count,):
                raise ValueError(f"prepare() gave {name} of shape {tensor.shape}, for {count} steps")
        return tensors

    def _allocate_prepared(self, longest: int) -> None:
        """A recording that is never run shows which fields `prepare` returns."""
        with recording.record(self.own_backend):
            by_copy = zeros(len(self.rollout_steps), "int64")
            steps = self._with_features(self._rollout_batch(by_copy, longest), by_copy)
            fields = self._prepare(steps)
        has_encoder = bool(self._features or self._sequences)
        self._encodes_batches = has_encoder and fields.get("observation") is steps.observation
        if has_encoder and not self._encodes_batches:
            encoder = "recurrent layer" if self._sequences else "image encoder"
            warnings.warn(
                f"the {encoder} learns nothing, since {type(self).__name__}.prepare() does not return "
                "steps.observation as its observation",
                stacklevel=2,
            )
        with self.own_context():
            self._prepared = {name: empty(field.shape, field.dtype) for name, field in fields.items()}
            self._by_copy = zeros(len(self.rollout_steps), "int64")  # the prepared rows, in the rollout

    def _prepare_and_keep(self, by_copy: Tensor, longest: int) -> None:
        steps = self._with_features(self._rollout_batch(by_copy, longest), by_copy)
        for name, field in self._prepare(steps).items():
            self._prepared[name][...] = field
        if self._encodes_batches:
            self._by_copy[...] = by_copy

    def _learn_from_next_batch(self, learn: Learn, order: Tensor | None) -> None:
        is_main_step = learn == self.learn
        if is_main_step:
            learn = self._hook("learn", "batch")
        fields = dict(self._prepared)
        rows: Any = slice(None)
        if order is not None:
            rows = order[self._next_batch]
            fields = {name: field[rows] for name, field in fields.items()}
            self._next_batch += 1
        with self.own_context(), contextlib.ExitStack() as stack:
            if self._encodes_batches:
                vectors = fields["observation"][:, self.input_size - self.input_normalizer.width :]
                pixels = self.rollout_steps["pixels"][self._by_copy[rows]] if self._features else None
                sequences = self._sequences.at(rows) if self._sequences else None
                encoding = training_encoders(self, vectors, pixels, sequences, warns=is_main_step)
                fields["observation"] = stack.enter_context(encoding)
            self._record_losses(learn(Batch(**fields)))

    def _prepare_and_learn(self, by_copy: Tensor, longest: int) -> None:
        """With one gradient step a rollout, one pass of the encoder serves both `prepare` and `learn`."""
        steps = self._rollout_batch(by_copy, longest)
        pixels = self.rollout_steps["pixels"][by_copy]
        with self.own_context(), training_encoders(self, steps.observation, pixels) as observation:
            fields = self._prepare(self._with_features(steps, by_copy, observation))
            self._record_losses(self._hook("learn", "batch")(Batch(**fields)))

    # Saving

    def checkpoint_arrays(self) -> state.StateDict:
        return super().checkpoint_arrays() | state.prefixed("rollout", self.unfinished_rollout())

    def restore_arrays(self, arrays: state.StateDict) -> None:
        super().restore_arrays(arrays)
        self.restore_rollout(state.under("rollout", arrays))

    def unfinished_rollout(self) -> state.StateDict:
        return state.snapshot(self.rollout_steps.select(slice(self.rollout_filled)).tables)

    def restore_rollout(self, tables: state.StateDict) -> None:
        self.rollout_filled = 0
        self.store_steps(self.schema.read(tables))
