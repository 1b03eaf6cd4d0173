"""`minitensor tune`."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from minitensor import rl
from minitensor.cli import main
from minitensor.rl import registry
from minitensor.rl.configuration import Configuration
from minitensor.rl.search import space, tuning
from minitensor.runs.settings_file import read_config
from tests.processes import environment, wait_until

BANDIT = "tests.rl.test_population:Bandit"
FIXED = {"rollout": 32, "hidden": [4], "epochs": 2, "eval_episodes": 1, "max_minutes": 5}
COMMAND = ["tune", BANDIT, "--algo=ppo", "--steps=320", "--space=space.toml", "--jobs=2"]
COMMAND += [f"--set={name}={value}" for name, value in FIXED.items()]


class Fragile(rl.PPO):
    def update(self):
        if self.settings.gamma == 0.5:
            raise FloatingPointError("learning diverged")
        if self.settings.gamma == 0.6:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().update()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text("actor_lr = { low = 3e-2, high = 5e-2, log = true }")


@pytest.fixture
def trial_limit(monkeypatch):
    """Ends the trials at a count, so that no test depends on the clock."""

    def limit(count):
        def has_enough(search):
            return sum(trial.state.is_finished() for trial in search._study.trials()) >= count

        monkeypatch.setattr(tuning.Search, "_is_time_for_finals", has_enough)

    return limit


def trials(folder):
    return list(csv.DictReader(Path(folder, "trials.csv").read_text().splitlines()))


def test_the_best_settings_beat_the_defaults_and_train_as_they_are(trial_limit, capsys):
    trial_limit(6)
    assert main([*COMMAND, "--out=search"]) == 0
    best = read_config("search/best.toml")
    assert 3e-2 <= best["actor_lr"] <= 5e-2 and best["steps"] == 320 and best["rollout"] == 32
    assert trials("search")[0]["actor_lr"] == ""  # the defaults
    assert len(list(Path("search/finals").glob("*/seed-*/policy.safetensors"))) == 12
    assert read_config("search/space.toml") == read_config("space.toml")
    assert main(["plot", "search"]) == main(["eval", "search", "--episodes=1"]) == 0
    assert "defaults" in capsys.readouterr().out.partition("wrote")[2]
    assert rl.train(config="search/best.toml").metrics[-1]["eval_return"] > -0.4


def test_it_can_aim_at_the_shortest_time(trial_limit):
    trial_limit(4)
    assert main([*COMMAND, "--target=-0.5", "--out=search"]) == 0
    assert trials("search")[0]["state"] == "pruned"
    last = rl.train(config="search/best.toml").metrics[-1]
    assert last["eval_return"] >= -0.5 and last["step"] < 320


def test_a_trial_that_diverges_or_crashes_fails_alone(trial_limit):
    trial_limit(14)
    Path("space.toml").write_text("gamma = [0.5, 0.6, 0.7]")
    assert main([*COMMAND, f"--algo={__name__}:Fragile", "--out=search"]) == 0
    failed = [
        row["state"] == "fail"
        for row in trials("search")
        if row["gamma"] in ("0.5", "0.6") and row["state"] != "unfinished"
    ]
    assert failed and all(failed)
    assert read_config("search/best.toml").get("gamma", 0.7) == 0.7


def test_a_search_in_which_nothing_works_says_why(capsys):
    Path("space.toml").write_text("actor_lr = [1e-3]")
    assert main([*COMMAND, f"--algo={__name__}:Fragile", "--set=gamma=0.5", "--out=search"]) == 1
    assert "all failed" in (error := capsys.readouterr().err) and "diverged" in error


def test_it_goes_on_after_a_kill(trial_limit, capsys):
    command = [sys.executable, "-m", "minitensor", *COMMAND, "--out=search"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: Path("search/trials.csv").exists() and len(trials("search")) > 3)
        process.kill()
    before = [row for row in trials("search") if row["state"] == "complete"]
    trial_limit(len(trials("search")) + 3)
    assert main([*COMMAND, "--out=search"]) == 0
    after = trials("search")
    assert all(row in after for row in before) and "running" not in {row["state"] for row in after}

    assert main([*COMMAND, "--out=search"]) == 0  # it is over, so nothing more is tried
    assert trials("search") == after
    assert main([*COMMAND, "--out=search", "--steps=640"]) == 1
    assert "steps was 320, now 640" in capsys.readouterr().err


def test_two_machines_share_their_trials_through_a_storage(trial_limit):
    for count, out in ((3, "here"), (7, "there")):
        trial_limit(count)
        assert main([*COMMAND, "--storage=sqlite:///shared.db", f"--out={out}"]) == 0
    assert trials("there")[: len(trials("here"))] == trials("here")
    assert len(trials("there")) >= 7


def test_the_clock_ends_a_search():
    assert main([*COMMAND, "--minutes=0.01", "--out=search"]) == 0
    assert json.loads(Path("search/search.json").read_text())["spent"] > 0
    assert Path("search/best.toml").exists()


@pytest.mark.parametrize("algo", registry.ALGORITHMS)
def test_each_agents_own_space_is_one_that_a_user_could_give(algo):
    plan = Configuration(None, None, {"algo": algo}).plan()
    own = space.default_space(plan)
    Path("own.toml").write_text(tuning._as_lines(own))
    assert space.read_space("own.toml", plan) == own and len(own) >= 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = [0.9]", "gamma"),
        ("gamma = 0.9", "a list of choices"),
        ("gamma = [0.9, 2]", "must lie in"),
        ("gamma = { low = 0.9, high = 0.5 }", "cannot range"),
        ("actor_lr = { low = 0, high = 1, log = true }", "low end of actor_lr"),
        ("steps = [1, 2]", "cannot be searched"),
        ("", "nothing to search"),
    ],
)
def test_a_mistake_in_the_space_is_named(text, message, capsys):
    Path("space.toml").write_text(text)
    assert main([*COMMAND, "--out=search"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("search").exists()
