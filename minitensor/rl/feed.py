"""The steps that a loop learns from, in a fixed order, however they were collected."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from minitensor import state
from minitensor.envs.collector import LONGEST_REPLAYED_EPISODE, Place
from minitensor.envs.outcome import Episode, Tally
from minitensor.envs.steps import NOT_SAID, Columns, Steps
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.rl.rounds import Rounds


def _advance(places: Sequence[Place], steps: Steps, columns: Columns) -> tuple[list[Episode], int]:
    """Move the places past the steps. Returns the episodes that ended, and how many were cut short."""
    ended, cut_short, rows = [], 0, np.asarray(steps.rows)
    last_rows = {}  # of each copy whose episode goes on
    parts = range(len(rows)), rows[:, columns.action].tolist(), *rows[:, columns.scalars].T.tolist()
    for at, action, reward, terminated, truncated, success, begins, copy in zip(*parts, strict=True):
        place = places[int(copy)]
        if begins and place.length:
            cut_short += 1
            place.clear()
        place.length, place.total_reward = place.length + 1, place.total_reward + reward
        last_rows[copy] = at
        if place.length <= LONGEST_REPLAYED_EPISODE:
            place.actions.append(action)
        if terminated or truncated:
            ended.append(Episode(place.total_reward, place.length, None if success == NOT_SAID else success))
            place.episodes += 1
            place.clear()
            del last_rows[copy]
    for copy, at in last_rows.items():
        places[int(copy)].latest = rows[at, columns.next_state].tolist()
    return ended, cut_short


class Feed:
    """If `lagged`, each round starts as the one before is handed out, and misses the updates after it.

    `shared` says that evaluation uses the same environment, whose episodes must then be played again.
    """

    def __init__(
        self, rounds: Rounds, envs: int, columns: Columns, lagged: bool, shared: bool, alone: bool
    ) -> None:
        self._rounds, self._columns, self._lagged, self._shared = rounds, columns, lagged, shared
        self.in_background = rounds.in_background
        # A lone environment may be a real robot, so it pauses between episodes, and plays none again.
        self.stops_for_episodes = envs == 1 and alone and not lagged
        self.episodes, self._recent = 0, list[Episode]()
        self.seconds = {"simulation": 0.0, "inference": 0.0}  # for the loop to take
        self._failure: Exception | None = None  # of a round whose steps the run may never need
        self._places = [Place() for _ in range(envs)]  # as of the steps handed out
        self._current = Steps(np.empty((0, columns.width), np.float32))
        self._ahead: Steps | None = None  # the next round, once it is finished
        self._under_way, self._in_place, self._resumed = False, False, False

    def take(self, most: int) -> Steps:
        """At least one step. Unless it is lagged, it collects no further ahead than it must."""
        while not len(self._current.rows):
            if self._ahead is None and not self._under_way and not self._failure:
                self._start(most)
            self._finish()
            if self._failure:
                raise self._failure
            self._current, self._ahead = self._ahead or self._current, None
            if self._lagged:
                self._start(most)
        steps, self._current = self._current.part(slice(most)), self._current.part(slice(most, None))
        ended, cut_short = _advance(self._places, steps, self._columns)
        self._recent += ended
        self.episodes += len(ended) + cut_short
        if cut_short and self._resumed:
            self._resumed = False
            warnings.warn(
                "an episode in progress could not be played again (it is very long, or a seed does not "
                "decide it), so the run goes on with a new one, and will differ from an unbroken run",
                stacklevel=2,
            )
        return steps

    def _start(self, steps: int) -> None:
        places = None
        if not self._in_place:
            places = deepcopy(self._places)
            _advance(places, self._current, self._columns)
        most = self._rounds.most_ticks
        try:
            self._rounds.start(
                places, most if self._lagged else min(math.ceil(steps / len(self._places)), most)
            )
            self._under_way = self._in_place = True
        except Exception as failure:
            self._failure = failure

    def _finish(self) -> None:
        if self._under_way:
            self._under_way = False
            try:
                self._ahead, simulation, inference = self._rounds.finish()
                self.seconds["simulation"] += simulation
                self.seconds["inference"] += inference
            except Exception as failure:
                self._failure = failure

    def recent(self) -> Tally:
        """Of the episodes that have ended since the last call."""
        tally, self._recent = Tally.of(self._recent), []
        return tally

    def skip_episodes(self, count: int) -> None:
        """Before the first step: leave out that many seeds for each copy, which an earlier feed has had."""
        for place in self._places:
            place.episodes = count

    def longest_episode(self) -> int:
        """The steps so far of the longest episode in progress."""
        return max(place.length for place in self._places)

    def can_pause(self) -> bool:
        if self.stops_for_episodes:
            return not self._places[0].length
        return self._rounds.can_go_back or not self._shared

    def pause(self) -> None:
        """For an evaluation."""
        self._in_place = self._in_place and not self._shared

    def checkpoint(self) -> state.StateDict:
        """With the steps that are collected and not yet handed out, for which it waits."""
        self._finish()
        if self._failure:
            warnings.warn(f"collecting the steps after this checkpoint failed: {self._failure}", stacklevel=2)
        arrays = {"places": to_bytes([dataclasses.astuple(place) for place in self._places])}
        arrays |= {"episodes": np.array(self.episodes), "recent": to_bytes(list(map(list, self._recent)))}
        for name, steps in (("current", self._current), ("ahead", self._ahead)):
            if steps is not None:
                arrays |= {
                    f"{name}.rows": np.asarray(steps.rows),
                    f"{name}.infos": to_bytes(steps.infos or []),
                }
        return arrays

    def restore(self, arrays: state.StateDict) -> None:
        def steps(name: str) -> Steps:
            rows = arrays[f"{name}.rows"].reshape(-1, self._columns.width)
            return Steps(rows, from_bytes(arrays[f"{name}.infos"]) or None)

        self._places = [Place(*fields) for fields in from_bytes(arrays["places"])]
        self.episodes = int(arrays["episodes"])
        self._recent = [Episode(*fields) for fields in from_bytes(arrays["recent"])]
        self._current = steps("current")
        self._ahead = steps("ahead") if "ahead.rows" in arrays else None
        self._resumed = True
