"""`train`: from an environment and settings to a run folder with a policy in it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.envs import make
from minitensor.policy.policy import Policy
from minitensor.rl.agent import Agent
from minitensor.rl.callbacks import AnyCallback, Callbacks
from minitensor.rl.search.members import folder_of_member
from minitensor.rl.search.population import train_population
from minitensor.rl.search.recipe import Recipe
from minitensor.rl.trainer import Trainer
from minitensor.runs import checkpoint
from minitensor.runs.metrics import Metrics
from minitensor.runs.policy_file import load_policy
from minitensor.runs.settings_file import read_config


@dataclass(frozen=True)
class Run:
    """What `train` returns: the final policy, the rows of metrics.csv, and the run's folder."""

    policy: Policy
    """The deterministic policy at the end of the run."""
    metrics: list[Metrics]
    """A dict for each row of metrics.csv."""
    folder: Path
    """Where the settings, metrics, checkpoint and policy were saved."""


def _is_population(
    settings: dict[str, Any], config: state.PathLike | None, out: state.PathLike | None
) -> bool:
    """Whatever is wrong with the settings is reported later, when they are read in full."""
    known = checkpoint.read_settings(Path(out)) if isinstance(out, str | os.PathLike) else {}
    with contextlib.suppress(OSError, TypeError, ValueError):
        known |= read_config(config) if config is not None else {}
    return bool((known | settings).get("population", 1) != 1)


def train(
    env: make.EnvSource | None = None,
    algo: str | type[Agent] | None = None,
    steps: int | None = None,
    seed: int | None = None,
    out: state.PathLike | None = None,
    *,
    config: state.PathLike | None = None,
    callback: AnyCallback | Sequence[AnyCallback] | None = None,
    progress: bool = False,
    mpi: bool = True,
    **settings: Any,
) -> Run:
    """Train an agent in the folder `out`, or go on with the run that is there.

    `env` is a Gymnasium id, "module:Id", "module:function", a function that makes an environment, or an
    environment, which may be a vector one or a Stable-Baselines3 VecEnv. `env_kwargs` are its arguments, and
    so is any setting named "env.key". `algo` is a built-in agent's name, "module:Class" or a class; without
    it, the spaces choose the agent. One with a replay buffer uses hindsight wherever there are goals.

    Settings come from the defaults, then `preset`, then the TOML file `config`, then the arguments. A run
    that is resumed keeps its own algorithm and settings, where none is named. `demos` names a Minari dataset
    to learn from, `teacher` a policy or a function to imitate by DAgger, `init` a run to fine-tune, and
    `eval_env` another environment to evaluate on.

    `callback` is a `Callback`, a function of each row of metrics, or a list of them. Returning True stops
    the run.

    With `population=N`, N members train side by side, and the run that is returned is the best one's.

    In a process that mpiexec or srun started, all the ranks train one agent, unless `mpi` is false.
    """
    if _is_population(settings, config, out):
        named = {"algo": algo, "steps": steps, "seed": seed}
        named = {name: value for name, value in named.items() if value is not None}
        callbacks = Callbacks(callback)
        recipe = Recipe(env, config, named | settings)
        folder, rows = train_population(
            recipe, out, [*callbacks.objects, *callbacks.functions], progress, mpi
        )
        return Run(load_policy(folder if rows else folder_of_member(folder, 0)), rows, folder)

    options: dict[str, Any] = {"config": config, "callback": callback, "progress": progress, "mpi": mpi}
    with Trainer(env, algo, steps, seed, True if out is None else out, **options, **settings) as trainer:
        trainer.run_until(trainer.steps)

    agent = trainer.agent
    if trainer.metrics and not agent.updates and trainer.step == trainer.steps:
        rollout = getattr(agent.settings, "rollout", 0)
        first_update = max(agent.steps_before_updates, agent.steps_between_updates, rollout)
        cause = f"updates begin at {first_update:,} ({agent.first_update_settings})"
        if rollout and trainer.step >= first_update:  # in a game, an agent's step may take several
            cause = "no agent had filled its rollout"
        warnings.warn(
            f"nothing was learnt: the run ended at step {trainer.step:,}, and {cause}", stacklevel=2
        )
    assert trainer.folder is not None
    return Run(trainer.policy(), trainer.metrics, trainer.folder)
