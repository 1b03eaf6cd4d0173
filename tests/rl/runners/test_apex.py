"""Ape-X."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.rl.runners.apex import exploration_ladder
from minitensor.runs.settings_file import read_settings
from tests.processes import environment

SMALL = {"hidden": [16], "batch_size": 16, "random_steps": 100, "eval_episodes": 2, "workers": 2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Fickle(gymnasium.Env):
    """Action 1 pays `prize`. The first process to reach step 20 of one copy meets the `fault`."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault="", is_lasting=False):
        self.fault = fault
        self.is_lasting = is_lasting
        self.steps = 0
        self.prize = 1.0

    def reset(self, *, seed=None, options=None):
        self.is_training = seed >= 2**30
        return 0, {}

    def step(self, action):
        self.steps += self.is_training
        if self.fault and self.steps == 20 and (self.is_lasting or not Path("failed").exists()):
            Path("failed").touch()
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            raise RuntimeError("the motor is too hot")
        return 0, self.prize * action, True, False, {}


def test_the_ladder_is_the_papers():
    assert exploration_ladder(8, 0.4)[:, 0] == pytest.approx(0.4 ** np.arange(1, 9))
    assert exploration_ladder(1, 0.4).item() == pytest.approx(0.4)


def test_it_is_prioritised_dqn_for_discrete_actions_and_resumes():
    assert rl.train(Fickle, "apex", 1000, out="run", **SMALL).metrics[-1]["eval_return"] == 1
    saved = read_settings("run")
    assert (saved["algo"], saved["runner"], saved["prioritized"]) == ("dqn", "apex", True)
    last = rl.train(Fickle, "apex", 1500, out="run", **SMALL).metrics[-1]
    assert last["step"] == 1500 and mt.load("run/checkpoint.safetensors")["replay.added"] >= 1500


@pytest.mark.parametrize("env", ["Pendulum-v1", "minitensor/Pendulum-v0"])
def test_it_is_d4pg_for_box_actions(env):
    with rl.Trainer(env, "apex", 600, **SMALL) as trainer:
        trainer.run_until()
        assert isinstance(trainer.agent, rl.D4PG) and trainer.agent.updates > 0


def test_the_copies_explore_by_different_amounts():
    settings = SMALL | {"workers": 1, "envs": 2, "most_random_actions": 0.5, "queue_size": 1000, "lr": 1e-2}
    with rl.Trainer(Fickle, "apex", 3200, **settings) as trainer:
        trainer.run_until()
        rewards = trainer.agent.replay._steps["reward"].numpy()[1600:2880]
    bold, careful = rewards.reshape(-1, 2, 16).mean(axis=(0, 2))  # a trajectory has 16 steps of each copy
    assert 0.65 < bold < 0.85 and careful > 0.97


@pytest.mark.parametrize("ratio", [0.1, 2.0])
def test_the_ratio_of_updates_to_steps_can_be_bounded_on_both_sides(ratio):
    last = rl.train(
        Fickle, "apex", 2100, updates_per_step=ratio, max_updates_per_step=ratio, **SMALL
    ).metrics[-1]
    assert 1700 * ratio <= last["updates"] <= 2200 * ratio


def test_the_learner_does_not_wait_for_steps():
    with rl.Trainer(Fickle, "apex", 10**6, **SMALL) as trainer:
        trainer.run_until(500)
        runner = trainer._runner
        before = trainer.agent.updates
        for _ in range(50):
            runner.advance(500, 500)  # the actors may go no further
        assert trainer.agent.updates - before == 50 * runner._burst


@pytest.mark.parametrize("fault", ["raise", "kill", "hang"])
def test_a_lost_actor_is_replaced_with_the_runs_changes(fault, capfd):
    settings = SMALL | {"workers": 1, "worker_timeout": 2 if fault == "hang" else 120, "log_every": 500}
    with rl.Trainer(Fickle, "apex", 1500, env_kwargs={"fault": fault}, **settings) as trainer:
        trainer.set_envs(prize=5.0)
        trainer.run_until()
        trainer.set_envs(prize=6.0)
        assert trainer.metrics[-1]["step"] == 1500 and trainer.metrics[-1]["return"] > 3
    assert capfd.readouterr().err.count("replacing an actor") == 1


def test_an_actor_that_always_fails_ends_the_run():
    with pytest.raises(RuntimeError, match=r"too hot.*failed 11 times"):
        rl.train(Fickle, "apex", 10**6, env_kwargs={"fault": "raise", "is_lasting": True}, **SMALL)


@pytest.mark.parametrize("runner", ["apex", "queue"])
def test_hindsight_gets_whole_episodes(runner):
    with rl.Trainer("minitensor/PointGoal-v0", "ddpg", 4000, runner=runner, envs=4, workers=2) as trainer:
        trainer.run_until()
        replay = trainer.agent.replay
        steps = replay._steps.select(slice(min(replay._written, replay.capacity))).numpy()
        assert replay.relabels
    goes_on = steps["begins"][1:] == 0
    breaks = (steps["next_observation"][:-1] != steps["observation"][1:]).any(axis=1)
    assert (goes_on & breaks).sum() <= 1  # where the ring has wrapped
    assert abs(steps["begins"].sum() - np.maximum(steps["terminated"], steps["truncated"]).sum()) <= 1


def test_it_learns_fetch_reach_with_hindsight():
    run = rl.train("FetchReach-v4", "apex", 3000, workers=1, envs=2)
    assert run.metrics[-1]["eval_success"] >= 0.8


def test_a_rank_whose_environment_fails_starts_again(mpiexec):
    command = [mpiexec, "-n", "3", sys.executable, "-m", "minitensor", "train", f"{__name__}:Fickle"]
    command += ["--algo=apex", "--steps=2000", "--set=env.fault=raise", "--out=run"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "replacing an actor" in done.stderr and mt.load_policy("run")(0) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "ppo", "runner": "apex"}, "PPO has none"),
        ({"algo": "apex", "runner": "queue"}, "a runner of its own"),
        ({"algo": "dqn", "max_updates_per_step": 1}, "setting of algo=apex"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        rl.train(Fickle, **settings)
