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

# Those of MPICH and Intel MPI, Open MPI, MVAPICH, and Slurm's srun: how many there are, and which this is.
_VARIABLES = {
    "PMI_SIZE": "PMI_RANK",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_HEAD_START_SECONDS = 1.0  # for rank 0, so that a mistake which every rank finds is shown once


def launched() -> tuple[int, int]:
    """This process's rank and the number of ranks, as the launcher says."""
    for size, rank in _VARIABLES.items():
        if os.environ.get(size, "").isdecimal() and os.environ.get(rank, "").isdecimal():
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def _report(rank: int, error: BaseException) -> None:
    """With the traceback, unless it is one of our own errors, which explain themselves."""
    place = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    ours = place.is_relative_to(Path(__file__).parents[1])
    explained = ours and isinstance(error, ValueError | TypeError | RuntimeError | OSError | ArithmeticError)
    lines = [] if explained or not isinstance(error, Exception) else traceback.format_exception(error)
    summary = str(error) if explained else f"{type(error).__name__}: {error}".removesuffix(": ")
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        print(*lines, f"minitensor: error on rank {rank}: {summary}", sep="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def joined(allowed: bool) -> Iterator[Ranks]:
    """An error in the block ends the whole job, since the other ranks would wait for this one for ever."""
    if not isinstance(allowed, bool):
        raise TypeError(f"mpi must be true or false, got {allowed!r}")
    if not allowed or launched()[1] == 1:
        yield Ranks()
        return
    from minitensor.processes.mpi import MpiRanks

    ranks = MpiRanks(launched()[1])
    try:
        with ranks.limited_threads(), warnings.catch_warnings():
            if ranks.rank:
                warnings.simplefilter("ignore")
            yield ranks
    except BaseException as error:
        if not ranks.finished:
            try:
                time.sleep(_HEAD_START_SECONDS * (bool(ranks.rank) + ranks.rank / ranks.size))
                _report(ranks.rank, error)
            finally:
                ranks.abort(1 if isinstance(error, Exception) else 130)
        raise
