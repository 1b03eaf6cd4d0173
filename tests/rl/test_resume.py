"""A run that was stopped, in any way, ends as if it never had been."""

import gc
import json
import shutil
import signal
import struct
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl, state
from minitensor.rl.replay import ring
from tests.processes import ROOT, environment, python
from tests.runs import BRIEF, FLAGS, timeless, train_in_pieces
from tests.toy_envs import Chatty, Endless, Faulty, Point, Target, Unseeded


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore:compute_reward does not give")
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Point, {}),
        (Point, {"buffer_size": 37, "env.ends": True, "env.unit": 2.0, "layer_norm": True}),
        (Point, {"act_on_cpu": True, "her": "episode"}),
        (Chatty, {}),
        (Target, {}),
        (Endless, {"eval_episodes": 0}),
        ("Pendulum-v1", {"eval_episodes": 1}),
    ],
)
def test_pieces_equal_the_whole(env, settings):
    assert train_in_pieces(env, **BRIEF | settings) > 15
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(env, **BRIEF | settings).folder))


def test_pieces_equal_the_whole_on_each_backend(backend):
    settings = BRIEF | {"steps": 60, "log_every": 22, "eval_episodes": 0, "act_on_cpu": "cuda" in backend}
    train_in_pieces(Point, **settings)
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train(Point, **settings).folder))


@pytest.mark.slow
def test_pieces_equal_the_whole_on_fetch():
    settings = BRIEF | {"steps": 130, "log_every": 70, "eval_episodes": 1}
    train_in_pieces("FetchPush-v4", **settings)
    np.testing.assert_equal(timeless("pieces"), timeless(rl.train("FetchPush-v4", **settings).folder))


def test_more_steps_extend_a_finished_run_and_the_same_change_nothing():
    rl.train(Point, out="run", **BRIEF | {"steps": 103})
    before = timeless("run")
    assert rl.train(Point, out="run", **BRIEF | {"steps": 103}).metrics[-1]["step"] == 103
    np.testing.assert_equal(timeless("run"), before)
    with pytest.raises(ValueError, match="already at step 103"):
        rl.train(Point, out="run", **BRIEF | {"steps": 50})
    steps = [row["step"] for row in rl.train(Point, out="run", **BRIEF).metrics]
    assert steps == sorted(set(steps))
    np.testing.assert_equal(timeless("run")[1:], timeless(rl.train(Point, **BRIEF).folder)[1:])


def test_a_run_moves_between_backends(backend):
    rl.train(Point, out="run", **BRIEF | {"steps": 40})
    moved = rl.train(Point, out="run", backend="numpy", **BRIEF | {"steps": 60, "log_every": 5})
    observation = Point().reset(seed=0)[0]
    np.testing.assert_allclose(
        moved.policy(observation), rl.train(Point, **BRIEF | {"steps": 60}).policy(observation), atol=1e-3
    )


def test_other_settings_are_refused_with_the_difference():
    rl.train(Point, out="run", **BRIEF)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(
        ValueError, match=r"seed was 0, now 1; gamma was 0\.98, now 0\.5; env\.length was not given, now 4"
    ):
        rl.train(Point, out="run", **BRIEF, seed=1, gamma=0.5, **{"env.length": 4})
    with pytest.raises(ValueError, match='environment was "Point", now "Unseeded"'):
        rl.train(Unseeded, out="run", **BRIEF)
    with pytest.raises(ValueError, match="for other networks"):
        rl.train(Point, out="run", **BRIEF, actor=mt.Linear)
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_an_environment_that_cannot_be_played_again_joins_no_episodes():
    rl.train(Unseeded, out="run", **BRIEF | {"steps": 20})
    with pytest.warns(UserWarning, match="could not be played again"):
        rl.train(Unseeded, out="run", **BRIEF | {"steps": 50})
    spans = mt.load("run/checkpoint.safetensors")["replay.first_and_last"]
    assert spans[:4].tolist() == [[0, 14], [15, 19], [20, 34], [35, 49]]


def test_a_second_trainer_is_refused():
    def intrude(row):
        result = python(
            "-m", "minitensor", "train", "tests.toy_envs:Point", *FLAGS, "--out", Path("run").resolve()
        )
        assert "another process is training" in result.stderr
        return True

    assert len(rl.train(Point, out="run", callback=intrude, **BRIEF).metrics) == 1


