"""Collecting from ordinary environments in rounds, and keeping track of where each copy stands."""

from __future__ import annotations

import dataclasses
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy

from minitensor import state
from minitensor.envs.changes import EnvChange
from minitensor.envs.outcome import Episode, Tally
from minitensor.envs.shaping import Shaping
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.rl.collect.collector import Collector
from minitensor.rl.collect.stepper import LONGEST_REPLAYED_EPISODE, Position, Stepper, fingerprint
from minitensor.spaces.schema import OUTCOME, UNKNOWN, Schema, Steps

_LONGEST_ROUND_SECONDS = 0.1  # so that Ctrl-C is heard soon, however slow the environment


def _advance(positions: Sequence[Position], steps: Steps) -> tuple[list[Episode], int]:
    """Move the positions past the steps. Returns the episodes that ended, and how many were cut short."""
    ended = []
    cut_short = 0
    last_steps = {}  # of each copy whose episode goes on
    rows = zip(steps["action"].tolist(), steps.together(OUTCOME).tolist(), strict=True)
    for at, (action, (reward, terminated, truncated, success, begins, copy)) in enumerate(rows):
        position = positions[int(copy)]
        if begins and position.length:
            cut_short += 1
            position.clear_episode()
        position.length += 1
        position.total_reward += reward
        if position.length <= LONGEST_REPLAYED_EPISODE:
            position.actions.append(action)
        last_steps[copy] = at
        if terminated or truncated:
            said = None if success == UNKNOWN else success
            ended.append(Episode(position.total_reward, position.length, said))
            position.episodes += 1
            position.clear_episode()
            del last_steps[copy]
    next_observations = steps["next_observation"]
    next_pixels = steps.get("next_pixels")
    for copy, at in last_steps.items():
        pixels = None if next_pixels is None else next_pixels[at]
        positions[int(copy)].observation = fingerprint(next_observations[at], pixels)
    return ended, cut_short


class HostCollector(Collector, ABC):
    """A round is some turns of all the copies, with fixed weights.

    If it `collects_ahead`, each round starts as the one before is handed out, and so misses the updates
    in between. Otherwise it collects no further than it must.
    """

    def __init__(self, schema: Schema, envs: int, most_turns: int, collects_ahead: bool) -> None:
        super().__init__(schema)
        self.shaping = Shaping()
        self._most_turns = most_turns
        self._collects_ahead = collects_ahead
        self._positions = [Position() for _ in range(envs)]  # as of the steps handed out
        self._episodes = 0
        self._recent: list[Episode] = []
        self._current = schema.allocate(0)  # what is left of the round that is being handed out
        self._ahead: Steps | None = None  # the next round, once it is finished
        self._failure: Exception | None = None  # of a round whose steps the run may never need
        self._is_under_way = False
        self._is_in_position = False  # whether the copies stand where the last round left them
        self._is_resumed = False

    @abstractmethod
    def _start_round(self, positions: Sequence[Position] | None, turns: int) -> None:
        """Begin a round with the actor's present weights. First go to any `positions`."""

    @abstractmethod
    def _finish_round(self) -> Steps:
        """Wait for its steps, and add to `seconds`."""

    def take(self, most: int) -> Steps:
        while not len(self._current):
            if self._ahead is None and not self._is_under_way and not self._failure:
                self._start(most)
            self._finish()
            if self._failure:
                raise self._failure
            if self._ahead is not None:
                self._current = self._ahead
                self._ahead = None
            if self._collects_ahead:
                self._start(most)
        steps = self._current.select(slice(most))
        self._current = self._current.select(slice(most, None))

        ended, cut_short = _advance(self._positions, steps)
        self.infos.add(steps, ended)
        self._recent += ended
        self._episodes += len(ended) + cut_short
        if cut_short and self._is_resumed:
            self._is_resumed = False
            warnings.warn(
                "an episode in progress could not be played again (it is very long, or a seed does not "
                "decide it), so the run goes on with a new one, and will differ from an unbroken run",
                stacklevel=2,
            )
        return self.shaping.apply(steps)  # only now, so that the returns above are the true ones

    def _start(self, steps: int) -> None:
        positions = None
        if not self._is_in_position:
            positions = deepcopy(self._positions)
            _advance(positions, self._current)
        turns = self._most_turns
        if not self._collects_ahead:
            turns = min(turns, math.ceil(steps / len(self._positions)))
        try:
            self._start_round(positions, turns)
        except Exception as failure:
            self._failure = failure
        else:
            self._is_under_way = True
            self._is_in_position = True

    def _finish(self) -> None:
        if self._is_under_way:
            self._is_under_way = False
            try:
                self._ahead = self._finish_round()
            except Exception as failure:
                self._failure = failure

    def episodes(self) -> int:
        return self._episodes

    def recent(self) -> Tally:
        tally = Tally.of(self._recent)
        self._recent = []
        return tally

    def longest_episode(self) -> int:
        return max(position.length for position in self._positions)

    def skip_episodes(self, count: int) -> None:
        for position in self._positions:
            position.episodes = count

    def checkpoint(self) -> state.StateDict:
        """It waits for the round in progress, and holds the steps that are not handed out yet."""
        self._finish()
        if self._failure:
            warnings.warn(f"collecting the steps after this checkpoint failed: {self._failure}", stacklevel=2)
        arrays = super().checkpoint() | self.shaping.checkpoint()
        arrays["positions"] = to_bytes([dataclasses.astuple(position) for position in self._positions])
        arrays["recent"] = to_bytes([list(episode) for episode in self._recent])
        for name, steps in (("current", self._current), ("ahead", self._ahead)):
            if steps is not None:
                arrays |= state.prefixed(name, steps.tables | {"infos": to_bytes(steps.infos or [])})
        return arrays

    def restore(self, arrays: state.StateDict) -> None:
        def steps_under(name: str) -> Steps:
            steps = self.schema.read(state.under(name, arrays))
            steps.infos = from_bytes(arrays[f"{name}.infos"]) or None
            return steps

        self._finish()
        self.shaping.restore(arrays)
        self._positions = [Position(*fields) for fields in from_bytes(arrays["positions"])]
        self._episodes = int(arrays["episodes"])
        self._recent = [Episode(*fields) for fields in from_bytes(arrays["recent"])]
        self._current = steps_under("current")
        self._ahead = steps_under("ahead") if "ahead.infos" in arrays else None
        self._is_in_position = False
        self._is_resumed = True


class LocalCollector(HostCollector):
    """Steps the copies in this process."""

    def __init__(
        self, stepper: Stepper, schema: Schema, envs: int, most_turns: int, collects_ahead: bool
    ) -> None:
        super().__init__(schema, envs, most_turns, collects_ahead)
        self._stepper = stepper

    def _start_round(self, positions: Sequence[Position] | None, turns: int) -> None:
        if positions is not None:
            self._stepper.go_to(positions)
        # A round that is collected ahead must be whole, or the clock would decide which weights act.
        patience = math.inf if self._collects_ahead else _LONGEST_ROUND_SECONDS
        self._round = self._stepper.collect(turns, patience)

    def _finish_round(self) -> Steps:
        for activity, seconds in self._stepper.seconds.items():
            self.seconds[activity] += seconds
        return self._round

    def pause(self, must: bool) -> bool:
        if self.waits_for_episode_end:
            can_pause = not self._positions[0].length
        else:
            can_pause = self._stepper.copies.seeds_each_episode or not self.shares_env
        if self.shares_env and (can_pause or must):
            self._is_in_position = False
        return can_pause or must

    def change_envs(self, change: EnvChange) -> None:
        change.apply(self._stepper.copies.envs)
