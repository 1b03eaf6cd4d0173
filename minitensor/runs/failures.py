"""Telling an error in the user's code, such as an environment's, from one of minitensor's own checks."""

from __future__ import annotations

import traceback
from pathlib import Path

from minitensor.processes.workers import WorkerError


def is_from_outside(error: BaseException) -> bool:
    """Whether an environment, a worker or a server failed. If a check did, recent steps are suspect."""
    if isinstance(error, ConnectionError | WorkerError) or isinstance(error.__cause__, SystemExit):
        return True
    return not is_ours(error)


def is_ours(error: BaseException) -> bool:
    """Whether minitensor's own code raised it."""
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return place.is_relative_to(Path(__file__).parents[1])


def error_for_exit(stop: SystemExit) -> RuntimeError:
    """sys.exit(0) in an environment would otherwise pass for a run that finished."""
    frame = traceback.extract_tb(stop.__traceback__)[-1]
    return RuntimeError(f"sys.exit({stop.code!r}) was called in {frame.filename}, line {frame.lineno}")
