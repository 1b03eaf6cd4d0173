"""The games as Gymnasium environments, and as built-in tasks for every agent."""

import importlib.util
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from minitensor import rl
from minitensor.cli import main
from minitensor.envs import make
from tests.conftest import needs
from tests.envs.test_atari import TINY
from tests.processes import python

pytestmark = pytest.mark.usefixtures("ale")


@pytest.mark.parametrize("obs_type", ["stack", "rgb", "grayscale", "ram"])
def test_it_passes_gymnasiums_checks_and_renders(obs_type):
    env = gymnasium.make("minitensor/Breakout-v0", obs_type=obs_type, render_mode="rgb_array")
    check_env(env.unwrapped, skip_render_check=True)
    plain = gymnasium.make("minitensor/Breakout-v0", obs_type=obs_type)
    assert (env.reset(seed=3)[0] == plain.reset(seed=3)[0]).all()
    for action in [1, 2, 2, 3] * 5:
        assert (env.step(action)[0] == plain.step(action)[0]).all()
    assert env.render().shape == (210, 160, 3)
    assert len(np.unique(env.render().reshape(-1, 3), axis=0)) > 6


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("minitensor/Tennis-v0", {}, "not verified on Tennis: use ALE/Tennis-v5"),
        ("minitensor/Pong-v0", {"obs_type": "grey"}, "obs_type"),
        ("minitensor/Pong-v0", {"frame_skip": 2}, "Did you mean 'frameskip'"),
        ("minitensor/Pong-v0", {"mode": 1}, "has no mode: use ALE/Pong-v5"),
        ("minitensor/Pong-v0", {"frameskip": 0}, "frameskip must be at least 1"),
        ("minitensor/Pong-v0", {"noop_max": 10**6}, "noop_max must be at most 1000"),
        ("minitensor/Pong-v0", {"repeat_action_probability": 2}, r"must lie in \[0, 1\]"),
    ],
)
def test_a_wrong_game_or_argument_is_named(name, arguments, message):
    with pytest.raises(ValueError, match=message), make.opened(name, arguments):
        pass


def test_too_many_consoles_are_refused():
    with pytest.raises((ValueError, MemoryError), match="envs"):
        rl.train("minitensor/Pong-v0", envs=10**6, rollout=10**6)


def test_other_tasks_do_not_load_the_emulator():
    train = "minitensor.rl.Trainer('minitensor/CartPole-v0', steps=1, eval_episodes=0).run_until()"
    result = python(
        "-c", f"import sys, minitensor.rl; {train}; assert 'minitensor.atari.cpu' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr


def test_training_clips_and_ends_at_a_life_but_reports_whole_games():
    settings = {"envs": 1, "rollout": 400, "env.frameskip": 16, **TINY}
    with rl.Trainer("minitensor/SpaceInvaders-v0", "a2c", 400, **settings) as trainer:
        trainer.run_until()
        steps = trainer.agent.rollout_steps.numpy()
    row = trainer.metrics[-1]
    ends = np.flatnonzero(steps["terminated"])
    assert steps["reward"].max() == 1
    assert len(ends) >= 3 * row["episodes"] > 0
    last_game_ends = ends[3 * row["episodes"] - 1]
    assert row["return"] * row["episodes"] >= 5 * steps["reward"][:last_game_ends].sum() > 0
    assert (steps["pixels"][ends[0] + 1] == steps["next_pixels"][ends[0]]).all()


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"envs": 2, "rollout": 100, "epochs": 1, "batch_size": 50}),
        ("impala", {"envs": 4, "slices": 2, "rollout": 20}),
        ("dqn", {"envs": 2, "buffer_size": 300, "random_steps": 100, "batch_size": 8}),
        ("dqn", {"buffer_size": 300, "random_steps": 100, "batch_size": 8, "compress_frames": False}),
    ],
)
def test_a_resumed_run_has_the_same_bits(algo, settings, tmp_path):
    settings = settings | TINY | {"env.frameskip": 16}
    whole = rl.train("minitensor/Breakout-v0", algo, steps=400, out=tmp_path / "whole", **settings)
    rl.train("minitensor/Breakout-v0", algo, steps=200, out=tmp_path / "parts", **settings)
    parts = rl.train("minitensor/Breakout-v0", algo, steps=400, out=tmp_path / "parts", **settings)
    expected, actual = (run.policy.describe()[1] for run in (whole, parts))
    assert whole.metrics[-1]["episodes"] > 0
    assert all((expected[name] == actual[name]).all() for name in expected)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("impala", {"slices": 2, "rollout": 2}),
        ("dqn", {"random_steps": 2, "batch_size": 2, "compress_frames": False}),
    ],
)
def test_no_frame_crosses_to_the_host_in_training(backend, algo, settings, monkeypatch):
    if backend.startswith("cuda"):
        needs(importlib.util.find_spec("numba_cuda"), "numba-cuda")
    with rl.Trainer("minitensor/Pong-v0", algo, 100, envs=2, backend=backend, **settings, **TINY) as trainer:
        own = trainer.agent.own_backend
        sizes = []
        read = own.read
        monkeypatch.setattr(own, "read", lambda view: sizes.append(view.size) or read(view))
        trainer.run_until(36)
        assert trainer.agent.updates > 0
        assert 0 < max(sizes) < 84 * 84


@pytest.mark.slow
def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = {"env.max_num_frames_per_episode": 200}
    rl.train("minitensor/Pong-v0", steps=32, out="run", envs=2, rollout=32, **TINY, **short)
    assert main(["check", "minitensor/Pong-v0", "--set", "env.max_num_frames_per_episode=200"]) == 0
    assert main(["eval", "run", "--episodes", "2"]) == 0
    on_ale = ["--env", "ALE/Pong-v5", "--set", "env.max_num_frames_per_episode=200"]
    assert main(["eval", "run", "--episodes", "2", *on_ale]) == 0
    assert main(["video", "run", "--episodes", "1", "--out", "film.gif"]) == 0
    if sys.version_info >= (3, 11):  # for Minari
        assert main(["record", "run", "--episodes", "1", "--out", "games"]) == 0
