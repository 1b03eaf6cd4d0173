"""TeamActor: every role's actor, as one actor of the joint observation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.envs.duel import SIDES
from minitensor.envs.game import STATUS, Status
from minitensor.functions import concat, where
from minitensor.nn.sequential import Sequential
from minitensor.rl.actor import Actor, Owner
from minitensor.rl.teams.roles import Role
from minitensor.tensor import Tensor


def _rows(joint: Tensor, columns: Array) -> Tensor:
    """(copies, joint width) to (copies × seats, own width)"""
    if not columns.size:
        return joint[:, :0].reshape(len(joint) * len(columns), 0)
    return joint[:, columns.ravel()].reshape(len(joint) * len(columns), -1)


class TeamActor(Actor):
    """All of a role's seats, in all the copies, go through its actor as one batch.

    In self-play each role also has a past actor. While exploring, it plays the learner's opponent in
    `pool_share` of the games.
    """

    def __init__(
        self,
        team: Owner,
        roles: Sequence[Role],
        actors: Sequence[Actor],
        past_actors: Sequence[Actor],
        pool_share: float,
    ) -> None:
        super().__init__(team, Sequential([]))
        self._roles = roles
        self._pool_share = pool_share
        self._columns = team.schema.observations.columns_by_path()
        self.adopt(actors, past_actors)

    def adopt(self, actors: Sequence[Actor], past_actors: Sequence[Actor]) -> None:
        self._actors = list(actors)
        self._past_actors = list(past_actors)
        for actor in (*actors, *past_actors):
            actor.draw_from(self.stream)

    def choose(self, observation: Tensor, explore: bool) -> Tensor:
        return self.act(observation, explore)[:, : self.actions.width]

    def act(
        self,
        observation: Tensor,
        explore: bool,
        epsilon: float | None = None,
        pixels: Tensor | None = None,
        first_row: int = 0,
        mask: Tensor | None = None,
    ) -> Tensor:
        copies = len(observation)
        acts = Status.of(observation[:, self._columns[(STATUS,)]]).acts
        first_memory = self.actions.width + (sum(self._extras.values()) if explore else 0)
        outputs = []
        places = []  # of each of their columns, in the joint output
        for number, role in enumerate(self._roles):
            seats = len(role.seats)
            own = _rows(observation, role.observation)
            own_pixels = _rows(pixels, role.pixels) if pixels is not None and role.pixels.size else None
            chosen = self._actors[number].act(own, explore, None, own_pixels, first_row * seats)
            if explore and self._past_actors:
                past = self._past_actors[number].act(own, explore, None, own_pixels, first_row * seats)
                is_past = is_played_by_pool(observation[:, self._columns[(SIDES,)]], role, self._pool_share)
                chosen = where(is_past.reshape(-1, 1), past, chosen)
            if width := role.memory.shape[1]:  # an agent that does not act remembers nothing new
                before = _rows(observation, self._layout.memory.start + role.memory)
                memory = where(_rows(acts, role.seats[:, None]) != 0, chosen[:, -width:], before)
                chosen = concat([chosen[:, :-width], memory], axis=1)
            outputs.append(chosen.reshape(copies, -1))
            extras = [self.actions.width + role.extras] if explore else []
            places.append(np.hstack([role.action, *extras, first_memory + role.memory]).ravel())
        order = np.argsort(np.concatenate(places))
        return concat(outputs, axis=1)[:, order]

    def weights(self) -> list[Tensor]:
        return [tensor for actor in (*self._actors, *self._past_actors) for tensor in actor.weights()]

    def copy_to(self, backend: Backend) -> TeamActor:
        actors = self._actors
        past_actors = self._past_actors
        self._actors = self._past_actors = []  # each is copied in its own way
        try:
            twin = super().copy_to(backend)
        finally:
            self._actors = actors
            self._past_actors = past_actors
        twin.adopt([one.copy_to(backend) for one in actors], [one.copy_to(backend) for one in past_actors])
        return twin


def is_played_by_pool(sides: Tensor | Array, role: Role, pool_share: float) -> Tensor | Array:
    """(copies, seats), from the copies' `SIDES`."""
    is_opponent = sides[:, :1] != role.seats.astype(np.float32)
    return is_opponent & (sides[:, 1:] < np.float32(pool_share))
