"""What a run keeps when minitensor changes, what changes it refuses, and what faults it survives."""

import dataclasses
import errno
import os
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.config import presets
from minitensor.config.settings import setting
from minitensor.runs import checkpoint, migrations
from minitensor.runs.settings_file import read_settings
from tests.processes import ROOT
from tests.runs import BRIEF, FLAGS, timeless
from tests.toy_envs import Point

SHORT = BRIEF | {"steps": 30, "eval_episodes": 0, "backend": "numpy"}
LONGER = SHORT | {"steps": 50}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def old_run():
    return Path(shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", "run"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if path.name != ".lock"}


def change_presets(monkeypatch, algo=None, **values):
    preset = {"*": {"off_policy on_policy": values}} | ({"algo": algo} if algo else {})
    monkeypatch.setattr(presets, "_read", lambda name: preset)


@pytest.fixture
def added_setting(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(rl.DDPG.settings_type):
        novelty: float = setting(0.25, "a setting of a later release", "[0, 1]")

    monkeypatch.setattr(rl.DDPG, "settings_type", Later)
    change_presets(monkeypatch, novelty=1.0)


@pytest.mark.parametrize("how", [{"env": Point, "out": "run"}, {"config": "run", "out": "new"}])
@pytest.mark.parametrize(("listed", "expected"), [({}, 0.25), ({"novelty": 0.0}, 0.0)])
def test_a_newer_setting_keeps_the_old_behaviour(old_run, added_setting, monkeypatch, how, listed, expected):
    monkeypatch.setattr(migrations, "VALUES_BEFORE_THEY_EXISTED", listed)
    run = rl.train(**how, steps=45, backend="numpy")
    assert read_settings(run.folder)["novelty"] == expected


def test_a_newer_setting_cannot_change_in_the_middle_of_a_run(old_run, added_setting):
    with pytest.raises(ValueError, match=r"novelty was 0\.25, now 0\.5"):
        rl.train(Point, out="run", steps=45, novelty=0.5, backend="numpy")


def test_the_first_command_resumes_after_the_presets_change(monkeypatch):
    rl.train(Point, out="whole", **LONGER)
    rl.train(Point, out="run", **SHORT)
    change_presets(monkeypatch, algo="sac", gamma=0.5, n_step=3)
    rl.train(Point, out="run", **LONGER)
    np.testing.assert_equal(timeless("run")[1:], timeless("whole")[1:])


def test_another_preset_is_not_ignored():
    rl.train(Point, out="run", **SHORT)
    with pytest.raises(ValueError, match="other settings"):
        rl.train(Point, out="run", preset="reference", **LONGER)


def test_a_subclass_that_fixes_a_setting_resumes():
    class Mine(rl.DDPG):
        def __init__(self, *spaces, **settings):
            super().__init__(*spaces, input_clip=3.0, **settings)

    rl.train(Point, Mine, out="run", **SHORT)
    assert rl.train(Point, Mine, out="run", **LONGER).metrics[-1]["step"] == 50


class Fields(gymnasium.Env):
    def __init__(self, keys="ab", bound=1.0, reach=1.0):
        self.observation_space = Dict([(key, Box(-bound, bound, (1,))) for key in keys])
        self.action_space = Box(-reach, reach, (1,))

    def reset(self, *, seed=None, options=None):
        return {key: np.zeros(1, np.float32) for key in self.observation_space}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def pendulum(**arguments):
    return gymnasium.make("Pendulum-v1", **arguments)


def clipped(most):
    return gymnasium.wrappers.ClipReward(pendulum(), -most, most)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Fields, lambda: Fields(keys="ba"), "order of the observation's fields"),
        (Fields, lambda: Fields(bound=2.0), "observation bounds"),
        (Fields, lambda: Fields(reach=2.0), "actions was"),
        (Fields, lambda: gymnasium.wrappers.TransformReward(Fields(), abs), "wrappers was"),
        (lambda: pendulum(g=2), lambda: pendulum(g=20), "g was 2, now 20"),
        (pendulum, lambda: pendulum(max_episode_steps=9), "max_episode_steps was 200, now 9"),
        (lambda: clipped(1), lambda: clipped(2), "arguments of ClipReward"),
    ],
)
def test_a_changed_environment_is_refused_and_nothing_is_overwritten(first, second, message):
    rl.train(first(), out="run", **SHORT)
    before = contents("run")
    with pytest.raises(ValueError, match=message):
        rl.train(second(), out="run", **LONGER)
    assert contents("run") == before
    watched = gymnasium.wrappers.RecordEpisodeStatistics(first())
    assert rl.train(watched, out="run", **LONGER).metrics[-1]["step"] == 50


