"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from minitensor.runs.metrics import ACTIVITIES, Metrics

_SECONDS_BETWEEN_LINES = 1.0
_ROWS_IN_RATE = 3  # few, so that compiling and the quick random steps soon leave the estimate


def scores(mean_return: float | None, success: float | None) -> str:
    parts = [] if success is None else [f"success {success:.0%}"]
    return "  ".join(parts if mean_return is None else [*parts, f"return {mean_return:.4g}"])


def time_spent(row: Metrics) -> str:
    total = row["seconds"] or 0
    shares = {name: (row[f"{name}_seconds"] or 0) / (total or 1) for name in ACTIVITIES}
    text = ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share)
    return f"{total:,.1f} s: {text}" + " (the first two in workers, meanwhile)" * (
        sum(shares.values()) > 1.001
    )


class _Status:
    def __init__(self, total: int, earlier: Sequence[Metrics]) -> None:
        self._total, self._scores = total, ""
        start = (int(earlier[-1]["step"] or 0), earlier[-1]["seconds"] or 0) if earlier else (0, 0.0)
        self._recent = deque([start], maxlen=_ROWS_IN_RATE)  # (step, seconds)

    def line(self, row: Metrics) -> str:
        step, seconds = int(row["step"] or 0), row["seconds"] or 0
        self._scores = scores(row["return"], row["success"]) or self._scores
        earlier_step, earlier_seconds = self._recent[0]
        self._recent.append((step, seconds))
        rate = (step - earlier_step) / max(seconds - earlier_seconds, 1e-9)
        left = timedelta(seconds=round((self._total - step) / rate))
        return f"step {step:,}/{self._total:,}  {rate:,.0f}/s  {self._scores}  {left} left"


def _evaluation(row: Metrics) -> str:
    text = scores(row["eval_return"], row["eval_success"])
    return text and f"evaluation at step {row['step']:,}: {text}"


@contextmanager
def display(total: int, earlier: Sequence[Metrics]) -> Iterator[Callable[[Metrics], None]]:
    """Gives a function to call with each row of metrics."""
    status = _Status(total, earlier)
    if sys.stdout.isatty():
        from rich.progress import BarColumn, Progress, TextColumn

        with Progress(BarColumn(bar_width=12), TextColumn("{task.description}"), refresh_per_second=4) as bar:
            task = bar.add_task("starting", total=total)

            def draw(row: Metrics) -> None:
                bar.update(task, completed=row["step"], description=status.line(row))
                if text := _evaluation(row):
                    bar.console.print(text, highlight=False)

            yield draw
        return

    printed_at = -_SECONDS_BETWEEN_LINES

    def write(row: Metrics) -> None:
        nonlocal printed_at
        line, seconds, text = status.line(row), row["seconds"] or 0, _evaluation(row)
        if text or row["step"] == total or seconds - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = seconds
            print(f"{line}\n{text}".strip(), flush=True)

    yield write
