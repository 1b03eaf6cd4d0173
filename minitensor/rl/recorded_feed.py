"""Steps from a `TensorEnv`: acting, stepping, resetting and storing are one recorded program."""

from __future__ import annotations

import math
import time

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.capture import Captured
from minitensor.envs.outcome import Tally
from minitensor.envs.steps import NOT_SAID, Steps
from minitensor.functions import empty, maximum, ones, zeros
from minitensor.rl.agents.agent import Agent
from minitensor.tasks import TensorCopies
from minitensor.tensor import Tensor


class RecordedFeed:
    """It has `Feed`'s methods. No step comes to the host, and evaluation never disturbs the copies."""

    in_background = stops_for_episodes = False

    def __init__(self, agent: Agent, copies: TensorCopies, most_ticks: int) -> None:
        self._agent, self._copies, self._columns = agent, copies, agent._columns
        self.seconds = {"simulation": 0.0}  # inference is part of the same program
        count = copies.count
        self._block, self._tick = empty((most_ticks, count, self._columns.width)), zeros((), "int64")
        self._rows, self._handed, self._made = self._block.reshape(-1, self._columns.width), 0, 0
        self._begins, self._returns = ones(count), zeros(count)  # of the episodes in progress
        self._tallies = zeros((3, count), "float64")  # episodes, their returns, their successes
        self._earlier_episodes, self._zero_if_finite = zeros((), "int64"), zeros(())
        self._recorded_tick = Captured(self._take_tick, agent._backend)
        with selection.using(agent._backend):
            self._says_success = copies._env.success(copies.state) is not None

    def _take_tick(self, randomness: float) -> None:
        columns, copies, count = self._columns, self._copies, self._copies.count
        states = columns.observations.encode_tensor(copies.observe(), count)
        rows = empty((count, columns.width))
        rows[:, columns.state] = states
        rows[:, columns.action] = chosen = self._agent._act(states, True, randomness)
        following, reward, terminated, truncated, success = copies.step(columns.actions.decode_tensor(chosen))
        rows[:, columns.next_state] = columns.observations.encode_tensor(following, count)
        scalars = reward, terminated, truncated, NOT_SAID if success is None else success, self._begins
        for column, values in enumerate((*scalars, np.arange(count, dtype=np.float32)), start=columns.reward):
            rows[:, column] = values
        self._block[self._tick] = rows
        self._tick += 1
        self._zero_if_finite += rows.sum() * 0

        self._begins[...] = maximum(rows[:, columns.terminated], rows[:, columns.truncated])
        self._returns += reward
        finished = self._returns * self._begins
        self._returns -= finished
        self._tallies[0] += self._begins
        self._tallies[1] += finished
        if success is not None:
            self._tallies[2] += self._begins * success

    def take(self, most: int) -> Steps:
        if self._handed == self._made:
            began, ticks = time.perf_counter(), min(math.ceil(most / self._copies.count), len(self._block))
            self._tick[...] = 0
            self._recorded_tick.repeat(ticks, self._agent._randomness())
            self._handed, self._made = 0, ticks * self._copies.count
            if self._zero_if_finite.item() != 0:
                self._name_the_fault()
            self.seconds["simulation"] += time.perf_counter() - began
        first, self._handed = self._handed, min(self._handed + most, self._made)
        return Steps(self._rows[first : self._handed])

    def _name_the_fault(self) -> None:
        rows, columns = self._rows[: self._made].numpy(), self._columns
        row = rows[np.isfinite(rows).all(axis=1).argmin()]
        if np.isfinite(row[columns.state]).all() and not np.isfinite(row[columns.action]).all():
            raise FloatingPointError("the policy gave a NaN action: its weights have diverged")
        what = "a reward" if np.isfinite(row[: columns.reward]).all() else "an observation"
        raise ValueError(
            f"the environment gave {what} that holds a NaN or an infinity, or is outside its space"
        )

    @property
    def episodes(self) -> int:
        return int(self._earlier_episodes.item() + self._tallies[0].numpy().sum())

    def recent(self) -> Tally:
        episodes, returns, successes = self._tallies.numpy().sum(axis=1).tolist()
        self._earlier_episodes += int(episodes)
        self._tallies[...] = 0
        return Tally(episodes, returns, successes, episodes * self._says_success)

    def skip_episodes(self, count: int) -> None:
        """Its episodes have no seeds of their own."""

    def can_pause(self) -> bool:
        return True

    def pause(self) -> None:
        pass

    def _tensors(self) -> dict[str, Tensor]:
        own = {"begins": self._begins, "returns": self._returns, "tallies": self._tallies}
        own |= {"episodes": self._earlier_episodes, "rows": self._rows[self._handed : self._made]}
        return own | state.prefixed("copies", self._copies._tensors())

    def checkpoint(self) -> state.StateDict:
        return state.snapshot(self._tensors())

    def restore(self, arrays: state.StateDict) -> None:
        self._handed, self._made = 0, len(arrays["rows"])
        state.restore(self._tensors(), arrays)
