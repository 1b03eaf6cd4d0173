"""Playing one game on our emulator and on ALE, with the same actions, and comparing every frame."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ale_py
import gymnasium
import numpy as np

import minitensor.tasks  # noqa: F401 - registers the games

RAW = {"frameskip": 1, "repeat_action_probability": 0.0, "obs_type": "rgb"}
_POLICY_FRAMESKIP = 4
_EXPLORATION = 0.02


class Comparison(NamedTuple):
    frames: int  # that were played
    games: int  # that ended
    rewards: int  # frames with one
    equal_pixels: float  # a share
    mismatch: str  # what differed at the last frame, if the comparison stopped there


def random_actions(game: str, seed: int, longest_hold: int = 1) -> Iterator[int]:
    """An action for each frame. Each is held for up to `longest_hold` frames."""
    rng = np.random.default_rng(seed)
    choices = gymnasium.make(f"minitensor/{game}-v0").action_space.n
    while True:
        yield from itertools.repeat(int(rng.integers(choices)), rng.integers(longest_hold) + 1)


def policy_actions(game: str, seed: int, policy: Callable[[Any], Any]) -> Iterator[int]:
    """The policy watches a third console. A few random actions keep it from repeating one rally."""
    rng = np.random.default_rng(seed)
    env = gymnasium.make(f"minitensor/{game}-v0", repeat_action_probability=0.0, noop_max=0)
    frames = gymnasium.make(f"minitensor/{game}-v0", **RAW | {"obs_type": "ram"})
    observation, _ = env.reset(seed=seed)
    frames.reset(seed=seed)
    while True:
        action = int(rng.integers(env.action_space.n) if rng.random() < _EXPLORATION else policy(observation))
        observation, _, is_over, _, _ = env.step(action)
        for _ in range(_POLICY_FRAMESKIP):
            yield action
            if frames.step(action)[2]:  # a game can end in the middle of a step
                break
        if is_over:
            observation, _ = env.reset()
            frames.reset()


def _facts(env: Any, reward: float, is_over: bool, info: dict[str, Any]) -> dict[str, object]:
    ram = env.unwrapped.ale.getRAM().tobytes()
    return {"RAM": ram, "reward": reward, "ending": is_over, "lives": info["lives"]}


def compare(game: str, actions: Iterator[int], frames: int, seed: int) -> Comparison:
    """From a reset, and through the resets that follow each ending."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    envs = gymnasium.make(f"minitensor/{game}-v0", **RAW), gymnasium.make(f"ALE/{game}-v5", **RAW)
    games = rewards = wrong_pixels = 0
    mismatch = ""
    is_over = False
    for frame in range(frames):
        action = None if frame == 0 or is_over else next(actions)
        screens = []
        facts = []
        for env in envs:
            if action is None:
                screen, info = env.reset(seed=seed if frame == 0 else None)
                reward, is_over = 0, False
            else:
                screen, reward, is_over, _, info = env.step(action)
            screens.append(screen)
            facts.append(_facts(env, reward, is_over, info))
        games += is_over
        rewards += reward != 0
        if not np.array_equal(*screens):
            wrong_pixels += np.count_nonzero((screens[0] != screens[1]).any(axis=2))
        if mismatch := ", ".join(name for name, ours in facts[0].items() if ours != facts[1][name]):
            break
    played = frame + 1
    return Comparison(played, games, rewards, 1 - wrong_pixels / (played * screen[..., 0].size), mismatch)
