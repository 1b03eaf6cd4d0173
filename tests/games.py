"""Tiny PettingZoo environments."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv, ParallelEnv


class Signals(ParallelEnv):
    """Each agent is paid for naming the number that it sees. Agent n leaves after `lives[n]` steps."""

    metadata = {"name": "signals", "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, lives=(2, 4, 4), render_mode=None):
        self.possible_agents = [f"agent_{number}" for number in range(len(lives))]
        self.lives = dict(zip(self.possible_agents, lives, strict=True))
        self.render_mode = render_mode
        self.bonus = 0.0

    def observation_space(self, agent):
        return Discrete(3)

    def action_space(self, agent):
        return Discrete(3)

    def look(self, agents):
        self.shown = {agent: int(self.random.integers(3)) for agent in agents}
        return {agent: self.encoded(agent, number) for agent, number in self.shown.items()}

    def encoded(self, agent, number):
        return number

    def pay(self, agent, action):
        return float(action == self.shown[agent]) + self.bonus

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.time = 0
        return self.look(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = {agent: self.pay(agent, action) for agent, action in actions.items()}
        ended = {agent: self.time >= self.lives[agent] for agent in actions}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return self.look(actions), rewards, ended, dict.fromkeys(actions, False), {a: {} for a in actions}

    def render(self):
        return np.full((16, 16, 3), 50 * self.time, np.uint8)


class Unlike(Signals):
    """The first agent steers with a Box and sees a Dict. The second has a mask in its info."""

    def __init__(self, render_mode=None):
        super().__init__((3, 3), render_mode)

    def observation_space(self, agent):
        return Dict(z=Box(-1, 1, (1,)), a=Discrete(2)) if agent == "agent_0" else Discrete(3)

    def action_space(self, agent):
        return Box(-2, 2, (1,)) if agent == "agent_0" else Discrete(4, start=-1)

    def encoded(self, agent, number):
        return {"z": np.float32([number - 1]), "a": 0} if agent == "agent_0" else number

    def pay(self, agent, action):
        if agent == "agent_0":
            return 1 - abs(float(action[0]) - (self.shown[agent] - 1))
        assert action != -1
        return super().pay(agent, action)

    def with_mask(self, infos):
        return infos | {"agent_1": {"action_mask": np.int8([0, 1, 1, 1])}}

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed)
        return observations, self.with_mask(infos)

    def step(self, actions):
        *result, infos = super().step(actions)
        return *result, self.with_mask(infos)


class Pictures(Signals):
    def observation_space(self, agent):
        return Box(0, 255, (12, 12, 1), np.uint8)

    def encoded(self, agent, number):
        image = np.zeros((12, 12, 1), np.uint8)
        image[4 * number : 4 * number + 4] = 255
        return image


class Recall(Signals):
    """The number to name is the one that the agent saw a step earlier."""

    def look(self, agents):
        self.earlier = self.shown if self.time else {}
        return super().look(agents)

    def pay(self, agent, action):
        return float(action == self.earlier.get(agent, action))


class Nim(AECEnv):
    """Take one or two sticks. Whoever takes the last one wins."""

    metadata = {"name": "nim"}  # noqa: RUF012
    possible_agents = ["first", "second"]  # noqa: RUF012

    def __init__(self, sticks=7):
        super().__init__()
        self.sticks = sticks

    def observation_space(self, agent):
        return Dict(observation=Discrete(self.sticks + 1), action_mask=gymnasium.spaces.MultiBinary(2))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return {"observation": self.left, "action_mask": np.int8([self.left > 0, self.left > 1])}

    def reset(self, seed=None, options=None):
        self.left = self.sticks
        self.agents = list(self.possible_agents)
        self.agent_selection = "first"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        assert action < self.left
        self.left -= int(action) + 1
        self.agent_selection = other = "second" if mover == "first" else "first"
        if not self.left:
            self.rewards = {mover: 1, other: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
