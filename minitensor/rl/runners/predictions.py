"""GA3C's prediction queue: simulators ask for actions, and a predictor answers all that wait in one batch."""

from __future__ import annotations

import os
from collections.abc import Callable

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.processes.workers import shared_array
from minitensor.spaces.schema import Schema

_TICKET = np.dtype(np.uint16)


class Predictions:
    """The queue is a pipe of tickets. A simulator has one request at most, so their number bounds it."""

    def __init__(self, members: int, most_copies: int, schema: Schema) -> None:
        self._observations = shared_array((members, most_copies, schema.observations.width), np.float32)
        images = schema.observations.images
        self._pixels = shared_array((members, most_copies, images.size), images.dtype) if images else None
        self._actions = shared_array((members, most_copies, schema.choice_width), np.float32)
        self._requests = os.pipe()
        self._answers = [os.pipe() for _ in range(members)]

    def become_simulator(self) -> None:
        """So that it finds its pipe closed if the predictors' process is gone."""
        for _, writing in self._answers:
            os.close(writing)

    def ask(self, member: int, observations: Array, pixels: Array | None = None, first_row: int = 0) -> Array:
        """A simulator steps all of its own copies, so `first_row` is always 0."""
        self._observations[member, : len(observations)] = observations
        if self._pixels is not None:
            self._pixels[member, : len(observations)] = pixels
        os.write(self._requests[1], np.array(member, _TICKET).tobytes())
        if not os.read(self._answers[member][0], 1):
            raise RuntimeError("the predictors have ended")
        return self._actions[member, : len(observations)].copy()

    def waiting(self) -> Array:
        """The members that have asked. It blocks for the first, and gives none once the queue is shut."""
        return np.frombuffer(os.read(self._requests[0], len(self._answers) * _TICKET.itemsize), _TICKET)

    def answer(self, members: Array, choose: Callable[..., Array]) -> None:
        # The batch is padded to a power of two, so that there are few shapes to record.
        padded = members.take(range(1 << (len(members) - 1).bit_length()), mode="wrap")
        rows = len(padded) * self._observations.shape[1]
        observations = self._observations[padded].reshape(rows, self._observations.shape[2])
        if self._pixels is None:
            actions = choose(observations)
        else:
            actions = choose(observations, pixels=self._pixels[padded].reshape(rows, -1))
        self._actions[members] = actions.reshape(len(padded), *self._actions.shape[1:])[: len(members)]

    def wake(self, members: Array) -> None:
        for member in members.tolist():
            os.write(self._answers[member][1], b".")

    def shut(self) -> None:
        """Once the simulators are gone."""
        os.close(self._requests[1])

    def close(self) -> None:
        for descriptor in (self._requests[0], *(end for pipe in self._answers for end in pipe)):
            os.close(descriptor)
