"""A3C, IMPALA and GA3C on one machine, and their parts."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import minitensor as mt
from minitensor import rl
from minitensor.processes.group import ProcessGroup
from minitensor.processes.workers import WorkerError
from minitensor.rl.runners.predictions import Predictions
from minitensor.rl.runners.shared_model import Replica, shared_table
from minitensor.rl.runners.trajectories import Trajectory, TrajectoryQueue
from minitensor.rl.runners.tuner import Tuner
from tests.grid_model import shortfall
from tests.processes import environment, is_running, wait_until
from tests.toy_envs import Point, Target

EACH_AGENT = pytest.mark.parametrize("algo", ["a3c", "impala", "ga3c"])
UNIT = Box(-1, 1, (1,))


@EACH_AGENT
@pytest.mark.slow
def test_each_solves_the_grid_world(algo):
    steps = 40_000 if algo == "ga3c" else 200_000  # its simulators step one copy at a time
    run = rl.train("minitensor/GridWorld-v0", algo, steps, decay_steps=steps, workers=2, eval_episodes=0)
    assert shortfall(run.policy) < 0.1
    assert max(row["lag"] or 0 for row in run.metrics) > 0


@EACH_AGENT
@pytest.mark.slow
def test_each_learns_box_actions_and_goes_on_with_other_workers(algo):
    settings = {"rollout": 32, "hidden": [16], "actor_lr": 3e-3, "out": "run", "eval_every": 3000}
    for workers, steps in [(3, 2500), (0, 4001), (1, 9000)]:
        run = rl.train(Target, algo, steps, workers=workers, **settings)
    last = run.metrics[-1]
    assert [row["step"] for row in run.metrics if row["eval_return"]] == [2500, 3000, 4001, 6000, 9000]
    assert last["eval_return"] > -0.2
    assert 9000 <= last["episodes"] < (np.inf if algo == "impala" else 9500)  # with those that it dropped
    assert last["updates"] <= last["episodes"] / 32
    spent = [value for name, value in last.items() if name.endswith("_seconds")]
    assert min(spent) > 0
    assert sum(spent) == pytest.approx(last["seconds"])


@pytest.mark.parametrize("algo", ["impala", "ga3c"])
def test_the_learner_may_be_on_any_backend(backend, algo):
    """Both the learner's policy and the actions that the workers play move to the rewarded action."""

    class Lever(Target):
        action_space = Discrete(2)

        def __init__(self, paid):
            self.paid = paid

        def step(self, action):
            return self.wanted, float(action == self.paid), True, False, {}

    settings = {"rollout": 16, "unroll": 4, "queue_size": 1, "hidden": [4], "workers": 2, "actor_lr": 0.1}
    settings |= {"log_every": 64, "eval_episodes": 10, "entropy_bonus": 0}
    settings |= {"trainers": 2, "predictors": 2} if algo == "ga3c" else {}
    for paid in (0, 1):  # from the same first weights, which cannot suit both
        run = rl.train(functools.partial(Lever, paid), algo, 448, **settings)
        assert f'backend = "{backend}"' in (run.folder / "settings.toml").read_text()
        assert run.metrics[-1]["critic_loss"] > 0
        assert run.metrics[-1]["eval_return"] == 1
        assert [row["return"] for row in run.metrics if row["return"] is not None][-1] > 0.75


def test_forked_a3c_workers_cannot_share_a_gpu(cuda):
    with pytest.raises(ValueError, match="a forked process cannot use a GPU"):
        rl.train(Target, "a3c", workers=2)


class Ticking(Target):
    """Each process's steps are counted in a file."""

    def step(self, action):
        with open(f"steps-{os.getpid()}", "ab") as file:
            file.write(b".")
        return super().step(action)


def test_a3c_workers_do_not_wait_for_a_slow_one():
    """The first worker to step is the fast one. The other waits until that one has taken 1000 steps."""

    class Uneven(Ticking):
        def step(self, action):
            own = Path(f"steps-{os.getpid()}")
            with contextlib.suppress(FileExistsError):
                Path("fast").symlink_to(own)
            if Path("fast").readlink() != own:
                wait_until(lambda: Path("fast").exists() and Path("fast").stat().st_size >= 1000)
            return super().step(action)

    assert rl.train(Uneven, "a3c", 3000, workers=2, rollout=8, eval_episodes=0).metrics[-1]["step"] == 3000
    assert len(list(Path().glob("steps-*"))) == 2


def test_impala_actors_play_on_while_the_learner_is_stuck():
    class Stuck(rl.IMPALA):
        def update(self):
            wait_until(lambda: sum(path.stat().st_size for path in Path().glob("steps-*")) >= 2000)
            return super().update()

    run = rl.train(Ticking, Stuck, 96, workers=1, rollout=16, queue_size=2, eval_episodes=0)
    assert run.metrics[-1]["dropped"] > 0.9


