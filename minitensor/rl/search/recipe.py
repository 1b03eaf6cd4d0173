"""Recipe: what many runs have in common, checked once, before any of them starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from minitensor import state
from minitensor.envs import make
from minitensor.envs.episodes import construction_seed
from minitensor.processes.ranks import seed_of
from minitensor.rl.configuration import Configuration, Plan
from minitensor.rl.trainer import NETWORKS, Trainer


def own_seed(seed: int, number: int) -> int:
    """For one of many runs. It is hashed, and fits a settings file."""
    return seed_of(seed, number + 1) % 2**31


class Recipe(NamedTuple):
    env: make.EnvSource | None
    config: state.PathLike | None
    settings: Mapping[str, Any]  # the other arguments of a Trainer

    def checked(self, resumed: Mapping[str, Any] | None = None) -> tuple[Configuration, Plan]:
        named = {name: value for name, value in self.settings.items() if name not in NETWORKS}
        networks = [name for name in NETWORKS if self.settings.get(name) is not None]
        given = Configuration(self.env, self.config, named, networks, resumed)
        if make.is_made(given.required_env()):
            raise ValueError(
                "each of many runs needs its own environment: give an id, or a function that makes one"
            )
        for name in networks:
            if hasattr(self.settings[name], "parameters"):
                raise ValueError(f"each of many runs needs its own {name}: give a function that makes one")
        seed = construction_seed(given.seed, 0)
        with make.opened(given.required_env(), given.arguments, seed) as env, make.one_copy(env) as single:
            return given, given.plan(env, single)

    def trainer(self, **changes: Any) -> Trainer:
        """One of the runs. Each keeps to one core, unless the settings say otherwise."""
        one_core = {"workers": 0, "threads": 1}
        settings: dict[str, Any] = {**one_core, **self.settings, "population": 1, "mpi": False, **changes}
        return Trainer(self.env, config=self.config, **settings)
