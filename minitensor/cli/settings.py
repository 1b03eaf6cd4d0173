"""List every setting, with its meaning and the value that train would use, as a file for --config."""

from __future__ import annotations

import argparse
import dataclasses
import io
import json
import math
import sys
from typing import Any

from minitensor.cli import arguments
from minitensor.config.schedule import as_written


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_configuration(parser)


def _allowed(allowed: Any) -> str:
    if isinstance(allowed, int):
        return f"; at least {allowed}"
    if isinstance(allowed, str):
        return f"; in {allowed}"
    if allowed and not callable(allowed):
        return f": {', '.join(allowed)}"
    return ""


def _line(name: str, value: Any, meaning: str) -> str:
    text = "inf" if value == math.inf else json.dumps(as_written(value), ensure_ascii=False)
    assignment = f"# {name} =" if value is None else f"{name} = {text}"
    return f"{assignment:<26} # {meaning}"


def run(args: argparse.Namespace) -> None:
    from minitensor.envs import make
    from minitensor.rl.configuration import EXECUTION, Configuration
    from minitensor.rl.registry import ALGORITHMS, name_of
    from minitensor.rl.runners.layout import RUNNERS
    from minitensor.runs.settings_file import as_toml

    given = Configuration(args.env, args.config, arguments.settings_in(args))
    if given.env is None:
        plan = given.plan()
    else:
        with make.opened(given.env, given.arguments) as env, make.one_copy(env) as single:
            plan = given.plan(env, single)
    lines = [_line("env_id", given.env, "the environment")]
    lines += [_line("algo", name_of(plan.agent_class), f"the agent: {', '.join(ALGORITHMS)}")]
    lines += [_line("runner", plan.runner, f"who collects and who learns: {', '.join(RUNNERS)}")]
    lines += [_line("preset", given.preset, "default (tuned for time) or reference (as published)")]
    lines += [_line("demos", given.demos or None, "a Minari dataset to learn from, by its folder or id")]
    lines += [_line("teacher", given.teacher, "the policy or module:function that dagger imitates")]
    lines += [_line("init", given.init_name or None, "a run whose networks and normalisers to start from")]
    lines += [_line("eval_env", given.eval_env, "another environment to evaluate on")]
    lines += [_line(name, given.execution[name], meaning) for name, meaning in EXECUTION.items()]
    listed = set()  # a user's agent may declare one of the run's settings again
    for group in plan.groups():
        lines.append("")
        for field in dataclasses.fields(group):
            if field.name in listed:
                continue
            listed.add(field.name)
            meaning = field.metadata.get("meaning", "") + _allowed(field.metadata.get("allowed"))
            lines.append(_line(field.name, getattr(group, field.name), meaning))
    tables = {"env": given.arguments}
    if given.eval_arguments:
        tables["eval_env_kwargs"] = given.eval_arguments
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # TOML is UTF-8, whatever the locale
    print(*lines, "", as_toml(tables), sep="\n", end="")
