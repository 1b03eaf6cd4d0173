"""How an episode went."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Episode(NamedTuple):
    total_reward: float
    length: int
    success: float | None  # at the last step; None if the environment does not say


def success_in(info: Mapping[str, Any]) -> float | None:
    """Fetch calls it `is_success`, and the mazes `success`."""
    value = info.get("is_success", info.get("success"))
    if isinstance(value, float | np.floating) and math.isnan(value):
        raise ValueError('info["is_success"] is a NaN, and must be true or false')
    return None if value is None else float(np.all(value))


class Tally(NamedTuple):
    """Sums over episodes, so that several processes can add theirs up."""

    episodes: float = 0
    returns: float = 0
    successes: float = 0
    judged: float = 0  # episodes that said whether they were a success

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Tally:
        returns = [episode.total_reward for episode in episodes]
        successes = [episode.success for episode in episodes if episode.success is not None]
        return cls(len(episodes), sum(returns), sum(successes), len(successes))

    def averages(self) -> tuple[float | None, float | None]:
        """The mean return and the success rate. Some environments report success only when it happens."""
        if not self.episodes:
            return None, None
        success_rate = self.successes / self.episodes if self.judged else None
        return self.returns / self.episodes, success_rate


def averages(episodes: Sequence[Episode]) -> tuple[float | None, float | None]:
    return Tally.of(episodes).averages()
