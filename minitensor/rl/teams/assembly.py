"""Putting together a run on a PettingZoo environment: what it may use, its wrappers, and its Team."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minitensor.envs.duel import Duel, is_zero_sum_duel
from minitensor.envs.game import STATE, Game, WithState, roles_in
from minitensor.policy.stage import duel_against
from minitensor.processes.ranks import seed_of
from minitensor.rl.agent import Agent, Task
from minitensor.rl.on_policy import OnPolicyAgent
from minitensor.rl.overrides import sees_only_observations
from minitensor.rl.teams.roles import learners_space
from minitensor.rl.teams.settings import TeamSettings
from minitensor.rl.teams.team import Team
from minitensor.runs.folder import POLICY_FILE
from minitensor.runs.policy_file import load_policy
from minitensor.spaces.actions import actions_of

_FOR_ONE_AGENT = ("demos", "init", "clip_rewards", "end_at_life_loss")


def settled_self_play(game: Game, wanted: Any) -> str:
    """The setting `self_play`, as "on" or "off"."""
    choice = TeamSettings(self_play=wanted).self_play
    if choice == "auto":
        return "on" if is_zero_sum_duel(game) else "off"
    if choice == "on" and len(game.agents) != 2:
        raise ValueError(f"self_play needs a game of two players, and this has {len(game.agents)}")
    return choice


def check_suits_game(agent: type[Agent], runner: str, values: Mapping[str, Any]) -> None:
    name = agent.__name__.lower()
    if not issubclass(agent, OnPolicyAgent) or runner != "sync" or values.get("slices", 1) > 1:
        raise ValueError(
            f"{name} with runner={runner} cannot train many agents. ppo, mappo, a2c, trpo and reinforce can, "
            "as can your own on-policy agent, with runner=sync"
        )
    if agent.info_keys or sees_only_observations(agent):
        raise ValueError(f"{name} has info_keys, an act() or an observe(), so it cannot train many agents")
    for setting in filter(values.get, _FOR_ONE_AGENT):
        raise ValueError(f"{setting} does not apply to a PettingZoo environment")
    if values.get("opponents") and values["self_play"] == "off":
        raise ValueError("opponents are for self-play: set self_play=on")


def as_trained(game: Any, agent: type[Agent], values: Mapping[str, Any], opponent: str = "") -> Any:
    """The game, in the wrappers that the run needs."""
    env = WithState(game) if agent.sees_global_state else game
    if opponent:
        policy = load_policy(opponent)
        try:
            return duel_against(policy, env)
        except ValueError as error:
            raise ValueError(f"{opponent}: {error}") from None
    return Duel(env) if values["self_play"] == "on" else env


def opponents_by_name(values: Mapping[str, Any]) -> dict[str, str]:
    """Each path, under a name that suits a column of metrics."""
    paths: dict[str, str] = {}
    for text in TeamSettings.among(values).opponents:
        path = Path(text).absolute()
        name = re.sub(r"\W+", "_", path.parent.name if path.name == POLICY_FILE else path.stem)
        paths[name if name not in paths else f"{name}_{len(paths) + 1}"] = text
    return paths


def make_team(
    game: Game, agent: type[Agent], task: Task, values: Mapping[str, Any], networks: Mapping[str, Any]
) -> Team:
    team_settings = TeamSettings.among(values)
    settings: Any = agent.settings_type.among(values)
    seats = roles_in(game, by_name=team_settings.self_play == "off")
    if not team_settings.share_policies:
        seats = {name: [seat] for seat, name in enumerate(game.names)}
    for role, network in networks.items():
        if len(seats) > 1 and hasattr(network, "parameters"):
            raise ValueError(
                f"this game has {len(seats)} policies, so {role} must be a function that makes one"
            )

    joint_space, action_spaces = task.spaces
    acting_at_once = 1 / len(game.agents) if game.takes_turns else 1  # the share of the agents
    learners: dict[str, Any] = {}
    for number, (name, own_seats) in enumerate(seats.items(), start=1):
        action_space = action_spaces[own_seats[0]]
        own = {"rollout": math.ceil(settings.rollout * len(own_seats) * acting_at_once)}
        own_values: dict[str, Any] = {**values, **own}
        if agent.sees_global_state:
            own_values["privileged"] = (*settings.privileged, STATE)
        if not actions_of(action_space).mask_width:
            own_values["masks"] = "off"
        own_task = task._replace(
            spaces=(learners_space(joint_space, own_seats[0]), action_space),
            seed=seed_of(task.seed, number),
            envs=task.envs * len(own_seats),
        )
        learners[name] = agent.for_run(own_task, own_values, **networks)
    return Team(game, task, learners, seats, settings, team_settings)
