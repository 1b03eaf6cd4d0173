"""Trying an environment with random actions, to find what would spoil a run before one starts."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import itertools
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import selection
from minitensor.envs import make, wrappers
from minitensor.envs.duel import is_zero_sum_duel
from minitensor.envs.episodes import LONGEST_UNLIMITED_EPISODE, Transition
from minitensor.envs.game import AGENTS, Game, game_in, roles_in
from minitensor.envs.global_random import usage_of
from minitensor.envs.goal_functions import goal_functions
from minitensor.envs.make import Env
from minitensor.envs.masks import has_masks
from minitensor.envs.outcome import success_in
from minitensor.envs.playing import play, random_action
from minitensor.rl.replay.hindsight import HindsightReplay
from minitensor.rl.replay.settings import ReplaySettings, make_replay
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import GOAL_KEYS, MASK_KEY, Observations
from minitensor.tasks import TensorEnv

_COMPARED_STEPS = 200
_LARGE_IMAGE = 128 * 128
_HOW_TO_SEED = (
    "Call super().reset(seed=seed), draw every random number from self.np_random, and set all of the "
    "state in reset(). Until then a seed does not decide a run, and a resumed one will differ"
)


class Finding(NamedTuple):
    level: str  # "ok", "warning" or "problem"
    text: str


def _failure(error: Exception) -> Finding:
    """Our own errors explain themselves. For one from the user's code, the place matters too."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if "unexpected keyword argument" in str(error) and ".reset()" in str(error):
        return Finding("problem", f"{error}. Define it as reset(self, *, seed=None, options=None)")
    if Path(frame.filename).is_relative_to(Path(__file__).parents[1]):
        return Finding("problem", str(error))
    return Finding("problem", f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})")


