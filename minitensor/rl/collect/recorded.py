"""Collecting from a `TensorEnv`: acting, stepping, resetting and storing are one recording."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.capture import Captured
from minitensor.config.run import RunSettings
from minitensor.envs import make
from minitensor.envs.changes import EnvChange
from minitensor.envs.outcome import Tally
from minitensor.functions import empty, maximum, ones, sign, where, zeros
from minitensor.rl.actor import Actor
from minitensor.rl.collect.collector import Collector
from minitensor.spaces.plain_actions import EMPTY_MASK
from minitensor.spaces.schema import UNKNOWN, Schema, Steps
from minitensor.tasks import TensorCopies
from minitensor.tensor import Tensor


class RecordedCollector(Collector):
    """No step comes to the host. Evaluation uses the same rules, but never disturbs the copies."""

    shares_env = True

    def __init__(
        self, actor: Actor, schema: Schema, env: make.AnyEnv, settings: RunSettings, most_turns: int
    ) -> None:
        super().__init__(schema)
        found = make.tensor_env(env)
        assert found is not None
        rules, time_limit = found
        self._actor = actor
        self._env = env
        self._rules = rules
        self._settings = settings
        envs = settings.envs
        with selection.using(actor.backend):
            self._copies = TensorCopies(rules, envs, settings.seed, limit=time_limit)
            if settings.end_at_life_loss:
                self._lives()  # raises now, and not in the first step, if the task has no lives
            self._reports_success = rules.success(self._copies.state) is not None
            self._round = schema.allocate(most_turns, envs, make=empty)
            self._turn = zeros((), "int64")
            self._zero_if_finite = zeros(())
            self._has_empty_mask = zeros((), "bool")
            # For each copy: whether its next step begins an episode, and its return so far.
            self._begins = ones(envs)
            self._returns = zeros(envs)
            self._memory = zeros((envs, schema.observations.memory_width))
            self._tallies = zeros((3, envs), "float64")  # recent episodes, their returns and successes
            self._earlier_episodes = zeros((), "int64")
        self._steps = self._round.reshape(-1)
        self._made = 0  # steps of the round
        self._handed_out = 0
        self._recorded_turn = Captured(self._take_turn, actor.backend)

    def _encoded(self, observation: Any, memory: Tensor) -> Tensor:
        layout = self.schema.observations
        vectors = layout.encode_tensor(observation, self._copies.count)
        if layout.additions.mask:
            vectors[:, layout.mask] = layout.own_mask_tensor(observation, self._copies.count)
        if layout.memory_width:
            vectors[:, layout.memory] = memory
        return vectors

    def _lives(self) -> Tensor:
        lives = self._rules.lives(self._copies.state)
        if lives is None:
            raise ValueError(f"end_at_life_loss needs lives, and {make.id_of(self._env)} defines no lives()")
        return lives.copy()

    def _take_turn(self, epsilon: float | None) -> None:
        schema = self.schema
        count = self._copies.count
        images = schema.observations.images
        seen = self._copies.observe()
        observation = self._encoded(seen, self._memory)
        steps = schema.allocate(count, make=empty)
        steps["observation"] = observation
        if images:
            steps["pixels"] = images.encode_tensor(seen, count)
        chosen = self._actor.act(observation, True, epsilon, steps.get("pixels"))
        memory_start = schema.choice_width - schema.observations.memory_width
        steps.together(schema.actor_fields)[...] = chosen[:, :memory_start]
        next_memory = chosen[:, memory_start:]

        lives_before = self._lives() if self._settings.end_at_life_loss else None
        outcome = self._copies.step(schema.actions.decode_tensor(chosen[:, : schema.actions.width]))
        ended = outcome.terminated | outcome.truncated
        steps["next_observation"] = self._encoded(outcome.observation, next_memory)
        if images:
            steps["next_pixels"] = images.encode_tensor(outcome.observation, count)
        # The learner's rewards and endings are shaped as in shaping.py. The tallies count the true ones.
        steps["reward"] = sign(outcome.reward) if self._settings.clip_rewards else outcome.reward
        terminated = outcome.terminated
        if lives_before is not None:
            lives = self._lives()
            terminated = terminated | (lives > 0) & (lives < lives_before) & ~ended
        steps["terminated"] = terminated
        steps["truncated"] = outcome.truncated
        steps["success"] = UNKNOWN if outcome.success is None else outcome.success
        steps["begins"] = self._begins
        steps["copy"] = np.arange(count, dtype=np.float32)
        if "exact_goals" in schema.fields:
            steps["exact_goals"] = steps["next_observation"][:, schema.observations.desired.start :]
        self._round.assign(self._turn, steps)
        self._turn += 1
        self._zero_if_finite += steps.tables["float32"].sum() * 0

        self._begins[...] = maximum(steps["terminated"], steps["truncated"])
        if schema.observations.memory_width:
            self._memory[...] = where(self._begins[:, None] != 0, 0, next_memory)
        if schema.observations.additions.mask and (choices := schema.actions.choices):
            self._has_empty_mask |= choices.is_empty(observation[:, schema.observations.mask]).any()
        self._returns += outcome.reward
        finished_returns = self._returns * ended
        self._returns -= finished_returns
        self._tallies[0] += ended
        self._tallies[1] += finished_returns
        if outcome.success is not None:
            self._tallies[2] += ended & outcome.success

    def take(self, most: int) -> Steps:
        if self._handed_out == self._made:
            began = time.perf_counter()
            turns = min(math.ceil(most / self._copies.count), len(self._round))
            self._turn[...] = 0
            self._recorded_turn.repeat(turns, self._actor.epsilon)
            self._made = turns * self._copies.count
            self._handed_out = 0
            if self._zero_if_finite.item() != 0:
                self._name_the_fault()
            if self.schema.observations.additions.mask and self._has_empty_mask.item():
                raise ValueError(EMPTY_MASK)
            self.seconds["simulation"] += time.perf_counter() - began  # inference is part of it
        first = self._handed_out
        self._handed_out = min(first + most, self._made)
        return self._steps.select(slice(first, self._handed_out))

    def _name_the_fault(self) -> None:
        steps = self._steps.select(slice(self._made)).numpy()
        step = steps.select(np.isfinite(steps.tables["float32"]).all(axis=1).argmin())
        is_finite = {name: np.isfinite(step[name]).all() for name in self.schema.fields}
        for vectors, pixels in (("observation", "pixels"), ("next_observation", "next_pixels")):
            is_finite[vectors] &= is_finite.get(pixels, True)
        if is_finite["observation"] and not all(is_finite[name] for name in self.schema.actor_fields):
            raise FloatingPointError("the policy gave a NaN action: its weights have diverged")
        what = "a reward" if is_finite["observation"] and is_finite["next_observation"] else "an observation"
        raise ValueError(
            f"the environment gave {what} that holds a NaN or an infinity, or is outside its space"
        )

    def episodes(self) -> int:
        return int(self._earlier_episodes.item() + self._tallies[0].numpy().sum())

    def recent(self) -> Tally:
        episodes, returns, successes = self._tallies.numpy().sum(axis=1).tolist()
        self._earlier_episodes += int(episodes)
        self._tallies[...] = 0
        return Tally(episodes, returns, successes, episodes if self._reports_success else 0)

    def change_envs(self, change: EnvChange) -> None:
        change.apply([self._env])
        self._recorded_turn = Captured(self._take_turn, self._actor.backend)  # the old one froze the rules

    def _tensors(self) -> dict[str, Tensor]:
        own = {
            "begins": self._begins,
            "returns": self._returns,
            "tallies": self._tallies,
            "episodes": self._earlier_episodes,
        }
        if self._memory.size:
            own["memory"] = self._memory
        own |= state.prefixed("current", self._steps.select(slice(self._handed_out, self._made)).tables)
        return own | state.prefixed("copies", self._copies.tensors())

    def checkpoint(self) -> state.StateDict:
        return state.snapshot(self._tensors())

    def restore(self, arrays: state.StateDict) -> None:
        self._made = len(arrays["current.float32"])
        self._handed_out = 0
        state.restore(self._tensors(), arrays)
