"""Mirroring sampled transitions by a task's symmetries, as in kaleidoscope replay (Lin et al., 2020)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.symmetries import Symmetry
from minitensor.random import rand
from minitensor.spaces.schema import Schema, Steps

_MIRRORED = ("observation", "next_observation", "action")  # the first fields of a step


def check_symmetries(symmetries: Sequence[Symmetry], schema: Schema) -> None:
    if not isinstance(symmetries, Sequence) or not all(map(callable, symmetries)):
        raise TypeError(
            f"symmetries must be a list of functions of (observation, action), got {symmetries!r}"
        )
    if symmetries and schema.observations.images:
        raise ValueError("symmetries apply only to observations without images")
    additions = schema.observations.additions
    if symmetries and (additions.mask or additions.history > 1 or additions.state):
        raise ValueError(
            "symmetries cannot mirror masks, a history or a recurrent state: set symmetries=false"
        )


def mirror(chains: Steps, symmetries: Sequence[Symmetry]) -> None:
    """Each symmetry changes a random half of the chains (n_step, count), in place. Rewards are unchanged."""
    schema = chains.schema
    rows = chains.together(_MIRRORED).numpy()  # (n_step, count, the three fields' width)
    observation, following, action = (schema.columns[name] for name in _MIRRORED)
    for symmetry in symmetries:
        chosen = np.flatnonzero(rand(rows.shape[1]).numpy() < 0.5)
        if not len(chosen):
            continue
        half = rows[:, chosen].reshape(-1, rows.shape[2])
        half[:, following], _ = _mirrored(symmetry, schema, half[:, following], half[:, action])
        half[:, observation], half[:, action] = _mirrored(
            symmetry, schema, half[:, observation], half[:, action]
        )
        rows[:, chosen] = half.reshape(len(rows), len(chosen), -1)
    chains.together(_MIRRORED)[...] = rows


def _mirrored(symmetry: Symmetry, schema: Schema, observations: Array, actions: Array) -> tuple[Array, Array]:
    """The symmetry on encoded rows. It sees new arrays, laid out as the environment's own."""
    result = symmetry(schema.observations.decode(observations), schema.actions.decode(actions))
    try:
        observation, action = result
        new_observations = schema.observations.encode(observation).reshape(observations.shape)
        return new_observations, schema.actions.encode_rows(action, len(actions))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"a symmetry must return (observation, action), with the shapes that it was given: {error}"
        ) from error