class _RandomPolicy:
    """The same seed gives the same actions."""

    def __init__(self, env: Env, seed: int) -> None:
        self._actions = actions_of(make.action_space(env))
        self._generator = np.random.default_rng(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `_masks` reports it
            self.uses_masks = has_masks(env)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        return random_action(self._actions, mask, self._generator)


def _masks(env: Env) -> Iterator[Finding]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if has_masks(env):
            yield Finding("ok", "it gives action masks, which agents obey")
    yield from (Finding("warning", str(one.message)) for one in caught if MASK_KEY in str(one.message))


def _random_episode(env: Env, seed: int, most: int) -> list[Transition]:
    observations = Observations.of(env.observation_space)
    steps: list[Transition] = []
    for step, _ in itertools.islice(play(env, _RandomPolicy(env, seed), seed), most):
        try:
            if any(observations.encode(seen).ndim != 1 for seen in (step.observation, step.next_observation)):
                raise ValueError(
                    f"an observation has more dimensions than its space ({observations.summary()})"
                )
            if not np.isfinite(step.reward):
                raise ValueError(f"the reward is {step.reward}, and must be a finite number")
        except (TypeError, ValueError) as error:
            cause = game.with_names(str(error)) if (game := game_in(env)) else error
            raise ValueError(f"at step {len(steps) + 1} of an episode, {cause}") from None
        steps.append(step._replace(info=copy.copy(step.info)))
    return steps


def _images(space: Any) -> Iterator[Finding]:
    for leaf in Observations.of(space, "auto").images.leaves:
        channels, height, width = leaf.planes
        yield Finding("ok", f"{leaf.name} is read as an image: {channels} channels of {height}×{width}")
        if height * width > _LARGE_IMAGE:
            yield Finding("warning", f"{leaf.name} is large, and slow to learn from. Set image_size=84")


def _spaces(env: Env) -> Iterator[Finding]:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            yield Finding("problem", f"there is no {name}: set self.{name} in __init__")
            continue
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                if name == "observation_space":
                    summary = Observations.of(env.observation_space).summary()
                else:
                    summary = actions_of(make.action_space(env)).summary()
        except (TypeError, ValueError) as error:
            yield _failure(error)
            continue
        yield Finding("ok", summary)
        if name == "observation_space":
            yield from _images(env.observation_space)
        for warning in caught:
            yield Finding("warning", str(warning.message))


def _roles(game: Game) -> Iterator[Finding]:
    """In place of `_spaces`. A Game cannot be made if its spaces are unsound."""
    observation_space, action_space = make.spaces(game)
    is_duel = False
    with contextlib.suppress(Exception):  # the random episode that follows reports it
        is_duel = is_zero_sum_duel(game)
    yield Finding(
        "ok", f"{len(game.agents)} agents, which act {'in turns' if game.takes_turns else 'at once'}"
    )
    for seats in roles_in(game, by_name=not is_duel).values():
        names = ", ".join(game.names[seat] for seat in seats)
        seen = Observations.of(observation_space[AGENTS][seats[0]]).summary()
        yield Finding("ok", f"one policy for {names}: {seen}; {actions_of(action_space[seats[0]]).summary()}")
        yield from _images(observation_space[AGENTS][seats[0]])
    if is_duel:
        yield Finding("ok", "it is a zero-sum game of two, so it trains by self-play")


def _ending(steps: list[Transition]) -> Iterator[Finding]:
    """In place of `_time_limit`, since many games end by their own rules."""
    if not (steps[-1].terminated or steps[-1].truncated):
        mend = "Truncate every agent after some number of steps"
        yield Finding("problem", f"an episode went on for {len(steps):,} steps. {mend}")


def _without_statistics(env: Env) -> Env:
    """What lies beneath every wrapper with running statistics, which make no two episodes alike."""
    for wrapper in wrappers.wrappers_of(env):
        if wrappers.keeps_statistics(wrapper):
            env = wrapper.env
    return env


def _bounds(env: Env, steps: list[Transition]) -> Iterator[Finding]:
    for leaf in Observations.of(env.observation_space).leaves:
        space: Any = env.observation_space
        for key in leaf.path:
            space = space[key]
        seen = [np.asarray(leaf.find(step.next_observation), space.dtype) for step in steps]
        if hasattr(space, "low") and any(((one < space.low) | (one > space.high)).any() for one in seen):
            reach = f"from {min(map(np.min, seen)):g} to {max(map(np.max, seen)):g}"
            yield Finding(
                "warning", f"{leaf.name} goes outside its space, {reach}. Training copes, but widen the Box"
            )


def _seeding(env: Env) -> Iterator[Finding]:
    observations = Observations.of(env.observation_space)

    def digest(observation: Any) -> bytes:
        vector = observations.encode(observation) + 0.0  # so that −0 and 0 have the same bytes
        return hashlib.sha256(vector.tobytes()).digest()

    def trace(seed: int) -> list[tuple[bytes, float]]:
        steps = _random_episode(env, seed, _COMPARED_STEPS)
        rows = [(digest(step.next_observation), step.reward) for step in steps]
        return [(digest(steps[0].observation), 0.0), *rows]

    first = trace(1)
    other = trace(2)
    again = trace(1)
    if first[0] != again[0]:
        yield Finding("problem", f"reset(seed=1) gave two different starts. {_HOW_TO_SEED}")
    elif first != again:
        pairs = itertools.zip_longest(first, again)
        step = next(number for number, (once, twice) in enumerate(pairs) if once != twice)
        yield Finding("problem", f"the same seed and actions gave a different step {step}. {_HOW_TO_SEED}")
    elif make.is_atari(env):  # its no-ops and sticky actions need not show in the first frame
        yield Finding("ok", "a seed and the actions decide a game")
    elif (
        not game_in(env) and other[0] == first[0] and all(trace(seed)[0] == first[0] for seed in range(3, 8))
    ):
        source = "minitensor.rand" if isinstance(env.unwrapped, TensorEnv) else "self.np_random"
        yield Finding(
            "warning",
            f"every seed gives the same start, so evaluation sees nothing new. Draw it from {source}",
        )
    else:
        yield Finding("ok", "a seed and the actions decide an episode")


def _global_generators(env: Env) -> Iterator[Finding]:
    if usage_of(env).draws:
        yield Finding(
            "warning",
            "it draws from np.random or random. Training seeds those for each copy, which slows every step. "
            "Draw from self.np_random instead",
        )


def _time_limit(env: Env, steps: list[Transition]) -> Iterator[Finding]:
    mend = "Register it with max_episode_steps=N, or wrap it in gymnasium.wrappers.TimeLimit"
    limit = make.time_limit(env)
    if not limit and steps[-1].truncated:
        limit = len(steps)
    if limit:
        yield Finding("ok", f"episodes are cut off at {limit:,} steps")
    elif steps[-1].terminated:
        text = "no time limit was seen, so a policy that avoids the end would never finish an episode"
        yield Finding(
            "warning",
            f"{text}. {mend}. If `terminated` stands for time running out, return `truncated` instead",
        )
    else:
        yield Finding(
            "problem", f"there is no time limit: an episode went on for {len(steps):,} steps. {mend}"
        )


def _goals(env: Env, steps: list[Transition]) -> Iterator[Finding]:
    observations = Observations.of(env.observation_space)
    if not observations.goal_width:
        if found := {key for leaf in observations.leaves for key in leaf.path[:1] if key in GOAL_KEYS}:
            yield Finding("warning", f"it has {found.pop()} alone. Hindsight needs both of {GOAL_KEYS}")
        return
    with warnings.catch_warnings(record=True) as caught, selection.using(selection.named("numpy")):
        warnings.simplefilter("always")
        replay = make_replay(
            make.spaces(env), lambda: goal_functions(env), ReplaySettings(), capacity=len(steps), seed=0
        )
        if isinstance(replay, HindsightReplay):
            replay.labeller.checks_left = len(steps)  # training compares only the first few
        for step in steps:
            replay.add(*step)
        replay.sample(64)
    ours = [str(warning.message) for warning in caught if "compute_" in str(warning.message)]
    yield from (Finding("problem", text) for text in ours)
    if not ours:
        yield Finding("ok", "compute_reward takes batches, and agrees with step()")
    if all(success_in(step.info) is None for step in steps):
        yield Finding("warning", 'no success rate can be shown. Set info["is_success"] at every step')


def findings(env: Env, whole: make.AnyEnv | None = None) -> Iterator[Finding]:
    """`whole` is the vector environment that `env` is a copy in, if there is one.

    It stops early where a problem makes the later checks meaningless.
    """
    game = game_in(env)
    about_spaces = list(_roles(game) if game else _spaces(env))
    yield from about_spaces
    for name, scaled in make.statistics_wrappers(whole or env, env).items():
        yield Finding("warning", wrappers.statistics_warning(name, scaled))
    if any(finding.level == "problem" for finding in about_spaces):
        return
    longest = min(make.time_limit(env) or LONGEST_UNLIMITED_EPISODE, LONGEST_UNLIMITED_EPISODE)
    try:
        steps = _random_episode(env, 0, longest)
    except Exception as error:
        yield _failure(error)
        return
    yield Finding("ok", "reset() and step() return what they should")
    checks = [
        _bounds(env, steps),
        _masks(env),
        _seeding(_without_statistics(env)),
        _global_generators(env),
        _ending(steps) if game else _time_limit(env, steps),
        _goals(env, steps),
    ]
    for check in checks:
        try:
            yield from check
        except Exception as error:
            yield _failure(error)
