"""DAgger: a student that acts, and a teacher that labels its steps."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict

from minitensor import rl
from minitensor.cli import main
from tests.pixel_tasks import Spot
from tests.research_envs import Cue, Shelves
from tests.runs import BRIEF, FLAGS, replayed_steps, timeless, train_in_pieces
from tests.toy_envs import Point, Target, walk_to_the_goal

QUICK = {"hidden": [32], "actor_lr": 0.01, "batch_size": 32, "random_steps": 50, "eval_episodes": 20}
POINT = "tests.toy_envs:Point"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def score(env, teacher, steps, name="eval_return", **settings):
    return rl.train(env, teacher=teacher, steps=steps, **QUICK | settings).metrics[-1][name]


def test_a_script_teaches_a_student_who_then_teaches_another():
    assert score(Point, walk_to_the_goal, 800, "eval_success", out="first") >= 0.9
    assert score(Point, "first", 800, "eval_success", seed=1) >= 0.9


def test_the_student_acts_and_the_teachers_actions_are_stored():
    played = []

    class Watched(Target):
        def step(self, action):
            played.append(action[0])
            return super().step(action)

    run = rl.train(Watched, teacher=lambda seen: 2 * seen, **BRIEF | {"eval_episodes": 0})
    steps = replayed_steps(run.folder, Target())
    labels = np.asarray(steps["action"])[:200]
    np.testing.assert_allclose(labels, (2 * np.asarray(steps["observation"])[:200]).clip(-1, 1), atol=1e-6)
    assert np.abs(labels[:, 0] - played[:200]).mean() > 0.1


class SpotWithState(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Spot())
        self.observation_space = Dict(image=self.env.observation_space, side=self.action_space)

    def observation(self, image):
        return {"image": image, "side": self.env.side}


def test_a_student_learns_from_pixels_what_only_its_teacher_is_told():
    settings = QUICK | {"teacher_key": "side", "encoder_hidden": [16]}
    run = rl.train(SpotWithState, teacher=lambda side: side, steps=200, **settings)
    assert run.metrics[-1]["eval_return"] == 4
    assert [leaf.path for leaf in run.policy.observations.leaves] == [["image"]]


class Remembering:
    def reset(self):
        self.sign = 0

    def __call__(self, seen):
        self.sign += seen[0]
        return int(self.sign > 0)


@pytest.mark.parametrize("memory", [{"history": 4}, {"recurrent": "gru", "burn_in": 0, "sequence_length": 4}])
def test_a_teacher_with_memory_follows_each_copy(memory):
    assert score(Cue, Remembering, 600, envs=3, workers=0, out="first", **memory) == 1
    assert score(Cue, "first", 600, envs=2, workers=0, history=4) == 1


def test_masked_actions_are_never_taken():
    def highest_allowed(seen):
        return np.flatnonzero(seen["action_mask"])[-1] - 1

    assert score(lambda: Shelves("key"), highest_allowed, 500) == 0


def test_pieces_equal_the_whole_with_any_workers():
    settings = BRIEF | {"teacher": walk_to_the_goal, "envs": 2}
    assert train_in_pieces(Point, workers=0, **settings) > 5
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(Point, workers=2, **settings).folder))


def test_the_flag_chooses_dagger_and_the_settings_file_reproduces_the_run(capsys):
    assert main(["train", POINT, "--teacher=tests.toy_envs:walk_to_the_goal", "--out=a", *FLAGS]) == 0
    assert "dagger was chosen for a teacher" in capsys.readouterr().out
    assert main(["train", "--config=a/settings.toml", "--out=b"]) == 0
    np.testing.assert_equal(timeless("a"), timeless("b"))


def test_a_student_goes_on_by_rl():
    rl.train(Point, teacher=walk_to_the_goal, out="student", **BRIEF)
    run = rl.train(Point, init="student", steps=100, random_steps=20, eval_episodes=0)
    assert 'algo = "ddpg"' in (run.folder / "settings.toml").read_text()


@pytest.mark.parametrize("teacher", ["os:system", "numpy:load", "tests.toy_envs:Box"])
def test_a_file_may_not_name_a_librarys_function(teacher, capsys):
    Path("settings.toml").write_text(f'env_id = "{POINT}"\nteacher = "{teacher}"')
    assert main(["train", "--config=settings.toml"]) == 1
    assert "a file may not name the teacher" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algo": "dagger"}, "name a run's folder or module:function with --teacher"),
        ({"algo": "sac", "teacher": walk_to_the_goal}, "a teacher is for algo=dagger"),
        ({"teacher": "tests.toy_envs:run_to_the_goal"}, "cannot import the policy"),
        ({"teacher": lambda seen: [1, 2, 3]}, "the teacher's action does not fit"),
        ({"teacher": lambda seen: [np.nan, 1]}, "the teacher's action does not fit"),
        ({"teacher": walk_to_the_goal, "teacher_key": "stat"}, "stat"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rl.train(Point, **BRIEF | arguments)


def test_a_teacher_of_other_spaces_is_refused():
    teacher = rl.PPO(Target.observation_space, Target.action_space).policy()
    with pytest.raises(ValueError, match="the teacher does not fit"):
        rl.train(Point, teacher=teacher, **BRIEF)
