"""What a long run costs beside learning. Linux only.

python benchmarks/long_run.py memory        # resident memory over ten times the default length
python benchmarks/long_run.py checkpoint    # saving a million FetchPush transitions
"""

from __future__ import annotations

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

from timing import machine

import minitensor as mt
from minitensor.config.run import RunSettings
from minitensor.processes.ranks import Ranks
from minitensor.rl.assembly import assembled
from minitensor.rl.configuration import Configuration
from minitensor.runs import checkpoint

TRANSITIONS = 10**6  # in the checkpoint
EPISODE_STEPS = 50  # of FetchPush


def mebibytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def memory(out: str) -> None:
    usual = RunSettings().steps
    print("| Step | Resident MiB | Peak MiB |\n| --- | --- | --- |")

    def report(row: dict) -> None:
        if row["step"] % usual == 0:
            print(f"| {row['step']:,} | {mebibytes('VmRSS'):.1f} | {mebibytes('VmHWM'):.1f} |", flush=True)

    light = {"hidden": [64, 64], "updates_per_step": 0.1, "eval_every": usual}
    mt.rl.train("PointMaze_UMaze-v3", steps=10 * usual, out=out, buffer_size=usual, callback=report, **light)


def checkpoint_cost(out: str) -> None:
    """The buffer is filled with one real episode of each copy, over and over, and not by long training."""
    rows = mt.rl.train("FetchPush-v4", steps=10_000, out=out, random_steps=0, eval_episodes=0).metrics
    a_step = (rows[-1]["seconds"] - rows[0]["seconds"]) / (rows[-1]["step"] - rows[0]["step"])

    # This drives the runner, since a Trainer's state_dict would copy the buffer, and a checkpoint does not.
    given = Configuration("FetchPush-v4", None, {"steps": TRANSITIONS, "workers": 0})
    with assembled(given, Ranks(), {}) as assembly, assembly.runner.running():
        runner = assembly.runner
        agent = runner.agent
        stop = EPISODE_STEPS * runner.settings.envs
        while runner.step < stop:
            runner.advance(stop, report_at=stop)
        episodes = agent.reusable_steps(agent.checkpoint_arrays())
        while agent.replay.added < TRANSITIONS:
            agent.store_steps(episodes)

        times = []
        for _ in range(7):
            began = time.perf_counter()
            checkpoint.write(Path(out), assembly.identity, runner.checkpoint(), rows)
            times.append(time.perf_counter() - began)
    size = Path(out, "checkpoint.safetensors").stat().st_size / 2**20
    between = a_step * runner.settings.checkpoint_every
    seconds = statistics.median(times)
    print(
        f"{size:.0f} MiB in {seconds:.2f} s (slowest {max(times):.2f} s), every {between:.0f} s of training"
    )
    print(f"{seconds / between:.2%} of the run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("memory", "checkpoint"))
    measure = {"memory": memory, "checkpoint": checkpoint_cost}[parser.parse_args().what]
    print(machine("numba", "safetensors"), end="\n\n")
    with tempfile.TemporaryDirectory(dir=".") as folder:  # on the disk that runs use, not in /tmp's memory
        measure(folder)
