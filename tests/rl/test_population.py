"""Population-based training."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.config.population import PopulationSettings
from minitensor.rl.algorithms.ppo import PPOSettings
from minitensor.rl.search import evolution
from minitensor.rl.search.evolution import Evolution, Generation
from minitensor.runs.settings_file import read_config
from tests.processes import environment, wait_until

BRIEF = {"algo": "ppo", "population": 4, "exploit_every": 128, "steps": 512, "rollout": 64, "hidden": [8]}
BRIEF |= {"envs": 2, "epochs": 2, "eval_episodes": 2, "log_every": 50, "decay_steps": 0}
FLAGS = [f"--set={name}={value}" for name, value in BRIEF.items()]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Bandit(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -abs(float(action[0]) - 0.8), True, False, {}


def results(folder):
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    timeless = [{name: cell for name, cell in row.items() if "seconds" not in name} for row in rows]
    return timeless, *(Path(folder, name).read_bytes() for name in ("policy.safetensors", "schedule.toml"))


def scored(*returns):
    return [None if one is None else {"return": one, "success": None} for one in returns]


def test_the_worst_and_the_diverged_copy_the_best():
    rules = Evolution(PopulationSettings(population=4), PPOSettings(), seed=0)
    settings = [{"actor_lr": 10.0**-n, "critic_lr": 2 * 10.0**-n, "gamma": 0.99} for n in range(4)]
    following = rules.after(Generation(0, [0, 1, 2, 3], settings, scored(5, 1, 9, 3)), 100)
    assert following.sources == [0, 2, 2, 3]
    assert following.settings[0] == settings[0]
    copied = following.settings[1]
    assert 0.01 / 3 <= copied["actor_lr"] <= 0.03 and copied["actor_lr"] != 0.01
    assert copied["critic_lr"] == pytest.approx(2 * copied["actor_lr"])
    assert 0.97 <= copied["gamma"] < 0.997
    assert (
        rules.after(Generation(0, [0, 1, 2, 3], settings, scored(None, None, None, 3)), 100).sources
        == [3] * 4
    )


def test_a_schedule_follows_the_winners_ancestors():
    history = [
        Generation(0, [0, 1], [{"lr": 1.0}, {"lr": 2.0}], []),
        Generation(10, [1, 1], [{"lr": 3.0}, {"lr": 2.0}], []),
        Generation(20, [0, 0], [{"lr": 3.0}, {"lr": 4.0}], []),
    ]
    assert evolution.ancestors(history, 1) == [1, 0, 1]
    assert evolution.schedules(history, [1, 0, 1]) == {"lr": [[0, 2], [10, 2], [11, 3], [20, 3], [21, 4]]}


def test_it_recovers_from_a_rate_that_is_far_too_low():
    slow = BRIEF | {"actor_lr": 1e-5, "steps": 1536, "exploit_every": 64, "eval_episodes": 1}
    slow |= {"epochs": 10}
    alone = rl.train(Bandit, **slow | {"population": 1}).metrics[-1]
    together = rl.train(Bandit, **slow).metrics[-1]
    assert alone["eval_return"] < -0.7 and together["eval_return"] > -0.1
    assert together["actor_lr"] > 1e-4


def test_its_folder_works_like_any_runs(capsys):
    assert main(["train", "CartPole-v1", "--out=run", *FLAGS]) == 0
    for command in (["eval", "--episodes=2"], ["plot"], ["plot", "--y=actor_lr"], ["export", "--format=c"]):
        assert main([*command, "run"]) == 0
    assert main(["train", "--config=run/settings.toml", "--out=again"]) == 0
    assert results("again") == results("run")
    assert main(["train", "CartPole-v1", "--init=run", "--steps=64", "--set=rollout=64", "--out=tuned"]) == 0

    assert "population" not in read_config("run/schedule.toml")
    assert main(["train", "--config=run/schedule.toml", "--out=single"]) == 0
    assert "warning" not in capsys.readouterr().err

    best = int(results("run")[0][-1]["member"])
    assert Path(f"run/members/member-{best}/policy.safetensors").read_bytes() == results("run")[1]


def test_stopping_and_the_number_of_processes_change_nothing(monkeypatch):
    rl.train("CartPole-v1", out="whole", **BRIEF)
    monkeypatch.setattr("minitensor.rl.search.population.cores_at_hand", lambda: 1)
    rl.train("CartPole-v1", out="pieces", callback=lambda row: row["step"] == 300, **BRIEF)
    assert results("pieces")[0][-1]["step"] == "256"
    rl.train("CartPole-v1", out="pieces", steps=512)  # the folder knows that it is a population
    assert results("pieces") == results("whole")


def test_it_goes_on_after_a_kill_with_the_same_result():
    longer = [*FLAGS, "--steps=2560"]
    command = [sys.executable, "-m", "minitensor", "train", "CartPole-v1", "--out=killed", *longer]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
        wait_until(Path("killed/schedule.toml").exists)
        os.kill(process.pid, signal.SIGKILL)
    assert main(["train", "CartPole-v1", "--out=whole", *longer]) == 0
    assert main(["train", "CartPole-v1", "--out=killed", *longer]) == 0
    assert results("killed") == results("whole")


def test_ranks_give_the_same_result_as_processes(mpiexec):
    command = [mpiexec, "-n", "3", sys.executable, "-m", "minitensor", "train", "CartPole-v1", "--out=ranks"]
    subprocess.run([*command, *FLAGS], env=environment(), check=True, timeout=300)
    rl.train("CartPole-v1", out="alone", **BRIEF)
    assert results("ranks") == results("alone")


def test_a_member_that_diverges_is_replaced():
    class Fragile(rl.PPO):
        def update(self):
            if self.settings.actor_lr > 1e-3:
                raise FloatingPointError("learning diverged")
            return super().update()

    run = rl.train(Bandit, **BRIEF | {"algo": Fragile, "actor_lr": 1e-3, "population": 6})
    assert run.metrics[-1]["step"] == 512 and run.metrics[-1]["actor_lr"] <= 1e-3
    with pytest.raises(FloatingPointError, match="every member diverged"):
        rl.train(Bandit, **BRIEF | {"algo": Fragile, "actor_lr": 1.0})


def test_an_agent_with_a_replay_buffer_keeps_its_own_steps():
    settings = {"population": 2, "exploit_every": 100, "hidden": [8], "random_steps": 50, "eval_episodes": 1}
    rl.train("CartPole-v1", "dqn", 300, out="run", **settings)
    first, second = (mt.load(f"run/members/member-{n}/checkpoint.safetensors") for n in range(2))
    assert first["replay.added"] == second["replay.added"] == 300
    assert not np.array_equal(first["replay.steps.float32"][:100], second["replay.steps.float32"][:100])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"population": 5000}, "at most 1,024"),
        ({"population": 0}, "at least 1"),
        ({"perturbed": "hidden"}, "only these can change"),
        ({"perturbed": "entropy_bonus"}, "no factor can move"),
        ({"actor_lr": [1e-3, 1e-4]}, "has a schedule"),
    ],
)
def test_a_mistake_is_named_before_any_folder_is_made(changes, message):
    with pytest.raises(ValueError, match=message):
        rl.train("CartPole-v1", out="run", **BRIEF | changes)
    assert not Path("run").exists()


def test_a_folder_holds_one_kind_of_run():
    rl.train("CartPole-v1", out="many", **BRIEF)
    rl.train("CartPole-v1", out="one", **BRIEF | {"population": 1})
    before = results("many")
    for out, population, message in (
        ("many", 3, "was 4, now 3"),
        ("many", 1, "holds a pop"),
        ("one", 4, "single run"),
    ):
        with pytest.raises(ValueError, match=message):
            rl.train("CartPole-v1", out=out, **BRIEF | {"population": population})
    with pytest.raises(ValueError, match="gamma was"):
        rl.train("CartPole-v1", out="many", **BRIEF | {"gamma": 0.5, "steps": 640})
    assert results("many") == before
