"""`init`, and a critic that differs from the actor."""

import functools
import shutil

import gymnasium
import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.rl.networks import ActionOutput
from minitensor.rl.registry import ALGORITHMS
from minitensor.runs.settings_file import read_settings
from tests.conftest import needs_minari
from tests.policy.exported import policy_in_onnx
from tests.research_envs import Aim, Cue
from tests.runs import timeless

AIM = "tests.research_envs:Aim"
SEEN = np.linspace(-1, 2, 30, dtype=np.float32)[:, None]
QUIET = {"steps": 400, "eval_every": 200, "eval_episodes": 3}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(algo, env=AIM, **settings):
    agent = ALGORITHMS[algo]
    pace = {"random_steps": 100, "batch_size": 16} if agent.has_replay else {"rollout": 100}
    return rl.train(env, algo, **QUIET | pace | settings)


@pytest.mark.parametrize(
    "first, second, settings",
    [
        ("ppo", "ppo", {}),
        ("ppo", "a2c", {"history": 2}),
        ("ppo", "sac", {}),
        ("ppo", "td3", {"layer_norm": True}),
        ("sac", "ppo", {"recurrent": "gru", "recurrent_size": 4}),
        ("sac", "tqc", {}),
        ("ddpg", "ddpg", {"acting_polyak": 0.9}),
        ("ddpg", "sac", {}),
    ],
)
def test_with_a_learning_rate_of_0_it_acts_as_its_source_did(first, second, settings):
    source = trained(first, out="source", hidden=[8, 4], activation="tanh", actor_lr=0.01, **settings)
    still = {"actor_lr": 0, "encoder_lr": 0, "seed": 1, "env_kwargs": {"bonus": 5}}
    tuned = trained(second, init="source", **still)
    np.testing.assert_allclose(tuned.policy(SEEN), source.policy(SEEN), atol=1e-3)
    assert tuned.metrics[-1]["eval_return"] == pytest.approx(source.metrics[-1]["eval_return"] + 25, abs=0.01)
    assert tuned.metrics[-1]["updates"] > 0


def test_it_takes_the_algorithm_and_critic_but_no_optimiser_or_counter():
    trained("td3", out="source", hidden=[8])
    theirs = mt.load("source/checkpoint.safetensors")
    with rl.Trainer(AIM, init="source/best.safetensors") as trainer:
        assert isinstance(trainer.agent, rl.TD3)
    with rl.Trainer(AIM, init="source", actor_lr=0.25) as trainer:
        ours = trainer.agent.state_dict()
    for name in ("critic.first.0.weight", "target_critic.first.0.weight", "input.observation.mean"):
        np.testing.assert_array_equal(ours[name], theirs[f"agent.{name.removeprefix('target_')}"])
    assert (ours["updates"], ours["actor_optimizer.lr"], trainer.agent.settings.critic_warmup) == (0, 0.25, 0)
    assert trainer.agent.random_action_chance() < 1


@pytest.mark.parametrize("algo", ["sac", "ppo", "trpo"])
def test_a_new_critic_learns_alone_at_first(algo):
    source = trained("ddpg", out="source", hidden=[8])
    pace = {"random_steps": 100} if algo == "sac" else {"rollout": 100}
    with rl.Trainer(AIM, algo, steps=2000, init="source", **pace) as trainer:
        trainer.run_until(200)
        np.testing.assert_allclose(trainer.policy()(SEEN), source.policy(SEEN), atol=1e-5)
        trainer.run_until(500)
        assert abs(trainer.policy()(SEEN) - source.policy(SEEN)).max() > 1e-3


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_cloned_policy_seeds_rl(algo):
    needs_minari()
    rl.record(Aim(), lambda seen: 2 * seen, "demos", episodes=20)
    cloned = rl.train(AIM, "bc", demos="demos", steps=500, hidden=[16], actor_lr=0.01, out="cloned")
    assert cloned.metrics[-1]["eval_return"] > -1
    tuned = trained(algo, init="cloned", actor_lr=0)
    np.testing.assert_allclose(tuned.policy(SEEN), cloned.policy(SEEN), atol=1e-3)


def test_discrete_actions_pass_from_dqn_to_ppo():
    source = trained("dqn", Cue, out="source", hidden=[8])
    tuned = trained("ppo", Cue, init="source", actor_lr=0)
    seen = np.random.default_rng(0).normal(size=(100, 2))
    assert tuned.policy(seen).tolist() == source.policy(seen).tolist()


