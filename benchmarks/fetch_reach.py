"""FetchReach to 95% success, beside Stable-Baselines3: whole processes, less evaluation.

    python benchmarks/fetch_reach.py [--seeds N]

Both sides are checked every 100 steps on the same 100 unseen episodes, and stop at the first check that
they pass. The peer checks inside its process and that time is taken off. Ours is run again for 100 steps
more each time and checked from outside, which comes to the same since a seed decides a run.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path

from timing import machine, timed

Result = tuple[float, int]  # seconds, steps
PEER = str(Path(__file__).with_name("sb3_reach.py"))


def ours(seed: int, *flags: object) -> tuple[Result, float]:
    """Time one `minitensor train`, and give its success rate too."""
    with tempfile.TemporaryDirectory() as out:
        train = ("-m", "minitensor", "train", "FetchReach-v4", "--set", "eval_episodes=0")
        seconds, log = timed(*train, "--seed", seed, "--out", out, *flags)
        _, score = timed("-m", "minitensor", "eval", out)
    steps = int(re.findall(r"step ([\d,]+)/", log)[-1].replace(",", ""))
    return (seconds, steps), float(re.findall(r"success (.*)%", score)[0])


def ours_to_95(seed: int) -> Result:
    for steps in range(200, 2001, 100):
        result, success = ours(seed, "--steps", steps)
        if success >= 95:
            return result
    raise RuntimeError(f"seed {seed} did not reach 95%")


def ours_in_full(seed: int) -> Result:
    result, success = ours(seed)
    if success < 95:
        raise RuntimeError(f"seed {seed} reached only {success}%")
    return result


def peer(size: str, seed: int, threads: int) -> Result:
    seconds, log = timed(PEER, size, seed, threads)
    report = json.loads(log.splitlines()[-1])
    if not report["solved"]:
        raise RuntimeError(f"Stable-Baselines3 ({size}, seed {seed}) did not reach 95%")
    return seconds - report["evaluating"], report["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    contenders = {
        "minitensor, to 95%": ours_to_95,
        "minitensor, the preset's whole run": ours_in_full,
        "SB3, published size, 1 thread": lambda seed: peer("published", seed, 1),
        "SB3, published size, 2 threads": lambda seed: peer("published", seed, 2),
        "SB3, our size and settings, 1 thread": lambda seed: peer("tuned", seed, 1),
    }
    seeds = range(parser.parse_args().seeds)
    ours(0, "--steps", 1)  # fills the kernel cache
    turns = [{name: run(seed) for name, run in contenders.items()} for seed in seeds]
    medians = {name: statistics.median(turn[name][0] for turn in turns) for name in contenders}
    print(machine("numba", "torch", "stable-baselines3", "mujoco"), end="\n\n")
    print("| Trainer | Steps, by seed | Seconds, by seed | Median | Ratio to ours |")
    print("| --- | --- | --- | --- | --- |")
    for name, median in medians.items():
        steps = ", ".join(str(turn[name][1]) for turn in turns)
        seconds = ", ".join(f"{turn[name][0]:.1f}" for turn in turns)
        ratio = median / medians["minitensor, to 95%"]
        print(f"| {name} | {steps} | {seconds} | {median:.1f} s | {ratio:.1f}× |")


if __name__ == "__main__":
    main()
