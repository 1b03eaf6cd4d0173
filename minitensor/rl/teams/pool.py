"""Self-play's pool of past policies, with Elo ratings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor import state
from minitensor.envs.duel import SIDES
from minitensor.envs.game import STATUS, Status
from minitensor.rl.actor import Actor
from minitensor.rl.teams.settings import TeamSettings
from minitensor.rl.weights import FlatWeights
from minitensor.spaces.schema import Schema, Steps

_ELO_SCALE = 400  # a lead of this much means odds of 10 to 1
_ELO_STEP = 4  # K, the most that one game can move a rating


def expected_score(rating: float, opponents_rating: float) -> float:
    return 1 / (1 + 10 ** ((opponents_rating - rating) / _ELO_SCALE))


class Pool:
    """Keeps the untrained policy and the latest `pool_size` snapshots. One at a time is in `past_actors`.

    The untrained policy is rated 0. The learner's rating moves with each game against the pool, and a
    snapshot keeps the rating that the learner had when it was taken.
    """

    def __init__(
        self, actors: Sequence[Actor], joint: Schema, settings: TeamSettings, envs: int, seed: int
    ) -> None:
        backend = actors[0].backend
        self.past_actors = [actor.copy_to(backend) for actor in actors]
        self._present = FlatWeights([t for actor in actors for t in actor.weights()], backend)
        self._past = FlatWeights([t for actor in self.past_actors for t in actor.weights()], backend)
        self._settings = settings
        self._seed = seed
        self._columns = joint.observations.columns_by_path()

        slots = 1 + settings.pool_size
        self._snapshots = np.zeros((slots, self._present.size), np.float32)
        self._ratings = np.zeros(slots)
        self._added = 0  # snapshots, ever
        self._opponent = 0  # the slot of the one that is loaded
        self.rating = 0.0
        self._lead = np.zeros(envs)  # the learner's return less its opponent's, in each copy's game
        self._is_rated = np.zeros(envs, bool)  # whether that game is wholly against the loaded snapshot
        self._add_snapshot()

    def watch(self, turn: Steps) -> None:
        """Rate the games that end in these steps, which have no copy twice."""
        copies = turn["copy"].astype(np.int64)
        learner, draw = turn["observation"][:, self._columns[(SIDES,)]].T
        begins = turn["begins"] != 0
        self._lead[copies[begins]] = 0
        self._is_rated[copies[begins]] = draw[begins] < np.float32(self._settings.pool_share)

        first, second = Status.of(turn["next_observation"][:, self._columns[(STATUS,)]]).reward.T
        self._lead[copies] += np.where(learner == 0, first - second, second - first)
        ended = copies[turn["terminated"] + turn["truncated"] != 0]
        for lead in self._lead[ended[self._is_rated[ended]]]:
            score = (np.sign(lead) + 1) / 2  # 1 for a win, ½ for a draw
            self.rating += _ELO_STEP * (score - expected_score(self.rating, self._ratings[self._opponent]))

    def after_update(self, step: int) -> None:
        """Take a snapshot if one is due, and draw the next opponent."""
        if step >= self._added * self._settings.pool_every:
            self._add_snapshot()
        filled = min(self._added, len(self._snapshots))
        opponent = int(np.random.default_rng([self._seed, step]).integers(filled))
        if opponent != self._opponent:
            self._is_rated[...] = False
        self._load(opponent)

    def _add_snapshot(self) -> None:
        slot = 1 + (self._added - 1) % self._settings.pool_size if self._added else 0
        self._snapshots[slot] = self._present.pack().numpy()
        self._ratings[slot] = self.rating
        self._added += 1

    def _load(self, slot: int) -> None:
        self._opponent = slot
        self._past.unpack(self._snapshots[slot])

    def state_dict(self) -> state.StateDict:
        scalars = {"added": self._added, "opponent": self._opponent, "rating": self.rating}
        arrays = {"snapshots": self._snapshots[: self._added], "ratings": self._ratings}
        return {name: np.array(value) for name, value in (scalars | arrays).items()}

    def load_state_dict(self, arrays: state.StateDict) -> None:
        self._added = int(arrays["added"])
        self._snapshots[: self._added] = arrays["snapshots"]
        self._ratings[...] = arrays["ratings"]
        self.rating = float(arrays["rating"])
        self._load(int(arrays["opponent"]))

    def checkpoint(self) -> state.StateDict:
        """The games in progress."""
        return {"lead": self._lead.copy(), "is_rated": self._is_rated.copy()}

    def restore(self, arrays: state.StateDict) -> None:
        self._lead[...] = arrays["lead"]
        self._is_rated[...] = arrays["is_rated"]
