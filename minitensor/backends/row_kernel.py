"""Row kernels: a Python function that Numba compiles for any backend, and that runs once for each row.

They are for work that Tensor code cannot say, such as emulating a console. A row is a NumPy record. The
function takes a record of each operand, and the rows may run in any order, or all at once.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MOST_OPERANDS = 4


@dataclass(frozen=True, eq=False)
class RowKernel:
    """The function's arguments are the records that it `changes`, and then those that it only `reads`."""

    function: Callable[..., None]
    changes: tuple[np.dtype[Any], ...]
    reads: tuple[np.dtype[Any], ...]
    cost: int  # of a row, in the time of one multiply-add of a matrix product

    @property
    def records(self) -> tuple[np.dtype[Any], ...]:
        return self.changes + self.reads

    @property
    def package(self) -> Path:
        """The folder of its source, and of the functions that it calls."""
        return Path(inspect.getfile(self.function)).parent
