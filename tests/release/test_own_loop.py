"""What a user's own loop saved with the release loads whole."""

import numpy as np
import pytest

import minitensor as mt
from tests.conftest import needs_minari
from tests.release.frozen import AFTER_TRAINING, FROZEN, SAME_WEIGHTS, assert_actions, read, user_code

SAVED = FROZEN / "own-loop"
EVERY_AGENT = pytest.mark.parametrize("name", user_code.AGENTS)


def loaded_agent(name):
    env, agent = user_code.make_agent(name, seed=100)
    agent.load_state_dict(mt.load(SAVED / f"{name}.safetensors"))
    return env, agent


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_a_network_and_its_optimiser_go_on_as_in_the_release(name):
    expected = read("own-loop/networks")[name]
    network = user_code.make_network()
    optimizer = user_code.make_optimizer(name, network)
    network.load_state_dict(mt.load(SAVED / f"{name}-network.safetensors"))
    optimizer.load_state_dict(mt.load(SAVED / f"{name}-optimizer.safetensors"))
    inputs = mt.Tensor(user_code.INPUTS)
    np.testing.assert_allclose(network.predict(inputs), expected["outputs"], atol=SAME_WEIGHTS)
    user_code.fit(network, optimizer, 5)
    np.testing.assert_allclose(network.predict(inputs), expected["later_outputs"], atol=AFTER_TRAINING)


@EVERY_AGENT
def test_a_policy_file_gives_the_same_actions(name):
    expected = read(f"own-loop/{name}")
    policy = mt.load_policy(SAVED / f"{name}-policy.safetensors")
    assert_actions(policy, expected["observations"], expected["actions"], SAME_WEIGHTS)


@EVERY_AGENT
def test_an_agents_state_gives_the_same_counters_networks_and_actions(name):
    expected = read(f"own-loop/{name}")
    _, agent = loaded_agent(name)
    assert (agent.steps, agent.updates) == (expected["steps"], expected["updates"])
    sizes = user_code.sizes_of_networks(agent)
    for network, size in expected["networks"].items():
        assert sizes[network] == pytest.approx(size, rel=1e-6), network

    def act(observation):
        return agent.act(observation, explore=False)

    for policy in (agent.policy(), act):
        assert_actions(policy, expected["observations"], expected["actions"], SAME_WEIGHTS)


@EVERY_AGENT
def test_a_loaded_agent_learns_on_as_in_the_release(name):
    if name == "BC":
        needs_minari()
    expected = read(f"own-loop/{name}")
    env, agent = loaded_agent(name)
    losses = user_code.own_loop(env, agent, range(6, 10))
    for loss, value in expected["later_losses"].items():
        assert losses[loss] == pytest.approx(value, rel=AFTER_TRAINING, abs=AFTER_TRAINING), loss
    assert_actions(agent.policy(), expected["observations"], expected["later_actions"], AFTER_TRAINING)
