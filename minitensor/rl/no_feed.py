"""A feed for an agent that learns without an environment."""

from __future__ import annotations

import numpy as np

from minitensor import state
from minitensor.envs.outcome import Tally
from minitensor.envs.steps import Steps


class NoFeed:
    """It has `Feed`'s methods, and its steps are empty."""

    in_background = stops_for_episodes = False
    episodes = 0

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def take(self, most: int) -> Steps:
        return Steps(np.empty((most, 0), np.float32))

    def recent(self) -> Tally:
        return Tally()

    def can_pause(self) -> bool:
        return True

    def pause(self) -> None:
        pass

    def skip_episodes(self, count: int) -> None:
        pass

    def checkpoint(self) -> state.StateDict:
        return {"episodes": np.array(self.episodes)}

    def restore(self, arrays: state.StateDict) -> None:
        pass
