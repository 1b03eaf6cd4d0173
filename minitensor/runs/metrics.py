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
_EVENTS_SUFFIX = ".minitensor"  # marks our TensorBoard files, so that only those are ever deleted
COUNTS = ("step", "episodes", "updates")
# Each has a column, <activity>_seconds.
ACTIVITIES = ("simulation", "inference", "learning", "communication", "waiting")


def columns_of(rows: Iterable[Metrics]) -> list[str]:
    """A callback may begin to log a value at any row."""
    return list(dict.fromkeys(name for row in rows for name in row))


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    cells = ([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode()


class MetricsLog:
    """Rewrites the log with a checkpoint's `rows`, which drops whatever was logged after that checkpoint."""

    def __init__(self, folder: Path, rows: Sequence[Metrics], tensorboard: bool) -> None:
        self._path = folder / METRICS_FILE
        self._tensorboard = None
        self.rows = list(rows)
        self._columns: list[str] = []  # of the file
        if tensorboard:
            writer = needs_extra("tensorboardX", "viz", "logging for TensorBoard").SummaryWriter
            events = folder / "tensorboard"
            remove_link(events)
            for earlier in events.glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
                earlier.unlink()
            self._tensorboard = writer(str(events), flush_secs=5, filename_suffix=_EVENTS_SUFFIX)
        if rows:
            self._write_all()
        else:
            self._path.unlink(missing_ok=True)
        for row in rows:
            self._log_to_tensorboard(row)

    def _write_all(self) -> None:
        self._columns = columns_of(self.rows)
        lines = [[*self._columns, "format"], *map(self._cells, self.rows)]
        state.write_atomically(self._path, lambda draft: draft.write_bytes(as_csv(lines)))

    def _cells(self, row: Metrics) -> list[Any]:
        return [*map(row.get, self._columns), state.FORMAT_VERSION]

    def _log_to_tensorboard(self, row: Metrics) -> None:
        for name, value in row.items():
            if self._tensorboard and value is not None and name != "step":
                self._tensorboard.add_scalar(name, value, row["step"])

    def append(self, row: Metrics) -> None:
        self.rows.append(row)
        if row.keys() - self._columns:
            self._write_all()
        else:
            with state.naming(self._path), open(self._path, "ab") as file:
                file.write(as_csv([self._cells(row)]))
        self._log_to_tensorboard(row)

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


def read_metrics(folder: Path) -> dict[str, list[float]]:
    """By column, with NaN for an empty cell. A last line that is still being written is left out."""
    path = folder / METRICS_FILE
    try:
        text = path.read_text(encoding="utf-8-sig")
        names, *rows = (row for row in csv.reader(text.splitlines()) if any(row))
        if rows and not text.endswith("\n"):
            is_incomplete = len(rows[-1]) < len(names) or not rows[-1][-1]
            if is_incomplete:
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