def test_ga3c_simulators_wait_for_a_stuck_trainer_and_lose_nothing():
    class Slow(rl.GA3C):
        def update(self):
            time.sleep(0.02)
            return super().update()

    settings = {"rollout": 16, "queue_size": 2, "tune_every": 0, "eval_episodes": 0, "log_every": 100}
    run = rl.train(Target, Slow, 640, workers=2, **settings)
    assert run.metrics[-1]["updates"] >= 640 // 16 - 1
    assert 1 < max(row["lag"] or 0 for row in run.metrics) <= 2 * (2 + 1) + 1  # what the queue can hold


def test_the_tuner_changes_the_counts_as_ga3c_runs():
    run = rl.train(
        Target, "ga3c", 10**6, workers=4, tune_every=0.02, log_every=20, eval_episodes=0, callback=SeenAll()
    )
    assert run.metrics[-1]["step"] < 10**6


class SeenAll:
    def __init__(self):
        self.seen = {name: set() for name in ("simulators", "predictors", "trainers")}

    def __call__(self, row):
        for name, values in self.seen.items():
            values.add(row[name])
        return all(len(values) > 1 for values in self.seen.values())


def test_the_tuner_keeps_what_raises_throughput():
    best, tuner = {"a": 6, "b": 1, "c": 2}, Tuner({"a": 2, "b": 3, "c": 1}, {"a": 16, "b": 4, "c": 2})
    for _ in range(100):
        assert all(1 <= tuner.counts[name] <= most for name, most in {"a": 16, "b": 4, "c": 2}.items())
        tuner.end_period(100 * 0.9 ** sum(abs(tuner.counts[name] - best[name]) for name in best))
    assert tuner.counts == best


def test_waiting_requests_are_answered_in_one_batch():
    predictions, answers, batches = Predictions(6, 2, rl.A2C(UNIT, UNIT).schema), {}, []

    def ask(member):
        answers[member] = predictions.ask(member, np.full((1 + member % 2, 1), member)).ravel().tolist()

    askers = [threading.Thread(target=ask, args=(member,)) for member in (1, 2, 5)]
    for asker in askers:
        asker.start()
    wait_until(lambda: predictions._observations[[1, 2, 5], 0].all())
    while len(answers) < 3:
        time.sleep(0.2)  # for their tickets
        if len(answers) < 3:
            predictions.answer(members := predictions.waiting(), lambda states: batches.append(1) or -states)
            predictions.wake(members)
            for member in members:
                askers[(1, 2, 5).index(member)].join()
    assert answers == {1: [-1, -1], 2: [-2], 5: [-5, -5]}
    assert len(batches) < 3


def test_the_queue_is_bounded_and_fair():
    def trajectory(member, length):
        steps = schema.allocate(length)
        steps.tables["float32"][...] = member
        return Trajectory(steps, updates=10 * member + length)

    schema = rl.A2C(UNIT, UNIT).schema
    group = ProcessGroup(3, 1)
    tables = []
    group.table = lambda *shape: tables.append(ProcessGroup.table(group, *shape)) or tables[-1]
    actors = TrajectoryQueue(group, schema, depth=2, most_steps=3)
    group.table = lambda *shape: tables.pop(0)  # the same tables and counts of its own, as after a fork
    learner = TrajectoryQueue(group, schema, depth=2, most_steps=3)

    accepted = [actors.offer(member, trajectory(member, length)) for member in (1, 2) for length in (1, 2, 3)]
    assert accepted == [True, True, False] * 2
    taken = [learner.take() for _ in range(4)]
    expected = [trajectory(member, length) for length in (1, 2) for member in (1, 2)]
    for found, offered in zip(taken, expected, strict=True):
        assert found.updates == offered.updates
        assert found.steps.tables["float32"].tolist() == offered.steps.tables["float32"].tolist()
    assert learner.take() is None
    assert actors.offer(1, taken[0])


def test_workers_add_their_changes_to_shared_weights_and_statistics():
    agents = [rl.A3C(UNIT, UNIT, rollout=8, hidden=[3], seed=seed) for seed in range(3)]
    table = shared_table(ProcessGroup(2, 1), agents[0])
    replicas = [Replica(table, agent, keeps_statistics=not at) for at, agent in enumerate(agents)]
    replicas[0].publish()
    for replica in replicas:
        replica.pull()
    start = agents[2].state_dict()
    for agent, replica in zip(agents[:2], replicas, strict=False):  # neither sees the other's update
        for state in np.random.default_rng(agents.index(agent)).normal(size=(8, 1)):
            agent.observe(state, agent.act(state), state[0], state, False)
        agent.update()
        replica.push()
    replicas[2].pull()
    first, second, shared = (agent.state_dict() for agent in agents)
    for name in (
        "actor.0.0.weight",
        "critic.1.bias",
        "critic_optimizer.0.exp_avg_sq",
        "actor_optimizer.0.step",
    ):
        assert np.any(second[name] != start[name])
        np.testing.assert_allclose(shared[name], first[name] + second[name] - start[name], rtol=1e-5)
    for name in ("input.observation.mean", "returns.scale"):
        np.testing.assert_allclose(shared[name], first[name], rtol=1e-6)


