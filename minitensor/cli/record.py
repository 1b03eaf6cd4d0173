"""Save a policy's episodes as a Minari dataset, to learn from with --demos."""

from __future__ import annotations

import argparse
import importlib
import json
import shlex
from pathlib import Path
from typing import Any

from minitensor.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="POLICY", help="a run's folder, a policy file, or module:function of an observation"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="a new folder for the dataset")
    parser.add_argument("--env", metavar="ENV", help="default: the environment that the run was trained on")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="decides the episodes; default: 0")
    arguments.add_env_arguments(parser)


def _script(name: str) -> Any:
    module, _, member = name.partition(":")
    if module.endswith(".py") or "/" in module or module.startswith("."):
        raise ValueError(f"name a module and not a file, as in {Path(module).stem}:{member}; got {name!r}")
    try:
        policy = getattr(importlib.import_module(module), member)
    except (ModuleNotFoundError, AttributeError) as error:
        raise ValueError(f"cannot import the policy {name!r}: {error}") from None
    return policy() if isinstance(policy, type) else policy


def run(args: argparse.Namespace) -> None:
    from minitensor.datasets.recorder import record
    from minitensor.envs import make, outcome
    from minitensor.runs.policy_file import load_policy
    from minitensor.runs.progress import scores

    count, seed = arguments.seeds_of(args)
    if ":" in args.run and not Path(args.run).exists():
        if not args.env:
            raise ValueError("a scripted policy needs --env")
        policy, name, env_arguments = _script(args.run), args.env, arguments.env_arguments(args)
    else:
        policy, (name, env_arguments) = load_policy(args.run), arguments.environment_of(args)
    with make.opened_single(name, env_arguments) as env:
        played = record(env, policy, args.out, count, seed)
    steps = sum(episode.length for episode in played)
    print(f"wrote {args.out}: {count} episodes, {steps:,} steps, {scores(*outcome.averages(played))}")
    flags = [
        f"--set=env.{key}={'none' if value is None else json.dumps(value)}"
        for key, value in env_arguments.items()
    ]
    print("To clone it: minitensor train", shlex.join([name, "--algo", "bc", "--demos", args.out, *flags]))
