"""Settings files, seeds, checks, plots and videos."""

import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.runs import plots
from minitensor.runs.groups import find_groups
from minitensor.runs.metrics import read_metrics
from minitensor.runs.settings_file import read_settings
from tests.cli.test_cli import BRIEF
from tests.processes import environment, python
from tests.toy_envs import Point

POINT = "tests.toy_envs:Point"
CONFIG = 'env_id = "Pendulum-v1"\npreset = "reference"\nsteps = 1e2\n'
CONFIG += "buffer_size = 1_000\nhidden = [4]\nnoise = 0.5 # é\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_defaults_then_the_preset_then_the_file_then_the_flags(cli, encoding, newline):
    Path("mine.toml").write_bytes((CONFIG + "[env]\ng = 5.0\n").replace("\n", newline).encode(encoding))
    assert (
        cli(
            "train", "--config", "mine.toml", "--set", "noise=0.7", "--set", "eval_episodes=0", "--out", "run"
        )[0]
        == 0
    )
    saved = read_settings("run")
    names = ("log_every", "batch_size", "steps", "buffer_size", "hidden", "noise", "env")
    assert [saved[name] for name in names] == [1000, 256, 100, 1000, [4], 0.7, {"g": 5}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gama = 0.9", "unknown setting 'gama'. Did you mean 'gamma'"),
        (b"gamma = 1.5", "gamma must lie in [0, 1)"),
        (b"gamma = 0,9", "not valid TOML"),
        (b'steps = "many"', "steps must be a whole number"),
        (b'env = "Pendulum-v1"', "goes in env_id"),
        (b"algo = 3", "algo must be text"),
        (b"format = 99", "format version 99"),
        (b"# \xe9", "not text in UTF-8"),
    ],
)
def test_a_mistake_in_a_file_is_named(cli, content, message):
    Path("mine.toml").write_bytes(content)
    status, _, errors = cli("train", POINT, "--config", "mine.toml")
    assert (status, "mine.toml" in errors, message in errors) == (1, True, True), errors


def test_saved_and_listed_settings_both_reproduce_a_run(cli):
    chosen = "steps=200", "seed=4", "env.g=7", "env.render_mode=none", "eval_episodes=0"
    flags = ["Pendulum-v1", *(f"--set={text}" for text in chosen), *BRIEF[2:]]
    cli("train", *flags, "--out", "first")
    listing = cli("settings", *flags)[1]
    assert "# discount for each step; in [0, 1)" in listing
    Path("listed.toml").write_text(listing)
    for config in ("first/settings.toml", "listed.toml"):
        assert cli("train", "--config", config, "--out", config + ".run")[0] == 0
        np.testing.assert_equal(*(mt.load(f"{run}/policy.safetensors") for run in ("first", config + ".run")))
    assert "steps = 600 " in cli("settings", "FetchReach-v4")[1]
    assert "name an environment" in cli("train")[2]


@pytest.mark.slow
def test_seeds_equal_single_runs_and_plot_as_one_group(cli, tmp_path):
    result = python(
        "-m", "minitensor", "train", POINT, *BRIEF, "--seeds", "0-1,5", "--out", "group", cwd=tmp_path
    )
    assert result.returncode == 0, result.stdout + result.stderr
    cli("train", POINT, *BRIEF, "--seed", "5", "--out", "alone")
    np.testing.assert_equal(mt.load("group/seed-5/policy.safetensors"), mt.load("alone/policy.safetensors"))
    groups = find_groups([Path("group"), Path("alone")], {"seed"})
    assert [(group.label, len(group.runs)) for group in groups] == [("group", 3), ("alone", 1)]
    assert cli("plot", "group", "alone", "--x", "seconds", "--y", "return", "--out", "a.svg")[0] == 0
    assert "group (median and range of 3 seeds)" in Path("a.svg").read_text()
    assert cli("plot", "group")[0] == 0
    assert Path("group/plot.png").read_bytes().startswith(b"\x89PNG")
    assert "Did you mean 'success'" in cli("plot", "group", "--y", "sucess")[2]
    shutil.copytree("alone", "again")
    assert [len(group.runs) for group in find_groups([Path("alone"), Path("again")], {"seed"})] == [
        1,
        1,
    ]
    assert "there is no run in nowhere" in cli("plot", "nowhere")[2]


@pytest.mark.slow
def test_a_failed_seed_fails_the_command(tmp_path):
    result = python(
        "-m", "minitensor", "train", "tests.toy_envs:Faulty", *BRIEF, "--seeds", "3", cwd=tmp_path
    )
    assert (result.returncode, "seed 3: minitensor: error: at step 130" in result.stdout) == (1, True)
    assert "expected seeds such as 0-4" in python("-m", "minitensor", "train", POINT, "--seeds", "4-0").stderr


@pytest.mark.slow
def test_a_signal_stops_every_seed_with_a_checkpoint(tmp_path):
    command = [
        sys.executable,
        "-m",
        "minitensor",
        "train",
        POINT,
        *BRIEF,
        "--steps=1e6",
        "--seeds=0-99",
        f"--out={tmp_path}",
    ]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
        while not (tmp_path / "seed-0/metrics.csv").exists() and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert mt.load(tmp_path / "seed-0/checkpoint.safetensors")["loop.step"] >= 50
    assert not (tmp_path / "seed-99").exists()


def test_the_median_and_band_use_only_the_runs_that_reach_a_point():
    runs = [
        {"step": [1, 2, 3], "y": [0, np.nan, 4]},
        {"step": [1, 2], "y": [1, 9]},
        {"step": [1, 2], "y": [5, 3]},
    ]
    assert plots.summary(runs, "step", "y").T.tolist() == [[1, 0, 1, 5], [2, 2, 3, 9], [3, 4, 4, 4]]