def test_an_old_checkpoint_takes_its_spaces_from_the_policy_beside_it(old_run):
    env = Point()
    env.action_space = Box(np.float32([0, -1]), np.float32([20, 3]))
    with pytest.raises(ValueError, match="actions was"):
        rl.train(env, out="run", steps=45, backend="numpy")


def narrow(inputs, outputs):
    return mt.MLP([inputs, 3, 3, outputs])


def test_a_settings_file_asks_for_the_networks_that_it_cannot_hold():
    rl.train(Point, out="run", actor=narrow, **SHORT)
    with pytest.raises(ValueError, match=r"settings\.toml.*actor was given in Python"):
        rl.train(config="run/settings.toml")
    again = rl.train(config="run/settings.toml", actor=narrow)
    np.testing.assert_equal(timeless(again.folder), timeless("run"))


class Failing(Point):
    failure = None

    def __init__(self):
        super().__init__()
        self.count = 0

    def step(self, action):
        self.count += 1
        if self.count == 48 and self.failure:
            raise self.failure
        return super().step(action)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "failure", [KeyError("arm"), ValueError("arm"), BrokenPipeError("arm"), SystemExit(0)]
)
def test_a_failing_environment_leaves_a_checkpoint_and_an_error(failure, workers, monkeypatch, capsys):
    command = ["train", f"{__name__}:Failing", *FLAGS, "--out=run", "--steps=55", "--backend=numpy"]
    command += ["--set=eval_episodes=0", f"--set=workers={workers}"]
    monkeypatch.setattr(Failing, "failure", failure)
    assert main(command) == 1
    assert "minitensor: error: " in capsys.readouterr().err
    assert 40 <= mt.load("run/checkpoint.safetensors")["loop.step"] <= 47
    monkeypatch.setattr(Failing, "failure", None)
    assert main(command) == 0


def test_large_checkpoints_take_a_fixed_share_of_a_run():
    def seconds_in_checkpoints(intervals):
        """Each interval trains for a second, and adds a tenth of a second to the cost of a checkpoint."""
        now = spent = 0.0
        pacer = checkpoint.Pacer(Path(), clock=lambda: now)
        for interval in range(1, intervals + 1):
            now += 1
            if pacer.is_ready():
                with pacer.saving():
                    now += interval / 10
                    spent += interval / 10
        return spent

    Path("checkpoint.safetensors").touch()
    assert seconds_in_checkpoints(10) == pytest.approx(5.5)  # a small one is never skipped
    os.truncate("checkpoint.safetensors", 2**23)
    assert seconds_in_checkpoints(200) < 0.2 * 200
    assert seconds_in_checkpoints(2000) < 0.2 * 2000


def test_skipping_checkpoints_changes_no_bit(monkeypatch):
    rl.train(Point, out="all", checkpoint_every=7, **LONGER)
    monkeypatch.setattr(checkpoint.Pacer, "is_ready", lambda self: False)
    rl.train(Point, out="none", checkpoint_every=7, **LONGER)
    np.testing.assert_equal(timeless("none"), timeless("all"))


@pytest.mark.parametrize(
    ("call", "number", "message"),
    [
        ("fcntl.flock", errno.ENOSYS, "cannot lock"),
        ("fcntl.flock", errno.ENOLCK, "cannot lock"),
        ("pathlib.Path.chmod", errno.EPERM, "cannot set the permissions"),
    ],
)
def test_a_file_system_without_locks_or_permissions_only_warns(call, number, message, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(call, refuse)
    with pytest.warns(UserWarning, match=message):
        rl.train(Point, out="run", **SHORT)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] == 30
