"""Environments in Tensor code, which training steps inside the recorded program.

Importing this registers the built-in ones with Gymnasium, as minitensor/CartPole-v0, minitensor/Pong-v0
and so on.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium

from minitensor.atari.games import GAMES
from minitensor.tasks.cart_pole import CartPole
from minitensor.tasks.copies import State, TensorCopies
from minitensor.tasks.grid_world import GridWorld
from minitensor.tasks.pendulum import Pendulum
from minitensor.tasks.point_goal import PointGoal
from minitensor.tasks.tensor_env import TensorEnv

__all__ = ["CartPole", "GridWorld", "Pendulum", "PointGoal", "State", "TensorCopies", "TensorEnv"]


_BUILT_IN: dict[str, type[TensorEnv]] = {
    kind.__name__: kind for kind in (CartPole, Pendulum, GridWorld, PointGoal)
}


def _make(task: str, render_mode: str | None = None, **arguments: Any) -> TensorEnv:
    if render_mode is not None:
        raise ValueError(
            f"the built-in {task} does not render. Policies for CartPole and Pendulum also fit Gymnasium's "
            "own, as in --env CartPole-v1"
        )
    env: TensorEnv = _BUILT_IN[task](**arguments)
    env.max_episode_steps = None  # Gymnasium adds the limit, so that make(max_episode_steps=...) can raise it
    return env


for _name, _kind in _BUILT_IN.items():
    gymnasium.register(
        f"minitensor/{_name}-v0",
        f"{__name__}:_make",
        max_episode_steps=_kind.max_episode_steps,
        kwargs={"task": _name},
    )


def _make_game(game: str, **arguments: Any) -> TensorEnv:
    if game not in GAMES:
        raise ValueError(
            f"minitensor's emulator is not verified on {game}: use ALE/{game}-v5. "
            f"The verified games are {', '.join(GAMES)}"
        )
    from minitensor.tasks.atari import Atari  # here, so that other tasks do not wait for Numba

    return Atari(game, **arguments)


# Gymnasium reads this, and then offers the modes "human" and "rgb_array_list" too.
_make_game.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]


def _games_of_ale() -> set[str]:
    """From the names of ale-py's cartridges, without importing it."""
    spec = find_spec("ale_py")
    cartridges = Path(spec.origin).parent.glob("roms/*.bin") if spec and spec.origin else ()
    return {path.stem.title().replace("_", "") for path in cartridges}


# The games that are not verified have ids too, so that asking for one gets an explanation.
for _name in sorted(GAMES.keys() | _games_of_ale()):
    gymnasium.register(f"minitensor/{_name}-v0", f"{__name__}:_make_game", kwargs={"game": _name})
