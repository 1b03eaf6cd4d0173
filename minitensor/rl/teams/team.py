"""Team: the learners of a game's roles, as one agent of the joint observation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from minitensor import state
from minitensor.config.live import changed
from minitensor.envs.duel import SIDES
from minitensor.envs.game import Game
from minitensor.policy.team import TeamPolicy
from minitensor.rl.actor import Actor
from minitensor.rl.agent import Agent, Task
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.on_policy import OnPolicyAgent
from minitensor.rl.teams.actor import TeamActor, is_played_by_pool
from minitensor.rl.teams.pool import Pool
from minitensor.rl.teams.roles import Role, for_own_observation
from minitensor.rl.teams.settings import TeamSettings
from minitensor.rl.teams.steps import AgentSteps, turns_in
from minitensor.spaces.observations import Additions, Observations
from minitensor.spaces.schema import Steps

_ROUNDS_IN_ROLLOUT = 4


def _steps_in_round(rollout: int, envs: int) -> int:
    """Whole turns of the copies, which divide the rollout.

    Where agents come and go, a learner's rollout fills in mid-round. The rest of the round then goes into its
    next rollout, one update late. Short rounds keep that part small.
    """
    turns = rollout // envs
    most = max(turns // _ROUNDS_IN_ROLLOUT, 1)
    return envs * max(length for length in range(1, most + 1) if turns % length == 0)


def _metric_prefix(role: str) -> str:
    """It is safe in a CSV file, and different roles get different ones."""
    return quote(role, safe="").replace("-", "%2D") + "/"


class Team(Agent):
    """A run steps it as it would any agent.

    It deals each joint step out to the learners, and each of them updates when its own rollout is full.
    `learners` and `seats` have the same keys, which name the roles.
    """

    stores_raw_actions = True
    first_update_settings = "rollout"

    def __init__(
        self,
        game: Game,
        task: Task,
        learners: Mapping[str, OnPolicyAgent],
        seats: Mapping[str, Sequence[int]],
        settings: Any,
        team_settings: TeamSettings,
    ) -> None:
        self.learners = dict(learners)
        """The agent that learns each role, by the name of the role's first PettingZoo agent."""
        self._names = game.names
        self._task = task
        self._seats = seats
        self._team_settings = team_settings
        by_seat = {seat: learners[role].schema for role in seats for seat in seats[role]}
        self._schemas = [by_seat[seat] for seat in sorted(by_seat)]

        first = next(iter(learners.values()))
        self._method_name = first.method_name()
        self._prefixes = {role: _metric_prefix(role) if len(learners) > 1 else "" for role in learners}
        metrics = [self._prefixes[role] + name for role in learners for name in first.metric_names]
        if team_settings.self_play == "on":
            metrics.append("rating")
        extras_width = sum(sum(schema.extras.values()) for schema in self._schemas)
        # What other agents declare in their classes depends here on the learners.
        vars(self).update(
            settings_type=type(settings),
            metric_names=tuple(metrics),
            action_spaces=("Tuple",),
            extras={"extras": extras_width} if extras_width else {},
        )
        super().__init__(*task.spaces, seed=task.seed, **vars(settings))
        self.steps_between_updates = _steps_in_round(settings.rollout, task.envs)

    def _lay_out(self, space: Any, networks: Sequence[Any], encoder: Any) -> Observations:
        layouts = [schema.observations for schema in self._schemas]
        mask = self.actions.mask_width if any(layout.additions.mask for layout in layouts) else 0
        memory = sum(layout.memory_width for layout in layouts)
        images = self.settings.images if any(layout.images for layout in layouts) else "off"
        return Observations.of(space, images, Additions(mask=mask, state=memory))

    def _build_encoders(self, given: Any) -> None:
        """The learners have their own."""

    def build(self) -> None:
        self._roles = []
        self._agent_steps = []
        for name, learner in self.learners.items():
            role = Role(self._seats[name], learner.schema, self.schema, self._schemas)
            self._roles.append(role)
            self._agent_steps.append(AgentSteps(role, learner.schema, self.schema, self._task.envs))
        self._pool: Pool | None = None
        if self._team_settings.self_play == "on":
            self._pool = Pool(
                self._actors(), self.schema, self._team_settings, self._task.envs, self._task.seed
            )

    def _actors(self) -> list[Actor]:
        return [learner.behavior for learner in self.learners.values()]

    def make_actor(self) -> Actor:
        past_actors = self._pool.past_actors if self._pool else []
        return TeamActor(self, self._roles, self._actors(), past_actors, self._team_settings.pool_share)

    def method_name(self) -> str:
        return self._method_name + (" in self-play" if self._pool else "")

    def policy(self) -> TeamPolicy:
        roles = [
            ([self._names[seat] for seat in self._seats[name]], for_own_observation(learner.policy()))
            for name, learner in self.learners.items()
        ]
        return TeamPolicy(roles, is_self_play=self._pool is not None)

    def _take_settings(self, settings: Any) -> None:
        changes = changed(self.settings, settings)
        super()._take_settings(settings)
        for learner in self.learners.values():
            learner.settings = dataclasses.replace(learner.settings, **changes)

    # Learning

    def store_steps(self, steps: Steps) -> None:
        columns = self.schema.observations.columns_by_path()
        for turn in turns_in(steps.numpy()):
            for role, agent_steps in zip(self._roles, self._agent_steps, strict=True):
                is_own: Any = True
                if self._pool:
                    sides = turn["observation"][:, columns[(SIDES,)]]
                    is_own = ~is_played_by_pool(sides, role, self._team_settings.pool_share)
                agent_steps.add(turn, is_own)
            if self._pool:
                self._pool.watch(turn)

    def catch_up(self, step: int, updates: int) -> dict[str, float]:
        return self.update()

    def update(self) -> dict[str, float]:
        """Let every learner whose rollout is full learn from it."""
        losses: dict[str, float] = {}
        earlier_updates = self.updates
        for (role, learner), agent_steps in zip(self.learners.items(), self._agent_steps, strict=True):
            learner.steps = self.steps  # schedules follow the game's steps
            while steps := agent_steps.take(len(learner.rollout_steps) - learner.rollout_filled):
                learner.store_steps(steps)
                losses |= {self._prefixes[role] + name: loss for name, loss in learner.update().items()}
        self.updates = sum(learner.updates for learner in self.learners.values())
        if self._pool and self.updates > earlier_updates:
            self._pool.after_update(self.steps)
            losses["rating"] = self._pool.rating
        return losses

    def learn(self, batch: Batch) -> Losses:
        raise TypeError("a Team has no networks of its own: each of its learners learns")

    # Saving

    def _numbered(self) -> list[tuple[str, OnPolicyAgent, AgentSteps]]:
        parts = zip(self.learners.values(), self._agent_steps, strict=True)
        return [(f"role{number}", learner, steps) for number, (learner, steps) in enumerate(parts)]

    def state_dict(self) -> state.StateDict:
        arrays = super().state_dict()
        for prefix, learner, _ in self._numbered():
            own = learner.state_dict()
            del own["acting_random"]  # the team's
            arrays |= state.prefixed(prefix, own)
        return arrays | state.prefixed("pool", self._pool.state_dict() if self._pool else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if differing := state_dict.keys() ^ self.state_dict().keys():
            raise ValueError(f"the state dict does not fit: only one side has {sorted(differing)}")
        super().load_state_dict({name: state_dict[name] for name in super().state_dict()})
        for prefix, learner, _ in self._numbered():
            stream = {"acting_random": state_dict["acting_random"]}
            learner.load_state_dict(state.under(prefix, state_dict) | stream)
        if self._pool:
            self._pool.load_state_dict(state.under("pool", state_dict))

    def checkpoint_arrays(self) -> state.StateDict:
        arrays = super().checkpoint_arrays()
        for prefix, learner, agent_steps in self._numbered():
            arrays |= state.prefixed(f"{prefix}.rollout", learner.unfinished_rollout())
            arrays |= state.prefixed(f"{prefix}.steps", agent_steps.checkpoint())
        return arrays | state.prefixed("games", self._pool.checkpoint() if self._pool else {})

    def restore_arrays(self, arrays: state.StateDict) -> None:
        super().restore_arrays(arrays)
        for prefix, learner, agent_steps in self._numbered():
            learner.restore_rollout(state.under(f"{prefix}.rollout", arrays))
            agent_steps.restore(state.under(f"{prefix}.steps", arrays))
        if self._pool:
            self._pool.restore(state.under("games", arrays))