def test_a_fault_or_a_divergence_keeps_the_last_good_checkpoint():
    with pytest.raises(ValueError, match=r"at step 130: observation\['observation'\] holds a NaN"):
        rl.train(Faulty, out="fault", **BRIEF | {"eval_episodes": 0}, checkpoint_every=50)
    assert mt.load("fault/checkpoint.safetensors")["loop.step"] == 100

    class Diverging(rl.DDPG):
        def update(self, count):
            losses = super().update(count)
            self.actor[0].bias[0] = np.inf if self.steps == 100 else 0  # after the losses were measured
            return losses

    with pytest.raises(FloatingPointError, match=r"at step 100: actor\.0\.bias is not finite"):
        rl.train(Point, Diverging, out="diverged", **BRIEF, checkpoint_every=50)
    assert mt.load("diverged/checkpoint.safetensors")["loop.step"] == 50
    with pytest.raises(FloatingPointError, match=r"at step 20: critic_loss is (nan|inf)"):
        rl.train(Point, **BRIEF, critic_lr=1e30)


def easy():
    return Point()


def test_another_factory_of_the_same_class_is_refused():
    rl.train(Point, out="run", **BRIEF | {"steps": 30})
    with pytest.raises(ValueError, match=r'env_id was "tests\.toy_envs:Point", now ".*:easy"'):
        rl.train(easy, out="run", **BRIEF)
    assert rl.train(Point(), out="run", **BRIEF | {"steps": 40}).metrics[-1]["step"] == 40


def test_an_error_in_evaluation_or_in_the_callback_costs_no_step():
    class Fragile(Point):
        broken = True

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, np.nan if self.broken and self.seeds[-1] == 0 else reward, *rest

    with pytest.raises(ValueError, match="at step 60: in evaluation, the reward is nan"):
        rl.train(Fragile, out="run", **BRIEF)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] == 60
    Fragile.broken = False
    with pytest.raises(ZeroDivisionError):
        rl.train(Fragile, out="run", callback=lambda row: 1 / (row["step"] - 99), **BRIEF)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] == 99
    rl.train(Fragile, out="run", **BRIEF)
    np.testing.assert_equal(timeless("run"), timeless(rl.train(Fragile, **BRIEF).folder))


KILLER = """
import os, random, signal, sys, threading, time, minitensor as mt
from tests.toy_envs import Point
mt.capture(lambda: mt.ones(1))()
settings, chance, kills = eval(sys.argv[1]), random.Random(0), 0
mt.rl.train(Point, out="whole", **settings)
while True:
    if not (child := os.fork()):
        def kill_soon(frame, event, _, left=[int(300 * 1.02 ** kills * chance.random())]):
            left[0] -= frame.f_code.co_filename.endswith(("state.py", "metrics.py", "folder.py"))
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(kill_soon)
        mt.rl.train(Point, out="killed", **settings)
        os._exit(0)
    chance.random()
    if not os.WIFSIGNALED(status := os.wait()[1]):
        sys.exit(print(kills) or os.WEXITSTATUS(status))
    kills += 1
"""


@pytest.mark.slow
def test_sigkill_at_many_moments(tmp_path):
    """Each life ends at a random call or return inside the code that reads and writes the files."""
    result = python("-c", KILLER, repr(BRIEF | {"checkpoint_every": 13}), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 50
    np.testing.assert_equal(timeless("killed"), timeless("whole"))
    assert not list(Path("killed").glob("*.tmp"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)]
)
def test_a_signal_leaves_a_checkpoint_at_that_step(number, status):
    command = [
        sys.executable,
        "-m",
        "minitensor",
        "train",
        "tests.toy_envs:Point",
        *FLAGS,
        "--out=run",
        "--steps=1e6",
    ]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        while not Path("run/policy.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.stdout.close()  # as when the signal ends `tee` first
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == status
    step = int(mt.load("run/checkpoint.safetensors")["loop.step"])
    assert step >= 60
    longer = BRIEF | {"steps": step + 40}
    rl.train(Point, out="run", **longer)
    np.testing.assert_equal(timeless("run"), timeless(rl.train(Point, **longer).folder))


def test_a_full_disk_is_named_and_loses_nothing():
    """A limit on the size of files fails a write part of the way through, as a full disk does."""
    resource = pytest.importorskip("resource")
    settings, limits = BRIEF | {"checkpoint_every": 50}, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(row):
        if row["step"] == 110:
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (Path("run/checkpoint.safetensors").stat().st_size, limits[1])
            )

    try:
        with pytest.raises(OSError, match=r"too large.*checkpoint\.safetensors"):
            rl.train(Point, out="run", callback=fill_the_disk, **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] == 100
    assert not list(Path("run").glob("*.tmp"))
    rl.train(Point, out="run", **settings)
    np.testing.assert_equal(timeless("run"), timeless(rl.train(Point, **settings).folder))


