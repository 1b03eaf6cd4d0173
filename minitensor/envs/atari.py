"""Atari games from ale-py's vector environment, with the preprocessing of Mnih et al. (2015).

An episode is a whole game, and rewards are the game's own. See shaping.py for what a learner gets.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from minitensor.backends.dtypes import Array
from minitensor.checks import needs_extra, real_number, unknown, whole_number
from minitensor.envs.copies import Copies
from minitensor.envs.episodes import Transition

_FRAMES_A_SECOND = 60
_SEEDS = 2**31  # ALE takes a C int
_MOST_EVALUATED_AT_ONCE = 10
_LARGEST = {"img_height": 1024, "img_width": 1024, "stack_num": 256, "frameskip": 1000, "noop_max": 10_000}


@dataclass(frozen=True)
class Options:
    """The arguments of ale-py's `AtariVectorEnv` that a user may set. It crashes on some bad values."""

    repeat_action_probability: float = 0.25
    full_action_space: bool = False
    max_num_frames_per_episode: int = 108_000
    frameskip: int = 4
    maxpool: bool = True
    noop_max: int = 30
    use_fire_reset: bool = False
    img_height: int = 84
    img_width: int = 84
    grayscale: bool = True
    stack_num: int = 4

    def __post_init__(self) -> None:
        for field in fields(self):
            name = field.name
            value = getattr(self, name)
            if isinstance(field.default, float):
                real_number(name, value, "[0, 1]")
            elif isinstance(field.default, bool):
                if not isinstance(value, bool):
                    raise TypeError(f"{name} must be true or false, got {value!r}")
            else:
                largest = _LARGEST.get(name, _SEEDS - 1)
                whole_number(name, value, least=0 if name == "noop_max" else 1, most=largest)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Options:
        names = [field.name for field in fields(cls)]
        for name in arguments.keys() - set(names):
            if name == "reward_clipping":
                raise ValueError("scores are never clipped. To learn from clipped rewards, set clip_rewards")
            if name in ("episodic_life", "life_loss_info", "terminal_on_life_loss"):
                raise ValueError("an episode is a whole game. To learn life by life, set end_at_life_loss")
            if name in ("mode", "difficulty", "continuous"):
                raise ValueError(
                    f"{name} needs ale-py's single environment: name it as ale_py:ALE/Pong-v5, and set "
                    "image_size, grayscale and frame_stack"
                )
            raise unknown("Atari argument", name, [*names, "seed_each_game"])
        return cls(**arguments)


