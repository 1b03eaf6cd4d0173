"""What an exporter writes: a trace, with a name and a shape for each input and output."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from minitensor.backends.dtypes import DType
from minitensor.backends.memory import Shape
from minitensor.policy.trace import Trace

Axes = Sequence[int | None]  # a batch axis for each array, or None for one that all rows share


class Port(NamedTuple):
    """An input or an output."""

    name: str
    shape: Shape  # for a batch of one
    dtype: DType
    batch_axis: int | None  # the axis that grows with the batch. With None, all rows share the array

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Model(NamedTuple):
    """Each of the trace's inputs and outputs holds the elements of its port, in order."""

    trace: Trace
    inputs: Sequence[Port]
    outputs: Sequence[Port]


def identifier(text: str, fallback: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter. No other text reaches a file."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40].rstrip("_")
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")
