"""checkpoint.safetensors: all that a run needs to go on, in one file so that it changes all at once.

The parts that never change, such as a replay buffer's frames, are only named in it: see segments.py.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends.dtypes import Array
from minitensor.runs import migrations, segments
from minitensor.runs.folder import CHECKPOINT_FILE
from minitensor.runs.metrics import COUNTS, Metrics, columns_of

_SMALL_BYTES = 4 * 2**20
_TRAINING_PER_SAVING = 20  # seconds of training for each second that a large checkpoint takes


class Identity(NamedTuple):
    """What must be the same for a run to go on from a checkpoint. None stands for unknown."""

    settings: dict[str, Any]
    spaces: dict[str, Any] | None
    spec: dict[str, Any] | None  # the environment's arguments and wrappers


class Checkpoint(NamedTuple):
    identity: Identity
    arrays: state.StateDict
    rows: list[Metrics]
    version: int  # of the file's format; `migrations.run_state` brings the arrays up to date


def as_json(value: Any) -> Any:
    """An argument that JSON cannot hold is known by its values, or failing that by its type."""

    def stand_in(part: Any) -> Any:
        return part.tolist() if isinstance(part, np.ndarray | np.generic) else f"<{type(part).__name__}>"

    return json.loads(json.dumps(value, default=stand_in, skipkeys=True))


def write(folder: Path, identity: Identity, arrays: state.StateDict, rows: Sequence[Metrics]) -> None:
    names = columns_of(rows)
    table = np.array([[row.get(name) for name in names] for row in rows], np.float64)  # None becomes NaN
    run = as_json(identity._asdict()) | {"metrics": names}
    arrays = segments.write(folder, arrays)
    state.write_file(folder / CHECKPOINT_FILE, {**arrays, "metrics": table}, {"checkpoint": run})
    segments.remove_unused(folder, arrays)


def _rows_of(names: Sequence[str], table: Array) -> list[Metrics]:
    def cell(name: str, value: float) -> float | None:
        return None if math.isnan(value) else int(value) if name in COUNTS else value

    return [
        {name: cell(name, value) for name, value in zip(names, row, strict=True)} for row in table.tolist()
    ]


def read(folder: Path) -> Checkpoint | None:
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    arrays, header = state.read_file(path)
    arrays = segments.read(folder, arrays)
    try:
        arrays, header = migrations.checkpoint(arrays, header, folder)
        run = header["checkpoint"]
        rows = _rows_of(run["metrics"], arrays.pop("metrics"))
        return Checkpoint(
            Identity(dict(run["settings"]), run["spaces"], run["spec"]), arrays, rows, header["format"]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error!r}") from None


def read_settings(folder: Path) -> dict[str, Any]:
    """From the header alone. Empty if there is no checkpoint, or if it is damaged, which `read` reports."""
    try:
        header = state.read_header(folder / CHECKPOINT_FILE)
        return migrations.settings(header["checkpoint"]["settings"], header["format"])
    except (OSError, KeyError, TypeError, ValueError):
        return {}


class Pacer:
    """Skips periodic checkpoints that would take more than about 5% of a run's time.

    A checkpoint grows with the replay buffer, so at a fixed interval their total time would grow with the
    square of the run's length. Small ones are never skipped.
    """

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path = folder / CHECKPOINT_FILE
        self._clock = clock
        self._ready_at = -math.inf

    def is_ready(self) -> bool:
        return self._clock() >= self._ready_at

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        began = self._clock()
        yield
        ended = self._clock()
        if self._path.stat().st_size > _SMALL_BYTES:
            self._ready_at = ended + _TRAINING_PER_SAVING * (ended - began)
