"""Playing with a policy, which may want masks, and may have a memory that each episode starts anew."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from minitensor.envs import make
from minitensor.envs.copies import Copies, SeparateCopies
from minitensor.envs.episodes import Transition
from minitensor.envs.masks import MaskReader
from minitensor.envs.outcome import Episode, success_in
from minitensor.spaces.actions import Actions, actions_of
from minitensor.spaces.observations import Observations, row_of


def random_action(actions: Actions, mask: Any, generator: np.random.Generator) -> Any:
    """Uniform among those that the mask allows, if there is one."""
    encoded = generator.uniform(-1, 1, actions.box_width).tolist()
    if choices := actions.choices:
        allowed = np.ones(choices.mask_width) if mask is None else mask
        for flags in np.split(allowed, np.cumsum(choices.counts)[:-1]):
            encoded.append(generator.choice(np.flatnonzero(flags)))
    return actions.decode(np.array(encoded, np.float64))


class Player:
    """Chooses the actions of some copies of `env`.

    The policy is any function of an observation. If its attribute `uses_masks` is true it also gets `mask=`,
    and if its `has_memory` is true, its `reset` is called as episodes begin.
    """

    def __init__(self, policy: Callable[..., Any], env: make.AnyEnv, copies: Copies) -> None:
        self._policy = policy
        self._copies = copies
        self._count = len(copies.observations)
        self._space, action_space = make.spaces(env)
        self._layout = Observations.of(self._space)
        self._masks = None
        if getattr(policy, "uses_masks", False):
            self._masks = MaskReader(copies, self._layout, actions_of(action_space))
        self._reset_policy = policy.reset if getattr(policy, "has_memory", False) else None  # type: ignore[attr-defined]
        if self._reset_policy:
            self._reset_policy()

    def choose_actions(self, beginners: Sequence[int] = ()) -> Sequence[Any]:
        """`beginners` are the copies that are at an episode's first step."""
        if self._reset_policy and beginners:
            self._reset_policy(beginners)
        observations = self._copies.observations
        options = {"mask": self._masks.before(range(self._count))} if self._masks else {}
        if self._count == 1:
            return [self._policy(observations[0], **{name: rows[0] for name, rows in options.items()})]
        if isinstance(self._space, spaces.Box) and self._space.dtype == np.uint8:
            batch = np.stack(observations)  # frames need no trip through float32
        else:
            batch = self._layout.decode(self._layout.encode_each(observations))
        actions = self._policy(batch, **options)
        return [row_of(actions, at) for at in range(self._count)]


def play(env: make.Env, policy: Callable[..., Any], seed: int) -> Iterator[tuple[Transition, Episode]]:
    """Each step of one episode, with the episode's outcome so far."""
    copies = SeparateCopies([env])
    player = Player(policy, env, copies)
    copies.reset({0: seed})
    total_reward = 0.0
    for length in itertools.count(1):
        (step,) = copies.step(player.choose_actions())
        total_reward += step.reward
        yield step, Episode(total_reward, length, success_in(step.info))
        if step.terminated or step.truncated:
            return
