"""Copies, workers and vector environments change how steps are collected, and not what is learnt."""

import collections
import contextlib
import copy
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import threadpoolctl
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import minitensor as mt
from minitensor import rl
from minitensor.envs.evaluation import evaluate
from minitensor.processes.plain_data import from_bytes, to_bytes
from minitensor.processes.workers import Workers
from tests.processes import environment
from tests.runs import BRIEF, FLAGS, replayed_steps, timeless, train_in_pieces
from tests.toy_envs import Chatty, Faulty, Point, Target

LAGGED = BRIEF | {"envs": 3, "policy_lag": True}
UNEVEN = {"env.ends": True, "env.unit": 2.0}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.filterwarnings("ignore:compute_reward does not give")
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Point, LAGGED | UNEVEN),
        (Point, LAGGED | {"envs": 19, "hidden": [70, 70], "act_on_cpu": True}),
        (Point, BRIEF | UNEVEN | {"envs": 4}),
        (Chatty, LAGGED),
        (Target, LAGGED),
    ],
)
def test_the_number_of_workers_changes_no_bit(env, settings):
    alone = timeless(rl.train(env, workers=0, **settings).folder)
    for workers in (1, 3):
        np.testing.assert_equal(timeless(rl.train(env, workers=workers, **settings).folder), alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        LAGGED | UNEVEN | {"workers": 2, "buffer_size": 37, "her": "episode"},
        LAGGED | {"envs": 1, "workers": 0, "eval_every": 25},
        LAGGED | {"workers": 0, "buffer_size": 50, "critic_embedding": 3, "actor_every": 3},
        LAGGED | {"workers": 1, "acting_polyak": 0.5, "target_every": 3},
        BRIEF | UNEVEN | {"envs": 4, "workers": 1},
    ],
)
def test_pieces_equal_the_whole(settings):
    assert train_in_pieces(Point, **settings) > 15
    whole = rl.train(Point, **settings | {"workers": int(not settings["workers"])})
    np.testing.assert_equal(timeless("pieces"), timeless(whole.folder))


def test_a_worker_acts_for_a_learner_on_each_backend(backend):
    settings = LAGGED | {"steps": 60, "eval_episodes": 0}
    policies = [rl.train(Point, workers=workers, **settings).policy for workers in (0, 1)]
    observation = Point().reset(seed=0)[0]
    np.testing.assert_allclose(policies[0](observation), policies[1](observation), atol=1e-3)


@pytest.mark.slow
def test_fetch_gives_the_same_run_batched_or_not():
    settings = LAGGED | {"envs": 2, "steps": 130, "log_every": 70, "eval_episodes": 1, "eval_every": 0}
    train_in_pieces("FetchPush-v4", workers=1, **settings)
    ordinary = rl.train(lambda: gymnasium.make("FetchPush-v4"), workers=0, **settings)
    np.testing.assert_equal(timeless("pieces"), timeless(ordinary.folder))


def test_the_policy_is_exactly_one_round_behind():
    class Stamped(rl.DDPG):
        def act(self, observation, explore=True):
            return np.full((2, 1), self.actor[0].bias[0].item() if self.updates else 0, np.float32)

        def update(self, count):
            losses = super().update(count)
            self.actor[0].bias[0] = self.updates / 1024
            return losses

    settings = LAGGED | {"envs": 2, "steps": 60, "random_steps": 0, "eval_episodes": 0, "workers": 0}
    for lag, updates in ((True, [0, 0, 10, 20, 30, 40]), (False, [0, 10, 20, 30, 40, 50])):
        folder = rl.train(Target, Stamped, **settings | {"policy_lag": lag}).folder
        actions = replayed_steps(folder, Target())["action"][:, 0]
        assert (actions * 1024).tolist() == np.repeat(updates, 10).tolist()


@pytest.mark.slow
def test_copies_and_workers_learn():
    run = rl.train(Point, steps=4000, envs=5, policy_lag=True, workers=2, eval_episodes=30)
    last = run.metrics[-1]
    assert (last["step"], last["updates"]) == (4000, 3050)
    assert last["eval_success"] >= 0.9
    assert last["learning_seconds"] + last["waiting_seconds"] == pytest.approx(last["seconds"])
    assert min(last["simulation_seconds"], last["inference_seconds"]) > 0


class Copying(Point):
    def observe(self):  # resetting in the same step, Gymnasium would lose a reused array's last values
        return copy.deepcopy(super().observe())