def test_a_fine_tuned_run_resumes_without_its_source():
    trained("ppo", out="source", hidden=[8])
    command = ["train", AIM, "--config", "source", "--init", "source", "--set", "log_every=150"]
    assert main([*command, "--out", "whole"]) == 0
    rl.train(AIM, config="source", init="source", log_every=150, out="parts", callback=lambda row: True)
    shutil.rmtree("source")
    assert main(["train", AIM, "--out", "parts"]) == 0
    assert read_settings("parts")["warm_start"]
    np.testing.assert_equal(timeless("parts"), timeless("whole"))


def test_what_does_not_fit_is_refused_and_leaves_no_run(tmp_path):
    trained("ppo", out="source", hidden=[8])
    cases = [
        ({"init": "nowhere"}, "nowhere is neither"),
        ({"init": "source/policy.safetensors"}, "cannot be trained"),
        ({"hidden": [9]}, r"networks of init have hidden=\[8\]"),
        ({"actor": mt.MLP([1, 3, 1])}, "the actor of init does not fit"),
        ({"env": Cue}, r"init was trained with observation \(1,\)"),
    ]
    for settings, message in cases:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            rl.train(**{"env": AIM, "init": "source", "out": "new"} | settings)
        assert not (tmp_path / "new").exists()


def test_the_warm_up_lasts_at_least_one_rollout():
    source = trained("sac", out="source", hidden=[8])
    tuned = trained("ppo", init="source", steps=102, envs=3)
    np.testing.assert_allclose(tuned.policy(SEEN), source.policy(SEEN), atol=1e-5)
    assert tuned.metrics[-1]["updates"] == 1


def test_init_is_neither_used_nor_recorded_for_a_run_that_exists():
    trained("ppo", out="run", hidden=[8])
    with pytest.warns(UserWarning, match="init=other is not used"):
        trained("ppo", out="run", init="other", steps=500)
    assert "init" not in read_settings("run")


def test_rainbow_takes_a_plain_network_and_gives_its_own_only_to_dqn():
    source = trained("ppo", Cue, out="ppo", hidden=[8])
    seen = np.random.default_rng(0).normal(size=(100, 2))
    assert trained("rainbow", Cue, init="ppo", lr=0).policy(seen).tolist() == source.policy(seen).tolist()
    trained("rainbow", Cue, out="rainbow", hidden=[8])
    with pytest.raises(ValueError, match="have dueling=True, which PPO does not take"):
        trained("ppo", Cue, init="rainbow")


def test_other_action_bounds_give_a_warning():
    trained("ppo", out="source", hidden=[8])
    with pytest.warns(UserWarning, match="stretched to actions from"):
        rl.Trainer(
            gymnasium.wrappers.RescaleAction(Aim(), np.float32(0), np.float32(1)), init="source"
        ).close()


@pytest.mark.parametrize("kind", ["tanh", "clip"])
def test_the_action_outputs_gradient_is_right(kind):
    assert mt.gradcheck(ActionOutput(kind, 2), mt.Tensor([[0.3, -1.5, 4.0], [-0.8, 0.1, 2.0]]))


@pytest.mark.parametrize("algo", ["ppo", "trpo", "sac", "tqc", "ddpg"])
def test_only_the_critic_sees_privileged_keys(algo):
    settings = {"privileged": "a_secret", "hidden": [8], "critic_hidden": [12, 6], "history": 2}
    run = trained(algo, functools.partial(Aim, secret=True), **settings)
    arrays = mt.load(run.folder / "checkpoint.safetensors")
    shapes = {
        array.shape for name, array in arrays.items() if name.startswith(("agent.actor.", "agent.critic."))
    }
    assert {(8, 2), (12, 4 if algo in ("ppo", "trpo") else 5), (6, 12)} <= shapes
    action = run.policy({"seen": SEEN[0]})
    state = np.zeros((1, run.policy.state_size), np.float32)
    np.testing.assert_allclose(
        policy_in_onnx(run.policy)(seen=SEEN[:1], state=state)["action"][0], action, atol=1e-5
    )
    assert main(["eval", str(run.folder), "--env", AIM, "--set", "env.secret=true", "--episodes", "1"]) == 0


def test_a_privileged_critic_explains_what_the_actor_cannot_see():
    settings = {"privileged": ["a_secret"], "gamma": 0.0, "steps": 2000, "critic_lr": 0.01}
    assert trained("ppo", functools.partial(Aim, secret=True), **settings).metrics[-1]["critic_loss"] < 0.3


def test_an_unknown_privileged_key_is_named():
    with pytest.raises(ValueError, match="Did you mean 'a_secret'"):
        rl.Trainer(functools.partial(Aim, secret=True), privileged="secret")
