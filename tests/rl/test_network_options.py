"""Agents with each activation, and with networks that have a training mode."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import minitensor as mt
from minitensor import rl
from minitensor.optim.lr_scheduler import LinearLR
from minitensor.rl.registry import ALGORITHMS, defaults_of
from tests.runs import BRIEF, timeless
from tests.toy_envs import Point, Target

UNIT = Box(-1, 1, (1,))


def settings_for(algo, **settings):
    names = [*defaults_of(ALGORITHMS[algo]), "workers", "actor", "critic"]
    settings = BRIEF | {"rollout": 32, "eval_episodes": 0} | settings
    return {name: value for name, value in settings.items() if name in names}


def trained(env, algo, **settings):
    with rl.Trainer(env, algo, **settings_for(algo, **settings)) as trainer:
        trainer.run_until(trainer.steps)
    return trainer


@pytest.mark.parametrize(
    ("env", "algo", "settings"),
    [
        ("CartPole-v1", "rainbow", {"activation": "gelu", "hidden": [6, 5]}),
        (Point, "ddpg", {"activation": "elu", "hidden": [6, 5], "critic_embedding": 4}),
        (Point, "sac", {"activation": "leaky_relu", "layer_norm": True}),
        (Point, "trpo", {"activation": "silu"}),
        ("CartPole-v1", "ppo", {"activation": "sigmoid"}),
    ],
)
def test_an_activation_reaches_every_network_the_policy_and_a_resumed_run(tmp_path, env, algo, settings):
    settings = settings_for(algo, steps=80, **settings)
    with rl.Trainer(env, algo, out=tmp_path / "whole", **settings) as trainer:
        trainer.run_until(80)
        observation, _ = trainer.env.reset(seed=0)
    agent = trainer.agent
    assert agent.updates
    saved = mt.load_policy(tmp_path / "whole")
    np.testing.assert_allclose(saved(observation), agent.act(observation, explore=False), rtol=1e-5)

    with_relu = trained(env, algo, **settings | {"activation": "relu"}).agent.critic.state_dict()
    assert not any(
        np.array_equal(with_relu[name], value) for name, value in agent.critic.state_dict().items()
    )

    rl.train(env, algo, out=tmp_path / "pieces", callback=lambda row: row["step"] > 40, **settings)
    rl.train(env, out=tmp_path / "pieces")
    np.testing.assert_equal(timeless(tmp_path / "pieces"), timeless(tmp_path / "whole"))


def with_modes(inputs, outputs):
    hidden = [mt.Linear(inputs, 16), mt.BatchNorm1d(16), mt.ReLU(), mt.Dropout(0.05)]
    return mt.Sequential(*hidden, mt.Linear(16, outputs))


@pytest.mark.parametrize(("algo", "steps"), [("ddpg", 700), ("sac", 700), ("ppo", 3000), ("trpo", 3000)])
def test_an_agent_learns_with_batch_norm_and_dropout(algo, steps):
    settings = {"actor_lr": 3e-3, "critic_lr": 1e-2, "batch_size": 64, "rollout": 128, "log_every": steps}
    agent = trained(Target, algo, steps=steps, actor=with_modes, critic=with_modes, **settings).agent
    wanted = np.linspace(-0.7, 0.7, 9, dtype=np.float32)[:, None]
    actions = agent.act(wanted, explore=False)
    assert np.abs(actions - wanted).mean() < 0.15
    np.testing.assert_allclose(agent.policy()(wanted[3]), actions[3], atol=1e-5)


@pytest.mark.parametrize("algo", ["ddpg", "sac", "dqn"])
def test_only_its_own_updates_move_a_critics_statistics_and_the_target_follows(algo):
    env = "CartPole-v1" if algo == "dqn" else Target
    agent = trained(env, algo, steps=60, critic=with_modes, target_every=5).agent
    online, target = agent.critic.state_dict(), agent.target_critic.state_dict()
    for name in online:
        if name.endswith("num_batches_tracked"):
            assert online[name] == agent.updates > 0
        is_statistic = "running" in name or "num_batches" in name
        assert np.array_equal(online[name], target[name]) or not is_statistic


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["a3c", "impala"])
def test_workers_act_and_learn_with_running_statistics(algo):
    settings = {"steps": 8000, "actor_lr": 1e-2, "critic_lr": 1e-2, "log_every": 8000, "workers": 2}
    agent = trained(Target, algo, actor=with_modes, critic=with_modes, **settings).agent
    assert agent.actor[0][1].running_mean.any()
    wanted = np.linspace(-0.7, 0.7, 9, dtype=np.float32)[:, None]
    assert np.abs(agent.act(wanted, explore=False) - wanted).mean() < 0.2


def test_an_agents_groups_keep_their_own_rates_and_its_schedule_is_saved():
    class Grouped(rl.DDPG):
        def build(self):
            super().build()
            first, *rest = self.actor.parameters()
            self.actor_optimizer = self.adam([{"params": rest}, {"params": first, "lr": 0.5}], "actor_lr")
            self.schedule = LinearLR(self.critic_optimizer)

    agent = Grouped(UNIT, UNIT, hidden=[4])
    agent.retune(actor_lr=0.25)
    assert [group["lr"] for group in agent.actor_optimizer.param_groups] == [0.25, 0.5]
    assert "schedule.last_epoch" in agent.state_dict()
