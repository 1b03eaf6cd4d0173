"""This checkout's speed beside an earlier commit's, on the README's workloads.

    python benchmarks/against_commit.py COMMIT [WORK...] [--turns N]

The two take turns, each in a fresh process and with its own benchmarks/ folder. A ratio above 1 means that
this checkout is faster.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
PRELUDE = "import tempfile, minitensor as mt, pendulum_trainers as p, timing, workloads as w\n"


def raced(work: str) -> str:
    return f"print(timing.race({{0: {work}}}, rounds=7)[0])"


def ddpg_update(size: int) -> str:
    return f"agent = w.filled_agent({size}, {size})\n" + raced("w.ddpg_update(agent, w.ready_batches(agent))")


def training(arguments: str) -> str:
    run = f"mt.rl.train({arguments}, out=folder, eval_episodes=0)"
    return f"with tempfile.TemporaryDirectory() as folder: print({run}.metrics[-1]['seconds'])"


# Each program prints its seconds.
WORK = {
    "ddpg-256": ddpg_update(256),
    "ddpg-64": ddpg_update(64),
    "sgd": raced("w.add3_step(w.add3_network(256))"),
    "action": raced("w.one_action(w.policy_network(256))"),
    "sac": "print(p.our_sac(0)[0])",
    "ppo": "print(p.our_ppo(0)[0])",
    "ppo-built-in": "print(p.our_ppo(0, 'minitensor/Pendulum-v0')[0])",
    "cart-pole": training("'minitensor/CartPole-v0', steps=2_000_000, decay_steps=0"),
    "reach": training("'FetchReach-v4'"),
    "push": training("'FetchPush-v4', steps=8000"),
}


def seconds(tree: Path, program: str) -> float:
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + program],
        cwd=tree / "benchmarks",
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(WORK)}; default: all")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.work) - set(WORK):
        parser.error(f"unknown work {unknown}: choose from {', '.join(WORK)}")

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", args.commit], cwd=HERE, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        print(f"| Work | Seconds: {args.commit} | this checkout | Ratio | By turn |\n" + "| --- " * 5 + "|")
        for name in args.work or WORK:
            turns = [
                (seconds(Path(folder), WORK[name]), seconds(HERE, WORK[name])) for _ in range(args.turns)
            ]
            before, now = map(statistics.median, zip(*turns, strict=True))
            by_turn = "; ".join(f"{old / new:.2f}" for old, new in turns)
            print(f"| {name} | {before:.3g} | {now:.3g} | {before / now:.2f} | {by_turn} |", flush=True)


if __name__ == "__main__":
    main()
