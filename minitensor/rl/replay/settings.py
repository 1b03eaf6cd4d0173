"""A run's settings for its replay buffer, and the buffer that they describe."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minitensor.config.settings import Settings, setting
from minitensor.rl.replay.hindsight import STRATEGIES, HindsightReplay
from minitensor.rl.replay.ring import Replay
from minitensor.spaces.observations import Observations


@dataclass(frozen=True)
class ReplaySettings(Settings):
    buffer_size: int = setting(1_000_000, "transitions that the replay buffer keeps", 1)
    n_step: int = setting(1, "steps of real rewards in a target, before the critic takes over", 1)
    prioritized: bool = setting(False, "draw transitions more often the larger their last error was")
    priority_alpha: float = setting(0.6, "the error's power in a transition's chance", "[0, 1]")
    priority_beta: float = setting(0.5, "share of that bias which the losses' weights undo", "[0, 1]")
    compress_frames: bool = setting(True, "keep images compressed on the host, and not whole on the backend")
    her: str = setting("future", "where relabelled goals come from, if there are goals", (*STRATEGIES, "off"))
    her_fraction: float = setting(0.8, "share of each batch that is relabelled", "[0, 1]")
    her_redraws: int = setting(0, "times to draw again a step after which the achieved goal stays still", 0)
    her_noise: float = setting(
        0.0, "moves a new goal by up to this share of a gap between real ones", "[0, 1]"
    )
    symmetries: bool = setting(False, "mirror sampled steps by any symmetries that the environment declares")


def make_replay(
    spaces: tuple[Any, Any],
    goal_functions: Callable[[], tuple[Any, Any]],
    settings: ReplaySettings,
    **options: Any,
) -> Replay:
    """It uses hindsight wherever there are goals. `options` are more of `Replay`'s."""
    for name in ("n_step", "prioritized", "priority_alpha", "priority_beta", "compress_frames"):
        options[name] = getattr(settings, name)
    if settings.her == "off" or not Observations.of(spaces[0]).goal_width:
        return Replay(*spaces, **options)
    reward, terminated = goal_functions()
    if reward is None:
        raise ValueError(
            "the environment has goals but no compute_reward(achieved_goal, desired_goal, info), which "
            "hindsight needs: add that method, or set her=off"
        )
    options |= {"strategy": settings.her, "fraction": settings.her_fraction}
    options |= {"redraws": settings.her_redraws, "noise": settings.her_noise}
    return HindsightReplay(*spaces, reward, terminated, **options)
