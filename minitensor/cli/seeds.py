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

# What each seed's process runs. With -m, the current folder would come ahead of installed packages.
_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)
from minitensor.processes.signals import end_with_parent
end_with_parent({parent})
from minitensor.cli import main
sys.exit(main())
"""


def parse(text: str) -> list[int]:
    mistake = argparse.ArgumentTypeError(f"expected seeds such as 0-4 or 1,5,9; got {text!r}")
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if match is None:
            raise mistake
        first = int(match[1])
        last = int(match[2] or first)
        if not first <= last < first + _MOST_SEEDS:
            raise mistake
        seeds += range(first, last + 1)
    return list(dict.fromkeys(seeds))


def _folder_for(args: argparse.Namespace) -> Path:
    """Also finds a mistake in the command once, and not once for each seed."""
    from minitensor.envs import make
    from minitensor.rl.configuration import Configuration
    from minitensor.runs import checkpoint

    resumed = checkpoint.read_settings(Path(args.out, f"seed-{args.seeds[0]}")) if args.out else {}
    given = Configuration(args.env, args.config, arguments.settings_in(args), resumed=resumed)
    with make.opened(given.required_env(), given.arguments) as env, make.one_copy(env) as single:
        plan = given.plan(env, single)
    return Path(args.out) if args.out else new_folder(f"{plan.env_name}-{plan.algo}")


def _command(args: argparse.Namespace) -> list[str]:
    """The command that every seed shares."""
    command = [sys.executable, "-c", _PROGRAM.format(parent=os.getpid()), "train"]
    if args.env:
        command.append(args.env)
    command += [f"--set={text}" for text in args.set]
    for name in ("algo", "preset", "config", "demos", "teacher", "init", "steps", "backend", "population"):
        if getattr(args, name) is not None:
            command.append(f"--{name}={getattr(args, name)}")
    return command + [f"--{name}" for name in ("tensorboard", "traceback") if getattr(args, name)]


def train_each(args: argparse.Namespace) -> None:
    folder = _folder_for(args)
    command = _command(args)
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
            encoding="utf-8",
            errors="replace",
            env={**limits, **os.environ, "PYTHONIOENCODING": "utf-8"},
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
    print(f"To score them: minitensor eval {shlex.quote(str(folder))}")
    print(f"To draw them: minitensor plot {shlex.quote(str(folder))}")
