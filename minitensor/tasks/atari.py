"""Atari games on our own emulator: in Tensor code for training, and as a Gymnasium environment."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from minitensor.atari import batch, console, picture, riot, stack
from minitensor.atari.ale_view import AleView
from minitensor.atari.games import ALL_ACTIONS, GAMES, buttons_of
from minitensor.atari.machine import Machine, load_named
from minitensor.backends.dtypes import Array
from minitensor.checks import real_number, unknown, whole_number
from minitensor.tasks.copies import State
from minitensor.tasks.tensor_env import TensorEnv
from minitensor.tensor import Tensor

_FRAMES_A_SECOND = 60
_MOST_FRAMESKIP = 1000
_ONLY_IN_ALE = (
    *("mode", "difficulty", "continuous", "sound_obs"),
    *("maxpool", "use_fire_reset", "img_height", "img_width", "grayscale", "stack_num"),
)
_SHAPES = {
    "stack": (stack.DEPTH, stack.SIDE, stack.SIDE),
    "rgb": (picture.HEIGHT, picture.WIDTH, 3),
    "grayscale": (picture.HEIGHT, picture.WIDTH),
    "ram": (riot.RAM_BYTES,),
}
# For the observations that a batch of consoles can give: what must be drawn.
_SHOWN_IN_A_BATCH = {"stack": console.SHOWS_STACK, "ram": console.SHOWS_NOTHING}


class Atari(TensorEnv):
    """An episode is a whole game, and rewards are the game's own. docs/emulator.md gives the arguments."""

    def __init__(
        self,
        game: str,
        obs_type: str = "stack",
        frameskip: int = 4,
        repeat_action_probability: float = 0.25,
        noop_max: int | None = None,
        full_action_space: bool = False,
        max_num_frames_per_episode: int = 108_000,
        render_mode: str | None = None,
        **others: Any,
    ) -> None:
        for name in others:
            if name in _ONLY_IN_ALE:
                raise ValueError(f"minitensor's emulator has no {name}: use ALE/{game}-v5")
            known = set(inspect.signature(Atari).parameters) - {"game", "others"}
            raise unknown("Atari argument", name, sorted(known))
        if obs_type not in _SHAPES:
            raise unknown("obs_type", obs_type, _SHAPES)
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f'render_mode must be "rgb_array" for an Atari game, got {render_mode!r}')
        if not isinstance(full_action_space, bool):
            raise TypeError(f"full_action_space must be true or false, got {full_action_space!r}")
        if noop_max is None:  # ALE's raw observations come with no random start
            noop_max = 30 if obs_type == "stack" else 0
        self._game = game
        self._obs_type = obs_type
        self._frameskip = whole_number("frameskip", frameskip, most=_MOST_FRAMESKIP)
        self._stickiness = real_number("repeat_action_probability", repeat_action_probability, "[0, 1]")
        self._start_count = max(whole_number("noop_max", noop_max, least=0, most=console.MOST_STARTS), 1)
        self._action_names = (ALL_ACTIONS if full_action_space else GAMES[game].actions).split()
        self._buttons = [buttons_of(name) for name in self._action_names]
        self._loaded = load_named(game)
        self._steps: int | None = None  # of the game in progress, if there is one

        frames = whole_number("max_num_frames_per_episode", max_num_frames_per_episode)
        self.max_episode_steps: int = -(-frames // self._frameskip)
        self.observation_space = Box(0, 255, _SHAPES[obs_type], np.uint8)
        self.action_space = Discrete(len(self._buttons))
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": _FRAMES_A_SECOND / self._frameskip}

    def get_action_meanings(self) -> list[str]:
        return list(self._action_names)

    def _new_machine(self, shows: int, in_colour: bool) -> Machine:
        """Switched on and then reset, as ALE's is after `reset(seed=...)`."""
        machine = Machine(self._loaded, GAMES[self._game], shows, self._frameskip, in_colour)
        machine.reset()
        return machine

    # A batch of consoles on the backend.

    def can_be_recorded(self) -> bool:
        is_unchanged = type(self).step is Atari.step and type(self).reset is Atari.reset
        return is_unchanged and self._obs_type in _SHOWN_IN_A_BATCH

    @functools.cached_property
    def _batch(self) -> batch.Batch:
        if self._obs_type not in _SHOWN_IN_A_BATCH:
            raise ValueError(f'a batch of consoles gives obs_type "stack" or "ram", not {self._obs_type!r}')
        machine = self._new_machine(_SHOWN_IN_A_BATCH[self._obs_type], in_colour=False)
        return batch.Batch(machine, self._buttons, self._stickiness, self._start_count)

    def start(self, count: int) -> State:
        return (self._batch.start(count),)

    def restart_in_place(self, state: State, ended: Tensor) -> bool:
        self._batch.restart(state[0], ended)
        return True

    def advance(self, state: State, action: Tensor) -> tuple[State, Any, Any]:
        reward, is_over = self._batch.step(state[0], action)
        return state, reward, is_over

    def observe(self, state: State) -> Tensor:
        return batch.stacks_of(state[0]) if self._obs_type == "stack" else batch.ram_of(state[0])

    def lives(self, state: State) -> Tensor:
        return batch.lives_of(state[0])

    # Gymnasium's interface is one console, on the host. It is compiled at the first reset.

    @functools.cached_property
    def _machine(self) -> Machine:
        needs_screen = self.render_mode is not None or self._obs_type not in _SHOWN_IN_A_BATCH
        if self._obs_type == "stack":
            return self._new_machine(console.SHOWS_STACK, in_colour=needs_screen)
        return self._new_machine(console.SHOWS_SCREEN if needs_screen else console.SHOWS_NOTHING, True)

    @property
    def ale(self) -> AleView:
        """What Gymnasium's and Stable-Baselines3's Atari wrappers ask of ALE."""
        return AleView(self._machine)

    def reset(self, *, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[Any, Any]:
        """As in ALE, a seed switches the console off and on, and without one it keeps its RAM."""
        gymnasium.Env.reset(self, seed=seed)
        if seed is not None or self._steps is None:
            self._machine.power_on()
        self._machine.reset()
        for _ in range(self.np_random.integers(self._start_count)):
            self._machine.run_frame()
        self._steps = 0
        return self._observation(), {"lives": self._machine.lives}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._steps is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        if not self.action_space.contains(action):
            raise ValueError(f"the action {action!r} is not in the space {self.action_space}")
        delay = 0
        while delay < self._frameskip and self.np_random.random() < self._stickiness:
            delay += 1
        reward, is_over = self._machine.step(self._buttons[action], delay)
        self._steps += 1
        is_cut_off = self._steps >= self.max_episode_steps
        return self._observation(), float(reward), is_over, is_cut_off, {"lives": self._machine.lives}

    def _observation(self) -> Array:
        if self._obs_type == "stack":
            return np.array(self._machine.stack)
        if self._obs_type == "ram":
            return np.array(self._machine.ram)
        return self._machine.screen(in_colour=self._obs_type == "rgb")

    def render(self) -> Any:
        return self._machine.screen(in_colour=True) if self.render_mode else None