def test_each_update_takes_the_next_slice_over_the_last_few_rollouts():
    class Watched(rl.IMPALA):
        def learn(self, batch):
            observations[...] = batch.observation
            return {}

    observations, seen = mt.zeros((12, 2)), []
    agent = Watched(Box(0, 99, (2,)), Discrete(2), rollout=12, slices=3, normalize_inputs=False)
    for first in range(0, 10, 2):
        steps = agent.schema.allocate(2, 6, make=np.zeros)
        steps["observation"][..., 0] = steps["copy"] = np.arange(6)
        steps["observation"][..., 1] = [[first], [first + 1]]
        agent.store_steps(steps.reshape(12))
        if agent.update():
            seen.append(observations.tolist())
    assert seen == [
        [[copy, turn] for copy in (part, part + 3) for turn in range(first, first + 6)]
        for part, first in [(2, 0), (0, 2), (1, 4)]
    ]


@pytest.mark.slow
def test_slices_solve_the_built_in_cartpole():
    run = rl.train("minitensor/CartPole-v0", "impala")
    assert run.metrics[-1]["eval_return"] > 400
    assert rl.train("minitensor/CartPole-v0", "impala", 9000, workers=1).metrics[-1]["lag"] is not None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "impala", "slices": 2, "workers": 1}, "set slices=1, or workers=0"),
        ({"algo": "impala", "slices": 4, "envs": 6}, "a multiple of 4 copies"),
        ({"algo": "a2c", "unroll": 4}, "It is for algo=impala, ga3c"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        rl.train(Target, **settings)


@pytest.mark.slow
@EACH_AGENT
@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "the arm fell off"), ("die", "killed by signal 9"), ("hang", "not finished")],
)
def test_a_worker_that_fails_ends_the_run(algo, fault, message, monkeypatch):
    monkeypatch.setattr("minitensor.processes.workers._CLOSING_SECONDS", 0.3)
    leader, threads = os.getpid(), threading.active_count()

    class Failing(Point):
        def __init__(self):
            super().__init__()
            Path(f"pid-{os.getpid()}").touch()

        def step(self, action):
            if os.getpid() != leader and Path("run/policy.safetensors").exists():
                if fault == "raise":
                    raise LookupError("the arm fell off")
                os.kill(os.getpid(), signal.SIGKILL) if fault == "die" else time.sleep(600)
            return super().step(action)

    settings = {"algo": algo, "out": "run", "checkpoint_every": 200, "eval_episodes": 0}
    with pytest.raises(WorkerError, match=message):
        rl.train(Failing, steps=10**8, workers=2, worker_timeout=2 if fault == "hang" else 120, **settings)
    assert [path.name for path in Path().glob("pid-*") if is_running(path.name[4:])] == [f"pid-{leader}"]
    assert threading.active_count() <= threads
    steps = int(mt.load("run/checkpoint.safetensors")["loop.step"]) + 200
    assert rl.train(Failing, steps=steps, workers=0, **settings).metrics[-1]["step"] == steps >= 400


@pytest.mark.slow
@pytest.mark.parametrize("method", ["update", "act"])
def test_a_thread_that_fails_ends_the_run(method):
    with pytest.raises(ZeroDivisionError):
        rl.train(Target, type("Broken", (rl.GA3C,), {method: lambda *_: 1 // 0}), workers=2)


@pytest.mark.slow
@EACH_AGENT
def test_ctrl_c_saves_the_run_and_leaves_no_process(algo):
    command = [sys.executable, "-m", "minitensor", "train", "tests.mpi_jobs:Failing", f"--algo={algo}"]
    command += ["--out=run", "--steps=1e8", "--set=workers=2", "--set=eval_every=300"]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.DEVNULL, start_new_session=True
    ) as run:
        wait_until(lambda: Path("run/policy.safetensors").exists() or run.poll() is not None)
        os.killpg(run.pid, signal.SIGINT)
    assert run.returncode == 130
    assert not any(is_running(path.name[4:]) for path in Path().glob("pid-*"))
    assert mt.load("run/checkpoint.safetensors")["loop.step"] >= 300
