import numpy as np
import pytest

import minitensor as mt
from minitensor import state
from minitensor.envs.playing import play
from minitensor.rl import DDPG
from tests.processes import python
from tests.toy_envs import Point


def trained(**options):
    env = Point()
    agent = DDPG(env.observation_space, env.action_space, hidden=[8], **options)
    for step, _ in play(env, agent.act, seed=0):
        agent.observe(*step)
    agent.update(20)
    return agent, step.observation


@pytest.mark.parametrize("compile", [False, True])
def test_the_file_alone_gives_the_agents_actions(backend, compile, tmp_path):
    agent, observation = trained(layer_norm=True)
    agent.policy().save(tmp_path / "policy.safetensors")
    before, policy = agent.state_dict(), mt.load_policy(tmp_path, compile=compile)
    action = policy(observation)
    np.testing.assert_allclose(action, agent.act(observation, explore=False), atol=1e-4)
    assert Point().action_space.contains(action)
    batch = {key: np.stack([value, value + 1]) for key, value in observation.items()}
    np.testing.assert_allclose(policy(batch)[0], action, atol=1e-4)
    np.testing.assert_equal(agent.state_dict(), before)


def test_a_policy_is_a_snapshot():
    agent, observation = trained()
    policy = agent.policy()
    action = policy(observation)
    agent.update(50)
    assert policy(observation).tolist() == action.tolist() != agent.policy()(observation).tolist()


def test_loading_needs_no_environment_and_no_compiler(tmp_path):
    trained()[0].policy().save(tmp_path / "p")
    code = (
        "import sys; sys.modules['gymnasium'] = sys.modules['numba'] = None; import minitensor as mt;"
        "keys = 'observation', 'achieved_goal', 'desired_goal';"
        "print(mt.load_policy(sys.argv[1])(dict.fromkeys(keys, [1, 2])).shape)"
    )
    assert python("-c", code, tmp_path / "p").stdout == "(2,)\n"


def test_a_custom_actor_needs_no_class(tmp_path):
    class Halved(mt.Linear):
        def forward(self, x):
            return super().forward(x) / 2

        def compute_gradient(self, dy):
            return super().compute_gradient(dy / 2)

    agent, observation = trained(actor=Halved)
    agent.policy().save(tmp_path / "p")
    for options in ({}, {"actor": Halved(6, 2)}):
        policy = mt.load_policy(tmp_path / "p", **options)
        np.testing.assert_allclose(policy(observation), agent.act(observation, explore=False), atol=1e-4)


def test_files_that_are_not_policies(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"policy\.safetensors"):
        mt.load_policy(tmp_path)
    mt.save({"w": np.ones(1)}, tmp_path / "p")
    with pytest.raises(ValueError, match="no policy"):
        mt.load_policy(tmp_path / "p")
    state.write_file(tmp_path / "p", {}, {"policy": {}})
    with pytest.raises(ValueError, match="is damaged"):
        mt.load_policy(tmp_path / "p")
