import importlib.util
import sys

import gymnasium
import numpy as np
import pytest

from minitensor import rl
from minitensor.cli import main
from minitensor.envs import evaluation, make, stalls
from minitensor.envs.playing import play
from tests.conftest import needs

TINY = {
    "conv_channels": [4],
    "conv_kernels": [8],
    "conv_strides": [8],
    "encoder_hidden": [8],
    "eval_episodes": 0,
}


@pytest.fixture(autouse=True)
def ale():
    needs(importlib.util.find_spec("ale_py"), "ale-py")


def test_without_ale_py_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(RuntimeError, match=r'pip install ".\[atari\]"'):
        rl.train("ALE/Pong-v5")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ALE/Pongg-v5", {}, "Did you mean 'ALE/Pong-v5'"),
        ("PongDeterministic-v4", {}, "Did you mean 'ALE/Pong-v5'"),
        ("Pong-v4", {}, "ALE/Pong-v5"),
        ("ALE/Pong-v5", {"stack_num": 0}, "stack_num must be at least 1"),
        ("ALE/Pong-v5", {"repeat_action_probability": 2}, r"must lie in \[0, 1\]"),
        ("ALE/Pong-v5", {"episodic_life": True}, "end_at_life_loss"),
        ("ALE/Pong-v5", {"frame_skip": 2}, "Did you mean 'frameskip'"),
    ],
)
def test_a_wrong_id_or_argument_gets_a_hint(name, arguments, message):
    with pytest.raises(ValueError, match=message), make.opened(name, arguments):
        pass


def test_the_id_decides_on_sticky_actions_and_a_bad_action_is_refused():
    with make.opened("PongNoFrameskip-v4", {}) as env:
        assert env.options.repeat_action_probability == 0
    with make.opened("ALE/Pong-v5", {}) as env:
        assert env.options.repeat_action_probability == 0.25
        env.reset()
        with pytest.raises(ValueError, match="from 0 to 5"):
            env.step(6)


def test_frames_are_the_screen_shrunk_and_stacked_as_gymnasium_stacks_them():
    """Gymnasium's own resizing needs OpenCV, so here the screens are left at their full size."""
    arguments = {"repeat_action_probability": 0.0, "noop_max": 0, "img_height": 210, "img_width": 160}
    with make.opened("ALE/Breakout-v5", arguments) as env:
        plain = gymnasium.make(
            "ALE/Breakout-v5", frameskip=1, obs_type="grayscale", repeat_action_probability=0.0
        )
        theirs = gymnasium.wrappers.MaxAndSkipObservation(plain, 4)
        theirs = gymnasium.wrappers.FrameStackObservation(theirs, 4)
        assert (env.reset(seed=0)[0] == theirs.reset(seed=0)[0]).all()
        for action in [1, 2, 2, 3, 3, 0] * 3:
            assert (env.step(action)[0] == theirs.step(action)[0]).all()


def test_a_seed_decides_a_game_in_any_copy_and_a_reset_leaves_the_others_alone():
    actions = np.random.default_rng(0).integers(4, size=30)
    with make.opened("ALE/Breakout-v5", {"render_mode": "rgb_array"}) as env:
        alone = [env.reset(seed=7)[0], *(env.step(action)[0] for action in actions)]
        screen = env.render()
        copies = env.copies(2, threads=2)
    assert screen.shape == (210, 160, 3)
    assert (screen[..., 0] != screen[..., 2]).any()

    copies.reset({0: 7, 1: 3})
    first = [copies.observations[0]]
    second = []
    for at, action in enumerate(actions):
        if at == 2:
            copies.reset({1: 7})
            second = [copies.observations[1]]
        steps = copies.step([action, actions[at - 2]])
        first.append(steps[0].next_observation)
        second.append(steps[1].next_observation)
    assert np.array_equal(first, alone)
    assert np.array_equal(second, alone[:-2])


@pytest.mark.slow
def test_copies_that_are_seeded_once_play_new_games_that_the_first_seed_decides():
    def games(later_seed):
        copies = env.copies(1)
        for seed in (1, later_seed):
            copies.reset({0: seed})
            yield [copies.step([at % 6])[0].next_observation for at in range(40)]

    with make.opened("ALE/Pong-v5", {"seed_each_game": False}) as env:
        first, second = games(later_seed=1)
        assert not np.array_equal(first, second)
        assert np.array_equal([first, second], list(games(later_seed=2)))


def test_a_policy_that_never_fires_still_ends_its_games(monkeypatch):
    monkeypatch.setattr(stalls, "STEPS_BEFORE_FIRE", 10)
    with make.opened("ALE/Breakout-v5", {}) as env:
        games = evaluation.evaluate(env, lambda frames: np.zeros(len(frames), int), 2, first_seed=4)
        *_, (last_step, game) = play(env, stalls.unstalled(lambda _: 0, env), seed=5)
        assert last_step.terminated
        assert games[1] == game

        monkeypatch.setattr(stalls, "STEPS_BEFORE_GIVING_UP", 5)
        assert evaluation.evaluate(env, lambda _: 0, 1)[0].length < 20


def test_training_clips_and_ends_at_a_life_but_reports_whole_games():
    rollouts = []

    class Watched(rl.A2C):
        def update(self):
            rollouts.append(self.rollout_steps.numpy().select(np.arange(len(self.rollout_steps))))
            return super().update()

    settings = {"envs": 1, "rollout": 400, "backend": "numpy", "env.frameskip": 16, **TINY}
    with rl.Trainer("ALE/SpaceInvaders-v5", Watched, 400, **settings) as trainer:
        trainer.run_until()
    (steps,) = rollouts
    row = trainer.metrics[-1]
    ends = np.flatnonzero(steps["terminated"])
    assert steps["pixels"].dtype == np.uint8
    assert steps["reward"].max() == 1
    assert len(ends) >= 3 * row["episodes"] > 0
    last_game_ends = ends[3 * row["episodes"] - 1]
    assert row["return"] * row["episodes"] >= 5 * steps["reward"][:last_game_ends].sum() > 0
    assert (steps["pixels"][ends[0] + 1] == steps["next_pixels"][ends[0]]).all()


@pytest.mark.slow
def test_a_resumed_run_and_one_with_workers_have_the_same_bits(tmp_path):
    settings = {"envs": 2, "rollout": 200, "epochs": 1, "batch_size": 100, **TINY}
    whole = rl.train("ALE/Breakout-v5", steps=800, out=tmp_path / "whole", **settings)
    rl.train("ALE/Breakout-v5", steps=300, out=tmp_path / "parts", workers=2, **settings)
    parts = rl.train("ALE/Breakout-v5", steps=800, out=tmp_path / "parts")
    expected, actual = (run.policy.describe()[1] for run in (whole, parts))
    assert all((expected[name] == actual[name]).all() for name in expected)


@pytest.mark.slow
def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = {"env.max_num_frames_per_episode": 200}
    rl.train("ALE/Pong-v5", steps=32, out="run", envs=2, rollout=32, **TINY, **short)
    assert main(["check", "ALE/Pong-v5", "--set", "env.max_num_frames_per_episode=200"]) == 0
    assert main(["eval", "run", "--episodes", "2"]) == 0
    assert main(["video", "run", "--episodes", "1", "--out", "film.gif"]) == 0
    assert main(["export", "run", "--format", "onnx"]) == 0
    if sys.version_info >= (3, 11):  # for Minari
        assert main(["record", "run", "--episodes", "1", "--out", "games"]) == 0
