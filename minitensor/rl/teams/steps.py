"""From a game's joint steps to the steps of its agents."""

from __future__ import annotations

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.envs.game import STATUS, Status
from minitensor.rl.teams.roles import Role
from minitensor.spaces.schema import UNKNOWN, Schema, Steps, concatenate


def turns_in(steps: Steps) -> list[Steps]:
    """The steps in runs that have no copy twice."""
    starts = [0, *(np.flatnonzero(np.diff(steps["copy"]) <= 0) + 1).tolist()]
    return [steps.select(slice(start, stop)) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


class AgentSteps:
    """Builds the steps of one role. Each seat in each copy of the game counts as a copy of its own.

    An agent's step begins when it acts. It ends when that agent is next to act, or when its episode ends.
    So in a game of turns, the reward and the next observation come after the opponent's move.
    """

    def __init__(self, role: Role, own: Schema, joint: Schema, envs: int) -> None:
        self._role = role
        self._schema = own
        self._joint = joint
        self._status = joint.observations.columns_by_path()[(STATUS,)]
        shape = (envs, len(role.seats))
        self._unfinished = own.allocate(*shape, make=np.zeros)
        self._unfinished["copy"] = np.arange(np.prod(shape)).reshape(shape)
        self._unfinished["success"] = UNKNOWN
        self._is_open = np.zeros(shape, bool)  # whether a step there has begun
        self._has_acted = np.zeros(shape, bool)  # in this episode
        self._finished = [own.allocate(0)]

    def add(self, turn: Steps, is_learnt_from: Array | bool = True) -> None:
        """`turn` has no copy twice. `is_learnt_from` is (steps, seats)."""
        role = self._role
        copies = turn["copy"].astype(np.int64)
        new_episodes = copies[turn["begins"] != 0]
        self._is_open[new_episodes] = False
        self._has_acted[new_episodes] = False

        before = Status.of(turn["observation"][:, self._status])
        rows, seats = np.nonzero((before.acts[:, role.seats] != 0) & is_learnt_from)
        self._begin(turn, rows, (copies[rows], seats))

        after = Status._make(
            field[:, role.seats] for field in Status.of(turn["next_observation"][:, self._status])
        )
        has_arrived = after.acts + after.terminated + after.truncated != 0
        rows, seats = np.nonzero(has_arrived & self._is_open[copies])
        outcome = Status._make(field[rows, seats] for field in after)
        self._end(turn, rows, (copies[rows], seats), outcome)

    def _begin(self, turn: Steps, rows: Array, at: tuple[Array, Array]) -> None:
        role = self._role
        steps = self._unfinished
        seats = at[1]
        steps["observation"][at] = turn["observation"][rows[:, None], role.observation[seats]]
        if role.pixels.size:
            steps["pixels"][at] = turn["pixels"][rows[:, None], role.pixels[seats]]
        choice_columns = np.hstack([role.action, self._joint.actions.width + role.extras])
        choices = turn.together(self._joint.actor_fields)
        steps.together(self._schema.actor_fields)[at] = choices[rows[:, None], choice_columns[seats]]
        steps["begins"][at] = ~self._has_acted[at]
        self._has_acted[at] = True
        self._is_open[at] = True

    def _end(self, turn: Steps, rows: Array, at: tuple[Array, Array], outcome: Status) -> None:
        role = self._role
        seats = at[1]
        steps = self._unfinished.select(at)
        steps["next_observation"] = turn["next_observation"][rows[:, None], role.observation[seats]]
        if role.pixels.size:
            steps["next_pixels"] = turn["next_pixels"][rows[:, None], role.pixels[seats]]
        steps["reward"] = outcome.reward
        steps["terminated"] = outcome.terminated
        steps["truncated"] = outcome.truncated
        self._finished.append(steps)
        self._is_open[at] = False
        self._has_acted[at] = outcome.acts != 0

    def take(self, most: int) -> Steps:
        """The oldest finished steps."""
        steps = concatenate(self._finished)
        self._finished = [steps.select(slice(most, None))]
        return steps.select(slice(most))

    def checkpoint(self) -> state.StateDict:
        arrays = {"is_open": self._is_open.copy(), "has_acted": self._has_acted.copy()}
        arrays |= state.prefixed(
            "unfinished", {name: t.copy() for name, t in self._unfinished.tables.items()}
        )
        return arrays | state.prefixed("finished", concatenate(self._finished).tables)

    def restore(self, arrays: state.StateDict) -> None:
        self._is_open[...] = arrays["is_open"]
        self._has_acted[...] = arrays["has_acted"]
        self._unfinished.assign(..., self._schema.read(state.under("unfinished", arrays)))
        self._finished = [self._schema.read(state.under("finished", arrays))]
