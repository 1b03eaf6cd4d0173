"""`train --seeds`: a process for each seed, as many at once as there are cores."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from minitensor.backends.limits import available_cores
from minitensor.cli import arguments
from minitensor.processes.stopping import deferred_signals
from minitensor.runs.folder import new_folder

_MOST_SEEDS = 10_000


def parse(text: str) -> list[int]:
    spans = [re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(0 < seeds.stop - seeds.start <= _MOST_SEEDS for seeds in ranges):
        raise argparse.ArgumentTypeError(f"expected seeds such as 0-4 or 1,5,9; got {text!r}")
    return list(dict.fromkeys(seed for seeds in ranges for seed in seeds))


def _folder_for(args: argparse.Namespace) -> Path:
    """Also finds a mistake in the command once, and not once for each seed."""
    from minitensor.envs import make
    from minitensor.rl.configuration import Configuration

    given = Configuration(args.env, args.config, arguments.settings_in(args))
    with make.opened(given.required_env(), given.arguments) as env, make.one_copy(env) as single:
        plan = given.plan(env, single)
    return Path(args.out) if args.out else new_folder(f"{plan.env_name}-{plan.algo}")


def _command(args: argparse.Namespace) -> list[str]:
    # As the `minitensor` script does it: -m would put the current folder ahead of installed packages.
    start = (
        "import sys; sys.path[:] = filter(None, sys.path); from minitensor.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", start, "train"]
    command += [args.env] * bool(args.env) + [f"--set={text}" for text in args.set]
    for name in ("algo", "preset", "config", "demos", "steps", "backend"):
        command += [f"--{name}={getattr(args, name)}"] * (getattr(args, name) is not None)
    return command + [f"--{name}" for name in ("tensorboard", "traceback") if getattr(args, name)]


def train_each(args: argparse.Namespace) -> None:
    folder, command = _folder_for(args), _command(args)
    at_once = min(len(args.seeds), available_cores())
    threads = str(available_cores() // at_once)
    limits = dict.fromkeys(("MINITENSOR_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    running: list[subprocess.Popen[str]] = []

    def pass_on(number: int) -> None:
        for process in running:
            process.send_signal(number)

    def train(seed: int) -> int:
        if signals:
            return 0
        with subprocess.Popen(
            [*command, f"--seed={seed}", f"--out={folder / f'seed-{seed}'}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**limits, **os.environ},
            start_new_session=True,  # or a terminal's Ctrl-C would reach it twice
        ) as process:
            running.append(process)
            if signals:  # it came while this one was starting
                process.send_signal(signals[0])
            for line in process.stdout or ():
                with contextlib.suppress(OSError):  # the run must not block because nobody is reading
                    print(f"seed {seed}: {line}", end="", flush=True)
        return process.returncode

    print(f"{len(args.seeds)} seeds, {at_once} at a time, in {folder}", flush=True)
    with deferred_signals("stopping every seed", pass_on) as signals, ThreadPoolExecutor(at_once) as pool:
        statuses = list(pool.map(train, args.seeds))
    if failed := [seed for seed, status in zip(args.seeds, statuses, strict=True) if status]:
        raise RuntimeError(f"these seeds failed, with their errors above: {', '.join(map(str, failed))}")
    print(f"To draw them: minitensor plot {shlex.quote(str(folder))}")
