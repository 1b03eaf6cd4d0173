"""Stepping copies of an environment through numbered episodes, and bringing them back to where they were."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import MOST_LOSSES, EpisodesLostError
from minitensor.envs.steps import Columns, outcome_of

LONGEST_REPLAYED_EPISODE = 100_000  # its actions are kept, to bring a resumed environment back to its place
NO_STEP = -1  # in the column `copy`, where a copy spent its turn on beginning an episode

Choose = Callable[[Array], Array]  # from states (copies, width) to encoded actions


@dataclass
class Place:
    """Where one copy is. With the episode's seed, this stands in for the simulator's state."""

    episodes: int = 0  # that it has finished
    length: int = 0  # and of the one in progress:
    total_reward: float = 0.0
    actions: list[list[float]] = field(default_factory=list)  # encoded
    latest: list[float] = field(default_factory=list)  # state

    def clear(self) -> None:
        self.length, self.total_reward, self.actions, self.latest = 0, 0.0, [], []


class Collector:
    """Steps `share`, some of the copies in `places`. Copy c plays episodes c, c + len(places), and so on.

    `choose` always gets a row for every copy, so each one's noise is the same however they are shared out.
    """

    def __init__(
        self,
        copies: Copies,
        share: range,
        places: Sequence[Place],
        columns: Columns,
        seed_of: Callable[[int], int],
        on_tick: Callable[[], object] = int,
    ) -> None:
        self._on_tick = on_tick
        self._copies, self._share, self._columns, self._seed_of = copies, share, columns, seed_of
        self._all_states = np.zeros((len(places), columns.observations.width), np.float32)
        self._states = self._all_states[share.start : share.stop]
        self._episodes = [places[copy].episodes for copy in share]
        self._needs_reset = set(range(len(share)))
        self.inference_seconds = 0.0
        if copies.seeds_each_episode:
            try:
                self._play_again([places[copy] for copy in share])
            except EpisodesLostError:
                self._needs_reset = set(range(len(share)))
        self._begins = [at in self._needs_reset for at in range(len(share))]

    def _prepare(self) -> None:
        self._on_tick()
        if self._needs_reset:
            ended, envs = sorted(self._needs_reset), len(self._all_states)
            self._copies.reset(
                {at: self._seed_of(self._episodes[at] * envs + self._share[at]) for at in ended}
            )
            starts = [self._copies.observations[at] for at in ended]
            self._states[ended], self._needs_reset = self._columns.observations.encode_each(starts), set()

    def _play_again(self, places: Sequence[Place]) -> None:
        """The copies can only step together, so shorter episodes start later, and all arrive at once."""
        decode, encode = self._columns.actions.decode_each, self._columns.observations.encode_one
        replayed = {at: p.actions for at, p in enumerate(places) if 0 < p.length == len(p.actions)}
        longest: list[Any] = max(replayed.values(), key=len, default=[])
        for left in range(len(longest), 0, -1):
            self._needs_reset |= {at for at, actions in replayed.items() if len(actions) == left}
            self._prepare()
            begun = {at: actions for at, actions in replayed.items() if len(actions) >= left}
            actions = np.array([begun.get(at, longest)[-left] for at in range(len(places))], np.float32)
            steps = self._copies.step(decode(actions))
            self._needs_reset = {at for at, s in enumerate(steps) if s and (s.terminated or s.truncated)}
            replayed = {at: a for at, a in replayed.items() if at not in begun or at not in self._needs_reset}
        for at in replayed:
            self._states[at] = encode(self._copies.observations[at])
        arrived = {at for at in replayed if self._states[at].tolist() == places[at].latest}
        self._needs_reset = set(range(len(places))) - arrived

    def tick(self, choose: Choose, rows: Array) -> Sequence[Mapping[str, Any]]:
        """One step of every copy, written into rows (share, width). Returns the steps' infos."""
        for _ in range(MOST_LOSSES):
            try:
                return self._tick(choose, rows)
            except EpisodesLostError:  # the steps so far are kept, and each copy begins its episode anew
                self._needs_reset, self._begins = set(range(len(self._share))), [True] * len(self._share)
        return self._tick(choose, rows)

    def _tick(self, choose: Choose, rows: Array) -> Sequence[Mapping[str, Any]]:
        self._prepare()
        columns, share, began = self._columns, self._share, time.perf_counter()
        chosen = choose(self._all_states)[share.start : share.stop]
        actions = columns.actions.decode_each(chosen)
        self.inference_seconds += time.perf_counter() - began

        following, infos = [], []
        scalars: list[tuple[float, ...]] = []
        for at, step in enumerate(self._copies.step(actions)):
            if step is None:
                following.append(self._copies.observations[at])
                scalars.append((0, 0, 0, 0, 0, NO_STEP))
                continue
            _, _, reward, observation, terminated, truncated, info = step
            following.append(observation)
            scalars.append((*outcome_of(reward, terminated, truncated, info), self._begins[at], share[at]))
            infos.append(info)
            self._begins[at] = terminated or truncated
            if terminated or truncated:
                self._episodes[at] += 1
                self._needs_reset.add(at)
        rows[:, columns.state], rows[:, columns.action], rows[:, columns.scalars] = (
            self._states,
            chosen,
            scalars,
        )
        rows[:, columns.next_state] = self._states[...] = columns.observations.encode_each(following)
        return infos
