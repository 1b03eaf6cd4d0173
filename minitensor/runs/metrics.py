"""A run's rows of metrics, in metrics.csv and for TensorBoard."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.checks import needs_extra
from minitensor.runs.folder import METRICS_FILE, remove_link

Metrics = dict[str, float | None]  # None where nothing was measured
_OUR_EVENTS = ".minitensor"
COUNTS = ("step", "episodes", "updates")
# Each has a column, <activity>_seconds.
ACTIVITIES = ("simulation", "inference", "learning", "communication", "waiting")


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    cells = ([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode()


class MetricsLog:
    """Starts afresh from `rows`, which drops whatever an earlier process logged after its checkpoint."""

    def __init__(self, folder: Path, rows: Sequence[Metrics], tensorboard: bool) -> None:
        self._path, self._board = folder / METRICS_FILE, None
        self.rows = list(rows)
        if tensorboard:
            writer = needs_extra("tensorboardX", "viz", "logging for TensorBoard").SummaryWriter
            remove_link(folder / "tensorboard")
            for earlier in (folder / "tensorboard").glob(f"events.out.tfevents.*{_OUR_EVENTS}"):
                earlier.unlink()
            self._board = writer(str(folder / "tensorboard"), flush_secs=5, filename_suffix=_OUR_EVENTS)
        if rows:
            self._write_all()
        else:
            self._path.unlink(missing_ok=True)
        for row in rows:
            self._draw(row)

    def _write_all(self) -> None:
        table: list[list[Any]] = [
            [*self.rows[0], "format"],
            *([*row.values(), state.FORMAT_VERSION] for row in self.rows),
        ]
        state.write_atomically(self._path, lambda draft: draft.write_bytes(_lines(table)))

    def _draw(self, row: Metrics) -> None:
        for name, value in row.items():
            if self._board and value is not None and name != "step":
                self._board.add_scalar(name, value, row["step"])

    def append(self, row: Metrics) -> None:
        self.rows.append(row)
        if len(self.rows) == 1:
            self._write_all()
        else:
            with state.naming(self._path), open(self._path, "ab") as file:
                file.write(_lines([[*row.values(), state.FORMAT_VERSION]]))
        self._draw(row)

    def close(self) -> None:
        if self._board:
            self._board.close()


def read_metrics(folder: Path) -> dict[str, list[float]]:
    """By column, with NaN for an empty cell. A last line that is still being written is left out."""
    path = folder / METRICS_FILE
    try:
        text = path.read_text(encoding="utf-8-sig")
        names, *rows = (row for row in csv.reader(text.splitlines()) if any(row))
        if rows and not text.endswith("\n") and (len(rows[-1]) < len(names) or not rows[-1][-1]):
            rows.pop()
        for number, row in enumerate(rows, start=1):
            if len(row) != len(names):
                raise ValueError(f"row {number} has {len(row)} cells, for {len(names)} columns")
        columns = {name: [float(row[at] or math.nan) for row in rows] for at, name in enumerate(names)}
        if missing := {"step", "seconds", "format"} - columns.keys():
            raise ValueError(f"its first line, with commas between the names, lacks {sorted(missing)}")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    for version in set(columns.pop("format")):
        state.check_format(path, int(version) if version.is_integer() else version)
    return columns
