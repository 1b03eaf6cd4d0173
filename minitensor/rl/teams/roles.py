"""A role: the agents of a game that share a policy, and where their numbers lie in a joint step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from minitensor.backends.dtypes import Array
from minitensor.envs.game import AGENTS, STATE
from minitensor.policy.policy import Policy
from minitensor.spaces.actions import parts_of
from minitensor.spaces.leaves import Leaf
from minitensor.spaces.observations import Observations
from minitensor.spaces.schema import Schema

_OWN = "own_observation"  # the key of an observation that is no Dict, where the global state lies beside it


def learners_space(joint: Any, seat: int) -> Any:
    """The observation space of a seat's learner: the agent's own, and any global state."""
    own = joint[AGENTS][seat]
    if STATE not in joint.spaces:
        return own
    parts = own.items() if isinstance(own, spaces.Dict) else [(_OWN, own)]
    return spaces.Dict([*parts, (STATE, joint[STATE])])


def _own_path(leaf: Leaf) -> list[str | int]:
    return leaf.path[1:] if leaf.path[:1] == [_OWN] else leaf.path


def for_own_observation(policy: Policy) -> Policy:
    """A learner's policy, as a function of the observation that PettingZoo gives its agent."""
    leaves = [replace(leaf, path=_own_path(leaf)) for leaf in policy.observations.leaves]
    own = Policy(Observations(leaves), policy.actions, policy.trace)
    own.uses_masks = policy.uses_masks
    return own


def _indices(columns: slice) -> Array:
    return np.arange(columns.start, columns.stop)


class Role:
    """Each array of indices has a row for each seat. It lists the joint columns in the learner's order.

    `memory` and `extras` index the actors' joint output, from its own first column for each.
    """

    def __init__(
        self, seats: Sequence[int], own: Schema, joint: Schema, all_schemas: Sequence[Schema]
    ) -> None:
        self.seats = np.array(seats)

        def parts(widths: Sequence[int]) -> Array:
            """Every seat has a run of columns, one after another. These are this role's."""
            starts = np.cumsum([0, *widths])
            return np.array([np.arange(starts[seat], starts[seat + 1]) for seat in seats])

        self.memory = parts([schema.observations.memory_width for schema in all_schemas])
        self.extras = parts([sum(schema.extras.values()) for schema in all_schemas])
        masks = parts([schema.actions.mask_width for schema in all_schemas])

        layout = own.observations
        joint_layout = joint.observations
        self.observation = np.empty((len(seats), layout.width), np.int64)
        self.observation[:, layout.memory] = joint_layout.memory.start + self.memory
        if layout.additions.mask:
            self.observation[:, layout.mask] = joint_layout.mask.start + masks
        self.pixels = np.empty((len(seats), layout.images.size), np.int64)
        self.action = np.empty((len(seats), own.actions.width), np.int64)

        vectors = joint_layout.columns_by_path()
        images = zip(joint_layout.images.leaves, joint_layout.images.columns, strict=True)
        pixels = {tuple(leaf.path): columns for leaf, columns in images}
        actions = {part.path: part.columns for part in parts_of(joint.actions)}
        own_vectors = layout.columns_by_path()
        for row, seat in enumerate(seats):
            for leaf in layout.leaves:
                path = (STATE,) if leaf.path == [STATE] else (AGENTS, seat, *_own_path(leaf))
                if leaf.image:
                    columns = layout.images.columns[layout.images.leaves.index(leaf)]
                    self.pixels[row, columns] = _indices(pixels[path])
                else:
                    self.observation[row, own_vectors[tuple(leaf.path)]] = _indices(vectors[path])
            for part in parts_of(own.actions):
                self.action[row, part.columns] = _indices(actions[(seat, *part.path)])
