"""Making a saved policy and an environment ready for each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minitensor.envs import make
from minitensor.envs.duel import Duel
from minitensor.envs.game import AGENTS, Game, game_in
from minitensor.policy.joined import JoinedPolicy
from minitensor.policy.policy import Policy, check_fits
from minitensor.policy.team import TeamPolicy


class JointPolicy:
    """A team's policy as a function of the joint observation."""

    has_memory = True

    def __init__(self, team: TeamPolicy, game: Game) -> None:
        self._team = team
        self._game = game
        policies = [team.of(name) for name in game.names]
        self._idle_actions = [own.actions.decode(np.zeros(own.actions.width)) for own in policies]

    def __call__(self, observation: Any) -> tuple[Any, ...]:
        actions = list(self._idle_actions)
        for seat in self._game.acting_seats():
            own = self._team.of(self._game.names[seat])
            mask = self._game.mask_of(seat) if own.uses_masks else None
            actions[seat] = own(observation[AGENTS][seat], mask=mask)
        return tuple(actions)

    def reset(self, rows: Any = None) -> None:
        self._team.reset()


def check_team_fits(policy: Policy, env: make.AnyEnv) -> None:
    game = game_in(env)
    if not isinstance(policy, TeamPolicy):
        raise ValueError(f"{make.id_of(env)} has many agents, and the policy was trained for one")
    if game is None:
        raise ValueError(f"the policy was trained on a PettingZoo environment, and {make.id_of(env)} is not")
    if missing := [name for name in game.names if name not in policy.agents]:
        raise ValueError(f"the policy was trained for {policy.agents}, and {make.id_of(env)} has {missing}")
    observation_space, action_space = make.spaces(env)
    for seat, name in enumerate(game.names):
        check_fits(policy.of(name), observation_space[AGENTS][seat], action_space[seat])


def duel_against(opponent: Policy, env: Any) -> Duel:
    game = game_in(env)
    if game is None or len(game.agents) != 2:
        players = len(game.agents) if game else 1
        raise ValueError(f"an opponent needs a game of two players, and {make.id_of(env)} has {players}")
    try:
        check_team_fits(opponent, env)
    except ValueError as error:
        raise ValueError(f"the opponent does not fit: {error}") from None
    return Duel(env, opponent)


def as_seen_by(policy: Policy, raw: Any) -> Any:
    """With the policy's preprocessing, or with its cameras if the environment has none of its own."""
    if isinstance(policy, JoinedPolicy):
        from minitensor.envs.camera.env import with_cameras  # here, so that others do not wait for MuJoCo

        return with_cameras(raw, policy.vision.camera)
    return policy.preprocessing.wrap(raw)


def staged(policy: Policy, raw: Any, opponent: Policy | None = None) -> tuple[Any, Callable[..., Any]]:
    """The environment as the policy knew it in training, and the function that chooses its actions."""
    game = game_in(raw)
    if not (game or opponent or isinstance(policy, TeamPolicy)):
        env = as_seen_by(policy, raw)
        check_fits(policy, *make.spaces(env))
        return env, policy

    check_team_fits(policy, policy.preprocessing.wrap(raw))
    assert game is not None and isinstance(policy, TeamPolicy)
    if opponent:
        raw = duel_against(opponent, raw)
    elif policy.is_self_play:
        raw = Duel(raw)
    return policy.preprocessing.wrap(raw), JointPolicy(policy, game)