def test_metrics_being_written_damaged_or_newer(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes(b"\xef\xbb\xbfstep,seconds,format\r\n1,,1\r\n2,0.")
    np.testing.assert_equal(read_metrics(tmp_path), {"step": [1], "seconds": [np.nan]})
    for text, message in (
        ("", "damaged"),
        ("step,seconds,format\n1,x,1\n", "damaged"),
        ("step,seconds,format\n1,1,99\n", "version 99"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=rf"metrics\.csv.*{message}"):
            read_metrics(tmp_path)


@pytest.mark.slow
def test_tensorboard_gets_each_row_once_across_a_resume(cli):
    from tensorboardX.proto.event_pb2 import Event

    Path("run/tensorboard").mkdir(parents=True)
    (theirs := Path("run/tensorboard/events.out.tfevents.1.theirs")).touch()
    for steps in ("100", "200"):
        assert cli("train", POINT, *BRIEF, "--steps", steps, "--tensorboard", "--out", "run")[0] == 0
    theirs.unlink()
    (file,) = Path("run/tensorboard").iterdir()
    content, updates = file.read_bytes(), []
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        updates += [
            (event.step, value.simple_value) for value in event.summary.value if value.tag == "updates"
        ]
    assert updates == [(50, 50), (100, 100), (150, 150), (200, 200)]


def test_a_callback_sees_every_row_and_can_stop_the_run(tmp_path):
    seen = []
    run = rl.train(
        Point, out=tmp_path, log_every=50, callback=lambda row: seen.append(row) or row["step"] >= 150
    )
    assert seen == run.metrics
    assert [row["step"] for row in seen] == [50, 100, 150]


class Unbatched(Point):
    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > 0.15)


class OldApi(Point):
    def step(self, action):
        return super().step(action)[:4]


class NoSeedArgument(Point):
    def reset(self):
        return super().reset()


class NoisySteps(Point):
    def step(self, action):
        self.position += np.random.default_rng().normal(size=2)
        return super().step(action)


class WrongShape(Point):
    def observe(self):
        return super().observe() | {"observation": np.zeros(3)}


class VectorReward(Point):
    def step(self, action):
        return self.observe(), np.zeros(2), False, True, {}


class LateBonus(Point):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + (self.time == 12), *rest


class NanSuccess(Point):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": np.nan}


def shifted():
    return gymnasium.wrappers.TransformReward(Point(), lambda reward: reward + 1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("tests.toy_envs:Wordy", "unsupported action space Text"),
        (
            "tests.toy_envs:Endless",
            "no time limit: an episode went on for 10,000 steps. Register it with max_ep",
        ),
        ("tests.toy_envs:Unseeded", "two different starts. Call super().reset(seed=seed)"),
        (
            "tests.toy_envs:Faulty --set env.at=4",
            "at step 4 of an episode, observation['observation'] holds a NaN",
        ),
        (":Unbatched", "Make it work along the last axis"),
        (":OldApi", "got 4 values"),
        (":NoSeedArgument", "reset(self, *, seed=None"),
        (":NoisySteps", "the same seed and actions gave a different step 1"),
        (":WrongShape", "has shape (3,), but its space has (2,)"),
        (":VectorReward", "one number as reward"),
        (":LateBonus", "but compute_reward gives"),
        (":NanSuccess", "is a NaN"),
        (":shifted", "must change compute_reward too"),
    ],
)
def test_check_finds_a_problem_and_says_how_to_mend_it(cli, env, message):
    status, out, _ = cli("check", *("tests.cli.test_working_day" * env.startswith(":") + env).split())
    assert status == 1
    assert any(line.startswith("problem: ") and message in line for line in out.splitlines()), out


@pytest.mark.parametrize("env", [POINT, "FetchPush-v4", "Pendulum-v1"])
def test_check_passes_a_sound_environment(cli, env):
    status, out, _ = cli("check", env)
    assert (status, "problem:" in out, "warning:" in out) == (0, False, False), out


def test_videos_hold_every_frame(cli):
    import av
    from PIL import Image

    cli("train", "tests.toy_envs:Drawn", *BRIEF, "--out", "run")
    assert (
        cli("video", "run", "--episodes", "2")[0]
        == cli("video", "run", "--out", "a.gif", "--width", "30")[0]
        == 0
    )
    with av.open("run/video.mp4") as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    assert [round((frame[5, :, 0] > 128).sum() / 10) for frame in frames] == [1, 2, 3, 4, 5] * 2
    with Image.open("a.gif") as gif:
        assert (gif.n_frames, gif.size, gif.info["duration"]) == (15, (30, 20), 100)
    assert "saved as .mp4 or .gif" in cli("video", "run", "--out", "a.avi")[2]
    assert "render_mode" in cli("video", "run", "--env", POINT)[2]


@pytest.mark.slow
def test_fetch_is_filmed_with_no_display_or_says_what_to_install(cli, tmp_path):
    from PIL import Image

    from tests.conftest import needs

    cli("train", "FetchReach-v4", "--steps", "100", "--set", "eval_episodes=0", "--out", "run")
    film = "-m", "minitensor", "video", "run", "--out", "a.gif", "--episodes", "1", "--seconds", "0.1"
    assert "Install libosmesa6" in python(*film, cwd=tmp_path, DISPLAY="", MUJOCO_GL="glfw").stderr
    result = python(*film, cwd=tmp_path, DISPLAY="", MUJOCO_GL="")
    needs("Install libosmesa6" not in result.stderr, "an OpenGL library")
    assert (result.returncode, result.stderr) == (0, "")
    with Image.open("a.gif") as gif:
        assert np.asarray(gif.convert("L")).std() > 20
