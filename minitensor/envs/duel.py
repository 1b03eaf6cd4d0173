"""A game of two players, as one of them sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from minitensor.envs.episodes import FIRST_TRAINING_SEED
from minitensor.envs.game import STATUS, Game, GameWrapper, Status
from minitensor.envs.playing import random_action
from minitensor.spaces.actions import actions_of

SIDES = "sides"  # in the joint observation: the learner's seat, and a uniform draw for choosing its opponent
_RANDOM_OPENING = 2  # steps; without them, two deterministic policies would play only two different games
_PROBED_GAMES = 20
_LONGEST_PROBE = 2000  # steps, over all those games


class Duel(GameWrapper):
    """The reward is the learner's, and a success is a win. The learner's seat alternates with the seed.

    In training, the agent gives both players' actions. In evaluation, which has its own seeds, the other
    player is `opponent`: a team's policy, or None for random play.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], opponent: Callable[..., Any] | None = None) -> None:
        super().__init__(env)
        self._opponent: Any = opponent
        own_spaces: Any = env.action_space
        self._actions = [actions_of(space) for space in own_spaces]
        self.add_key(SIDES, 2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        seed = seed or 0
        self._random = np.random.default_rng(seed // 2)  # so that both sides get each opening
        self._learner = seed % 2
        self._sides = np.array([self._learner, self._random.random()], np.float32)
        self._is_evaluation = seed < FIRST_TRAINING_SEED
        self._length = 0
        if self._opponent:
            self._opponent.reset()
        return {**observation, SIDES: self._sides}, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._is_evaluation:
            action = list(action)
            for seat in self.game.acting_seats():
                action[seat] = self._evaluated_action(seat, action[seat])
        self._length += 1
        observation, _, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            returns = self.game.returns
            info["is_success"] = returns[self._learner] > returns[1 - self._learner]
        reward = float(Status.of(observation[STATUS]).reward[self._learner])
        return {**observation, SIDES: self._sides}, reward, terminated, truncated, info

    def _evaluated_action(self, seat: int, own: Any) -> Any:
        game = self.game
        is_opening = self._opponent is not None and self._length < _RANDOM_OPENING
        if seat == self._learner and not is_opening:
            return own
        if is_opening or self._opponent is None:
            return random_action(self._actions[seat], game.mask_of(seat), self._random)
        mask = game.mask_of(seat) if game.action_masks and self._actions[seat].mask_width else None
        return self._opponent(game.observation_of(seat), mask=mask, agent=game.names[seat])


def is_zero_sum_duel(game: Game) -> bool:
    """Whether it has two players, and in random play one wins just what the other loses."""
    if len(game.agents) != 2:
        return False
    duel = Duel(game)
    random = np.random.default_rng(0)
    actions = actions_of(game.action_space)
    has_winner = False
    steps = 0
    for seed in range(_PROBED_GAMES):
        duel.reset(seed=seed)
        while game.acting_seats() and steps < _LONGEST_PROBE:
            duel.step(random_action(actions, game.joint_mask(), random))
            steps += 1
        if game.acting_seats():  # it is unfinished, and a reward may yet be on its way to one player
            break
        first, second = game.returns
        if not np.isclose(first, -second):
            return False
        has_winner = has_winner or not np.isclose(first, 0)
    return has_winner
