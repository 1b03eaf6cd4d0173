"""A run that cannot fit is refused before it is built, and one that fits is not."""

import tracemalloc

import pytest

from minitensor import rl
from minitensor.backends import limits
from tests.processes import python
from tests.toy_envs import Target


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("envs", {"algo": "sac", "envs": 1e7}),
        ("envs", {"algo": "ppo", "envs": 1e7, "env": "minitensor/CartPole-v0"}),
        ("quantiles", {"algo": "d4pg", "quantiles": 1e6}),
        ("quantiles", {"algo": "rainbow", "quantiles": 1e6, "env": "CartPole-v1"}),
        ("batch_size", {"algo": "sac", "batch_size": 1e6}),
        ("batches_per_draw", {"algo": "td3", "batches_per_draw": 1e8}),
        ("n_step", {"algo": "td3", "n_step": 1e8}),
        ("buffer_size", {"algo": "ddpg", "buffer_size": 1e9, "steps": 1e9}),
        ("critic_embedding", {"algo": "ddpg", "critic_embedding": 1e9}),
        ("queue_size", {"algo": "impala", "queue_size": 1e9, "workers": 1}),
        ("unroll", {"algo": "ga3c", "unroll": 1e9}),
        ("workers", {"algo": "a3c", "workers": 5000}),
        ("trainers", {"algo": "ga3c", "trainers": 1e6}),
        ("hidden", {"algo": "ppo", "hidden": [1e5, 1e5]}),
        ("hidden", {"algo": "sac", "hidden": [1e300]}),
        ("hidden", {"algo": "sac", "hidden": [8] * 10_000}),
        ("rollout", {"algo": "a2c", "rollout": 1e9}),
        ("epochs", {"algo": "ppo", "epochs": 1e9}),
    ],
)
def test_an_absurd_size_is_refused_by_name(name, settings, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "available_memory", lambda: 3 * 2**30)
    with pytest.raises((MemoryError, ValueError), match=rf"^{name}(=.* is too large| must .*at most)"):
        rl.train(**{"env": "Pendulum-v1", "out": "run", "backend": "cpu", **settings})
    assert not list(tmp_path.iterdir())


def test_a_limit_on_address_space_counts(tmp_path):
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30));"
        "from minitensor.cli import main; sys.exit(main())"
    )
    command = ["-c", program, "train", "Pendulum-v1", "--set=batch_size=1e6"]
    done = python(*command, cwd=tmp_path, OPENBLAS_NUM_THREADS="1")
    assert done.returncode == 1
    assert "batch_size=1,000,000 is too large" in done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ddpg", "batch_size": 2000, "batches_per_draw": 10, "n_step": 3},
        {"algo": "d4pg", "quantiles": 64},
        {"algo": "sac", "hidden": [256, 256]},
        {"algo": "td3", "buffer_size": 1e12},
        {"algo": "ppo", "batch_size": 1e12, "rollout": 20, "hidden": [256, 256]},
    ],
)
def test_a_run_is_accepted_in_the_memory_that_it_really_took(settings, monkeypatch):
    settings = {"steps": 20, "eval_episodes": 0, "backend": "numpy", **settings}
    if settings["algo"] != "ppo":
        settings |= {"random_steps": 10, "update_every": 20, "updates_per_step": 0.05}
    tracemalloc.start()
    try:
        rl.train(Target, out="measured", **settings)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(limits, "available_memory", lambda: peak)
    assert rl.train(Target, out="limited", **settings).metrics[-1]["updates"] >= 1