def with_header(change):
    def damage(content):
        (length,) = struct.unpack("<Q", content[:8])
        header = json.loads(content[8 : 8 + length])
        change(header)
        return struct.pack("<Q", len(text := json.dumps(header).encode())) + text + content[8 + length :]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "is damaged"),
        (lambda content: b"", "is damaged"),
        (lambda content: content[:-500] + bytes([content[-500] ^ 1]) + content[-499:], "checksum"),
        (lambda content: struct.pack("<Q", 2**60) + content[8:], "is damaged"),
        (with_header(lambda header: header["replay.steps.float32"].update(shape=[2**40, 16])), "is damaged"),
        (lambda content: content.replace(b'format\\": 2', b'format\\": 7'), "format version 7"),
        (lambda content: Path("run/policy.safetensors").read_bytes(), "not a checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_named_and_left_alone(damage, message):
    path = rl.train(Point, out="run", **BRIEF | {"steps": 30}).folder / "checkpoint.safetensors"
    path.write_bytes(content := damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"checkpoint\.safetensors.*{message}"):
        rl.train(Point, out="run", **BRIEF)
    assert path.read_bytes() == content


def test_a_policy_that_claims_a_huge_network_allocates_nothing():
    path = "policy.safetensors"
    arrays, header = state.read_file(ROOT / "tests" / "fixtures" / "format-1" / path)
    header["policy"]["actor"]["layers"][0]["out_features"] = 10**12
    state.write_file(path, arrays, {"format": 1, "policy": header["policy"]})
    with pytest.raises(ValueError, match=r"policy\.safetensors is damaged.*describes \d+,000,000,000,"):
        mt.load_policy(path)


# What the release that wrote each format got by training its fixture on to step 60.
RESUMED = {
    "format-1": {
        "episodes": [1, 2, 2, 4],
        "critic_loss": [0.826906, 0.451280, 0.879023, 0.622569],
        "actor_loss": [0.191827, 0.027397, 0.296441, 0.368787],
        "action": [2.770409, 2.033502],
    }
}


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests" / "fixtures").glob("format-*")), ids=lambda path: path.name
)
def test_a_run_of_each_format_version_opens_and_goes_on(fixture):
    shutil.copytree(fixture, "run")
    expected = json.loads((fixture / "expected.json").read_text())
    np.testing.assert_allclose(mt.load_policy("run")(expected["observation"]), expected["action"], atol=1e-5)
    run = rl.train(config="run/settings.toml", out="run", steps=60)
    assert [(row["step"], row["updates"]) for row in run.metrics] == [(20, 10), (37, 20), (40, 30), (60, 50)]

    # A lost buffer, optimiser or random stream would change the losses and the action.
    resumed = RESUMED[fixture.name]
    assert [row["episodes"] for row in run.metrics] == resumed["episodes"]
    for loss in ("critic_loss", "actor_loss"):
        np.testing.assert_allclose([row[loss] for row in run.metrics], resumed[loss], atol=1e-4)
    np.testing.assert_allclose(run.policy(expected["observation"]), resumed["action"], atol=1e-3)


def test_every_earlier_format_version_has_a_fixture():
    for version in range(1, state.FORMAT_VERSION):
        assert (ROOT / "tests" / "fixtures" / f"format-{version}").is_dir()


def test_a_buffer_that_cannot_fit_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(ring, "available_memory", lambda: 2**30)
    with pytest.raises(MemoryError, match=r"100,000,000 transitions needs 17\.9 GiB, and 1\.0 GiB is free"):
        rl.HindsightReplay(
            Point().observation_space, Point().action_space, Point().compute_reward, capacity=10**8
        )
    monkeypatch.setattr("minitensor.backends.limits.available_memory", lambda: 2**30)
    with pytest.raises(MemoryError, match="buffer_size=100,000,000 is too large"):
        rl.train(Point, out="run", steps=10**8, buffer_size=10**8)
    assert not Path("run").exists()


@pytest.mark.slow
def test_nothing_piles_up_once_the_buffer_is_full():
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sizes = []
    tracemalloc.start()
    try:
        settings = BRIEF | {"steps": 4000, "log_every": 1000, "eval_episodes": 0, "checkpoint_every": 500}
        rl.train(Point, buffer_size=100, callback=lambda row: sizes.append(held()), **settings)
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 30_000  # bytes, over 2,000 steps
