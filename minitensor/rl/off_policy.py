"""OffPolicyAgent: the base of agents that learn from a replay buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from minitensor import state
from minitensor.capture import Captured
from minitensor.checks import whole_number
from minitensor.config.settings import Settings, setting
from minitensor.functions import maximum, minimum, stack, zeros
from minitensor.nn.layer import Layer
from minitensor.parameter import Parameter
from minitensor.rl.agent import Agent, Task
from minitensor.rl.agent_settings import AgentSettings, CriticSettings
from minitensor.rl.batch import Batch
from minitensor.rl.cpu_actor import CpuActor
from minitensor.rl.encoder import Encoder, ImageEncoder, side_by_side
from minitensor.rl.encoder_training import training_encoders
from minitensor.rl.networks import Network
from minitensor.rl.recurrent import RecurrentEncoder, RecurrentSettings, Sequences
from minitensor.rl.replay.ring import Replay
from minitensor.rl.replay.sample import Sample
from minitensor.rl.replay.settings import ReplaySettings, make_replay
from minitensor.rl.shard import current_shard
from minitensor.spaces.schema import Schema, Steps
from minitensor.tensor import Tensor, apply

_BUFFER_ARGUMENTS = {"buffer_size": "capacity", "n_step": "n_step", "prioritized": "prioritized"}
_PIXEL_FIELDS = ("pixels", "next_pixels")
_MOST_DRAWN_PIXEL_BYTES = 2**23


@dataclass(frozen=True)
class OffPolicySettings(RecurrentSettings, AgentSettings):
    burn_in: int = setting(8, "steps before each sequence that only bring the stored state up to date", 0)
    batch_size: int = setting(128, "transitions in one update", 1)
    batches_per_draw: int = setting(50, "batches that are sampled, and relabelled, at a time", 1)
    polyak: float = setting(0.95, "share of a target network kept when it moves", "[0, 1]", tunable=True)
    target_every: int = setting(10, "updates between moves of the target networks", 1)
    random_steps: int = setting(1000, "steps of uniformly random actions at the start", 0)
    random_actions: float = setting(
        0.1, "chance of a uniformly random action while exploring", "[0, 1]", tunable=True
    )
    exploration_steps: int = setting(
        0, "if not 0, that chance falls to its value from 1 over this many steps", 0
    )
    act_on_cpu: bool = setting(
        False, "choose actions on the CPU while a GPU learns, one round of updates behind"
    )


@dataclass(frozen=True)
class ActorCriticSettings(CriticSettings, OffPolicySettings):
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", "[0, inf)", tunable=True)
    critic_lr: float = setting(1e-3, "Adam's learning rate for the critic", "[0, inf)", tunable=True)
    actor_every: int = setting(1, "updates of the critic for each one of the actor", 1)
    noise_steps: int = setting(0, "if not 0, exploration noise is correlated over up to this many steps", 0)
    noise_share: float = setting(
        1.0, "share of the episodes whose noise is correlated", "[0, 1]", tunable=True
    )


@dataclass(frozen=True)
class PaceSettings(Settings):
    update_every: int = setting(50, "steps between rounds of updates", 1)
    updates_per_step: float = setting(
        1.0, "updates for each step, once the random steps are over", "[0, inf)"
    )
    policy_lag: bool = setting(False, "collect the next round of steps while learning from this one")


class OffPolicyAgent(Agent):
    """Subclass it, and write `build`, `make_actor` and `learn`.

    `learn` gets transitions: `observation` and `next_observation`, both normalised, `action`, `reward`,
    `discount` and `weight`. A target is reward + discount · value(next_observation), so `discount` is γⁿ
    after n steps, or 0 after a terminal one. `weight` undoes the bias of priorities. `actor_is_due` is a
    plain bool that follows the setting `actor_every`, if there is one.

    Without a `replay`, the agent makes a plain `Replay`, which does no relabelling.
    """

    settings_type: ClassVar[type[OffPolicySettings]] = OffPolicySettings
    run_settings = (PaceSettings, ReplaySettings)
    preset_tables: ClassVar[tuple[str, ...]] = ("off_policy",)
    has_replay = True
    first_update_settings = "random_steps, update_every"
    counter_names = (*Agent.counter_names, "updated_at")

    replay: Replay
    """The agent's replay buffer."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        replay: Replay | None = None,
        *,
        actor: Network | None = None,
        critic: Network | None = None,
        encoder: Encoder | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        for name in settings.keys() & _BUFFER_ARGUMENTS:
            raise ValueError(
                f"{name} belongs to the buffer: pass replay=Replay(...), with {_BUFFER_ARGUMENTS[name]}="
            )
        self._spaces = (observation_space, action_space)
        self._targets: list[tuple[Layer, Layer, str]] = []  # a target, its network, and its polyak setting
        self._target_state: list[tuple[Tensor, Tensor]] = []  # a target's untrained tensor, and its network's
        self._encode_online: Callable[[Tensor], Tensor] | None = None  # while `learn` runs on features
        networks: dict[str, Any] = {"actor": actor, "critic": critic, "encoder": encoder}
        super().__init__(observation_space, action_space, seed=seed, **networks, **settings)
        if replay is None:
            options = {**self._own_fields(), **self.replay_defaults, "images": self.settings.images}
            replay = Replay(observation_space, action_space, seed=seed, **options)
        self._use(replay)
        self._cpu_actor = CpuActor(self._actor, self._metrics) if self.settings.act_on_cpu else None
        if self._cpu_actor:
            self.behavior = self._cpu_actor.actor
        self.steps_before_updates = self.settings.random_steps
        self.pace = PaceSettings()
        self.updated_at = 0  # the step

    @classmethod
    def _own_fields(cls) -> dict[str, Any]:
        return {"extras": cls.extras, "info_keys": cls.info_keys}

    @classmethod
    def for_run(cls, task: Task, values: Mapping[str, Any], *args: Any, **networks: Any) -> Agent:
        settings = ReplaySettings.among(values)
        capacity = min(current_shard().part("buffer_size", settings.buffer_size), task.steps)
        options = {"capacity": capacity, "seed": task.seed, "envs": task.envs, **cls._own_fields()}
        options["images"] = values.get("images", cls.settings_type.images)
        options["symmetries"] = task.symmetries
        replay = make_replay(task.spaces, task.goal_functions, settings, **options)
        agent = super().for_run(task, values, replay, **networks)
        assert isinstance(agent, OffPolicyAgent)
        pace = PaceSettings.among(values)
        agent.steps_between_updates = pace.update_every
        agent.pace = pace
        agent.collects_ahead = pace.policy_lag
        return agent

    def _use(self, replay: Replay) -> None:
        if not isinstance(replay, Replay):
            raise TypeError(f"replay must be a Replay or a HindsightReplay, got {type(replay).__name__}")

        if replay.prioritized and self.recurrent_encoder:
            raise ValueError(
                "recurrent learns from sequences, which have no priorities: set prioritized=false"
            )
        replay.lay_out(self.settings.images, self.schema.observations.additions)

        def traits(schema: Schema, backend: str) -> list[str]:
            images = f"the images {[leaf.planes for leaf in schema.observations.images.leaves]}"
            own_fields = f"extras={schema.extras} and info_keys={schema.info_keys}"
            spaces = [schema.observations.summary(), schema.actions.summary()]
            return [*spaces, images, str(schema.observations.additions), own_fields, backend]

        for ours, theirs in zip(
            traits(self.schema, f"the backend {self.own_backend.name!r}"),
            traits(replay.schema, f"the backend {replay.backend.name!r}"),
            strict=True,
        ):
            if ours != theirs:
                raise ValueError(f"the agent has {ours}, but its replay buffer has {theirs}")
        self.replay = replay
        self.schema = replay.schema
        self.step_writer = replay.writer
        self.needs_infos = replay.relabels

    def _make_storage(self) -> None:
        """The buffer samples and labels many batches at a time, and a recording then uses them one by one."""
        layout = self.schema.observations
        images = layout.images
        rows = self.shard.part("batch_size", self.settings.batch_size)
        self._drawn_length = 1  # of each sequence, with its burn-in
        if self.recurrent_encoder:
            self._drawn_length = self.settings.burn_in + self.settings.sequence_length
            rows = math.ceil(rows / self.settings.sequence_length) * self._drawn_length
        batches = self.settings.batches_per_draw
        if images:
            batch_bytes = (
                2 * max(self.settings.batch_size, rows) * images.size * np.dtype(images.dtype).itemsize
            )
            batches = min(batches, max(_MOST_DRAWN_PIXEL_BYTES // batch_bytes, 1))
        shape = (batches, rows)
        widths = dict.fromkeys(("observation", "next_observation"), self.input_normalizer.width)
        widths |= {"action": self.action_size, "reward": 1, "discount": 1, "weight": 1}
        widths |= dict(self.extras) | dict.fromkeys(self.info_keys, 1)
        for prefix in ("", "next_"):
            if layout.additions.mask:
                widths[f"{prefix}mask"] = layout.additions.mask
            if layout.additions.state:
                widths |= {f"{prefix}state": layout.additions.state, f"{prefix}follows": 1}
        self._drawn = {name: zeros((*shape, width)) for name, width in widths.items()}
        if images:
            self._drawn |= {name: zeros((*shape, images.size), images.dtype) for name in _PIXEL_FIELDS}
        self._drawn_slots = zeros(shape, "int64")
        self._batch_slots: Tensor | None = None  # of the drawn batch that `learn` is working on
        self._next_batch = zeros((), "int64")
        self._batches_left = 0
        self._counted = 0  # how many of the buffer's transitions the normaliser has seen
        self.reward_range = zeros(2)  # the lowest and the highest reward sampled so far, or 0

        self._demonstrations: Replay | None = None
        self.own_rows = shape[1]  # of each batch; the rest come from the demonstrations
        self._recorded_stage = Captured(self._stage, self.own_backend)
        self._recorded_learn = Captured(self._learn_from_next_batch, self.own_backend)
        self._recorded_move_targets = Captured(self.move_targets, self.own_backend)

    def _build_encoders(self, given: Encoder | None) -> None:
        super()._build_encoders(given)
        self.target_image_encoder: Any = self.image_encoder and self.make_target(self.image_encoder)
        self.target_recurrent_encoder: Any = self.recurrent_encoder and self.make_target(
            self.recurrent_encoder
        )

    def encoder_weight(self, network: Layer, inputs: Tensor) -> float:
        """With Box actions only a critic trains them, as in SAC-AE (Yarats et al., 2019).

        A critic is known by its input, which has the action beside the observation.
        """
        is_critic = inputs.shape[-1] > self.input_size
        return 1.0 if is_critic or self.schema.actions.space != "Box" else 0.0

    def method_name(self) -> str:
        return super().method_name() + ("+HER" if self.replay.relabels else "")

    # What an algorithm can use

    def make_target(self, network: Layer, polyak: str = "polyak") -> Layer:
        """A copy that follows the network every `target_every` updates. `polyak` names a setting."""
        target = network.copy()
        self._targets.append((target, network, polyak))
        for own, followed in zip(
            target.named_tensors().values(), network.named_tensors().values(), strict=True
        ):
            if not isinstance(own, Parameter):
                self._target_state.append((own, followed))
        return target

    def move_targets(self) -> None:
        """target = polyak · target + (1 − polyak) · network

        Other state, such as a BatchNorm's running statistics, is copied: it is an average already.
        """
        for target, network, polyak in self._targets:
            share = 1 - getattr(self.settings, polyak)
            for old, new in zip(target.parameters(), network.parameters(), strict=True):
                apply("lerp", old, new, share, out=old)
        for own, followed in self._target_state:
            own[...] = followed

    def reset_targets(self) -> None:
        """Make each target equal to its network."""
        for target, network, _ in self._targets:
            target.load_state_dict(network.state_dict())

    def online(self, next_observation: Tensor) -> Tensor:
        """`batch.next_observation`, for a network that is not a target.

        In the batch, its features come from the encoders' targets. Here they come from the encoders.
        """
        return self._encode_online(next_observation) if self._encode_online else next_observation

    def prioritize(self, errors: Tensor) -> None:
        """In `learn`, give each row of the batch its error.

        It does nothing without priorities, or for a batch that `update` did not draw from the buffer.
        """
        if self._batch_slots is not None:
            self.replay.prioritize(self._batch_slots[: self.own_rows], errors[: self.own_rows])

    def _mix_in(self, demonstrations: Steps, fraction: float) -> None:
        """Draw that share of each batch from demonstrations. They have their own buffer, so they last."""
        size = self._drawn_slots.shape[1]
        if size < 2:
            raise ValueError("with demonstrations, batch_size must be at least 2 for each rank")
        if self.extras or self.info_keys:
            raise TypeError(f"demonstrations lack the extras and info_keys that {self.method_name()} needs")
        self.own_rows = min(max(round(size * (1 - fraction)), 1), size - 1)
        options: dict[str, Any] = {"n_step": self.replay.n_step, "images": self.settings.images}
        self._demonstrations = Replay(*self._spaces, capacity=len(demonstrations), **options)
        self._demonstrations.lay_out(self.settings.images, self.schema.observations.additions)
        self._demonstrations.extend(demonstrations)
        self._batches_left = 0
        self._recorded_learn = Captured(self._learn_from_next_batch, self.own_backend)

    @property
    def has_demonstrations(self) -> bool:
        return self._demonstrations is not None

    # Acting and storing

    def random_action_chance(self) -> float:
        """It falls only at updates, so that it is the same however the steps between them are collected."""
        settings = self.settings
        if settings.warm_start:
            return float(settings.random_actions)
        if self.steps < settings.random_steps:
            return 1.0
        left = max(1 - self.updated_at / settings.exploration_steps, 0) if settings.exploration_steps else 0
        return float(settings.random_actions + left * (1 - settings.random_actions))

    def store_steps(self, steps: Steps) -> None:
        self.replay.extend(steps)

    # Updating

    def catch_up(self, step: int, updates: int) -> dict[str, float]:
        due = self._updates_by(step) - updates
        return self.update(due) if due > 0 else {}

    def _updates_by(self, step: int) -> int:
        """How many updates a run has made by that step. The rounds before the first update earn none."""
        if step < self.steps_before_updates:
            return 0
        idle = (
            max(self.steps_before_updates - 1, 0) // self.steps_between_updates * self.steps_between_updates
        )
        return int((step - idle) * self.pace.updates_per_step + 1e-9)

    def update(self, count: int = 1) -> dict[str, float]:
        """Learn from `count` batches, and return the last one's losses.

        With `act_on_cpu` it returns while the learner works, with the losses of the call before, if any.
        """
        count = whole_number("count", count)
        earlier_losses = self._cpu_actor.receive() if self._cpu_actor else []
        self._follow_schedules(self.steps)
        self.updated_at = self.steps
        while count:
            count -= self._update_alike(count)
        if self._cpu_actor:
            self._cpu_actor.send()
            return self._named_losses(earlier_losses)
        return self._named_losses(self._metrics.tolist())

    def _update_alike(self, most: int) -> int:
        """Do as many updates as one recording can, with no Python between them. Returns how many."""
        if not self._batches_left:
            self._draw_batches()
        count = min(most, self._batches_left)

        target_every = self.settings.target_every
        if target_every > 1:
            count = min(count, target_every - self.updates % target_every)
        actor_every = getattr(self.settings, "actor_every", 1)
        until_actor = -self.updates % actor_every
        if actor_every > 1:
            count = min(count, until_actor or 1)

        self._recorded_learn.repeat(count, until_actor == 0, target_every == 1)
        self._batches_left -= count
        self.updates += count
        if target_every > 1 and self.updates % target_every == 0:
            self._recorded_move_targets()
        return count

    def _learn_from_next_batch(self, actor_is_due: bool, moves_targets: bool) -> None:
        fields: dict[str, Any] = {name: drawn[self._next_batch] for name, drawn in self._drawn.items()}
        self._batch_slots = self._drawn_slots[self._next_batch]
        pixels, next_pixels = (fields.pop(name, None) for name in _PIXEL_FIELDS)
        vectors = fields.pop("observation")
        next_vectors = fields.pop("next_observation")
        sequences = self._take_sequences(fields, "")
        next_sequences = self._take_sequences(fields, "next_")
        if sequences:
            fields = {name: sequences.trained(field) for name, field in fields.items()}
        if not self.replay.prioritized:
            fields["weight"] = 1.0
        try:
            with self.own_context(), training_encoders(self, vectors, pixels, sequences) as observation:
                next_observation = self._encode_next(next_vectors, next_pixels, next_sequences)
                batch = Batch(
                    observation=observation,
                    next_observation=next_observation,
                    **fields,
                    actor_is_due=actor_is_due,
                )
                self._record_losses(self._hook("learn", "batch")(batch))
        finally:
            self._batch_slots = None
            self._encode_online = None
        self._next_batch += 1
        if moves_targets:
            self.move_targets()

    def _take_sequences(self, fields: dict[str, Any], prefix: str) -> Sequences | None:
        if not self.recurrent_encoder:
            return None
        states = fields.pop(f"{prefix}state")
        follows = fields.pop(f"{prefix}follows")
        return Sequences(states, follows, self._drawn_length, self.settings.burn_in)

    def _encode_next(self, vectors: Tensor, pixels: Tensor | None, sequences: Sequences | None) -> Tensor:
        """The batch's `next_observation`. It also readies `online`."""

        def encode(of_images: ImageEncoder | None, recurrent: RecurrentEncoder | None) -> Tensor:
            inputs = side_by_side(of_images.predict(pixels), vectors) if of_images else vectors
            if recurrent and sequences:
                features = recurrent.predict(inputs[:, : recurrent.inputs], sequences)
                inputs = side_by_side(features, sequences.trained(inputs))
            return inputs

        next_observation = encode(self.target_image_encoder, self.target_recurrent_encoder)

        def encode_online(given: Tensor) -> Tensor:
            if given is not next_observation:  # the algorithm made it, so what it came from is unknown
                return given
            return encode(self.image_encoder, self.recurrent_encoder)

        self._encode_online = encode_online
        return next_observation

    def _draw_batches(self) -> None:
        batches, size = self._drawn_slots.shape
        # A subclass of Replay may have a `sample` that knows nothing of sequences.
        length = [self._drawn_length] if self.recurrent_encoder else []
        sample = self.replay.sample(batches * self.own_rows, self.settings.gamma, *length)
        if self._counted < self.replay.added and self._moves_normalizer and self.input_normalizer.width:
            self.input_normalizer.update(self.replay.observations_since(self._counted), self.shard.moments)
        self._counted = self.replay.added
        self._stage_sample(sample, first_row=0)
        if self._demonstrations:
            shown = self._demonstrations.sample(batches * (size - self.own_rows), self.settings.gamma)
            self._stage_sample(shown, first_row=self.own_rows)
        self._batches_left = batches

    def _stage_sample(self, sample: Sample, first_row: int) -> None:
        fields = {"discount": sample.discount, "weight": sample.weight}
        if sample.follows is not None and sample.next_follows is not None:
            fields |= {"follows": sample.follows, "next_follows": sample.next_follows}
        self._recorded_stage(
            {dtype: table for dtype, table in sample.steps.tables.items() if dtype != "float64"},
            fields,
            sample.slots,
            sample.first_reward,
            first_row,
        )

    def _stage(
        self,
        tables: dict[str, Tensor],
        fields: dict[str, Tensor],
        slots: Tensor,
        rewards: Tensor,
        first_row: int,
    ) -> None:
        """Normalise a sample, and deal it out to the batches, from `first_row` on in each."""
        steps = Steps(self.schema, tables)
        rows = slice(first_row, first_row + len(steps) // len(self._drawn_slots))
        layout = self.schema.observations
        for name in ("mask", "state"):
            if getattr(layout.additions, name):
                columns = getattr(layout, name)
                fields = fields | {name: steps["observation"][:, columns]}
                fields[f"next_{name}"] = steps["next_observation"][:, columns]
        for name, drawn in self._drawn.items():
            values = fields[name] if name in fields else steps[name]
            if name in ("observation", "next_observation"):
                values = self.input_normalizer(values)
            drawn[:, rows] = values.reshape(drawn[:, rows].shape)
        self._drawn_slots[:, rows] = slots.reshape(len(self._drawn_slots), -1)
        self._next_batch[...] = 0

        negated_lowest, highest = self.shard.largest(stack([-rewards.min(), rewards.max()]))
        self.reward_range[0] = minimum(self.reward_range[0], -negated_lowest)
        self.reward_range[1] = maximum(self.reward_range[1], highest)

    # Saving

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._batches_left = 0
        if self._cpu_actor:
            self._cpu_actor.send()
            self._cpu_actor.receive()

    def _work_in_progress(self) -> dict[str, Tensor]:
        tensors = self._drawn | {"slots": self._drawn_slots, "next_batch": self._next_batch}
        tensors["metrics"] = self._metrics
        if self._demonstrations:
            tensors["demonstrations_random"] = self._demonstrations.stream
        return tensors

    def checkpoint_arrays(self) -> state.StateDict:
        arrays = super().checkpoint_arrays()
        arrays |= state.prefixed("work", state.snapshot(self._work_in_progress()))
        arrays["counts.batches_left"] = np.array(self._batches_left)
        arrays["counts.counted"] = np.array(self._counted)
        if self._cpu_actor:
            arrays |= state.prefixed("cpu_actor", state.snapshot(self._cpu_actor.tensors()))
        return arrays | state.prefixed("replay", self.replay.checkpoint())

    def restore_arrays(self, arrays: state.StateDict) -> None:
        super().restore_arrays(arrays)
        state.restore(self._work_in_progress(), state.under("work", arrays))
        self._batches_left = int(arrays["counts.batches_left"])
        self._counted = int(arrays["counts.counted"])
        self.replay.restore(state.under("replay", arrays))
        if self._cpu_actor:
            tensors = self._cpu_actor.tensors()
            state.restore(tensors, state.snapshot(tensors) | state.under("cpu_actor", arrays))
            if self.updates:
                self._cpu_actor.send()

    def reusable_steps(self, arrays: state.StateDict) -> Steps:
        return self.replay.steps_in(state.under("replay", arrays))

    def inherit(self, steps: Steps) -> None:
        self.store_steps(steps)
        self._counted = self.replay.added
