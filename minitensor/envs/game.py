"""Game: a PettingZoo environment as one Gymnasium environment, with a joint observation and action.

So whatever steps, copies, resumes, evaluates or films an environment can do so with many agents too.
"""

from __future__ import annotations

import copy
import re
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from minitensor.backends.dtypes import Array
from minitensor.envs.outcome import success_in
from minitensor.envs.seats import Arrivals, InTurns, Simultaneous
from minitensor.spaces.actions import actions_of
from minitensor.spaces.masks import mask_rows
from minitensor.spaces.observations import MASK_KEY, Observations, is_a

# The keys of a joint observation.
AGENTS = "agents"  # each agent's latest observation
STATUS = "status"  # the fields of `Status`, one after another
STATE = "global_state"  # only under `WithState`

MOST_AGENTS = 1000


class Status(NamedTuple):
    """Each field has a number for each agent, along its last axis."""

    acts: Any  # 1 if the agent is to act now
    reward: Any  # what it has just received
    terminated: Any
    truncated: Any

    @classmethod
    def of(cls, flat: Any) -> Status:
        """Views of an array or a tensor (..., 4 × agents)."""
        count = flat.shape[-1] // len(cls._fields)
        return cls._make(flat[..., at * count : (at + 1) * count] for at in range(len(cls._fields)))


def _placeholder(space: Any) -> Any:
    """Some fixed member of the space, for an agent that has seen nothing yet."""
    own = copy.deepcopy(space)
    own.seed(0)
    return own.sample()


class Game(gymnasium.Env[Any, Any]):
    """An action has a part for every agent, and those of the agents that do not act are ignored.

    The reward is the mean over the agents. An episode lasts until every agent has left.
    """

    def __init__(self, env: Any) -> None:
        self.pettingzoo = env
        self.agents = list(getattr(env, "possible_agents", None) or ())
        if not 0 < len(self.agents) <= MOST_AGENTS:
            raise ValueError(
                f"a PettingZoo environment must list from 1 to {MOST_AGENTS:,} agents in possible_agents, "
                f"got {len(self.agents):,}"
            )
        self.names = [str(agent) for agent in self.agents]
        self.takes_turns = is_a(env, "AECEnv")
        self._rules = InTurns(env) if self.takes_turns else Simultaneous(env)
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}

        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env, "render_mode", None)
        name = str(self.metadata.get("name") or type(env.unwrapped).__name__)
        self.spec = EnvSpec(re.sub(r"[^\w.]+", "_", name))

        seen = spaces.Tuple([env.observation_space(agent) for agent in self.agents])
        status = spaces.Box(-np.inf, np.inf, (len(Status._fields) * len(self.agents),), np.float32)
        self.observation_space = spaces.Dict([(AGENTS, seen), (STATUS, status)])
        own_actions = [env.action_space(agent) for agent in self.agents]
        self.action_space = spaces.Tuple(own_actions)
        self._placeholders = [_placeholder(space) for space in seen]

        self._mask_widths = [actions_of(space).mask_width for space in own_actions]
        self._has_own_mask = [
            0 < width == Observations.of(space).own_mask_width
            for space, width in zip(seen, self._mask_widths, strict=True)
        ]
        self.reset(seed=0)  # only an info shows whether it has masks
        has_masks = any(self._has_own_mask) or any(MASK_KEY in one.info for one in self._acting.values())
        self.action_masks = self.joint_mask if has_masks and any(self._mask_widths) else None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._latest = list(self._placeholders)
        self.returns = [0.0] * len(self.agents)
        """Each agent's return so far."""
        self._successes: list[float] = []
        observation, info = self._receive(self._rules.reset(seed))
        if not self._acting:
            raise ValueError("no agent is to act after reset(): set env.agents there")
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        arrivals = self._rules.step({agent: action[self._seats[agent]] for agent in self._acting})
        observation, info = self._receive(arrivals)
        reward = sum(arrival.reward for arrival in arrivals.values()) / len(self.agents)
        if self._acting:
            return observation, reward, False, False, info

        info |= {f"return_{name}": total for name, total in zip(self.names, self.returns, strict=True)}
        if self._successes:
            info["is_success"] = all(self._successes)
        truncated = any(arrival.truncated for arrival in arrivals.values())
        return observation, reward, not truncated, truncated, info

    def _receive(self, arrivals: Arrivals) -> tuple[Any, dict[str, Any]]:
        """The joint observation, and the agents' infos by name."""
        status = np.zeros((len(Status._fields), len(self.agents)), np.float32)
        self._acting: Arrivals = {}
        infos: dict[str, Any] = {}
        for agent, arrival in arrivals.items():
            if agent not in self._seats:
                raise ValueError(f"the agent {agent!r} is not in possible_agents, {self.agents}")
            seat = self._seats[agent]
            acts = not (arrival.terminated or arrival.truncated)
            status[:, seat] = Status(acts, arrival.reward, arrival.terminated, arrival.truncated)
            self.returns[seat] += arrival.reward
            if arrival.observation is not None:
                self._latest[seat] = arrival.observation
            if arrival.info:
                infos[self.names[seat]] = arrival.info
            if acts:
                self._acting[agent] = arrival
            elif (success := success_in(arrival.info)) is not None:
                self._successes.append(success)
        return {AGENTS: tuple(self._latest), STATUS: status.ravel()}, infos

    def acting_seats(self) -> list[int]:
        return [self._seats[agent] for agent in self._acting]

    def observation_of(self, seat: int) -> Any:
        return self._latest[seat]

    def mask_of(self, seat: int) -> Array:
        """It allows everything if the agent has no mask, or is not to act."""
        width = self._mask_widths[seat]
        arrival = self._acting.get(self.agents[seat])
        mask = None
        if arrival and width:
            mask = arrival.observation[MASK_KEY] if self._has_own_mask[seat] else arrival.info.get(MASK_KEY)
        return np.ones(width, np.float32) if mask is None else mask_rows(mask, 1, width).reshape(width)

    def joint_mask(self) -> Array:
        return np.concatenate([self.mask_of(seat) for seat in range(len(self.agents))])

    def with_names(self, message: str) -> str:
        """A message about the joint observation, with the agents' names in place of their seats."""
        place = rf"observation\['{AGENTS}'\]\[(\d+)\]"
        return re.sub(place, lambda match: f"{self.names[int(match[1])]}'s observation", message)

    def render(self) -> Any:
        return self.pettingzoo.render()

    def close(self) -> None:
        self.pettingzoo.close()