def points(kind=SyncVectorEnv, mode=AutoresetMode.NEXT_STEP):
    return kind([lambda: Copying(ends=True, unit=2.0)] * 3, autoreset_mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_environment_gives_the_same_run_and_resumes(kind, mode):
    settings = BRIEF | {"log_every": 47}
    train_in_pieces(lambda: points(kind, mode), **settings)
    ordinary = timeless(rl.train(Point, envs=3, **settings | UNEVEN).folder)
    np.testing.assert_equal(timeless("pieces")[::2], ordinary[::2])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.slow
def test_a_vector_environment_that_resets_itself_learns_and_goes_on(mode):
    env = VectorWrapper(points(mode=mode))
    rl.train(env, out="run", steps=1500, eval_every=500)
    with pytest.warns(UserWarning, match="could not be played again"):
        run = rl.train(env, out="run", steps=4000, eval_every=0, eval_episodes=30)
    assert run.metrics[-1]["eval_success"] >= 0.9


@pytest.mark.parametrize("made", [False, True])
def test_evaluation_leaves_the_episodes_of_such_an_environment_alone(made):
    def wrapped():
        return VectorWrapper(points())

    often, never = (
        rl.train(wrapped() if made else wrapped, **BRIEF | {"eval_every": every}).metrics for every in (20, 0)
    )
    assert [often[-1][name] for name in ("critic_loss", "episodes")] == [
        never[-1][name] for name in ("critic_loss", "episodes")
    ]
    assert sum(row["eval_return"] is not None for row in often) == (1 if made else 10)


def test_evaluation_keeps_the_time_limit_of_the_copies():
    env = gymnasium.make_vec("Pendulum-v1", 2, max_episode_steps=230)
    assert [episode.length for episode in evaluate(env, lambda seen: np.zeros((2, 1)), 2)] == [230, 230]


def forked_points():
    return points(AsyncVectorEnv)


@pytest.mark.slow
def test_ctrl_c_in_a_terminal_saves_a_run_on_an_async_vector_environment():
    command = [sys.executable, "-m", "minitensor", "train", f"{__name__}:forked_points", *FLAGS]
    options = {"env": environment(), "stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(
        [*command, "--out=run", "--steps=1e6", "--set=eval_every=50"], **options
    ) as process:
        while not Path("run/policy.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] >= 50


def test_what_cannot_be_copied_is_refused():
    with pytest.raises(ValueError, match="workers=1 needs an id or a function"):
        rl.train(Point(), workers=1, **BRIEF)
    with pytest.raises(ValueError, match="envs=2, but the environment given has 3"):
        rl.train(points, envs=2, **BRIEF)
    one = Point()
    with pytest.raises(ValueError, match="each call must make a new environment"):
        rl.train(lambda: one, envs=2, workers=0, **BRIEF)
    with pytest.warns(UserWarning, match="workers=4, but envs=1"):
        assert rl.train(Point, workers=4, **BRIEF).metrics[-1]["step"] == 200


@pytest.mark.parametrize(
    ("envs", "lag", "cores", "workers"),
    [
        (1, False, 8, 0),
        (20, True, 1, 0),
        (20, True, 2, 1),
        (20, True, 8, 4),
        (2, True, 8, 2),
        (6, False, 4, 4),
    ],
)
def test_the_default_follows_the_cores(envs, lag, cores, workers, monkeypatch):
    def forks_for(env):
        others = set(children())
        with rl.Trainer(env, envs=envs, policy_lag=lag, **BRIEF):
            return len(set(children()) - others)

    monkeypatch.setattr("minitensor.rl.runners.layout.cores_at_hand", lambda neighbours: cores)
    assert forks_for(Point) == workers
    assert forks_for(SyncVectorEnv([Point] * envs)) == 0  # it cannot be copied


def children():
    return Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()


class Reporting(Point):
    """Leaves a file for each process that steps it, and fails in the way asked for."""

    def __init__(self, fault=""):
        super().__init__()
        self.fault, self.steps, self.helper = fault, 0, None

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
            Path(f"{os.getpid()}.pid").write_text(f"{threads} {np.random.random()}")  # noqa: NPY002
        if self.steps == 30 and self.fault:
            self.helper = subprocess.Popen(["sleep", "600"])
            Path(f"{self.helper.pid}.pid").touch()
            {
                "raise": lambda: 1 // 0,
                "exit": lambda: os._exit(3),
                "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hang": lambda: time.sleep(600),
            }[self.fault]()
        return super().step(action)


def survivors():
    pids, deadline = [int(path.stem) for path in Path().glob("*.pid")], time.monotonic() + 10
    assert pids
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return list(filter(is_running, pids))


def test_each_worker_has_one_blas_thread_and_its_own_random_numbers():
    for seed in (0, 1):
        with threadpoolctl.threadpool_limits(2):
            rl.train(Reporting, seed=seed, **LAGGED | {"envs": 4, "workers": 4, "eval_episodes": 0})
    threads, draws = zip(*(path.read_text().split() for path in Path().glob("*.pid")), strict=True)
    assert (set(threads), len(set(draws))) == ({"1"}, 8)
    assert not survivors()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:collecting the steps")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"raised ZeroDivisionError: .*test_collection\.py, line \d+"),
        ("exit", "exited with status 3"),
        ("kill", "was killed by signal 9"),
        ("hang", r"has not finished a step in 3 s.*worker_timeout"),
    ],
)
def test_a_failed_worker_ends_the_run_and_leaves_nothing(fault, message):
    settings = LAGGED | {"workers": 2, "eval_episodes": 0, "checkpoint_every": 50, "env.fault": fault}
    with pytest.raises(RuntimeError, match=rf"at step \d+: worker \d {message}"):
        rl.train(Reporting, out="run", worker_timeout=3 if fault == "hang" else 120, **settings)
    assert not survivors()
    # A round is 4 turns of the 3 copies, and the fault comes in the eighth.
    assert mt.load("run/checkpoint.safetensors")["loop.step"] == 7 * 4 * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_beyond_the_last_step_costs_nothing(workers):
    settings = {"steps": 100, "update_every": 20, "policy_lag": True, "eval_episodes": 0, "workers": workers}
    with pytest.warns(UserWarning, match="after this checkpoint failed.*by zero"):
        rl.train(lambda: Faulty("raise", 110), out="run", **BRIEF | settings)
    assert mt.load("run/checkpoint.safetensors")["loop.step"] == 100


