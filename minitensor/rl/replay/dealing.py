"""Moving stored steps to other buffers, when a run goes on with other ranks or copies than it had.

Frames travel compressed, since the pixels of a million steps would take tens of gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from minitensor import state
from minitensor.rl.replay.frames import FrameStore
from minitensor.rl.replay.ring import PIXEL_TABLE, numbers_in
from minitensor.spaces.schema import Steps

_ORIGIN = "origin"  # a table that says, for each step, its old buffer and its number there
_MOST_UNPACKED_BYTES = 2**24


def _lacks_pixels(steps: Steps) -> bool:
    return PIXEL_TABLE in steps.schema.widths and PIXEL_TABLE not in steps.tables


class Packer:
    """Turns steps from the old buffers into arrays that hold their frames too.

    `buffers` are what `Replay.steps_in` gave for `checkpoints`. They gain a table by which a step can be
    traced to its frames, however the steps are then reordered.
    """

    def __init__(self, buffers: Sequence[Steps], checkpoints: Sequence[state.StateDict]) -> None:
        self._stores: list[FrameStore] = []
        for steps, arrays in zip(buffers, checkpoints, strict=True):
            if not _lacks_pixels(steps):
                continue
            numbers = numbers_in(arrays)
            store = FrameStore(steps.schema.observations.images)
            store.restore(state.under("frames", arrays), numbers)
            own_numbers = np.arange(numbers.start, numbers.stop)
            steps.tables[_ORIGIN] = np.stack([np.full(len(steps), len(self._stores)), own_numbers], axis=1)
            self._stores.append(store)

    def pack(self, steps: Steps) -> state.StateDict:
        arrays = dict(steps.tables)
        if not self._stores:
            return arrays
        store = FrameStore(steps.schema.observations.images, envs=int(steps["copy"].max(initial=0)) + 1)
        for old, number in arrays.pop(_ORIGIN):
            store.append_compressed(self._stores[old].compressed(int(number)))
        return arrays | state.prefixed("frames", store.checkpoint())


def unpack(steps: Steps, arrays: state.StateDict) -> Iterator[Steps]:
    """The steps that `Packer.pack` put in `arrays`, a few at a time, with their pixels."""
    schema = steps.schema
    if not _lacks_pixels(steps):
        yield steps
        return
    store = FrameStore(schema.observations.images)
    store.restore(state.under("frames", arrays), range(len(steps)))
    length = max(_MOST_UNPACKED_BYTES // store.width, 1)
    for start in range(0, len(steps), length):
        part = steps.select(slice(start, start + length))
        numbers = np.arange(start, start + len(part))
        part.tables[PIXEL_TABLE] = np.empty((len(part), store.width), PIXEL_TABLE)
        store.read(numbers, numbers, part.tables[PIXEL_TABLE])
        yield part
