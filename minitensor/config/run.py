"""The settings that every run has, whatever its agent."""

from __future__ import annotations

import math
from dataclasses import dataclass

from minitensor.config.settings import Settings, keys, setting


@dataclass(frozen=True)
class RunSettings(Settings):
    steps: int = setting(100_000, "environment steps to train for", 1)
    seed: int = setting(0, "decides the weights, the exploration, the sampling and the episodes", 0)
    envs: int = setting(1, "copies of the environment, which take their steps together", 1)
    log_every: int = setting(1000, "steps between rows of metrics", 1)
    eval_every: int = setting(10_000, "steps between evaluations; 0 evaluates only at the end", 0)
    eval_episodes: int = setting(10, "episodes in an evaluation; 0 turns evaluation off", 0)
    checkpoint_every: int = setting(100_000, "steps between checkpoints; 0 saves only on stopping", 0)
    stop_at_return: float = setting(math.inf, "stop once an evaluation's return reaches this", "(-inf, inf]")
    stop_at_success: float = setting(math.inf, "stop once its success rate reaches this share", "[0, inf]")
    max_minutes: float = setting(math.inf, "stop, with a checkpoint, after this much time", "(0, inf]")
    log_info: tuple[str, ...] = setting((), "keys of the steps' infos, whose means are logged", keys)
    tensorboard: bool = setting(False, "also log the metrics for TensorBoard")
    worker_timeout: float = setting(
        120.0, "seconds that a worker may take to start, or for a step", "(0, inf)"
    )
    image_size: tuple[int, ...] = setting((), "resize images to [height, width], or to a square", 1)
    grayscale: bool = setting(False, "turn colour images grey")
    frame_stack: int = setting(1, "how many of the latest images the agent sees", 1)
    clip_rewards: bool = setting(False, "learn from the sign of each reward; reported returns stay unclipped")
    end_at_life_loss: bool = setting(False, 'learn as if an episode ended when info["lives"] falls')

    def __post_init__(self) -> None:
        super().__post_init__()
        if 1 < self.stop_at_success < math.inf:
            raise ValueError(f"stop_at_success is a share, as in 0.95; got {self.stop_at_success:g}")
        if min(self.stop_at_return, self.stop_at_success) < math.inf and not (
            self.eval_episodes and self.eval_every
        ):
            raise ValueError(
                "stopping at a score needs evaluations: set eval_every and eval_episodes above 0"
            )
