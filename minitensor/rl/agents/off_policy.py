"""What agents that learn from a replay buffer share: random actions, drawing batches, and target networks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minitensor import state
from minitensor.capture import Captured
from minitensor.checks import whole_number
from minitensor.config.settings import setting
from minitensor.envs.steps import Steps
from minitensor.functions import maximum, minimum, stack, where, zeros
from minitensor.nn.layer import Layer
from minitensor.random import drawing_from, rand
from minitensor.rl.agents.acting import CpuCopy
from minitensor.rl.agents.agent import Agent, AgentSettings
from minitensor.rl.replay.ring import Replay
from minitensor.tensor import Tensor, apply

_OF_THE_BUFFER = {"buffer_size": "capacity", "n_step": "n_step", "prioritized": "prioritized"}


@dataclass(frozen=True)
class OffPolicySettings(AgentSettings):
    batch_size: int = setting(128, "transitions in one update", 1)
    batches_per_draw: int = setting(50, "batches that are sampled, and relabelled, at a time", 1)
    polyak: float = setting(0.95, "share of a target network that is kept when it moves", "[0, 1]")
    target_every: int = setting(10, "updates between moves of the target networks", 1)
    random_steps: int = setting(1000, "steps of uniformly random actions at the start", 0)
    random_actions: float = setting(0.1, "chance of a uniformly random action while exploring", "[0, 1]")
    exploration_steps: int = setting(
        0, "if not 0, that chance falls to its value from 1 over this many steps", 0
    )
    act_on_cpu: bool = setting(
        False, "choose actions on the CPU while a GPU learns, one round of updates behind"
    )


@dataclass(frozen=True)
class ActorCriticSettings(OffPolicySettings):
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", "[0, inf)")
    critic_lr: float = setting(1e-3, "Adam's learning rate for the critic", "[0, inf)")
    actor_every: int = setting(1, "updates of the critic for each one of the actor", 1)


class Transitions(NamedTuple):
    """A batch, each part (batch, width). A target is reward + discount · value(next_inputs)."""

    inputs: Tensor
    action: Tensor
    reward: Tensor
    next_inputs: Tensor
    discount: Tensor  # γⁿ after n steps, or 0 after a terminal one
    weight: Tensor | float = 1.0  # of each row's loss


def regress(critic: Layer, inputs: Tensor, target: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
    """Backpropagate the mean of weight · (critic − target)². Returns that, and the errors."""
    error = critic(inputs) - target
    slope = error * (weight * (2 / error.size))
    critic.compute_gradient(slope)
    return 0.5 * (slope * error).sum(), error


class OffPolicyAgent(Agent):
    settings_type: ClassVar[type[OffPolicySettings]]
    settings: OffPolicySettings
    replay_defaults: ClassVar[Mapping[str, Any]] = {}  # where they differ from `Replay`'s own
    _COUNTERS = (*Agent._COUNTERS, "_updated_at")

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        replay: Replay | None,
        seed: int | None,
        settings: Mapping[str, Any],
    ) -> None:
        for name in settings.keys() & _OF_THE_BUFFER:
            raise ValueError(
                f"{name} belongs to the buffer: pass replay=Replay(...), with {_OF_THE_BUFFER[name]}="
            )
        super().__init__(observation_space, action_space, seed, settings)
        if replay is None:
            replay = Replay(observation_space, action_space, seed=seed, **self.replay_defaults)
        self.replay = replay
        self._check_replay()
        self._writer = replay._writer
        self._counted = 0  # how many of the buffer's transitions the normalisers have seen
        self._updated_at = 0  # the step
        self._reward_range = zeros(2)  # the lowest and highest sampled so far, with 0 between them

        shape = self.settings.batches_per_draw, self._shard.part("batch_size", self.settings.batch_size)
        inputs = self._inputs.width
        self._drawn = [zeros((*shape, width)) for width in (inputs, self._actions.width, 1, inputs, 1, 1)]
        self._drawn_slots, self._next_batch, self._batches_left = zeros(shape, "int64"), zeros((), "int64"), 0
        self._demonstrations: Replay | None = None
        self._own_rows = shape[1]  # of each batch; the rest come from the demonstrations
        self._followers: list[tuple[Layer, Layer, float]] = []  # a copy, what it follows, its polyak
        self._recorded_stage = Captured(self._stage, self._backend)
        self._recorded_learn = Captured(self._learn_from_next_batch, self._backend)
        self._recorded_move_targets = Captured(self._move_targets, self._backend)

    def _check_replay(self) -> None:
        if not isinstance(self.replay, Replay):
            raise TypeError(f"replay must be a Replay or a HindsightReplay, got {type(self.replay).__name__}")
        for ours, theirs in (
            (self._observations.summary(), self.replay._observations.summary()),
            (self._actions.summary(), self.replay._actions.summary()),
            (f"the backend {self._backend.name!r}", f"the backend {self.replay._backend.name!r}"),
        ):
            if ours != theirs:
                raise ValueError(f"the agent has {ours}, but its replay buffer has {theirs}")

    def _follower_of(self, network: Layer, polyak: float) -> Layer:
        self._followers.append((network.copy(), network, polyak))
        return self._followers[-1][0]

    def _act_with(self, network: Layer) -> None:
        self._cpu_copy = CpuCopy(self._inputs, network, self._metrics) if self.settings.act_on_cpu else None
        if self._cpu_copy:
            self._act_on(self._cpu_copy.backend, self._cpu_copy.inputs, self._cpu_copy.network)
        else:
            super()._act_with(network)

    @abstractmethod
    def _learn(self, batch: Transitions, actor_too: bool = True) -> tuple[Tensor, ...]:
        """One update, which is recorded. Returns each row's error, then the first few of `metric_names`."""

    # Acting and observing

    def _randomness(self) -> float:
        """It falls only at updates, so that it is the same however the steps between them are collected."""
        given = self.settings
        if self.steps < given.random_steps:
            return 1.0
        left = max(1 - self._updated_at / given.exploration_steps, 0) if given.exploration_steps else 0
        return given.random_actions + left * (1 - given.random_actions)

    def _act(self, states: Tensor, explore: bool, randomness: float) -> Tensor:
        action = super()._act(states, explore, randomness)
        if not explore:
            return action
        with drawing_from(self._acting_stream):
            return where(rand(len(action), 1) < randomness, self._actions.at_random(len(action)), action)

    def _store(self, steps: Steps) -> None:
        self.replay._extend(steps)

    def _needs_infos(self) -> bool:
        return self.replay._RELABELS or super()._needs_infos()

    # An update's three stages: the buffer samples and labels many batches, and one recording uses them up.

    def update(self, count: int = 1) -> dict[str, float]:
        """Learn from `count` batches, and return the last one's losses.

        With `act_on_cpu` it returns while the learner works, with the losses of the call before, if any.
        """
        count, every = whole_number("count", count), self.settings.target_every
        actor_every = self.settings.actor_every if isinstance(self.settings, ActorCriticSettings) else 1
        recorded_too = every == 1  # then the targets move inside the update, and Python stays out
        values = self._cpu_copy.receive() if self._cpu_copy else []
        self._decay_learning_rates()
        self._updated_at = self.steps
        while count:
            if not self._batches_left:
                self._draw_batches()
            run = min(count, self._batches_left, count if recorded_too else every - self.updates % every)
            before_actor = -self.updates % actor_every  # updates of the critic alone
            if actor_every > 1:
                run = min(run, before_actor or 1)
            self._recorded_learn.repeat(run, recorded_too, not before_actor)
            count -= run
            self._batches_left -= run
            self.updates += run
            if self.updates % every == 0 and not recorded_too:
                self._recorded_move_targets()
        if self._cpu_copy:
            self._cpu_copy.send()
        return self._checked(values if self._cpu_copy else self._metrics.tolist())

    def _draw_batches(self) -> None:
        (batches, size), own = self._drawn_slots.shape, self._own_rows
        batch = self.replay.sample(batches * own, self.settings.gamma)
        if self._counted < self.replay._added and self.settings.normalize_inputs:
            self._inputs.update(self.replay._states_since(self._counted), self._shard.moments)
        self._counted, self._batches_left = self.replay._added, batches
        draws = {0: batch}  # by the row that they begin at
        if self._demonstrations:
            draws[own] = self._demonstrations.sample(batches * (size - own), self.settings.gamma)
        for first, one in draws.items():
            self._recorded_stage(first, one.rows, one._first_reward, one.discount, one.weight, one.slots)

    def _stage(
        self, first: int, rows: Tensor, first_reward: Tensor, discount: Tensor, weight: Tensor, slots: Tensor
    ) -> None:
        columns, seen = self._columns, self._reward_range
        inputs, next_inputs = (self._inputs(rows[:, part]) for part in (columns.state, columns.next_state))
        parts = inputs, rows[:, columns.action], rows[:, columns.reward], next_inputs, discount, weight, slots
        for drawn, part in zip((*self._drawn, self._drawn_slots), parts, strict=True):
            place = drawn[:, first : first + len(rows) // len(drawn)]
            place[...] = part.reshape(place.shape)
        loss, gain = self._shard.largest(stack([-first_reward.min(), first_reward.max()]))
        seen[0], seen[1] = minimum(seen[0], -loss), maximum(seen[1], gain)
        self._next_batch[...] = 0

    def _learn_from_next_batch(self, move_targets: bool, actor_too: bool) -> None:
        batch = Transitions(*(part[self._next_batch] for part in self._drawn))
        with drawing_from(self._stream):
            errors, *metrics = self._learn(
                batch if self.replay._priorities else batch._replace(weight=1.0), actor_too
            )
        self.replay.prioritize(
            self._drawn_slots[self._next_batch][: self._own_rows], errors[: self._own_rows]
        )
        self._metrics[: len(metrics)] = stack(metrics)
        self._next_batch += 1
        if move_targets:
            self._move_targets()

    def _move_targets(self) -> None:
        for target, online, polyak in self._followers:
            for old, new in zip(target.parameters(), online.parameters(), strict=True):
                apply("lerp", old, new, 1 - polyak, out=old)

    # Saving

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._batches_left = 0
        if self._cpu_copy:
            self._cpu_copy.send()
            self._cpu_copy.receive()

    def _tensors(self) -> dict[str, Tensor]:
        return super()._tensors() | {"reward_range": self._reward_range}

    def _work_in_hand(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = dict(zip(Transitions._fields, self._drawn, strict=True))
        tensors |= {"slots": self._drawn_slots, "next_batch": self._next_batch, "metrics": self._metrics}
        tensors |= {"demonstrations_random": self._demonstrations._stream} if self._demonstrations else {}
        return tensors | (state.prefixed("cpu_copy", self._cpu_copy.tensors()) if self._cpu_copy else {})

    def _checkpoint(self) -> state.StateDict:
        parts = {
            "agent": self.state_dict(),
            "work": state.snapshot(self._work_in_hand()),
            "counts": {"batches_left": np.array(self._batches_left), "counted": np.array(self._counted)},
            "replay": self.replay._checkpoint(),
        }
        return {
            key: array for name, part in parts.items() for key, array in state.prefixed(name, part).items()
        }

    def _inherit(self, steps: Steps) -> None:
        self._store(steps)
        self._counted = self.replay._added

    def _restore(self, arrays: state.StateDict) -> None:
        self.load_state_dict(state.under("agent", arrays))
        state.restore(self._work_in_hand(), state.under("work", arrays))
        self._batches_left, self._counted = int(arrays["counts.batches_left"]), int(arrays["counts.counted"])
        self.replay._restore(state.under("replay", arrays))
        if self._cpu_copy and self.updates:
            self._cpu_copy.send()
