"""Save a policy's episodes as a Minari dataset, to learn from with --demos."""

from __future__ import annotations

import argparse
import json
import shlex
import time
from pathlib import Path
from typing import Any

from minitensor.cli import arguments

_SECONDS_FOR_RANK_ZERO = 10.0  # to start, and to make its folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="POLICY", help="a run's folder, a policy file, or module:function of an observation"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="a new folder for the dataset")
    parser.add_argument("--env", metavar="ENV", help="default: the environment that the run was trained on")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="decides the episodes; default: 0")
    arguments.add_env_arguments(parser)


def _is_left_to_rank_zero(out: Path) -> bool:
    """Under a launcher, ranks that name the same folder leave it to rank 0. The others record their own.

    Rank 0 makes its folder before anything else, so a folder that does not appear is not rank 0's.
    """
    from minitensor.processes.launcher import launched

    rank, ranks = launched()
    if rank == 0:
        if ranks > 1:
            out.mkdir(parents=True, exist_ok=True)
        return False
    deadline = time.monotonic() + _SECONDS_FOR_RANK_ZERO
    while not out.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    if not out.exists():
        return False
    print(f"rank {rank} records nothing: {out} exists, and is left to rank 0")
    return True


def run(args: argparse.Namespace) -> None:
    from minitensor.datasets.recorder import record
    from minitensor.envs import make, outcome
    from minitensor.envs.game import check_has_one_agent
    from minitensor.envs.preprocessing import Preprocessing
    from minitensor.envs.stalls import unstalled
    from minitensor.policy.joined import JoinedPolicy
    from minitensor.policy.policy import Policy, check_fits
    from minitensor.policy.stage import as_seen_by
    from minitensor.rl.named_policy import is_script, policy_named
    from minitensor.runs.policy_file import load_policy
    from minitensor.runs.progress import scores

    count, seed = arguments.seeds_of(args)
    if _is_left_to_rank_zero(Path(args.out)):
        return
    if is_script(args.run):
        if not args.env:
            raise ValueError("a scripted policy needs --env")
        policy: Any = policy_named(args.run)
        preprocessing = Preprocessing()
        name = args.env
        env_arguments = arguments.env_arguments(args)
    else:
        policy = load_policy(args.run)
        preprocessing = policy.preprocessing
        name, env_arguments = arguments.environment_of(args)
    with make.opened_single(name, env_arguments) as raw:
        check_has_one_agent(raw, "record")
        env = raw
        if isinstance(policy, Policy):
            env = as_seen_by(policy, raw)
            check_fits(policy, *make.spaces(env))
            policy = unstalled(policy, env)
        can_be_cloned = env.action_space.shape is not None  # BC takes no Dict or Tuple
        if isinstance(policy, JoinedPolicy) and env is not raw:  # `name` would give it no cameras
            can_be_cloned = False
        played = record(env, policy, args.out, count, seed)
    steps = sum(episode.length for episode in played)
    print(f"wrote {args.out}: {count} episodes, {steps:,} steps, {scores(*outcome.averages(played))}")
    if not can_be_cloned:
        return
    flags = [
        f"--set=env.{key}={'none' if value is None else json.dumps(value)}"
        for key, value in env_arguments.items()
    ]
    unchanged = Preprocessing().describe()
    for key, value in preprocessing.describe().items():
        if value != unchanged[key]:
            flags.append(f"--set={key}={json.dumps(value)}")
    print("To clone it: minitensor train", shlex.join([name, "--algo", "bc", "--demos", args.out, *flags]))