@pytest.mark.slow
def test_a_worker_that_hangs_as_it_starts_cannot_block_a_long_request():
    workers = Workers(1, lambda *_: time.sleep(600), timeout=0.2)
    with contextlib.closing(workers), pytest.raises(RuntimeError, match="worker_timeout"):
        workers.ask("x" * 10**7)


class Forking(Point):
    def reset(self, **options):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        simulator = context.Process(target=lambda: (started.set(), [time.sleep(0.01) for _ in range(1000)]))
        simulator.start()
        started.wait()
        simulator.terminate()
        simulator.join()
        assert simulator.exitcode == -signal.SIGTERM
        return super().reset(**options)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_environment_can_end_the_processes_that_it_forks(workers):
    assert rl.train(Forking, workers=workers, **BRIEF | {"steps": 40}).metrics[-1]["episodes"] == 2


def test_a_named_tuple_in_an_info_keeps_its_names():
    cost = collections.namedtuple("Cost", "energy wear")(0.5, [1])
    copied = from_bytes(to_bytes({"cost": cost}))["cost"]
    assert (copied, copied.energy, copied.wear) == (cost, 0.5, [1])


def test_a_nan_in_a_worker_is_named():
    with pytest.raises(
        RuntimeError, match=r"worker 0 raised ValueError: observation\['observation'\] holds a NaN"
    ):
        rl.train(Faulty, workers=1, **LAGGED | {"env.at": 20, "eval_episodes": 0})


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_every_process_or_a_killed_parent_leaves_no_worker(number):
    settings = LAGGED | {"workers": 2, "checkpoint_every": 50}
    flags = [*FLAGS, "--set=envs=3", "--set=policy_lag=true", "--set=workers=2", "--set=checkpoint_every=50"]
    command = [sys.executable, "-m", "minitensor", "train", f"{__name__}:Reporting", *flags]
    with subprocess.Popen(
        [*command, "--out=run", "--steps=1e6"], env=environment(), stdout=subprocess.DEVNULL
    ) as process:
        while not Path("run/policy.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        workers = {int(path.stem) for path in Path().glob("*.pid")} - {process.pid}
        for pid in () if number == signal.SIGKILL else workers:
            os.kill(pid, number)
        process.send_signal(number)
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    assert len(workers) == 2
    assert not survivors()
    longer = settings | {"steps": int(mt.load("run/checkpoint.safetensors")["loop.step"]) + 40}
    rl.train(Reporting, out="run", **longer)
    np.testing.assert_equal(timeless("run"), timeless(rl.train(Reporting, **longer).folder))
