"""The memory that a replay buffer's frames may take. How well they compress is known only as they come."""

from __future__ import annotations

import warnings

_FEWEST_STEPS = 1000  # from which the size of the full buffer is estimated


class FrameBudget:
    """Warns early if the frames will outgrow `room` bytes, and raises before the system kills the process."""

    def __init__(self, capacity: int, room: float) -> None:
        self._capacity = capacity
        self._room = room
        self._has_warned = False

    def check(self, size: int, steps: int) -> None:
        """The frames of `steps` steps now take `size` bytes."""
        if size > self._room:
            raise MemoryError(
                f"the replay buffer's frames have filled the {self._room / 2**30:,.1f} GiB that was free, "
                f"with {steps:,} of its {self._capacity:,} transitions: use a smaller buffer_size"
            )
        if self._has_warned or steps < _FEWEST_STEPS:
            return
        step_bytes = size / steps
        if self._capacity * step_bytes > self._room:
            self._has_warned = True
            warnings.warn(
                f"the replay buffer's frames take {step_bytes:,.0f} bytes a step, so {self._capacity:,} "
                f"transitions will need {self._capacity * step_bytes / 2**30:,.1f} GiB, and "
                f"{self._room / 2**30:,.1f} GiB is free: use a buffer_size under "
                f"{int(self._room / step_bytes):,}",
                stacklevel=4,
            )
