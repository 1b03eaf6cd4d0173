"""A replay buffer of 4 × 84 × 84 stacks: its memory, and the time to store, sample and save it. Linux only.

python benchmarks/frames.py                              # 20,000 steps of each, under random play
python benchmarks/frames.py --steps 1000000 pong         # a full buffer
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import spaces
from timing import machine, race, repeated

from minitensor import rl
from minitensor.runs import checkpoint, segments

STACKS = spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Discrete(18)
BATCH = 32
NOISE_EPISODE = 1000  # steps
RAINBOW = {"n_step": 3, "prioritized": True}  # the options that need the most memory

Step = tuple[np.ndarray, np.ndarray, bool]  # the stack before, the stack after, and whether the episode ends


def noise() -> Iterator[Step]:
    rng = np.random.default_rng(0)
    while True:
        after = rng.integers(0, 256, (1, 84, 84), np.uint8).repeat(4, axis=0)
        for t in range(1, NOISE_EPISODE + 1):
            before = after
            after = np.concatenate([before[1:], rng.integers(0, 256, (1, 84, 84), np.uint8)])
            yield before, after, t == NOISE_EPISODE


def atari(game: str) -> Iterator[Step]:
    from ale_py.vector_env import AtariVectorEnv

    env = AtariVectorEnv(game, num_envs=1, num_threads=1)
    rng = np.random.default_rng(0)
    after = env.reset(seed=0)[0].copy()
    has_ended = False
    while True:
        before = after
        stacks, _, terminated, truncated, _ = env.step(rng.integers(0, env.single_action_space.n, 1))
        after = stacks.copy()
        was_reset = has_ended
        has_ended = bool(terminated[0] or truncated[0])
        if not was_reset:
            yield before[0], after[0], has_ended


def process_count(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


def fill(replay: rl.Replay, game: Iterator[Step], steps: int) -> float:
    """Returns the seconds that storing took."""
    seconds = 0.0
    for before, after, ends in itertools.islice(game, steps):
        began = time.process_time()
        replay.add(before, 0, 0.0, after, ends)
        seconds += time.process_time() - began
    return seconds


def save(replay: rl.Replay, folder: Path) -> int:
    """Returns the bytes that it wrote."""
    before = process_count("io", "wchar")
    with segments.leaving_out(segments.saved_in(folder)):
        checkpoint.write(folder, checkpoint.Identity({}, None, None), replay.checkpoint(), [])
    return process_count("io", "wchar") - before


def measure(name: str, steps: int) -> None:
    game = noise() if name == "noise" else atari(name)
    warm_up = rl.Replay(STACKS, ACTIONS, capacity=2000, **RAINBOW)
    fill(warm_up, game, 2000)
    warm_up.sample(BATCH)

    kibibytes = process_count("status", "VmRSS")
    replay = rl.Replay(STACKS, ACTIONS, capacity=steps, **RAINBOW)
    storing = fill(replay, game, steps) / steps
    resident = 1024 * (process_count("status", "VmRSS") - kibibytes)
    frames = replay.frames.nbytes

    # The peer is NumPy, copying as many stacks from an array that holds every one whole.
    stacks = np.ones((2000, 2, *STACKS.shape), np.uint8)
    rng = np.random.default_rng(0)
    seconds = race(
        {
            "ours": repeated(lambda: replay.sample(BATCH)),
            "numpy": repeated(lambda: stacks[rng.integers(0, len(stacks), BATCH)]),
        },
        rounds=7,
        seconds_a_turn=0.05,
    )

    with tempfile.TemporaryDirectory() as folder:
        first = save(replay, Path(folder))
        fill(replay, game, steps // 100)
        second = save(replay, Path(folder))
    cells = [name, f"{frames / steps:,.0f}", f"{resident / steps:,.0f}", f"{storing * 1e6:.0f}"]
    cells += [f"{seconds['ours'] * 1e3:.2f}", f"{seconds['numpy'] * 1e3:.2f}"]
    cells += [f"{first / 1e6:,.1f}", f"{second / 1e6:,.1f}"]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "games", nargs="*", default=["pong", "space_invaders", "noise"], help="ROMs, or noise"
    )
    parser.add_argument("--steps", type=int, default=20_000, help="that the buffer holds")
    args = parser.parse_args()

    print(f"{machine('numpy', 'lz4')}; {args.steps:,} steps\n")
    columns = ["Frames", "Bytes a step, frames", "Bytes a step, resident", "Store a step, µs"]
    columns += [f"Sample {BATCH}, ms", "NumPy uncompressed, ms", "Checkpoint, MB", "After 1% more steps, MB"]
    print("|", " | ".join(columns), "|\n|" + " --- |" * len(columns), flush=True)
    for name in args.games:  # each in a new process, so that it cannot reuse another's memory
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, args.steps))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
