"""What a run keeps of its steps' infos: sums for `log_info`, and the infos themselves for a callback."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minitensor.envs.outcome import Episode
from minitensor.spaces.schema import Steps


class InfoTally:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self.sums = np.zeros((2, len(keys)))  # for each key: the sum of its values, and their count
        self.keeps_all = False
        self._kept: list[Mapping[str, Any]] = []

    def add(self, steps: Steps, ended: Sequence[Episode]) -> None:
        """`ended` are the episodes that these steps end, in order."""
        infos = steps.infos or ()
        for at, key in enumerate(self._keys):
            values = [_number(key, info[key]) for info in infos if info.get(key) is not None]
            self.sums[:, at] += sum(values), len(values)
        if self.keeps_all and infos:
            copies = [dict(info) for info in infos]  # a buffer may keep the originals
            last_steps = np.flatnonzero(steps["terminated"] + steps["truncated"])
            for row, episode in zip(last_steps, ended, strict=True):
                copies[row].setdefault("episode", {"r": episode.total_reward, "l": episode.length})
            self._kept += copies

    def take(self) -> list[Mapping[str, Any]]:
        kept = self._kept
        self._kept = []
        return kept


def _number(key: str, value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "fiub" or not np.isfinite(array):
        raise ValueError(f"log_info names {key!r}, so info[{key!r}] must be one finite number; got {value!r}")
    return float(array.item())
