"""The settings that a run has only on a PettingZoo environment."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from minitensor.config.settings import Settings, keys, setting, switch

MOST_POOLED = 1000


def _paths(name: str, value: Any) -> tuple[str, ...]:
    parts = [value] if isinstance(value, os.PathLike) else value
    if isinstance(parts, list | tuple):
        parts = [os.fspath(part) if isinstance(part, os.PathLike) else part for part in parts]
    return keys(name, parts)


@dataclass(frozen=True)
class TeamSettings(Settings):
    share_policies: bool = setting(True, "agents that are alike share one policy")
    self_play: str = setting(
        "auto",
        "train against past policies: on, off, or auto, in a zero-sum game of two",
        switch("on", "auto"),
    )
    pool_size: int = setting(20, "how many past policies self-play keeps", 1)
    pool_every: int = setting(20_000, "steps between additions to that pool", 1)
    pool_share: float = setting(0.5, "share of the games that are against the pool, not itself", "[0, 1]")
    opponents: tuple[str, ...] = setting((), "runs or policy files to evaluate against as well", _paths)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool_size > MOST_POOLED:
            raise ValueError(f"pool_size must be at most {MOST_POOLED:,}, got {self.pool_size:,}")
