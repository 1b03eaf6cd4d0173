"""Agents that users write: their own fields, their own state, and the errors that they meet."""

import sys
from dataclasses import dataclass
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from tests.runs import BRIEF, timeless, train_in_pieces
from tests.toy_envs import Target, goal_space

ON_POLICY = {"steps": 96, "hidden": [8], "rollout": 32, "eval_episodes": 1, "log_every": 12}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


class Costly(Target):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 3 * action[0]}


class EchoActor(rl.Actor):
    def choose(self, observation, explore):
        action = mt.tanh(self.network.predict(observation))
        if not explore:
            return action
        action = (action + 0.1 * mt.randn(action.shape)).clip(-1, 1)
        return action, {"echo": mt.concat([action, 2 * action], axis=1)}


class Checking:
    """Reports how far each step's own fields are from what its action implies."""

    metric_names = ("error", "size", "calls")
    info_keys = ("cost",)
    extras: ClassVar = {"echo": 2}

    def build(self):
        self.actor = self.mlp(self.input_size, self.action_size)
        self.calls = mt.zeros(())
        self.spares = [mt.Linear(1, 1)]

    def make_actor(self):
        return EchoActor(self, self.actor)

    def learn(self, batch):
        self.calls += 1
        self.spares[0].bias[...] += 1
        error = abs(batch.cost - 3 * batch.action) + abs(batch.echo[:, 1:] - 2 * batch.action)
        return {"error": error.max(), "size": abs(batch.action).max(), "calls": self.calls}


class OnPolicy(Checking, rl.OnPolicyAgent):
    pass


class OffPolicy(Checking, rl.OffPolicyAgent):
    pass


GREEDY = BRIEF | {"random_steps": 0, "random_actions": 0.0}


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        (OnPolicy, ON_POLICY),
        (OnPolicy, ON_POLICY | {"envs": 4, "workers": 2}),
        (OnPolicy, ON_POLICY | {"envs": 4, "workers": 2, "runner": "queue"}),
        (OnPolicy, ON_POLICY | {"workers": 2, "runner": "batched"}),
        (OffPolicy, GREEDY | {"envs": 3, "workers": 2, "policy_lag": True, "prioritized": True}),
    ],
)
def test_extras_and_infos_stay_with_their_step(agent, settings):
    row = rl.train(Costly, agent, **settings).metrics[-1]
    assert row["error"] < 1e-6 and row["size"] > 0.05


def test_extras_are_stored_in_ones_own_loop():
    env = Costly()
    agent = OnPolicy(env.observation_space, env.action_space, rollout=4)
    for _ in range(4):
        observation, _ = env.reset()
        action = agent.act(observation)
        following, reward, terminated, truncated, info = env.step(action)
        agent.observe(observation, action, reward, following, terminated, truncated, info)
    assert agent.update()["error"] < 1e-6


@pytest.mark.parametrize(("agent", "settings"), [(OnPolicy, ON_POLICY), (OffPolicy, GREEDY)])
def test_all_that_build_made_is_resumed(agent, settings):
    train_in_pieces(Costly, algo=agent, **settings)
    whole = rl.train(Costly, agent, **settings)
    np.testing.assert_equal(timeless("pieces"), timeless(whole.folder))
    assert mt.load(whole.folder / "checkpoint.safetensors")["agent.spares.0.bias"] > 2


def test_a_missing_info_is_named():
    with pytest.raises(ValueError, match=r"needs info\['cost'\]"):
        rl.train(Target, OnPolicy, **ON_POLICY)


@dataclass(frozen=True)
class WithBonus(rl.PPO.settings_type):
    bonus: float = rl.setting(0.0, "added to each reward", tunable=True)


class Bonus(rl.PPO):
    settings_type = WithBonus

    def prepare(self, steps):
        return super().prepare(steps.replace(reward=steps.reward + self.settings.bonus))


def test_an_agents_own_defaults_win_over_the_presets_and_the_runs():
    @dataclass(frozen=True)
    class Eager(rl.SAC.settings_type):
        hidden: tuple = rl.setting((8,), "the preset for Pendulum has another")
        updates_per_step: float = rl.setting(3.0, "one of the run's settings")

    agent = type("EagerSAC", (rl.SAC,), {"settings_type": Eager})
    with rl.Trainer("Pendulum-v1", agent, steps=50, random_steps=0, batch_size=4, eval_episodes=0) as trainer:
        trainer.run_until()
    assert (trainer.agent.settings.hidden, trainer.agent.updates) == ((8,), 150)


