"""FrameStore: a replay buffer's pixels, with each frame kept once and compressed without loss.

A frame here is one plane of an image. A step of Atari has eight: four in its observation and four in the
next. Seven of them were in the step before, so only one is new.

Nothing is assumed about how frames are stacked. A frame is shared only if its bytes equal those of one that
was stored a short while ago, so every step comes back exactly as it went in.
"""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import lz4.block
import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.rl.replay.record_log import RecordLog
from minitensor.spaces.images import Images

_SHORTEST_WINDOW = 1024  # frames; under a queue, many actors' trajectories take turns as one copy


def compress(frame: Array) -> bytes:
    """LZ4, or the frame itself if that is no longer. Its length tells which."""
    packed: bytes = lz4.block.compress(frame, store_size=False)
    return packed if len(packed) < frame.size else frame.tobytes()


def decompress(packed: bytes, size: int) -> bytes:
    if len(packed) == size:
        return packed
    try:
        frame: bytes = lz4.block.decompress(packed, uncompressed_size=size)
    except lz4.block.LZ4BlockError:
        frame = b""
    if len(frame) != size:
        raise ValueError(f"the replay buffer is damaged: one of its frames does not hold {size:,} pixels")
    return frame


class FrameStore:
    """The pixels of steps, which are numbered from 0. `envs` copies of an environment may take turns.

    One log holds the compressed frames. Another holds, for each step, the numbers of its frames: those of
    `pixels`, and then those of `next_pixels`.
    """

    def __init__(self, images: Images, envs: int = 1) -> None:
        self._sizes = []  # of each frame of a step
        for leaf in 2 * images.leaves:
            planes, height, width = leaf.planes
            self._sizes += [height * width] * planes
        self._columns = [slice(*ends) for ends in pairwise(accumulate(self._sizes, initial=0))]
        self._row = struct.Struct(f"<{len(self._sizes)}q")
        self.width = 2 * images.size
        self.least_step_bytes = self._row.size + RecordLog.BYTES

        self._frames = RecordLog()
        self._steps = RecordLog()
        # Only the latest frames are shared, so that old ones can be dropped. The window is long enough
        # for every copy to take two turns in which all of its frames are new.
        self._window = max(2 * envs * len(self._sizes), _SHORTEST_WINDOW)
        self._latest: OrderedDict[bytes, int] = OrderedDict()  # their numbers, by their compressed bytes

    @property
    def nbytes(self) -> int:
        return self._frames.nbytes + self._steps.nbytes

    # Storing

    def extend(self, table: Array) -> None:
        """Store steps: (n, width), with `pixels` and then `next_pixels` in each row."""
        for row in np.ascontiguousarray(table):
            self.append_compressed(compress(row[columns]) for columns in self._columns)

    def append_compressed(self, frames: Iterable[bytes]) -> None:
        """Store one step."""
        self._steps.append(self._row.pack(*map(self._number_of, frames)))

    def _number_of(self, frame: bytes) -> int:
        """The number of an equal frame in the window. If there is none, the frame is stored."""
        number = self._latest.get(frame)
        if number is None:
            number = self._latest[frame] = self._frames.append(frame)
            if len(self._latest) > self._window:
                self._latest.popitem(last=False)
        return number

    def drop_before(self, step: int) -> None:
        """Free what only earlier steps need."""
        self._steps.drop_before(step)
        # A later step can share only frames in its window, which had reached this step's newest frame.
        numbers = self._numbers(step)
        self._frames.drop_before(min(*numbers, max(numbers) + 1 - self._window))

    # Reading

    def _numbers(self, step: int) -> Sequence[int]:
        return self._row.unpack(self._steps[step])

    def compressed(self, step: int) -> list[bytes]:
        """One step, for another store's `append_compressed`."""
        return [self._frames[number] for number in self._numbers(step)]

    def read(self, first_steps: Array, last_steps: Array, out: Array) -> None:
        """Fill each row of `out` (n, width) with a first step's `pixels` and a last step's `next_pixels`."""
        half = len(self._sizes) // 2
        for first, last, row in zip(first_steps.tolist(), last_steps.tolist(), out, strict=True):
            numbers = self._numbers(first)
            if last != first:
                numbers = (*numbers[:half], *self._numbers(last)[half:])
            target = row.data
            frames: dict[int, bytes] = {}  # so that a shared frame is decompressed once
            for number, size, columns in zip(numbers, self._sizes, self._columns, strict=True):
                frame = frames.get(number, b"")
                if len(frame) != size:
                    frame = frames[number] = decompress(self._frames[number], size)
                target[columns] = frame

    # Saving

    def checkpoint(self) -> state.StateDict:
        arrays = state.prefixed("planes", self._frames.checkpoint())
        return arrays | state.prefixed("steps", self._steps.checkpoint())

    def restore(self, arrays: state.StateDict, steps: range) -> None:
        """Take a checkpoint's contents, which must have those steps. If it is refused, nothing changes."""
        frames = RecordLog.from_checkpoint(state.under("planes", arrays))
        rows = RecordLog.from_checkpoint(state.under("steps", arrays))
        if rows.start > steps.start or rows.stop != steps.stop:
            raise ValueError(f"it has the frames of {range(rows.start, rows.stop)}, not of the steps {steps}")
        held = range(frames.start, frames.stop)
        for step in steps:
            row = rows[step]
            if len(row) != self._row.size:
                raise ValueError(f"step {step} does not have {len(self._sizes)} frames")
            numbers = self._row.unpack(row)
            if min(numbers) not in held or max(numbers) not in held:
                raise ValueError(f"step {step} names a frame that is missing")
        self._frames = frames
        self._steps = rows
        self._latest = OrderedDict((frames[number], number) for number in held[-self._window :])
