"""What the ranks of the MPI tests run: python -m tests.mpi_jobs JOB. Every rank asserts."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from threadpoolctl import threadpool_info

import minitensor as mt
from minitensor import rl
from minitensor.processes.launcher import joined, launched
from minitensor.rl.algorithms import sac
from minitensor.rl.registry import ALGORITHMS, defaults_of
from minitensor.rl.shard import Shard, building_for
from tests.runs import BRIEF, timeless
from tests.toy_envs import Point

RANK, SIZE = launched()
ENVS, TURNS = 6, 4  # four ranks get unequal shares of these copies


def everyones(**arrays):
    """Rank 0 gets each rank's."""
    with joined(True) as ranks:
        found = ranks.gather(arrays)
        ranks.finish()
    return found


def update_on(agent, copies):
    """One update from these copies' part of some steps that every rank knows."""
    random = np.random.default_rng(0)
    steps = agent.schema.allocate(
        TURNS, ENVS, make=lambda shape, kind: random.normal(5, 2, shape).astype(kind)
    )
    steps["action"] = random.integers(2, size=(TURNS, ENVS, agent.action_size))
    steps.together(("terminated", "copy"))[...] = random.random((TURNS, ENVS, 5)) < 0.2
    steps["copy"] = np.arange(ENVS) - copies.start
    steps = steps.select(np.s_[:, copies.start : copies.stop]).reshape(-1)
    if not agent.has_replay:
        agent.store_steps(steps)
        agent.update()
        return
    agent.input_normalizer.update(mt.Tensor(steps["observation"]), agent.shard.moments)
    agent.reward_range[...] = [-9, 9]
    fields = {name: steps[name] for name in ("observation", "action", "reward", "next_observation")}
    fields["discount"] = steps["begins"]
    fields = {name: mt.Tensor(values.reshape(len(steps), -1)) for name, values in fields.items()}
    mt.capture(lambda: agent.learn(rl.Batch(**fields, weight=1.0, actor_is_due=True)))()


def gradients():
    """After one step, Adam's first moment is the gradient, times a constant."""
    sac.randn = lambda *shape, dtype: mt.full(shape, 0.3, dtype)  # each rank has its own noise
    with joined(True) as ranks:
        for algo in ("ddpg", "td3", "sac", "d4pg", "dqn", "reinforce", "a2c", "ppo", "trpo"):
            kind, shard = ALGORITHMS[algo], Shard(ranks, ENVS)
            settings = {"hidden": [5], "batch_size": ENVS * TURNS, "rollout": ENVS * TURNS, "epochs": 2}
            settings |= {"target_noise": 0, "max_grad_norm": 0.05, "cg_steps": 3}
            settings = {name: value for name, value in settings.items() if name in defaults_of(kind)}
            spaces = Box(-9, 9, (3,)), Discrete(2) if algo in ("dqn", "a2c") else Box(-1, 1, (2,))
            alone = kind(*spaces, seed=0, **settings)
            with building_for(shard):
                shared = kind(*spaces, seed=0, **settings)
            update_on(alone, range(ENVS))
            update_on(shared, shard.copies)
            expected, found = alone.state_dict(), shared.state_dict()
            assert np.any(expected["critic_optimizer.0.exp_avg"])
            for name in expected.keys() - {"random", "steps"}:
                np.testing.assert_allclose(found[name], expected[name], 2e-3, 2e-6, err_msg=f"{algo} {name}")
        ranks.finish()


def trained(env, algo, **settings):
    """A Trainer that has come to its end, and its agent."""
    names = [*defaults_of(ALGORITHMS[algo]), "out", "mpi", "critic"]
    settings = {name: value for name, value in (BRIEF | settings).items() if name in names}
    with rl.Trainer(env, algo, **{"out": True} | settings) as trainer:
        trainer.run_until(trainer.steps)
    return trainer, trainer.agent