def game_in(env: Any) -> Game | None:
    inner = env.unwrapped
    return inner if isinstance(inner, Game) else None


def check_has_one_agent(env: Any, command: str) -> None:
    if game_in(env):
        raise ValueError(f"{command} takes an environment with one agent, and {env.spec.id} is PettingZoo's")


class GameWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that a run's settings put around a Game. It adds one key to the joint observation."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        game = game_in(env)
        assert game is not None
        self.game = game

    def add_key(self, key: str, width: int) -> None:
        joint: Any = self.env.observation_space
        added = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.observation_space = spaces.Dict([*joint.items(), (key, added)])


def wrapped_like(model: Any, env: Any) -> Any:
    """`env`, in the same GameWrappers as `model`."""
    return type(model)(wrapped_like(model.env, env)) if isinstance(model, GameWrapper) else env


class WithState(GameWrapper):
    """Adds the environment's `state()`. If it has none, every agent's latest observation stands for it."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        inner = self.game.pettingzoo
        joint: Any = self.game.observation_space
        self._layout = Observations.of(joint[AGENTS])
        try:
            width = len(self._own_state()) if hasattr(inner, "state") else 0
        except NotImplementedError:
            width = 0
        self._has_state = width > 0
        self.add_key(STATE, width or self._layout.width)

    def _own_state(self) -> Array:
        inner = self.game.pettingzoo
        state = inner.state()
        if isinstance(state, dict | tuple) and hasattr(inner, "state_space"):
            return Observations.of(inner.state_space).encode(state)
        return np.array(state, np.float32).ravel()

    def _with_state(self, observation: Any) -> Any:
        state = self._own_state() if self._has_state else self._layout.encode(observation[AGENTS])
        return {**observation, STATE: state}

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return self._with_state(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._with_state(observation), reward, terminated, truncated, info


class KeepReturns(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps each agent's return in every episode that ends."""

    def __init__(self, env: gymnasium.Env[Any, Any], game: Game) -> None:
        super().__init__(env)
        self._game = game
        self.returns: dict[str, list[float]] = {name: [] for name in game.names}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if not self._game.acting_seats():
            for name, total in zip(self._game.names, self._game.returns, strict=True):
                self.returns[name].append(total)
        return result


def roles_in(game: Game, by_name: bool = True) -> dict[str, list[int]]:
    """The seats of the agents that are alike, by a name for each group.

    Agents are alike if they have the same spaces. With `by_name`, those that are named as PettingZoo's are,
    such as red_0 and blue_0, must also have the same type.
    """
    joint: Any = game.observation_space
    actions: Any = game.action_space
    traits = []
    for seat, name in enumerate(game.names):
        match = re.fullmatch(r"(.+)_\d+", name)
        traits.append((match[1] if match and by_name else "", joint[AGENTS][seat], actions[seat]))
    groups: dict[int, list[int]] = {}  # by the first seat
    for seat, own in enumerate(traits):
        first = next((first for first in groups if traits[first] == own), seat)
        groups.setdefault(first, []).append(seat)
    return {game.names[first]: seats for first, seats in groups.items()}
