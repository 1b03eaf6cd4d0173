"""Many agents in one environment: teams and self-play."""

import csv
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.envs.duel import is_zero_sum_duel
from minitensor.envs.game import Game, roles_in
from tests.runs import timeless, train_in_pieces

if sys.version_info < (3, 11):
    pytest.skip("PettingZoo needs Python 3.11", allow_module_level=True)

from tests import games

QUICK = {"envs": 8, "rollout": 128, "hidden": [16], "batch_size": 64, "workers": 0, "eval_every": 0}
QUICK |= {"actor_lr": 1e-2, "critic_lr": 1e-2, "entropy_bonus": 0.01}
FLAGS = [f"--set={name}={value}" for name, value in QUICK.items()]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(trainer):
    (learner,) = trainer.agent.learners.values()
    return learner.rollout_steps.select(slice(learner.rollout_filled)).numpy()


def test_a_game_lost_on_the_opponents_move_ends_the_losers_last_step():
    with rl.Trainer(games.Nim, envs=1, rollout=400, pool_share=0.0) as trainer:
        trainer.run_until(100)
        steps = stored(trainer)
    ends = steps["terminated"] == 1
    assert not steps["reward"][~ends].any() and not steps["truncated"].any()
    assert sorted(steps["reward"][ends]) == [-1] * (ends.sum() // 2) + [1] * (ends.sum() // 2)
    assert ends.sum() == 2 * trainer._runner.episodes() > 30
    for seat in (0, 1):  # a step leads to what the same player sees next
        own = steps.select(np.flatnonzero(steps["copy"] == seat))
        goes_on = own["terminated"][:-1] == 0
        assert np.array_equal(own["next_observation"][:-1][goes_on], own["observation"][1:][goes_on])
        assert np.array_equal(own["begins"][1:] == 0, goes_on)


def test_nothing_is_stored_for_an_agent_that_has_left():
    with rl.Trainer(games.Signals, envs=1, rollout=160) as trainer:
        trainer.run_until(40)
        steps = stored(trainer)
    assert np.bincount(steps["copy"].astype(int)).tolist() == [20, 40, 40]
    assert steps["terminated"].sum() == 30
    assert np.array_equal(steps["reward"], steps["observation"].argmax(axis=1) == steps["action"][:, 0])


def test_the_pools_steps_are_not_learnt_from():
    with rl.Trainer(games.Nim, envs=1, rollout=400, pool_share=1.0) as trainer:
        trainer.run_until(100)
        assert stored(trainer)["terminated"].sum() == trainer._runner.episodes()


@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_agents_that_are_alike_learn_one_policy(algo):
    run = rl.train(games.Signals, algo, 2000, out="run", **QUICK)
    assert run.metrics[-1]["eval_return"] > 3.2  # the most is 10 / 3
    policy = mt.load_policy("run")
    assert len(policy.roles) == 1
    for agent in (None, "agent_0", "agent_2"):
        assert [policy(number, agent=agent) for number in range(3)] == [0, 1, 2]
    with pytest.raises(ValueError, match="unknown agent 'agent_3'"):
        policy(0, agent="agent_3")


@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_unlike_agents_get_policies_of_their_own(algo):
    policy = rl.train(games.Unlike, algo, 4000, out="run", **QUICK).policy
    for number in range(3):
        steering = policy({"z": np.float32([number - 1]), "a": 0}, agent="agent_0")
        assert steering == pytest.approx(number - 1, abs=0.3)
        assert policy(number, agent="agent_1", mask=[0, 1, 1, 1]) == number
    with pytest.raises(ValueError, match="agent_0, agent_1"):
        policy(0)
    assert "agent_1/entropy" in Path("run/metrics.csv").read_text()


def test_only_mappos_critic_sees_the_state():
    class WithState(games.Signals):
        def state(self):
            return np.full(5, self.time)

    for env, width in ((WithState, 5), (games.Signals, 9)):  # without one, it sees every observation
        with rl.Trainer(env, "mappo", **QUICK) as trainer:
            (learner,) = trainer.agent.learners.values()
            assert learner.critic.parameters()[0].shape == (16, 3 + width)
            assert learner.actor.parameters()[0].shape == (16, 3)


def test_agents_are_alike_by_their_spaces_and_types():
    env = games.Signals((1, 1, 1, 1))
    env.possible_agents = ["red_0", "blue_0", "red_1", 7]
    assert roles_in(Game(env)) == {"red_0": [0, 2], "blue_0": [1], "7": [3]}
    with rl.Trainer(games.Signals, share_policies=False, **QUICK) as trainer:
        assert list(trainer.agent.learners) == ["agent_0", "agent_1", "agent_2"]


def test_agents_learn_from_images():
    small = {"conv_channels": [4], "conv_kernels": [4], "conv_strides": [4], "encoder_hidden": [16]}
    run = rl.train(games.Pictures, "mappo", 3000, **QUICK | small | {"workers": 2, "encoder_lr": 3e-3})
    assert run.metrics[-1]["eval_return"] > 3.2  # the most is 10 / 3


@pytest.mark.parametrize("memory", [{"history": 2}, {"recurrent": "gru", "encoder_lr": 1e-2}])
def test_each_agent_has_its_own_memory(memory, capsys):
    rl.train("tests.games:Recall", steps=5000, out="run", **QUICK | memory)
    assert main(["eval", "run", "--episodes", "20"]) == 0
    assert float(capsys.readouterr().out.split("return ")[1].split()[0]) > 3  # without memory, 1.8


@pytest.mark.parametrize(
    ("env", "algo"), [(games.Unlike, "mappo"), (games.Nim, "ppo"), (games.Signals, "a2c")]
)
def test_a_run_in_pieces_or_with_workers_has_the_same_bits(env, algo):
    settings = {"algo": algo, "steps": 300, "envs": 3, "rollout": 24, "hidden": [8], "log_every": 43}
    settings |= {"eval_episodes": 2, "pool_every": 50, "pool_size": 2, "workers": 0}
    rl.train(env, out="whole", **settings)
    assert train_in_pieces(env, **settings) > 5
    rl.train(env, out="workers", **settings | {"workers": 2})
    rows, _, policy = timeless("whole")
    assert int(rows[-1]["updates"]) > 5
    for other in ("pieces", "workers"):
        assert timeless(other)[::2] == (rows, policy)


@pytest.mark.kernels
@pytest.mark.against_numpy
def test_every_backend_gives_the_references_steps(backend):
    def steps_on(name):
        with rl.Trainer(games.Nim, envs=2, rollout=400, hidden=[4], workers=0, backend=name) as trainer:
            trainer.run_until(16)
            return stored(trainer).tables["float32"]

    np.testing.assert_allclose(steps_on(backend), steps_on("numpy"), atol=1e-5)


def test_a_change_reaches_every_learner_and_every_game():
    with rl.Trainer(games.Signals, share_policies=False, **QUICK) as trainer:
        trainer.retune(actor_lr=0.0)
        trainer.set_envs(bonus=100.0)
        before = trainer.agent.state_dict()
        trainer.run_until(300)
        after = trainer.agent.state_dict()
        assert trainer.evaluate()["return"] > 300
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert any(".critic." in name for name in changed) and not any(".actor." in name for name in changed)


def test_self_play_finds_the_winning_moves_and_rates_them(capsys):
    rl.train("tests.games:Nim", steps=8, out="untrained", **QUICK)
    settings = {"pool_every": 500, "opponents": ["untrained"], "log_every": 1000}
    run = rl.train("tests.games:Nim", steps=6000, out="run", **QUICK | settings)
    for left in (1, 2, 4, 5, 7):
        assert run.policy({"observation": left, "action_mask": [1, left > 1]}) == left % 3 - 1
    *_, last = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert float(last["rating"]) > 50
    assert float(last["eval_success"]) > 0.8
    assert float(last["success_against_untrained"]) > 0.5

    assert main(["eval", "untrained", "--opponent", "run"]) == 0
    assert float(capsys.readouterr().out.split("return ")[1].split()[0]) < 0


def test_only_a_zero_sum_game_of_two_is_played_against_itself():
    assert is_zero_sum_duel(Game(games.Nim()))
    assert not is_zero_sum_duel(Game(games.Signals((3, 3))))
    assert not is_zero_sum_duel(Game(games.Signals()))


def test_the_commands_work_on_a_team(capsys):
    assert main(["check", "tests.games:Unlike"]) == 0
    assert main(["train", "tests.games:Unlike", "--algo=mappo", "--steps=300", "--out=run", *FLAGS]) == 0
    for command in (["eval"], ["plot"], ["video", "--out=film.gif"], ["export", "--format=c", "--int8"]):
        assert main([*command, "run"]) == 0
    assert main(["export", "run", "--format=onnx", "--agent=agent_1"]) == 0
    output = "".join(capsys.readouterr())
    assert "warning" not in output and "  of agent_1 " in output
    assert Path("run/policy_agent_0.h").exists() and Path("run/policy_agent_1.h").exists()

    session = onnxruntime.InferenceSession("run/policy.onnx")
    observation, mask = session.get_inputs()
    dtypes = {"tensor(float)": np.float32, "tensor(bool)": bool, "tensor(int64)": np.int64}
    given = {observation: [0, 1, 2], mask: [[0, 1, 1, 1]] * 3}
    (actions,) = session.run(
        None, {one.name: np.array(rows, dtypes[one.type]) for one, rows in given.items()}
    )
    assert (
        actions.tolist()
        == mt.load_policy("run")(np.arange(3), mask=np.array(given[mask]), agent="agent_1").tolist()
    )


@pytest.mark.parametrize(
    "env",
    [
        "mpe2.simple_speaker_listener_v4:env",
        "mpe2.simple_spread_v4:parallel_env",
        "pettingzoo.classic.tictactoe_v3:env",
    ],
)
def test_a_run_may_name_one_of_pettingzoos_own_environments(env):
    assert main(["check", env]) == 0
    assert main(["train", env, "--steps=200", "--out=run", *FLAGS]) == 0
    assert main(["eval", "run", "--episodes=2"]) == 0
    assert main(["train", "--config=run/settings.toml", "--out=again"]) == 0
    assert timeless("again")[2] == timeless("run")[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train tests.games:Signals --algo dqn", "cannot train many agents"),
        ("train tests.games:Signals --algo apex", "cannot train many agents"),
        ("train tests.games:Signals --algo impala", "cannot train many agents"),
        ("train tests.games:Signals --set self_play=on", "two players, and this has 3"),
        ("train tests.games:Signals --set opponents=x", "opponents are for self-play"),
        ("train tests.games:Signals --set clip_rewards=true", "does not apply"),
        ("train tests.games:Nim --set pool_size=1e9", "at most 1,000"),
        ("train CartPole-v1 --algo mappo", "mappo is for a PettingZoo environment"),
        ("train CartPole-v1 --set pool_size=3", "pool_size is for a PettingZoo environment"),
        ("serve tests.games:Nim --port 0", "one agent"),
    ],
)
def test_what_cannot_work_is_refused_by_name(command, message, capsys):
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err


def test_a_policy_must_suit_the_number_of_agents(capsys):
    rl.train("tests.games:Nim", steps=8, out="team", **QUICK)
    single = rl.train("CartPole-v1", steps=200, out="single", **QUICK).policy
    assert main(["eval", "team", "--env", "CartPole-v1"]) == 1
    assert main(["eval", "single", "--env", "tests.games:Nim"]) == 1
    errors = capsys.readouterr().err
    assert "trained on a PettingZoo environment" in errors and "has many agents" in errors
    with pytest.raises(ValueError, match="single agent"):
        single(np.zeros(4), agent="first")
