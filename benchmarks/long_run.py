"""What a long run costs beside learning. Linux only.

python benchmarks/long_run.py memory        # resident memory over ten times the default length
python benchmarks/long_run.py checkpoint    # saving a million FetchPush transitions
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import re
import statistics
import tempfile
import time
from pathlib import Path

from timing import machine

import minitensor as mt
from minitensor.envs import make
from minitensor.envs.origin import Origin
from minitensor.rl.collection import feeding
from minitensor.rl.configuration import Configuration
from minitensor.rl.lockstep import LockstepLoop
from minitensor.rl.schedule import LoopSettings
from minitensor.rl.training import make_agent
from minitensor.runs import checkpoint


def mebibytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def memory(out: str) -> None:
    usual = LoopSettings().steps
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
    with make.opened("FetchPush-v4", {}) as env, contextlib.ExitStack() as stack:
        plan = Configuration("FetchPush-v4", None, {"steps": 10**6}).plan(env, env)
        settings, (agent, schedule) = LoopSettings.among(plan.values), make_agent(plan, env, make.spaces(env))
        feed = stack.enter_context(feeding(agent, Origin("FetchPush-v4", {}, env), settings, schedule.every))
        episodes = [feed.take(schedule.every) for _ in range(50 * settings.envs // schedule.every)]
        for steps in itertools.islice(itertools.cycle(episodes), settings.steps // schedule.every):
            agent._observe_steps(steps)
        loop = LockstepLoop(env, agent, settings, schedule, feed)
        times = []
        for _ in range(7):
            began = time.perf_counter()
            checkpoint.write(Path(out), {}, loop.checkpoint(), rows)
            times.append(time.perf_counter() - began)
    size, between = (
        Path(out, "checkpoint.safetensors").stat().st_size / 2**20,
        a_step * settings.checkpoint_every,
    )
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
