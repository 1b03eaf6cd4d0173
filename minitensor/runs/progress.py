"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

from minitensor.processes.launcher import output_is_relayed
from minitensor.runs.metrics import ACTIVITIES, Metrics

_SECONDS_BETWEEN_LINES = 1.0
_ROWS_IN_RATE = 3  # few, so that compiling and the quick random steps soon leave the estimate


def say(line: str) -> None:
    with suppress(OSError):  # a closed pipe must not cost the run
        print(line, flush=True)


def scores(mean_return: float | None, success: float | None) -> str:
    parts = []
    if success is not None:
        parts.append(f"success {success:.0%}")
    if mean_return is not None:
        parts.append(f"return {mean_return:.4g}")
    return "  ".join(parts)


def time_spent(row: Metrics) -> str:
    total = row["seconds"] or 0
    shares = {name: (row[f"{name}_seconds"] or 0) / (total or 1) for name in ACTIVITIES}
    text = ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share)
    if sum(shares.values()) > 1.001:
        text += " (the first two in workers, meanwhile)"
    return f"{total:,.1f} s: {text}"


def _step_and_seconds(row: Metrics) -> tuple[int, float]:
    return int(row["step"] or 0), row["seconds"] or 0


class _Status:
    """The line that gives the step, the recent rate, the latest scores and the time left."""

    def __init__(self, total: int, earlier: Sequence[Metrics]) -> None:
        self._total = total
        self._scores = ""
        start = _step_and_seconds(earlier[-1]) if earlier else (0, 0.0)
        self._recent = deque([start], maxlen=_ROWS_IN_RATE)

    def line(self, row: Metrics) -> str:
        step, seconds = _step_and_seconds(row)
        self._scores = scores(row["return"], row["success"]) or self._scores
        earlier_step, earlier_seconds = self._recent[0]
        self._recent.append((step, seconds))
        rate = (step - earlier_step) / max(seconds - earlier_seconds, 1e-9)
        left = timedelta(seconds=round((self._total - step) / rate))
        return f"step {step:,}/{self._total:,}  {rate:,.0f}/s  {self._scores}  {left} left"


def _evaluation(row: Metrics) -> str:
    text = scores(row["eval_return"], row["eval_success"])
    return f"evaluation at step {row['step']:,}: {text}" if text else ""


@contextmanager
def _live_bar(total: int, status: _Status) -> Iterator[Callable[[Metrics], None]]:
    from rich.progress import BarColumn, Progress, TextColumn

    with Progress(BarColumn(bar_width=12), TextColumn("{task.description}"), refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=total)

        def draw(row: Metrics) -> None:
            bar.update(task, completed=row["step"], description=status.line(row))
            if evaluation := _evaluation(row):
                bar.console.print(evaluation, highlight=False)

        yield draw


def _plain_lines(total: int, status: _Status) -> Callable[[Metrics], None]:
    printed_at = -_SECONDS_BETWEEN_LINES

    def write(row: Metrics) -> None:
        nonlocal printed_at
        step, seconds = _step_and_seconds(row)
        line = status.line(row)
        evaluation = _evaluation(row)
        if evaluation or step == total or seconds - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = seconds
            print(f"{line}\n{evaluation}".strip(), flush=True)

    return write


@contextmanager
def display(total: int, earlier: Sequence[Metrics]) -> Iterator[Callable[[Metrics], None]]:
    """Yields a function to call with each row of metrics."""
    status = _Status(total, earlier)
    if sys.stdout is not None and sys.stdout.isatty() and not output_is_relayed():
        with _live_bar(total, status) as draw:
            yield draw
    else:
        yield _plain_lines(total, status)
