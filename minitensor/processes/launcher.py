"""Noticing that a launcher started this process as one of many, and ending them all if one fails."""

from __future__ import annotations

import contextlib
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

from minitensor.processes.ranks import Ranks

# The variables for the number of ranks, and for this process's rank.
# They are those of MPICH and Intel MPI, Open MPI, MVAPICH, and Slurm's srun.
_VARIABLES = {
    "PMI_SIZE": "PMI_RANK",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_EXPLAINED_ERRORS = (ValueError, TypeError, RuntimeError, OSError, ArithmeticError, MemoryError)
_HEAD_START_SECONDS = 1.0  # for rank 0, so that a mistake which every rank finds is shown once


def _in_interactive_shell() -> bool:
    """Whether this command was typed into `srun --pty bash`, whose variables describe the shell's own step.

    A launcher that is started from that shell gives its ranks a pipe as their input, and not the terminal.
    """
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_the_task and os.isatty(0)


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks, as the launcher says."""
    if _in_interactive_shell():
        return 0, 1
    for size, rank in _VARIABLES.items():
        if os.environ.get(size, "").isdecimal() and os.environ.get(rank, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def output_is_relayed() -> bool:
    """Open MPI gives each rank a terminal, and copies what appears there to its own output, file or not."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ


def _report(rank: int, error: BaseException) -> None:
    """Print the error. Our own errors explain themselves, and the others get their traceback."""
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    is_ours = place.is_relative_to(Path(__file__).parents[1])
    heading = f"minitensor: error on rank {rank}:"
    if is_ours and isinstance(error, _EXPLAINED_ERRORS):
        text = f"{heading} {error}"
    else:
        text = f"{heading} {type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, Exception):
            text = "".join(traceback.format_exception(error)) + text
    with contextlib.suppress(OSError):
        print(end="", flush=True)
        print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def joined(allowed: bool) -> Iterator[Ranks]:
    """An error in the block ends the whole job, since the other ranks would wait for this one for ever."""
    if not isinstance(allowed, bool):
        raise TypeError(f"mpi must be true or false, got {allowed!r}")
    _, size = launched()
    if not allowed or size == 1:
        yield Ranks()
        return
    from minitensor.processes.mpi import MpiRanks

    ranks = MpiRanks(size)
    try:
        with ranks.limited_threads(), warnings.catch_warnings():
            if ranks.rank:
                warnings.simplefilter("ignore")
            yield ranks
    except BaseException as error:
        if not ranks.finished:
            try:
                if ranks.rank:
                    time.sleep(_HEAD_START_SECONDS * (1 + ranks.rank / ranks.size))
                _report(ranks.rank, error)
            finally:
                ranks.abort(1 if isinstance(error, Exception) else 130)
        raise