def whole_runs():
    """The ranks stay identical, and together do as much as one would."""
    cases = [
        (Point, "ddpg", {"policy_lag": True}),
        (Point, "sac", {"buffer_size": 17}),
        ("CartPole-v1", "rainbow", {}),
    ]
    with_statistics = {"critic": lambda *sizes: mt.Sequential(mt.BatchNorm1d(sizes[0]), mt.Linear(*sizes))}
    cases += [(Point, "td3", with_statistics | {"batch_size": 12})]
    cases += [(Point, "trpo", {}), ("minitensor/CartPole-v0", "ppo", {}), ("CartPole-v1", "reinforce", {})]
    for env, algo, settings in cases:
        settings |= {"envs": ENVS, "rollout": 36, "steps": 180}
        run, agent = trained(env, algo, out=algo, **settings)
        first, *others = everyones(**agent.state_dict()) or [None]
        for other in others:
            for name in first:
                assert np.array_equal(first[name], other[name]) != name.endswith("random"), (algo, name)
        assert (run.folder, bool(run.metrics)) == (Path(algo), not RANK)
        if not RANK:
            lone, its = trained(env, algo, out=f"{algo}-alone", mpi=False, **settings)
            counts = ["step", "updates", *["episodes"] * (env is Point)]
            assert [run.metrics[-1][name] for name in counts] == [lone.metrics[-1][name] for name in counts]
            seen = [one.input_normalizer.observation.count.item() for one in (agent, its)]
            assert 0 <= seen[0] - seen[1] < ENVS or "buffer_size" in settings
            assert run.metrics[-1]["communication_seconds"] > lone.metrics[-1]["communication_seconds"] == 0


def streams():
    """No two ranks share an episode, nor do runs with neighbouring seeds; and BLAS keeps to its share."""
    made, threads = [], []

    def make():
        made.append(Point())
        threads.extend(pool["num_threads"] for pool in threadpool_info())
        return made[-1]

    for seed in (0, 1):
        trained(make, "ddpg", seed=seed, eval_episodes=0)
    seeds = [
        seed
        for found in everyones(seeds=np.array([s for e in made for s in e.seeds]))
        for seed in found["seeds"]
    ]
    assert len(set(seeds)) == len(seeds) >= (0 if RANK else 2 * SIZE)
    assert max(threads, default=1) <= max(len(os.sched_getaffinity(0)) // SIZE, 1)


def pieces():
    """A run that stops at every row equals an unbroken one."""
    for env, settings in [
        (Point, BRIEF | {"envs": 5, "log_every": 47, "prioritized": True}),
        ("CartPole-v1", {"algo": "ppo", "steps": 200, "rollout": 60, "log_every": 47, "eval_every": 70}),
    ]:
        name = settings.get("algo", "ddpg")
        for _ in range(8):
            rl.train(env, out=f"{name}-pieces", callback=lambda row: True, **settings)
        rl.train(env, out=f"{name}-whole", **settings)
        if not RANK:
            np.testing.assert_equal(timeless(f"{name}-pieces"), timeless(f"{name}-whole"))


def made_environments():
    """Each rank brings its own."""
    run, agent = trained(Point(), "ddpg", eval_episodes=1)
    assert len(agent.replay) == 200 // SIZE
    assert RANK or run.metrics[-1]["eval_return"] < 0


def asynchronous():
    for algo in ("a3c", "impala"):
        run = rl.train(
            "minitensor/GridWorld-v0", algo, steps=100_000, decay_steps=100_000, out=algo, eval_every=30_000
        )
        first, *others = everyones(actions=run.policy(np.arange(25))) or [None]
        for other in others:
            np.testing.assert_equal(other, first)


class Failing(Point):
    """On one rank, once the run has a checkpoint with some steps in it."""

    def __init__(self):
        super().__init__()
        self.fault, self.left = os.environ.get("FAULT"), 150
        Path(f"pid-{os.getpid()}").touch()

    def step(self, action):
        self.left -= RANK == SIZE - 1 and Path("run/policy.safetensors").exists()
        if self.left == 0 and self.fault == "raise":
            raise LookupError("the arm fell off")
        if self.left == 0 and self.fault in ("SIGKILL", "SIGTERM"):
            os.kill(os.getpid(), getattr(signal, self.fault))
        if self.left == 0 and self.fault == "hang":
            time.sleep(600)
        return super().step(action)


if __name__ == "__main__":
    for job in sys.argv[1:]:
        globals()[job]()
