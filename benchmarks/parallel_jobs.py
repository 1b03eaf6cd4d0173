"""One process's side of `parallel.py`: python parallel_jobs.py JOB JSON. Rank 0 prints its result as JSON."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from typing import Any

import numpy as np

import minitensor as mt
from minitensor.processes.launcher import joined, launched

WINDOW = 10_000  # steps over which the return is averaged


def train(env: str, until: float | None = None, **settings: Any) -> dict[str, Any]:
    """Its rows, and its tensors' sizes. With `until`, it stops at that mean return while exploring."""
    rows: list[Any] = [{"step": 0, "episodes": 0}]

    def has_converged(row: Any) -> bool:
        rows.append(row | {"ended": row["episodes"] - rows[-1]["episodes"]})
        recent = [one for one in rows[1:] if one["step"] > row["step"] - WINDOW and one["return"] is not None]
        ended = sum(one["ended"] for one in recent)
        return bool(until and ended and sum(one["return"] * one["ended"] for one in recent) / ended >= until)

    with tempfile.TemporaryDirectory() as out:
        quiet = {"eval_episodes": 0, "checkpoint_every": 0}
        run = mt.rl.train(env, out=out, callback=has_converged, **quiet | settings)
        saved = mt.load(run.folder / "checkpoint.safetensors") if run.metrics else {}
    return {"rows": run.metrics, "sizes": {name: array.size for name, array in saved.items()}}


def all_reduce(sizes: list[int]) -> list[float]:
    """Median seconds for float32 arrays of those sizes."""
    with joined(True) as ranks:
        medians = []
        for size in sizes:
            array, times = np.zeros(size, np.float32), []
            for _ in range(500):
                began = time.perf_counter()
                ranks.add_up(array)
                times.append(time.perf_counter() - began)
            medians.append(statistics.median(times))
        ranks.finish()
    return medians


if __name__ == "__main__":
    result = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    if not launched()[0]:
        print(json.dumps(result))
