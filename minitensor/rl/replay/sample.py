"""What sampling a replay buffer gives."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from minitensor.backends import selection
from minitensor.backends.dtypes import Array
from minitensor.functions import concat, where, zeros
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor


def _follows(steps: Steps) -> Tensor:
    """Whether each step starts from the recurrent state in which the row before it ended: (count, 1)."""
    state = steps.schema.observations.state
    gaps = abs(steps["observation"][1:, state] - steps["next_observation"][:-1, state]).sum(axis=1)
    return concat([zeros(1, "bool"), gaps == 0])[:, None]


class Sample:
    """Transitions, whose target is reward + discount · value(next observation). Fields are (count, width).

    It is made from `chains` (n_step, count): each transition, and then the steps after it. `exists` has the
    same shape, and says which of those the episode has.

    Images are in `pixels` and `next_pixels`, as planes. `observation` and `next_observation` have them too,
    flattened to float32 in their place among the other arrays, and are made only when they are read.
    """

    def __init__(self, chains: Steps, exists: Tensor, slots: Tensor, weight: Tensor, gamma: float) -> None:
        self.steps = chains.select(0)
        self.slots = slots  # (count,), for `prioritize`
        self.weight = weight[:, None]  # of each transition's loss, to undo the bias of priorities
        self.action: Tensor = self.steps["action"]
        self.reward: Tensor = self.steps["reward"][:, None]
        self.terminated: Tensor = self.steps["terminated"][:, None]  # a time limit is not termination
        self.discount = gamma - gamma * self.terminated
        self.first_reward = self.reward.copy() if len(chains) > 1 else self.reward
        layout = chains.schema.observations
        self.follows = _follows(self.steps) if layout.additions.state else None
        self._went_on: list[Tensor] = []  # for each later step, whether the transition includes it
        for n in range(1, len(chains)):
            self._add_step(chains.select(n), exists[n][:, None], gamma)
        self.next_follows = self.follows  # the same, for the next observations
        if self.follows is not None and self._went_on:
            self.next_follows = self.follows & self._went_on[-1]

        before: Tensor = self.steps["observation"]
        after: Tensor = self.steps["next_observation"]
        self.desired_goal = before[:, layout.desired]
        self.achieved_goal = before[:, layout.achieved]
        self.next_desired_goal = after[:, layout.desired]
        self.next_achieved_goal = after[:, layout.achieved]

    @cached_property
    def observation(self) -> Tensor:
        return self._flat("observation", "pixels")

    @cached_property
    def next_observation(self) -> Tensor:
        return self._flat("next_observation", "next_pixels")

    @property
    def pixels(self) -> Tensor | None:
        pixels: Tensor | None = self.steps.get("pixels")
        return pixels

    @property
    def next_pixels(self) -> Tensor | None:
        pixels: Tensor | None = self.steps.get("next_pixels")
        return pixels

    def _flat(self, vector_field: str, pixel_field: str) -> Tensor:
        """All but the goals, as they would be encoded if no array were an image."""
        layout = self.steps.schema.observations
        vectors: Tensor = self.steps[vector_field][:, layout.proper]
        if not layout.images:
            return vectors
        images = iter(layout.images.decode(self.steps[pixel_field].numpy()))
        parts = []
        start = 0
        with selection.using(vectors.view.buffer.backend):
            for leaf in layout.leaves:
                if leaf.image:
                    parts.append(Tensor(next(images).reshape(len(vectors), -1), "float32"))
                else:
                    parts.append(vectors[:, start : start + leaf.width])  # empty for a goal
                    start += leaf.width
            return concat(parts, axis=1)

    def spans(self) -> Array:
        """How many steps each transition spans: (count,)."""
        spans = np.ones(len(self.slots), np.int64)
        for went_on in self._went_on:
            spans += went_on.numpy()[:, 0]
        return spans

    def _add_step(self, later: Steps, exists: Tensor, gamma: float) -> None:
        """Extend each transition by one step, unless its episode has ended."""
        goes_on = exists & (self.terminated == 0)
        terminated = later["terminated"][:, None]
        self.reward += goes_on * self.discount * later["reward"][:, None]
        layout = later.schema.observations
        fields = ["next_observation"] if layout.width else []
        if layout.images and layout.images.dtype in later.tables:  # compressed ones come later, by `spans`
            fields.append("next_pixels")
        for name in fields:
            self.steps[name] = where(goes_on, later[name], self.steps[name])
        self._went_on.append(goes_on)
        self.terminated[...] = where(goes_on, terminated, self.terminated)
        self.discount = where(goes_on, self.discount * gamma * (1 - terminated), self.discount)