class AtariCopies(Copies):
    """Copies of a game, stepped in ALE's own threads.

    A seed decides each game. But to take a seed ALE reloads the cartridge, which is as slow as hundreds of
    steps. Without `reseeds`, each copy takes only its first seed, and its later games follow from that.
    """

    seeds_each_episode = True

    def __init__(
        self, game: str, options: Options, count: int, threads: int = 1, reseeds: bool = True
    ) -> None:
        from ale_py.vector_env import AtariVectorEnv

        self._emulators: Any = AtariVectorEnv(
            game, count, num_threads=min(threads, count), reward_clipping=False, **asdict(options)
        )
        self.observation_space = self._emulators.single_observation_space
        self.action_names = [action.name for action in self._emulators.ale.get_action_set()]
        self.envs: Sequence[Any] = [self]
        self.observations: list[Any] = [None] * count
        self.lives = [0] * count
        self._reseeds = reseeds
        self._actions: Sequence[Any] = []
        self._blank_frames: dict[int, int] = {}  # in the stack of each copy whose game has just begun

    @property
    def unwrapped(self) -> Any:
        raise ValueError("an Atari game cannot be changed during a run")

    def reset(self, seeds: Mapping[int, int]) -> None:
        count = len(self.observations)
        is_first = self.observations[0] is None
        if is_first:  # ALE's first reset must be of every copy
            seeds = dict.fromkeys(range(count), 0) | dict(seeds)
        chosen = sorted(seeds)
        stacks, infos = self._emulators.reset(
            seed=np.array([seeds[index] % _SEEDS for index in chosen]) if is_first or self._reseeds else None,
            options={"reset_mask": np.isin(range(count), chosen)} if len(chosen) < count else None,
        )
        for index in chosen:
            self._blank_frames[index] = len(stacks[index]) - 1
            self._fill_stack(stacks[index], index)
            self.observations[index] = stacks[index]
            self.lives[index] = int(infos["lives"][index])

    def _fill_stack(self, stack: Array, index: int) -> None:
        """ALE begins a stack with black frames, where Gymnasium repeats the game's first frame."""
        blank = self._blank_frames.pop(index)
        stack[:blank] = stack[blank]
        if blank > 1:
            self._blank_frames[index] = blank - 1

    def step(self, actions: Sequence[Any]) -> list[Transition]:
        self.send(actions)
        return self.receive()

    def send(self, actions: Sequence[Any]) -> None:
        """Begin a step, without waiting for it."""
        choices = np.asarray(actions)
        count = len(self.action_names)
        is_whole = choices.dtype.kind in "iu" and choices.shape == (len(self.observations),)
        if not (is_whole and choices.min() >= 0 and choices.max() < count):
            raise ValueError(f"an action must be a whole number from 0 to {count - 1}, got {list(actions)}")
        self._actions = actions
        self._emulators.send(choices)

    def receive(self) -> list[Transition]:
        """Wait for the step that was sent. ALE returns new arrays each time, so nothing is copied."""
        stacks, rewards, terminated, truncated, infos = self._emulators.recv()
        for index in list(self._blank_frames):
            self._fill_stack(stacks[index], index)
        lives = infos["lives"].tolist()
        outcomes = zip(rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
        steps = []
        for index, (reward, is_over, is_cut_off) in enumerate(outcomes):
            step = Transition(
                observation=self.observations[index],
                action=self._actions[index],
                reward=float(reward),
                next_observation=stacks[index],
                terminated=is_over,
                truncated=is_cut_off,
                info={"lives": lives[index]},
            )
            steps.append(step)
        self.observations = [step.next_observation for step in steps]
        self.lives = lives
        return steps

    def close(self) -> None:
        self._emulators = None  # its threads end only when it is freed


class AtariGame(gymnasium.Env[Any, Any]):
    """One copy of a game. With a `render_mode`, a second emulator plays along to draw it in colour."""

    def __init__(
        self, env_id: str, render_mode: str | None = None, seed_each_game: bool = True, **arguments: Any
    ) -> None:
        if not isinstance(seed_each_game, bool):
            raise TypeError(f"seed_each_game must be true or false, got {seed_each_game!r}")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f'render_mode must be "rgb_array" for an Atari game, got {render_mode!r}')
        registered = _registered(env_id)
        self.game = registered.kwargs["game"]
        sticky = {"repeat_action_probability": registered.kwargs["repeat_action_probability"]}
        self.options = options = Options.of(sticky | arguments)
        self.render_mode = render_mode
        self._seeds_each_game = seed_each_game
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": _FRAMES_A_SECOND / options.frameskip}
        self.spec = EnvSpec(
            registered.id,
            f"{__name__}:AtariGame",
            max_episode_steps=max(options.max_num_frames_per_episode // options.frameskip, 1),
            kwargs={"env_id": registered.id, **asdict(options)},
        )

        # The emulators that play are made at the first reset, so that a run forks before any thread starts.
        self._player: AtariCopies | None = None
        self._painter: AtariCopies | None = None
        self._needs_reset = True
        sample = AtariCopies(self.game, options, 1)
        self.observation_space = sample.observation_space
        self.action_space = gymnasium.spaces.Discrete(len(sample.action_names))
        self._action_names = sample.action_names
        sample.close()

    def copies(self, count: int, threads: int = 1) -> AtariCopies:
        """For training."""
        return AtariCopies(self.game, self.options, count, threads, self._seeds_each_game)

    def get_action_meanings(self) -> list[str]:
        return list(self._action_names)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._player is None:
            self._player = AtariCopies(self.game, self.options, 1)
            if self.render_mode:
                screen = replace(self.options, img_height=210, img_width=160, grayscale=False, stack_num=1)
                self._painter = AtariCopies(self.game, screen, 1)
        seeds = {0: int(self.np_random.integers(_SEEDS)) if seed is None else seed}
        self._player.reset(seeds)
        if self._painter:
            self._painter.reset(seeds)
        self._needs_reset = False
        return self._player.observations[0], {"lives": self._player.lives[0]}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._player is None or self._needs_reset:
            raise gymnasium.error.ResetNeeded("call reset() before step(), and again when a game has ended")
        (step,) = self._player.step([action])
        if self._painter:
            self._painter.step([action])
        self._needs_reset = step.terminated or step.truncated
        return step.next_observation, step.reward, step.terminated, step.truncated, step.info

    def render(self) -> Any:
        return self._painter.observations[0][0] if self._painter else None

    def close(self) -> None:
        self._player = None
        self._painter = None


class SeparateGames(Copies):
    """Copies for evaluation, each with a thread. One that is given a seed outside `seeds` stops playing."""

    seeds_each_episode = True

    def __init__(self, env: AtariGame, seeds: range) -> None:
        self._seeds = seeds
        count = min(len(seeds), _MOST_EVALUATED_AT_ONCE)
        self._games = {index: AtariCopies(env.game, env.options, 1) for index in range(count)}
        self.envs: Sequence[Any] = [env]
        self.observations: list[Any] = [None] * count

    def reset(self, seeds: Mapping[int, int]) -> None:
        for index, seed in seeds.items():
            if seed in self._seeds:
                self._games[index].reset({0: seed})
                self.observations[index] = self._games[index].observations[0]
            else:
                self._games.pop(index).close()

    def step(self, actions: Sequence[Any]) -> list[Transition | None]:
        for index, game in self._games.items():
            game.send([actions[index]])
        steps: list[Transition | None] = [None] * len(actions)
        for index, game in self._games.items():
            (steps[index],) = game.receive()
            self.observations[index] = game.observations[0]
        return steps


def _registered(env_id: str) -> EnvSpec:
    """ale-py's own entry for an id. Without a version it is the newest."""
    needs_extra("ale_py", "atari", env_id)
    specs = {name: spec for name, spec in gymnasium.registry.items() if "ale_py" in str(spec.entry_point)}
    spec = specs.get(env_id) or specs.get(f"{env_id}-v5")
    if spec and isinstance(spec.kwargs.get("frameskip"), int):
        return spec
    games = [name for name in specs if name.startswith("ALE/")]
    if spec:
        raise ValueError(
            f"{env_id} skips a random number of frames, which ale-py's vector environment cannot do. "
            f"Use ALE/{spec.name}-v5, or {spec.name}NoFrameskip-v4 for no sticky actions"
        )
    game = re.sub(r"^ALE/|(NoFrameskip|Deterministic|-ram)?-v\d+$", "", env_id)
    hint = f"ALE/{game}-v5"
    if hint in games:
        raise ValueError(f"unknown environment {env_id!r}. Did you mean {hint!r}?")
    raise unknown("Atari game", env_id, games)


def make_game(env_id: str, obs_type: str = "grayscale", **arguments: Any) -> gymnasium.Env[Any, Any]:
    if obs_type not in ("grayscale", "rgb", "ram"):
        raise unknown("obs_type", obs_type, ("grayscale", "rgb", "ram"))
    if obs_type == "ram":  # there are no frames to preprocess
        needs_extra("ale_py", "atari", env_id)
        return gymnasium.make(env_id, obs_type=obs_type, **arguments)
    return AtariGame(env_id, **{"grayscale": obs_type == "grayscale", **arguments})