def test_the_command_line_takes_a_class_and_its_settings(capsys):
    name = f"{__name__}:Bonus"
    flags = ["--set=bonus=100", "--set=rollout=32", "--set=eval_episodes=1", "--out=run"]
    assert main(["train", "tests.toy_envs:Target", "--algo", name, "--steps=32", *flags]) == 0
    assert main(["train", "--config=run", "--out=run", "--steps=64"]) == 0
    assert mt.load("run/checkpoint.safetensors")["agent.returns.mean"] > 90
    assert main(["settings", "--config=run"]) == 0
    printed = capsys.readouterr().out
    assert f'algo = "{name}"' in printed and "bonus = 100.0" in printed


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        ("no_such_module:Agent", "cannot import the agent"),
        ("agents.py:Agent", "name a module and not a file"),
        (f"{__name__}:Bonsu", "Did you mean 'Bonus'"),
        (f"{__name__}:Costly", "subclass of one of rl's agents"),
        ("minitensor.rl:OnPolicyAgent", "must define build, learn, make_actor"),
    ],
)
def test_a_wrong_class_is_named(algo, message, capsys):
    assert main(["train", "Pendulum-v1", "--algo", algo]) == 1
    assert message in capsys.readouterr().err


def test_a_file_cannot_import_any_module_as_an_agent(tmp_path, capsys):
    (tmp_path / "settings.toml").write_text('env_id = "Pendulum-v1"\nalgo = "this:s"')
    assert main(["train", "--config=settings.toml"]) == 1
    assert "may not name the agent" in capsys.readouterr().err and "this" not in sys.modules


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        (lambda self, batch: None, "must return a dict of losses"),
        (lambda self, batch: {"loss": batch.reward.mean()}, "add it to Faulty.metric_names"),
        (lambda self, batch: {"error": batch.reward}, "must return one number as 'error'"),
        (lambda self, batch: batch.rewards, "no field 'rewards'. It has: action, reward"),
    ],
)
def test_a_mistake_in_learn_is_named(learn, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        rl.train(Costly, type("Faulty", (OnPolicy,), {"learn": learn}), **ON_POLICY)


@pytest.mark.parametrize(("base", "settings"), [(OnPolicy, ON_POLICY), (OffPolicy, GREEDY)])
def test_state_that_a_recording_would_freeze_is_refused(base, settings):
    class Forgetful(base):
        def learn(self, batch):
            self.calls = self.calls + 1
            return {"calls": self.calls}

    with pytest.raises(RuntimeError, match="calls"):
        rl.train(Costly, Forgetful, **settings)


# Goals that float32 would round


class FarAway(gymnasium.Env):
    """It stands 0.2 from its goal and creeps on by 0.01, where float32 moves in steps of 0.25."""

    observation_space = goal_space(1)
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        position = np.array([4e6 - 0.1 + 0.01 * self.time])
        return {"observation": position, "achieved_goal": position, "desired_goal": np.array([4e6 + 0.1])}

    def compute_reward(self, achieved, desired, info):
        return (np.abs(achieved - desired).max(axis=-1) < 0.045) - 1.0

    def step(self, action):
        self.time += 1
        seen = self.observe()
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        return seen, float(reward), False, self.time == 10, {}


class Observing(rl.DDPG):
    def observe(self, *step):
        super().observe(*step)


@pytest.mark.parametrize(
    ("algo", "settings"), [("ddpg", {}), ("ddpg", {"envs": 2, "workers": 2}), (Observing, {})]
)
def test_relabelled_rewards_use_exact_goals(algo, settings):
    settings = BRIEF | settings | {"steps": 40, "her": "final", "her_fraction": 1.0}
    with pytest.warns(UserWarning, match="float32 blurs them") as caught:
        rl.train(FarAway, algo, out="run", **settings)
    assert not [warning for warning in caught if "compute_reward" in str(warning.message)]
    with rl.Trainer(FarAway, algo, out="run", **settings) as resumed:
        rewards = resumed.agent.replay.sample(4000).reward.numpy()
    assert rewards.mean() == pytest.approx(-0.5, abs=0.04)  # the last five steps of ten are near the last
