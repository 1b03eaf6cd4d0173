"""Stepping copies of an environment through numbered episodes, and bringing them back to where they were."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import MOST_LOSSES, EpisodesLostError, Transition, training_seed
from minitensor.envs.masks import MaskReader
from minitensor.envs.steps import env_values
from minitensor.spaces.schema import Schema, Steps

LONGEST_REPLAYED_EPISODE = 100_000  # its actions are kept, to bring a resumed environment back to its place
_NO_STEP = -1  # in the field `copy`, where a copy spent its turn on beginning an episode

# From encoded observations to rows of `schema.actor_fields`, and then the next step's memory. With images it
# also gets `pixels` and `first_row`, as an `Actor` does.
Choose = Callable[..., Array]


def fingerprint(vector: Array, pixels: Array | None) -> list[float]:
    """What tells an encoded observation from others. A checksum stands for its images."""
    values: list[float] = vector.tolist()
    return values if pixels is None else [*values, zlib.crc32(pixels.data)]


@dataclass
class Position:
    """How far one copy has come. With the episode's seed, this stands in for the simulator's state."""

    episodes: int = 0  # that it has finished
    # The rest describe the episode in progress.
    length: int = 0
    total_reward: float = 0.0
    actions: list[list[float]] = field(default_factory=list)  # encoded
    observation: list[float] = field(default_factory=list)  # the latest one's fingerprint

    def clear_episode(self) -> None:
        self.length = 0
        self.total_reward = 0.0
        self.actions = []
        self.observation = []


class Stepper:
    """Steps `share`, some of a run's `envs` copies. Copy c plays episodes c, c + envs, and so on.

    `choose` always gets a row for every copy, so each one's noise is the same however they are shared out.
    It gets the pixels of this share alone, since encoding images is most of its work.
    `heartbeat` is called at every turn, which is one step of each copy.
    """

    def __init__(
        self,
        copies: Copies,
        choose: Choose,
        schema: Schema,
        *,
        envs: int,
        share: range,
        seed: int,
        keeps_infos: bool = False,
        heartbeat: Callable[[], object] | None = None,
    ) -> None:
        self.copies = copies
        self._choose = choose
        self._schema = schema
        self._share = share
        self._seed = seed
        self._keeps_infos = keeps_infos
        self._heartbeat = heartbeat
        self._all_observations = np.zeros((envs, schema.observations.width), np.float32)
        self._observations = self._all_observations[share.start : share.stop]
        self._images = images = schema.observations.images
        self._pixels = np.zeros((len(share), images.size), images.dtype) if images else None
        self._layout = layout = schema.observations
        self._masks = MaskReader(copies, layout, schema.actions) if layout.additions.mask else None
        self._failure: Exception | None = None
        self.seconds = {"simulation": 0.0, "inference": 0.0}  # of the latest `collect`

    def go_to(self, positions: Sequence[Position]) -> None:
        """Take up the episodes in progress, by playing them again. Where that fails, a new one begins."""
        own = [positions[copy] for copy in self._share]
        self._episodes = [position.episodes for position in own]
        self._needs_reset = set(range(len(own)))
        if self.copies.seeds_each_episode:
            try:
                self._play_again(own)
            except EpisodesLostError:
                self._needs_reset = set(range(len(own)))
        self._begins = [at in self._needs_reset for at in range(len(own))]

    def _play_again(self, positions: Sequence[Position]) -> None:
        """The copies can only step together, so shorter episodes start later, and all arrive at once."""
        scripts = {at: p.actions for at, p in enumerate(positions) if 0 < p.length == len(p.actions)}
        longest: list[Any] = max(scripts.values(), key=len, default=[])
        for left in range(len(longest), 0, -1):
            self._needs_reset |= {at for at, script in scripts.items() if len(script) == left}
            self._begin_turn()
            begun = {at: script for at, script in scripts.items() if len(script) >= left}
            actions = np.array([begun.get(at, longest)[-left] for at in range(len(positions))], np.float32)
            strayed = self._replace_masked(actions)
            steps = self.copies.step(self._schema.actions.decode_each(actions))
            self._needs_reset = {at for at, s in enumerate(steps) if s and (s.terminated or s.truncated)}
            for at in {*self._needs_reset, *strayed} & begun.keys():  # it is not the same episode
                del scripts[at]
        arrived = set()
        for at in scripts:
            self._look_at([at])
            # Earlier weights made the memory, so it cannot be computed again.
            memory = self._layout.memory
            self._observations[at, memory] = positions[at].observation[memory]
            pixels = None if self._pixels is None else self._pixels[at]
            if fingerprint(self._observations[at], pixels) == positions[at].observation:
                arrived.add(at)
        self._needs_reset = set(range(len(positions))) - arrived

    def _look_at(self, copies: list[int]) -> None:
        """Encode those copies' latest observations."""
        latest = [self.copies.observations[at] for at in copies]
        self._observations[copies] = self._schema.observations.encode_each(latest)
        if self._masks:
            self._observations[copies, self._layout.mask] = self._masks.before(copies)
        if self._pixels is not None:
            self._images.encode_into(latest, [self._pixels[at] for at in copies])

    def collect(self, turns: int, patience: float = math.inf) -> Steps:
        """That many steps of each copy, turn after turn.

        With a finite `patience`, it stops after that many seconds, or before a turn that raises. The next
        call then raises that error.
        """
        if self._failure:
            raise self._failure
        began = time.perf_counter()
        self.seconds["inference"] = 0.0
        steps = self._schema.allocate(turns, len(self._share))
        views = [steps["observation"], steps["next_observation"]]
        views += [steps.together(self._schema.actor_fields), steps.together(self._schema.env_fields)]
        views += [steps.get(name) for name in ("exact_goals", "pixels", "next_pixels")]

        infos: list[Mapping[str, Any]] = []
        done = 0
        try:
            while done < turns and not (done and time.perf_counter() > began + patience):
                infos += self._turn_with_retries([view if view is None else view[done] for view in views])
                done += 1
        except Exception as failure:
            if not done or patience == math.inf:
                raise
            self._failure = failure

        steps = steps.reshape(-1) if done == turns else steps.select(slice(done)).reshape(-1)
        if len(infos) < len(steps):
            steps = steps.select(np.flatnonzero(steps["copy"] != _NO_STEP))
        steps.infos = infos if self._keeps_infos else None
        self.seconds["simulation"] = time.perf_counter() - began - self.seconds["inference"]
        return steps

    def _turn_with_retries(self, rows: list[Any]) -> list[Mapping[str, Any]]:
        for _ in range(MOST_LOSSES):
            try:
                return self._turn(*rows)
            except EpisodesLostError:  # the steps so far are kept, and each copy begins its episode anew
                self._needs_reset = set(range(len(self._share)))
                self._begins = [True] * len(self._share)
        return self._turn(*rows)

    def _begin_turn(self) -> None:
        if self._heartbeat:
            self._heartbeat()
        if not self._needs_reset:
            return
        ended = sorted(self._needs_reset)
        numbers = {at: self._episodes[at] * len(self._all_observations) + self._share[at] for at in ended}
        self.copies.reset({at: training_seed(self._seed, number) for at, number in numbers.items()})
        self._look_at(ended)
        self._needs_reset = set()

    def _turn(
        self,
        before: Array,
        after: Array,
        chosen: Array,
        outcomes: Array,
        exact_goals: Array | None,
        pixels_before: Array,
        pixels_after: Array,
    ) -> list[Mapping[str, Any]]:
        """One step of every copy, written into arrays with a row for each. Returns the steps' infos."""
        self._begin_turn()
        schema = self._schema
        began = time.perf_counter()
        if self._pixels is None:
            choices = self._choose(self._all_observations)
        else:
            choices = self._choose(self._all_observations, pixels=self._pixels, first_row=self._share.start)
        choices = choices[self._share.start : self._share.stop]
        chosen[...] = choices[:, : chosen.shape[1]]
        actions = schema.actions.decode_each(chosen[:, : schema.actions.width])
        if self._masks:
            self._check_are_allowed(chosen[:, : schema.actions.width])
        self.seconds["inference"] += time.perf_counter() - began

        following = []
        values: list[Sequence[float]] = []
        infos: list[Mapping[str, Any]] = []
        steps = self.copies.step(actions)
        for at, step in enumerate(steps):
            if step is None:
                following.append(self.copies.observations[at])
                values.append([_NO_STEP] * len(schema.env_fields))
                continue
            _, _, reward, observation, terminated, truncated, info = step
            following.append(observation)
            values.append(
                env_values(schema, reward, terminated, truncated, info, self._begins[at], self._share[at])
            )
            infos.append(info)
            self._begins[at] = terminated or truncated
            if terminated or truncated:
                self._episodes[at] += 1
                self._needs_reset.add(at)

        before[...] = self._observations
        outcomes[...] = values
        self._observations[...] = schema.observations.encode_each(following)
        if self._layout.added_width:
            self._add_to_observations(steps, memory=choices[:, chosen.shape[1] :])
        after[...] = self._observations
        if exact_goals is not None:
            exact_goals[...] = schema.observations.exact_goals(following)
        if self._pixels is not None:
            pixels_before[...] = self._pixels
            self._images.encode_into(following, self._pixels)
            pixels_after[...] = self._pixels
        return infos

    def _are_allowed(self, actions: Array, masks: Array) -> bool:
        space = self._schema.actions
        return space.choices is None or space.choices.are_allowed(actions[:, space.box_width :], masks)

    def _replace_masked(self, actions: Array) -> list[int]:
        """Give an allowed action to each copy whose own is masked. Returns those copies."""
        space = self._schema.actions
        if self._masks is None or space.choices is None:
            return []
        masks = self._masks.before(range(len(actions)))
        copies = [at for at in range(len(actions)) if not self._are_allowed(actions[[at]], masks[[at]])]
        for at in copies:
            actions[at, space.box_width :] = space.choices.first_allowed(masks[at])
        return copies

    def _check_are_allowed(self, actions: Array) -> None:
        if not self._are_allowed(actions, self._observations[:, self._layout.mask]):
            raise ValueError(
                "the agent chose a masked action. An actor obeys masks by choosing with self.actions.best() "
                "or self.actions.scores(). To ignore them, set masks=off"
            )

    def _add_to_observations(self, steps: Sequence[Transition | None], memory: Array) -> None:
        if self._masks:
            self._observations[:, self._layout.mask] = self._masks.after(steps)
        # A copy that only began its episode keeps an empty memory.
        stepped = [at for at, step in enumerate(steps) if step]
        self._observations[stepped, self._layout.memory] = memory[stepped]
