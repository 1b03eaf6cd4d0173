"""The policies of a game's agents, as one policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minitensor import state
from minitensor.checks import unknown
from minitensor.envs.preprocessing import Preprocessing
from minitensor.policy.policy import Policy

Role = tuple[Sequence[str], Policy]  # the agents that share a policy, and that policy


class TeamPolicy(Policy):
    """Call it with one agent's observation and name. Each agent has its own memory.

    If all the agents share one policy, the name may be left out. What it inherits describes the first role.
    """

    def __init__(self, roles: Sequence[Role], is_self_play: bool = False, compile: bool = False) -> None:
        first = roles[0][1]
        super().__init__(first.observations, first.actions, first.trace, compile)
        self.uses_masks = first.uses_masks
        self.roles = list(roles)
        self.is_self_play = is_self_play
        self._by_agent: dict[str, Policy] = {}
        for agents, shared in roles:
            for agent in agents:
                own = Policy(shared.observations, shared.actions, shared.trace, compile)
                own.uses_masks = shared.uses_masks
                self._by_agent[agent] = own
        self.agents = list(self._by_agent)

    def of(self, agent: Any) -> Policy:
        """That agent's own policy."""
        if str(agent) not in self._by_agent:
            raise unknown("agent", agent, self._by_agent)
        return self._by_agent[str(agent)]

    def __call__(self, observation: Any, *, mask: Any = None, agent: Any = None) -> Any:
        if agent is not None:
            return self.of(agent)(observation, mask=mask)
        if len(self.roles) > 1 or self.has_memory:
            raise ValueError(f"say whose observation this is, with agent=: one of {', '.join(self.agents)}")
        return super().__call__(observation, mask=mask)

    def reset(self, rows: Any = None) -> None:
        for own in self._by_agent.values():
            own.reset(rows)

    def describe(self) -> tuple[dict[str, Any], state.StateDict]:
        roles = []
        arrays: state.StateDict = {}
        for number, (agents, policy) in enumerate(self.roles):
            description, constants = policy.describe()
            roles.append({"agents": list(agents), "policy": description})
            arrays |= state.prefixed(f"role{number}", constants)
        team = {"roles": roles, "is_self_play": self.is_self_play}
        return team | {"preprocessing": self.preprocessing.describe()}, arrays

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], arrays: state.StateDict, compile: bool = False
    ) -> TeamPolicy:
        roles = []
        for number, role in enumerate(description["roles"]):
            policy = Policy.from_description(role["policy"], state.under(f"role{number}", arrays))
            roles.append((list(map(str, role["agents"])), policy))
        team = cls(roles, bool(description["is_self_play"]), compile)
        team.preprocessing = Preprocessing(**description["preprocessing"])
        return team
