"""Stable-Baselines3's vector environments and models."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from tests.research_envs import Aim, Cue, Shelves
from tests.toy_envs import Point


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def vec_env(sb3):
    return sb3.common.vec_env


@pytest.mark.parametrize("kind", ["dummy", "wrapped", "subprocess"])
def test_a_vec_env_is_trained_on_with_its_masks(vec_env, kind):
    makers = [functools.partial(Shelves, "info" if kind == "wrapped" else "method")] * 2
    env = vec_env.SubprocVecEnv(makers, "fork") if kind == "subprocess" else vec_env.DummyVecEnv(makers)
    env = vec_env.VecMonitor(env) if kind == "wrapped" else env
    run = rl.train(env, steps=1024, rollout=128, actor_lr=0.01, hidden=[16])
    env.close()
    assert run.metrics[-1]["eval_return"] > -0.2


def test_a_vec_envs_time_limits_last_observations_and_attributes_are_right(vec_env):
    def make():
        return vec_env.VecMonitor(vec_env.DummyVecEnv([lambda: gymnasium.wrappers.TimeLimit(Cue(), 2)] * 2))

    with rl.Trainer(make, "ppo", steps=16, rollout=8) as trainer:
        trainer.run_until(8)
        steps = trainer.agent.rollout_steps.numpy()
        assert steps["next_observation"][::2, 1].tolist() == [0.25, 0.5] * 2
        assert (steps["truncated"][::2].tolist(), steps["terminated"].any()) == ([0, 1] * 2, False)
        trainer.set_envs(length=1)
        trainer.run_until(16)
        assert trainer.agent.rollout_steps.numpy()["terminated"].all()


def test_a_vec_env_with_goals_gets_hindsight(vec_env):
    with rl.Trainer(
        vec_env.VecMonitor(vec_env.DummyVecEnv([Point] * 2)), steps=100, random_steps=50
    ) as trainer:
        trainer.run_until()
    assert (trainer.agent.method_name(), trainer.agent.updates > 0) == ("DDPG+HER", True)


def test_vec_normalize_gives_the_warning_about_statistics(vec_env):
    with pytest.warns(UserWarning, match="VecNormalize keeps running statistics"):
        rl.Trainer(vec_env.VecNormalize(vec_env.DummyVecEnv([Aim]))).close()


def scrambled(model):
    """Untrained weights give nearly the same action everywhere."""
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 0.3)
    return model


def assert_same_actions(policy, model, normalize=lambda seen: seen):
    space = batch_space(model.observation_space, 50)
    space.seed(1)
    seen = space.sample()
    np.testing.assert_allclose(policy(seen), model.predict(normalize(seen), deterministic=True)[0], atol=1e-4)


def with_actions(space):
    env = Cue()
    env.action_space = space
    return env


@pytest.mark.parametrize(
    "algo, make",
    [
        ("PPO", Aim),
        ("A2C", Cue),
        ("PPO", lambda: with_actions(gymnasium.spaces.MultiDiscrete([2, 4]))),
        ("PPO", lambda: with_actions(gymnasium.spaces.MultiBinary(3))),
        ("PPO", lambda: gymnasium.make("FrozenLake-v1")),
        ("MaskablePPO", Cue),
        ("SAC", Aim),
        ("TQC", Point),
        ("TD3", lambda: Aim(secret=True)),
        ("DDPG", Aim),
        ("DQN", Cue),
    ],
)
def test_a_model_becomes_a_policy_with_the_same_actions(sb3, algo, make):
    env = make()
    kind = "MultiInputPolicy" if isinstance(env.observation_space, gymnasium.spaces.Dict) else "MlpPolicy"
    model = scrambled(getattr(sb3, algo)(kind, env, seed=0, policy_kwargs={"net_arch": [8, 6]}))
    rl.from_sb3(model).save("policy.safetensors")
    assert_same_actions(mt.load_policy("policy.safetensors"), model)


@pytest.mark.parametrize("algo, ours", [("PPO", None), ("PPO", "sac"), ("SAC", None)])
def test_a_converted_model_is_fine_tuned_and_exported(sb3, vec_env, algo, ours):
    env = vec_env.VecNormalize(vec_env.DummyVecEnv([Aim]), clip_obs=3)
    env.obs_rms.update(np.random.default_rng(0).normal(2, 3, (100, 1)))
    model = scrambled(getattr(sb3, algo)("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]}))
    rl.from_sb3(model).save("policy.safetensors")
    assert main(["export", "policy.safetensors", "--format", "onnx"]) == 0
    run = rl.train(Aim, ours, steps=2100, init="policy.safetensors", actor_lr=0)
    seen = np.linspace(-9, 9, 20, dtype=np.float32)[:, None]
    expected, _ = model.predict(env.normalize_obs(seen), deterministic=True)
    np.testing.assert_allclose(run.policy(seen), expected, atol=1e-3)


def test_what_cannot_be_converted_is_refused(sb3):
    with pytest.raises(TypeError, match="takes a Stable-Baselines3 model"):
        rl.from_sb3("model.zip")
    with pytest.raises(ValueError, match="no CNN or LSTM"):
        rl.from_sb3(sb3.RecurrentPPO("MlpLstmPolicy", Cue()))
    with pytest.raises(ValueError, match="does not give this model's actions"):
        rl.from_sb3(
            scrambled(sb3.PPO("MlpPolicy", Aim(), use_sde=True, policy_kwargs={"squash_output": True}))
        )
