"""What a policy or an agent remembers from one call to the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array


class Memory:
    """A row for each episode in a batch. A row is zero as its episode begins."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.rows: Array | None = None  # None before the first call, when the batch may have any size

    def fits(self, count: int) -> bool:
        return self.rows is None or len(self.rows) == count

    def read(self, count: int) -> Array:
        """For a batch of that size. If the last batch had another, every episode begins anew."""
        if self.rows is None or not self.fits(count):
            return np.zeros((count, self.width), np.float32)
        return self.rows

    def reset(self, rows: Any = None) -> None:
        """`rows` are indices, or a bool for each row. Without them, it forgets everything."""
        if rows is None:
            self.rows = None
        elif self.rows is not None and np.size(rows):
            self.rows[np.asarray(rows)] = 0
