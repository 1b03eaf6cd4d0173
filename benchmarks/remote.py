"""Training over loopback beside training locally: python benchmarks/remote.py [--turns N]

The two take turns, a process for each run. The server shares the same cores. Seconds are of training alone.
"""

from __future__ import annotations

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from timing import machine, timed

WORK = {
    "FetchPush-v4": ["--steps=20000"],
    "FetchReach-v4": ["--steps=3000"],
    "Pendulum-v1": [],
    "CartPole-v1": [],
}


def run(source: str, flags: list[str]) -> tuple[float, bytes]:
    """The seconds, and the policy."""
    with tempfile.TemporaryDirectory() as out:
        timed("-m", "minitensor", "train", source, "--out", out, "--set=eval_episodes=0", *flags)
        *_, last = csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())
        return float(last["seconds"]), Path(out, "policy.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--envs", nargs="+", default=list(WORK), choices=WORK)
    args = parser.parse_args()
    print(machine("numba", "gymnasium", "websockets"), end="\n\n")
    print(
        "| Environment | Seconds: local | remote | Share of the speed | By turn | Same policy |\n"
        + "| --- " * 6
        + "|"
    )
    for name in args.envs:
        command = [sys.executable, "-m", "minitensor", "serve", name, "--port=0"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            try:
                address = server.stdout.readline().split()[-1]
                turns = [[run(source, WORK[name]) for source in (name, address)] for _ in range(args.turns)]
            finally:
                server.terminate()
        local, remote = (median(seconds for seconds, _ in side) for side in zip(*turns, strict=True))
        shares = "; ".join(f"{here[0] / there[0]:.0%}" for here, there in turns)
        same = "yes" if len({policy for turn in turns for _, policy in turn}) == 1 else "NO"
        print(
            f"| {name} | {local:.1f} | {remote:.1f} | {local / remote:.0%} | {shares} | {same} |", flush=True
        )


if __name__ == "__main__":
    main()
