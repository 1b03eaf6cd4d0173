"""Our Atari emulator beside ALE: whether it plays alike, and how fast.

    python benchmarks/emulator.py verify
    python benchmarks/emulator.py verify --games Pong --policy pong
    python benchmarks/emulator.py speed

`speed` counts agent steps a second under random actions, on every core. A step is four frames with sticky
actions, pooled, made grey and 84×84, and stacked. Games that end begin again.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import gymnasium
import numpy as np
from timing import race, repeated

import minitensor as mt
from minitensor.atari.games import GAMES, rom_name
from minitensor.tasks import TensorCopies

LEAST_EQUAL_PIXELS = 0.999
CORES = len(os.sched_getaffinity(0))
Step = Callable[[], object]


def verify(args: argparse.Namespace) -> None:
    import ale_oracle

    print("| Game | Seed | Frames | Games ended | Rewards | Equal pixels | RAM, rewards, lives, endings |")
    print("| --- " * 7 + "|")
    failures = 0
    for game in args.games:
        for seed in args.seeds:
            if args.policy:
                actions = ale_oracle.policy_actions(game, seed, mt.load_policy(args.policy))
            else:
                actions = ale_oracle.random_actions(game, seed, args.hold)
            found = ale_oracle.compare(game, actions, args.frames, seed)
            verdict = f"differ: {found.mismatch}" if found.mismatch else "equal"
            counts = f"{found.frames:,} | {found.games} | {found.rewards}"
            print(f"| {game} | {seed} | {counts} | {found.equal_pixels:.4%} | {verdict} |", flush=True)
            failures += bool(found.mismatch) or found.equal_pixels < LEAST_EQUAL_PIXELS
    if failures:
        sys.exit(f"{failures} of the comparisons failed")


def our_step(game: str, count: int) -> Step:
    """As the peers do, it takes actions from the host, and gives a new array of observations."""
    env = gymnasium.make(f"minitensor/{game}-v0").unwrapped
    copies = TensorCopies(env, count, seed=0)
    step = mt.capture(copies.step)
    rng = np.random.default_rng(0)
    return lambda: step(rng.integers(env.action_space.n, size=count)).observation.numpy()


def ale_step(game: str, count: int) -> Step:
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv(
        rom_name(game), count, num_threads=CORES, repeat_action_probability=0.25, use_fire_reset=False
    )
    envs.reset(seed=0)
    rng = np.random.default_rng(0)
    return lambda: envs.step(rng.integers(envs.single_action_space.n, size=count))


def envpool_step(game: str, count: int) -> Step:
    import envpool

    envs = envpool.make_gymnasium(
        f"{game}-v5", num_envs=count, num_threads=CORES, repeat_action_probability=0.25, seed=0
    )
    envs.reset()
    rng = np.random.default_rng(0)
    return lambda: envs.step(rng.integers(envs.action_space.n, size=count))


EMULATORS = {"minitensor": our_step, "ale-py": ale_step, "EnvPool": envpool_step}


def print_rates(name: str, rates: Sequence[float]) -> None:
    ours, *peers = rates
    cells = " | ".join(f"{rate:,.0f}" for rate in rates)
    print(f"| {name} | {cells} | {ours / max(peers):.1f} |", flush=True)


def speed(args: argparse.Namespace) -> None:
    print(f"| Game | {' | '.join(EMULATORS)} | × the faster peer |")
    print("| --- " * (len(EMULATORS) + 2) + "|")
    rows = []
    for game in args.games:
        contenders = {name: repeated(make(game, args.consoles)) for name, make in EMULATORS.items()}
        seconds = race(contenders, args.rounds, seconds_a_turn=0.15, pause=0.01)
        rows.append([args.consoles / seconds[name] for name in EMULATORS])
        print_rates(game, rows[-1])
    print_rates("geometric mean", [statistics.geometric_mean(rates) for rates in zip(*rows, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES), metavar="GAME")

    mode = modes.add_parser("verify", parents=[shared], help="compare every frame with ALE's")
    mode.set_defaults(run=verify)
    mode.add_argument("--frames", type=int, default=10_000)
    mode.add_argument("--seeds", type=int, nargs="+", default=[0])
    mode.add_argument("--hold", type=int, default=16, help="the most frames that a random action lasts")
    mode.add_argument("--policy", type=Path, help="a run's folder, whose policy plays in place of chance")

    mode = modes.add_parser("speed", parents=[shared], help="agent steps a second")
    mode.set_defaults(run=speed)
    mode.add_argument("--consoles", type=int, default=16)
    mode.add_argument("--rounds", type=int, default=7, help="turns for each emulator")

    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
