"""Action masks, and Dict and Tuple actions."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.rl.algorithms.policy_gradient import distribution
from minitensor.spaces.actions import actions_of
from tests.policy.exported import policy_in_c, policy_in_onnx
from tests.research_envs import Gearbox, Shelves
from tests.runs import timeless

QUIET = {"hidden": [16], "eval_every": 0, "eval_episodes": 20}
ON_POLICY = QUIET | {"steps": 1024, "rollout": 128, "workers": 0}
OFF_POLICY = QUIET | {"steps": 1000, "random_steps": 200, "batch_size": 32, "lr": 3e-3, "gamma": 0.5}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(env, algo, **settings):
    usual = OFF_POLICY if algo in ("dqn", "rainbow") else ON_POLICY
    return rl.train(env, algo, **usual | settings)


@pytest.mark.parametrize("source", ["info", "method", "key"])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_best_allowed_action_is_learnt_with_no_flag(source, algo):
    run = trained(lambda: Shelves(source), algo, **({"actor_lr": 1e-2} if algo == "ppo" else {}))
    assert run.metrics[-1]["eval_return"] > -0.2
    assert mt.load_policy(run.folder).uses_masks


@pytest.mark.parametrize("algo", ["a2c", "reinforce", "trpo", "rainbow", "a3c", "impala", "ga3c"])
def test_no_agent_takes_a_masked_action(algo):
    """The environment raises if one does."""
    workers = {"workers": 1, "envs": 2} if algo in ("a3c", "impala", "ga3c") else {}
    assert trained(Shelves, algo, steps=512, **workers).metrics[-1]["updates"] > 0


@pytest.mark.parametrize("source", ["info", "method", "key"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_masks_come_through_a_vector_environment(source, mode):
    class Opaque(gymnasium.vector.VectorWrapper):
        """It keeps training from stepping the copies one by one."""

    env = Opaque(gymnasium.vector.SyncVectorEnv([lambda: Shelves(source, [2, 3])] * 3, autoreset_mode=mode))
    assert trained(env, "a2c", steps=300, rollout=30).metrics[-1]["updates"] == 10


@pytest.mark.parametrize("workers", [0, 2])
def test_a_masked_run_resumes_to_the_same_bits(workers):
    settings = {"envs": 4, "workers": workers, "steps": 256, "rollout": 64, "log_every": 100}
    trained(Shelves, "ppo", out="whole", **settings)
    trained(Shelves, "ppo", out="parts", callback=lambda row: True, **settings)
    trained(Shelves, "ppo", out="parts", **settings)
    np.testing.assert_equal(timeless("parts"), timeless("whole"))


def test_a_masked_choice_has_no_probability_entropy_or_gradient():
    actions = actions_of(gymnasium.spaces.MultiDiscrete([2, 3]))
    masked = actions.restricted_to(mt.Tensor(np.tile([1.0, 1, 1, 1, 0], (1000, 1))))
    policy = distribution(masked, mt.Tensor(np.tile([0.0, 0, 9, 0, 0, 1e6], (1000, 1))))
    action = policy.sample()
    assert set(action.numpy().ravel()) == set(masked.at_random(1000).numpy().ravel()) == {0, 1}
    np.testing.assert_allclose(policy.entropy().numpy(), np.log(4), rtol=1e-6)
    np.testing.assert_allclose(policy.log_prob(action).numpy(), -np.log(4), rtol=1e-6)
    assert not policy.gradient(action, mt.ones((1000, 1)), 1.0).numpy()[:, [2, 5]].any()


@pytest.mark.parametrize("double", [False, True])
def test_a_target_takes_the_best_allowed_action(double):
    env = Shelves()
    agent = rl.DQN(env.observation_space, env.action_space, masks="on", hidden=[], double=double)
    for network in (agent.critic, agent.target_critic):
        network.load_state_dict({"0.weight": np.zeros((4, 1)), "0.bias": np.float32([1, 2, 3, 100])})
    zeros = mt.zeros((1, 1))
    batch = rl.Batch(
        next_observation=zeros, reward=zeros, discount=zeros + 1, next_mask=mt.Tensor([[1.0, 1, 0, 0]])
    )
    assert agent.critic_target(batch).item() == 2


def test_your_own_loop_stores_both_masks():
    env = Shelves()
    agent = rl.DQN(env.observation_space, env.action_space, masks="on")
    observation, info = env.reset(seed=0)
    action = agent.act(observation, mask=info["action_mask"])
    following, reward, terminated, truncated, next_info = env.step(action)
    agent.observe(observation, action, reward, following, terminated, truncated, next_info)
    steps = agent.replay.sample(1).steps.numpy()
    for field, told in (("observation", info), ("next_observation", next_info)):
        assert steps[field][0, agent.schema.observations.mask].tolist() == told["action_mask"].tolist()


@pytest.mark.parametrize("trained_with_masks", ["on", "off"])
def test_a_policy_never_returns_a_masked_action(trained_with_masks):
    env = Shelves()
    policy = rl.PPO(env.observation_space, env.action_space, masks=trained_with_masks).policy()
    assert [policy([0.0], mask=row) for row in np.eye(4, dtype=bool)] == [-1, 0, 1, 2]
    assert policy(np.zeros((4, 1)), mask=np.eye(4)).tolist() == [-1, 0, 1, 2]
    with pytest.raises(ValueError, match="allows no action"):
        policy([0.0], mask=[0, 0, 0, 0])
    for wrong in ([1, 0], [0, 1, 2, 3], "all"):
        with pytest.raises(ValueError, match="a 0 or a 1 for each of 4 choices"):
            policy([0.0], mask=wrong)


def test_exports_take_the_mask(tmp_path):
    env = Shelves()
    policy = rl.DQN(env.observation_space, env.action_space, masks="on").policy()
    masks = np.eye(4, dtype=np.float32)
    outputs = policy_in_onnx(policy)(observation=np.zeros((4, 1), np.float32), mask=masks)
    assert outputs["action"].tolist() == [-1, 0, 1, 2]
    act = policy_in_c(policy, tmp_path)
    assert [act(np.float32([0]), mask)[1][0] for mask in masks] == [-1, 0, 1, 2]
    assert act(np.float32([0]), 0 * masks[0])[0] == 1


def test_an_export_reads_a_mask_that_is_in_the_observation():
    env = Shelves("key")
    policy = rl.PPO(env.observation_space, env.action_space).policy()
    outputs = policy_in_onnx(policy)(
        time=np.zeros((4, 1), np.float32), action_mask=np.eye(4, dtype=np.float32)
    )
    assert outputs["action"].tolist() == [-1, 0, 1, 2]


@pytest.mark.parametrize("source", ["info", "method", "key"])
def test_an_empty_mask_within_an_episode_is_an_error(source):
    with pytest.raises(ValueError, match="allows no action"):
        trained(functools.partial(Shelves, source, empty_at=2), "ppo")


def test_an_actor_that_ignores_the_mask_is_told_so():
    class Stubborn(rl.Actor):
        def choose(self, observation, explore):
            return mt.zeros((len(observation), 1))

    class Agent(rl.PPO):
        def make_actor(self):
            return Stubborn(self, self.actor)

    with pytest.raises(ValueError, match=r"chose a masked action.*masks=off"):
        trained(Shelves, Agent)


def test_the_commands_obey_masks(capsys):
    name = "tests.research_envs:Shelves"
    assert main(["check", name]) == 0
    assert "gives action masks" in capsys.readouterr().out
    trained(name, "ppo", steps=128, out="run")
    assert main(["eval", "run", "--env", name]) == 0
    assert main(["export", "run", "--env", name, "--format", "c", "--int8"]) == 0


def test_masks_that_only_one_side_has_are_pointed_out():
    with pytest.raises(ValueError, match="only the training environment gives action masks"):
        trained(Shelves, "ppo", eval_env=lambda: Shelves("nowhere"))
    trained("Taxi-v4", "ppo", steps=128, masks=False, eval_episodes=0, out="run")
    with pytest.warns(UserWarning, match="was trained without"):
        assert main(["eval", "run", "--episodes", "1"]) == 0


# Mixed actions


@pytest.mark.parametrize("algo", [None, "trpo"])
def test_mixed_actions_are_learnt(algo):
    settings = {"max_kl": 0.05} if algo else {"actor_lr": 5e-3}
    run = trained(Gearbox, algo, steps=4096, rollout=256, envs=4, **settings)
    assert run.metrics[-1]["eval_return"] > 0.7


def test_mixed_actions_are_saved_and_exported(tmp_path):
    policy = mt.load_policy(trained(gymnasium.vector.AsyncVectorEnv([Gearbox] * 2), "a2c", steps=128).folder)
    seen = np.float32([[0.3], [-0.9]])
    masks = np.float32([[0, 1, 1, 0, 0, 0, 1], [1, 0, 0, 1, 1, 0, 0]])
    actions = policy(seen, mask=masks)
    assert (actions["gear"].tolist(), actions["drive"][0].tolist()) == ([3, 1], [[1, 0], [0, 1]])
    assert Gearbox.action_space.contains(policy(seen[0]))

    outputs = policy_in_onnx(policy)(observation=seen, mask=masks)
    assert outputs["action_gear"].tolist() == [3, 1]
    np.testing.assert_allclose(outputs["action_drive_1"], actions["drive"][1], rtol=1e-5)
    _, flat = policy_in_c(policy, tmp_path)(seen[0], masks[0])
    np.testing.assert_allclose(flat, [1, 0, actions["drive"][1][0, 0], 3], rtol=1e-5)


def test_a_mixed_distributions_gradient_is_right():
    actions = actions_of(Gearbox.action_space)
    output = mt.randn(1, actions.outputs + 1, dtype="float64")
    action = distribution(actions, output).sample()

    def objective(values):
        policy = distribution(actions, values)
        return (policy.log_prob(action) + 0.3 * policy.entropy()).item()

    nudges = 1e-6 * np.eye(output.size)
    expected = [(objective(output + nudge) - objective(output - nudge)) / 2e-6 for nudge in nudges]
    actual = distribution(actions, output).gradient(action, mt.ones((1, 1), "float64"), 0.3)
    np.testing.assert_allclose(actual.numpy()[0], expected, atol=1e-6)


def test_an_off_policy_agent_refuses_mixed_actions():
    with pytest.raises(TypeError, match="PPO takes it"):
        rl.train(Gearbox, "sac")
