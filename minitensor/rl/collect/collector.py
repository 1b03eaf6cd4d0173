"""Collector: where a runner gets its steps."""

from __future__ import annotations

import numpy as np

from minitensor import state
from minitensor.envs.changes import EnvChange
from minitensor.envs.outcome import Tally
from minitensor.rl.collect.infos import InfoTally
from minitensor.spaces.schema import Schema, Steps


class Collector:
    """This base class steps no environment, and gives blank steps. It serves agents that need none."""

    in_background = False  # whether other processes collect while the learner works
    shares_env = False  # whether it steps the environment that evaluation uses
    waits_for_episode_end = False  # before an evaluation

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.infos = InfoTally(())
        self.seconds = {"simulation": 0.0, "inference": 0.0}  # since the runner last set them to 0

    def take(self, most: int) -> Steps:
        """The next steps: at least one, and at most `most`."""
        return self.schema.allocate(most, make=np.zeros)

    def episodes(self) -> int:
        """How many have ended."""
        return 0

    def recent(self) -> Tally:
        """The episodes that have ended since the last call."""
        return Tally()

    def longest_episode(self) -> int:
        """The steps so far of the longest episode in progress."""
        return 0

    def skip_episodes(self, count: int) -> None:
        """Before the first step, leave out that many seeds for each copy. An earlier run has had them."""

    def pause(self, must: bool) -> bool:
        """Make way for an evaluation, if this is a time for one or it `must`. Returns whether it did."""
        return True

    def change_envs(self, change: EnvChange) -> None:
        """Apply it to every copy, before the next steps are collected."""

    def checkpoint(self) -> state.StateDict:
        return {"episodes": np.array(self.episodes())}

    def restore(self, arrays: state.StateDict) -> None:
        pass
