"""checkpoint.safetensors: all that a run needs to go on, in one file so that it changes all at once."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minitensor import state
from minitensor.runs import migrations
from minitensor.runs.folder import CHECKPOINT_FILE, SETTINGS_FILE
from minitensor.runs.metrics import COUNTS, Metrics


class Checkpoint(NamedTuple):
    settings: dict[str, Any]
    arrays: state.StateDict
    rows: list[Metrics]


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An argument that JSON cannot hold is known by its values, or failing that by its type."""

    def stand_in(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else f"<{type(value).__name__}>"

    plain: dict[str, Any] = json.loads(json.dumps(settings, default=stand_in, skipkeys=True))
    return plain


def write(
    folder: Path, settings: Mapping[str, Any], arrays: state.StateDict, rows: Sequence[Metrics]
) -> None:
    table = np.array([list(row.values()) for row in rows], np.float64)  # None becomes NaN
    header = {"checkpoint": {"settings": _as_json(settings), "metrics": list(rows[0]) if rows else []}}
    state.write_file(folder / CHECKPOINT_FILE, {**arrays, "metrics": table}, header)


def read(folder: Path) -> Checkpoint | None:
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    arrays, header = state.read_file(path)

    def cell(name: str, value: float) -> float | None:
        return None if math.isnan(value) else int(value) if name in COUNTS else value

    try:
        arrays, header = migrations.checkpoint(arrays, header, folder)
        names, table = header["checkpoint"]["metrics"], arrays.pop("metrics")
        rows = (
            [{n: cell(n, v) for n, v in zip(names, row, strict=True)} for row in table.tolist()]
            if table.size
            else []
        )
        return Checkpoint(dict(header["checkpoint"]["settings"]), arrays, rows)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error!r}") from None


def check_same(
    folder: Path, saved: Mapping[str, Any], settings: Mapping[str, Any], free: Collection[str]
) -> None:
    """Refuse to go on with other settings than the run's own, except for the `free` ones."""
    now = _as_json(settings)

    def text(side: Mapping[str, Any], name: str) -> str:
        return json.dumps(side[name]) if name in side else "not given"

    names = [
        name for name in {**saved, **now} if name not in free and saved.get(name, ...) != now.get(name, ...)
    ]
    names = ["algo"] if "algo" in names else names  # the rest follow from it
    changes = [f"{name} was {text(saved, name)}, now {text(now, name)}" for name in names]
    if changes:
        raise ValueError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. "
            f"To go on with it, use --config {folder / SETTINGS_FILE}; to start anew, choose another folder"
        )
