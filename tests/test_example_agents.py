"""The example agents are written on public names alone, and get all that a built-in agent gets."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from minitensor import rl
from minitensor.cli import main
from tests.processes import ROOT, environment, python
from tests.runs import timeless, train_in_pieces

EXAMPLES = ROOT / "examples"
HIGHWAY = "small_tasks:Highway"
LOCK = "small_tasks:CombinationLock"
LAGRANGIAN = "lagrangian_ppo:LagrangianPPO"
CURIOUS = "curiosity:CuriousPPO"
MODEL_BASED = "model_based_sac:ModelBasedSAC"

BRIEF = {"steps": 200, "hidden": [8], "batch_size": 16, "log_every": 37, "eval_episodes": 2}
BRIEF_RUNS = {
    LAGRANGIAN: (HIGHWAY, BRIEF | {"rollout": 48, "epochs": 2, "cost_limit": 0.01}),
    CURIOUS: (LOCK, BRIEF | {"rollout": 48, "epochs": 2}),
    MODEL_BASED: ("Pendulum-v1", BRIEF | {"random_steps": 40, "horizon": 2, "updates_per_step": 1}),
}
OWN_METRICS = {LAGRANGIAN: "multiplier", CURIOUS: "predictor_loss", MODEL_BASED: "model_loss"}
each_example = pytest.mark.parametrize("algo", BRIEF_RUNS)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


def train_command(algo, *flags):
    env, settings = BRIEF_RUNS[algo]
    return [
        "train",
        env,
        "--algo",
        algo,
        *flags,
        *(f"--set={key}={value}" for key, value in settings.items()),
    ]


@each_example
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(algo):
    env, settings = BRIEF_RUNS[algo]
    run = rl.train(env, algo, out="whole", **settings)
    assert run.metrics[-1][OWN_METRICS[algo]] > 0
    assert train_in_pieces(env, algo=algo, **settings) > 4
    np.testing.assert_equal(timeless("pieces"), timeless("whole"))


@each_example
def test_the_policy_exports_without_the_agents_module(algo, monkeypatch):
    env, settings = BRIEF_RUNS[algo]
    with rl.Trainer(env, algo, out="run", **settings) as trainer:
        trainer.run_until()
        space = trainer.env.observation_space
        space.seed(0)
        observations = np.array([space.sample() for _ in range(20)])
        expected = trainer.agent.act(observations, explore=False)

    monkeypatch.setitem(sys.modules, algo.partition(":")[0], None)  # importing it now fails
    assert main(["export", "run", "--format", "c"]) == 0
    assert "policy_act" in Path("run/policy.h").read_text()
    assert main(["export", "run", "--format", "onnx"]) == 0
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"observation": observations})
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_imagined_steps_combine_with_priorities():
    env, settings = BRIEF_RUNS[MODEL_BASED]
    assert rl.train(env, MODEL_BASED, prioritized=True, **settings).metrics[-1]["model_loss"] > 0


@pytest.mark.slow
@each_example
def test_one_of_several_seeds_equals_a_run_of_its_own(algo, tmp_path):
    result = python(
        "-m", "minitensor", *train_command(algo, "--seeds=0-1", f"--out={tmp_path}"), cwd=EXAMPLES
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert main(train_command(algo, "--seed=1", "--out=alone")) == 0
    alone = Path("alone/policy.safetensors").read_bytes()
    assert Path("seed-1/policy.safetensors").read_bytes() == alone
    assert Path("seed-0/policy.safetensors").read_bytes() != alone


@each_example
def test_two_ranks_train_together(algo, mpiexec, tmp_path):
    command = [
        mpiexec,
        "-n",
        "2",
        sys.executable,
        "-m",
        "minitensor",
        *train_command(algo, f"--out={tmp_path}"),
    ]
    result = subprocess.run(
        command, cwd=EXAMPLES, env=environment(), capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows, checkpoint, _ = timeless(tmp_path)
    assert int(rows[-1]["step"]) == BRIEF["steps"]
    assert float(rows[-1][OWN_METRICS[algo]]) > 0
    assert any(name.startswith("rank.1") for name in checkpoint)


def mean_cost_and_reward(policy):
    from small_tasks import Highway

    env = Highway()
    steps = []
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        for _ in range(env.episode_steps):
            observation, reward, _, _, info = env.step(policy(observation))
            steps.append((info["cost"], reward))
    return np.mean(steps, axis=0)


@pytest.mark.slow
def test_lagrangian_ppo_keeps_the_limit_that_ppo_breaks():
    cost, reward = mean_cost_and_reward(rl.train(HIGHWAY, LAGRANGIAN, steps=30_000).policy)
    assert cost <= 0.25
    assert reward > 0.4  # the most that the limit allows is 0.5

    cost, _ = mean_cost_and_reward(rl.train(HIGHWAY, "ppo", steps=15_000, rollout=500, gamma=0.9).policy)
    assert cost > 0.75


@pytest.mark.slow
def test_curiosity_opens_the_lock_that_ppo_does_not():
    assert rl.train(LOCK, CURIOUS, steps=20_000).metrics[-1]["eval_success"] == 1
    same_settings = {"rollout": 512, "epochs": 4, "gamma": 0.95, "entropy_bonus": 0.1}
    assert rl.train(LOCK, "ppo", steps=20_000, **same_settings).metrics[-1]["eval_success"] == 0


@pytest.mark.slow
def test_model_based_sac_solves_pendulum_in_fewer_steps_than_sac_with_one_update_a_step():
    with rl.Trainer("Pendulum-v1", MODEL_BASED, steps=1200, seed=101) as trainer:
        while trainer.evaluate(episodes=10)["return"] < -200:
            assert trainer.step < trainer.steps
            trainer.run_until(trainer.step + 200)
        steps = trainer.step

    plain = rl.train("Pendulum-v1", "sac", steps=2 * steps, seed=101, random_steps=200, target_every=4)
    assert plain.metrics[-1]["eval_return"] < -200
