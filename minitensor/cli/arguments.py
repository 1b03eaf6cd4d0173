"""Flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minitensor.checks import whole_number
from minitensor.config.parsing import parse_setting, parse_value


def _assignment(text: str) -> str:
    key, equals, _ = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"expected key=value, such as gamma=0.99; got {text!r}")
    return text


def add_set(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument(
        "--set", type=_assignment, action="append", default=[], metavar="KEY=VALUE", help=meaning
    )


def assignments(args: argparse.Namespace) -> dict[str, Any]:
    values = {}
    for text in args.set:
        key, _, value = text.partition("=")
        key = key.strip()
        is_for_env = key.startswith("env.") or key.endswith("env_kwargs")
        values[key] = parse_value(value) if is_for_env else parse_setting(value)
    if "env" in values:
        raise ValueError("--set passes arguments to the environment one at a time, as env.KEY=VALUE")
    return values


def add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help="default: MINITENSOR_BACKEND, or cpu")


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    add_set(parser, "env.KEY=VALUE passes an argument to the environment")


def env_arguments(args: argparse.Namespace) -> dict[str, Any]:
    for key in assignments(args):
        if not key.startswith("env."):
            raise ValueError(f"{args.command} takes only the environment's arguments, as --set env.{key}=...")
    return {key.removeprefix("env."): value for key, value in assignments(args).items()}


def add_configuration(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env", metavar="ENV", nargs="?", help="a Gymnasium id, module:Id, module:function or address"
    )
    parser.add_argument(
        "--algo",
        metavar="NAME",
        help="ddpg, td3, sac, tqc, d4pg, dqn, rainbow, apex, reinforce, a2c, ppo, mappo, trpo, a3c, impala, "
        "ga3c, bc or dagger; default: as suits the spaces",
    )
    parser.add_argument(
        "--preset", metavar="NAME", help="default (tuned for time) or reference (as published)"
    )
    parser.add_argument("--config", metavar="FILE", help="settings in TOML, such as a run's settings.toml")
    parser.add_argument("--demos", metavar="DIR", help="a Minari dataset to learn from, by its folder or id")
    parser.add_argument(
        "--teacher", metavar="POLICY", help="for DAgger: a run's folder, a policy file, or module:function"
    )
    parser.add_argument("--init", metavar="DIR", help="a run whose networks and normalisers to start from")
    add_set(parser, "change a setting; env.KEY=VALUE passes an argument to the environment")


def settings_in(args: argparse.Namespace) -> dict[str, Any]:
    """From --set, then from the flags that are settings too."""
    flags = {
        name: getattr(args, name, None)
        for name in (
            "algo",
            "preset",
            "demos",
            "teacher",
            "init",
            "steps",
            "seed",
            "backend",
            "tensorboard",
            "population",
        )
    }
    return assignments(args) | {name: value for name, value in flags.items() if value is not None}


def add_run(parser: argparse.ArgumentParser, episodes: int) -> None:
    """For a command that plays a run's policy."""
    parser.add_argument("run", metavar="DIR", help="a run's folder, or a policy file")
    parser.add_argument("--episodes", type=int, default=episodes, metavar="N", help=f"default: {episodes}")
    parser.add_argument("--env", metavar="ENV", help="default: the environment that it was trained on")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the first episode; default: 0")
    add_env_arguments(parser)


def add_opponent(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--opponent", metavar="DIR", help="in a game of two, a run to play against; default: random play"
    )


def opponent_of(args: argparse.Namespace) -> Any:
    from minitensor.runs.policy_file import load_policy

    return load_policy(args.opponent) if args.opponent else None


def folder_of(args: argparse.Namespace) -> Path:
    return Path(args.run).parent if Path(args.run).is_file() else Path(args.run)


def environment_of(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The environment to make, and its arguments. What only the run's settings file names is checked."""
    from minitensor.runs.folder import SETTINGS_FILE
    from minitensor.runs.settings_file import check_environment, read_settings

    arguments = env_arguments(args)
    if Path(args.run).is_file() and not (args.env or (folder_of(args) / SETTINGS_FILE).exists()):
        raise ValueError(f"{args.run} lies in no run's folder, so name its environment with --env")
    saved = {} if Path(args.run).is_file() and args.env else read_settings(folder_of(args))
    if args.env and args.env != saved.get("env_id"):
        return args.env, arguments
    if not saved.get("env_id"):
        raise ValueError(
            f"{args.run} was trained on an environment made in Python, which has no importable name: "
            "name it with --env ID or --env module:function"
        )
    from_file = saved.get("env", {})
    if isinstance(from_file, dict):
        from_file = {key: value for key, value in from_file.items() if key not in arguments}
    check_environment(folder_of(args), saved["env_id"], from_file, user_named_it=bool(args.env))
    return saved["env_id"], from_file | arguments


def seeds_of(args: argparse.Namespace) -> tuple[int, int]:
    """How many episodes, and the first one's seed."""
    return whole_number("--episodes", args.episodes), whole_number("--seed", args.seed, least=0)


def groups_in(folders: Sequence[Path]) -> list[Any]:
    from minitensor.rl.configuration import FREE
    from minitensor.runs.groups import find_groups

    # Runs on two backends, or from two sources, are compared and not pooled.
    return find_groups(folders, ignored={*FREE, "seed"} - {"backend", "init"})
