"""A rollout, cut into the sequences that a recurrent layer learns from."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.functions import concat, where, zeros
from minitensor.rl.batch import Batch
from minitensor.rl.encoder import side_by_side
from minitensor.rl.recurrent import RecurrentEncoder, Sequences
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor


class RolloutSequences:
    """The rows are in the order that `prepare` sees. A sequence may hold parts of several episodes.

    Every pass cuts them at the same rows, so `learn` at first gets the very features that `prepare` had.
    """

    def __init__(self, encoder: RecurrentEncoder, rollout: Steps, length: int) -> None:
        self._encoder = encoder
        self._rollout = rollout
        self._columns = rollout.schema.observations.state
        self._length = min(length, len(rollout))
        self.count = math.ceil(len(rollout) / self._length)
        self._states = zeros((len(rollout), rollout.schema.observations.additions.state))
        self._follows = zeros((len(rollout), 1), "bool")

    def rows_of(self, numbers: Array) -> Array:
        """(batches, sequences) to (batches, rows). The last sequence is filled up with the first rows."""
        rows: Array = (numbers[:, :, None] * self._length + np.arange(self._length)) % len(self._rollout)
        return rows.reshape(len(numbers), -1)

    def at(self, rows: Tensor | Array) -> Sequences:
        return Sequences(self._states[rows], self._follows[rows], self._length)

    def with_features(self, steps: Batch, by_copy: Tensor) -> Batch:
        """The argument of `prepare`, with the layer's features. It also notes what `at` needs."""
        encoder = self._encoder
        self._states[...] = self._rollout["observation"][:, self._columns][by_copy]
        self._follows[1:] = steps.goes_on[:-1]

        (rows,) = self.rows_of(np.arange(self.count)[None])
        features = encoder.predict(steps.observation[:, : encoder.inputs][rows], self.at(rows))
        features = features[: len(self._rollout)]

        # Where no row follows, one more step from the stored state gives the next features.
        next_states = self._rollout["next_observation"][:, self._columns][by_copy]
        stepped = encoder.step(steps.next_observation, next_states)[:, : encoder.width]
        next_features = where(steps.goes_on, concat([features[1:], features[:1]]), stepped)
        return steps.replace(
            observation=side_by_side(features, steps.observation),
            next_observation=side_by_side(next_features, steps.next_observation),
        )
