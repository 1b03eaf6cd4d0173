import copy
import importlib.util

import numpy as np
import pytest

import minitensor as mt
from minitensor.gradcheck import finite_differences
from minitensor.rl import DDPG, Batch, HindsightReplay, Replay
from minitensor.tensor import COPY_FLOATS_AS
from tests.conftest import needs
from tests.plain_spaces import Box, goal_spaces
from tests.processes import ROOT, python

SPACES = Box(-9, 9, 3), Box(-1, 1, 2)


def filled(agent, count=40):
    random = np.random.default_rng(0)
    for _ in range(count):
        state, following = random.normal(size=(2, 3))
        agent.observe(state, random.uniform(-1, 1, 2), -float(state[0] > 0), following, state[1] > 1)
    return agent


@pytest.mark.parametrize(
    ("observations", "options"),
    [
        (SPACES[0], {}),
        (SPACES[0], {"layer_norm": True}),
        (SPACES[0], {"critic_embedding": 3}),
        (goal_spaces(1), {"critic_embedding": 3}),
    ],
)
def test_both_whole_losses_against_finite_differences(backend, mode, observations, options):
    agent = DDPG(observations, SPACES[1], hidden=[5, 4], action_penalty=0.7, **options)
    agent = copy.deepcopy(agent, {COPY_FLOATS_AS: np.dtype("float64")})
    actor, critic = agent.actor, agent.critic
    inputs, action, target = (mt.randn(6, width, dtype="float64") for width in (3, 2, 1))

    def critic_loss():
        return ((critic.predict(mt.concat([inputs, action], 1)) - target) ** 2).mean().item()

    def actor_loss():
        chosen = mt.tanh(actor.predict(inputs))
        return (0.7 * (chosen**2).mean() - critic.predict(mt.concat([inputs, chosen], 1)).mean()).item()

    batch = Batch(observation=inputs, action=action, weight=1.0)
    assert mode(lambda: agent.actor_gradient(batch))().item() == pytest.approx(actor_loss())
    assert not any(parameter.grad.any() or parameter.has_gradient for parameter in critic.parameters())
    assert mode(lambda: agent.critic_gradient(batch, target))()[0].item() == pytest.approx(critic_loss())
    for network, loss in ((actor, actor_loss), (critic, critic_loss)):
        for parameter in network.parameters():
            np.testing.assert_allclose(parameter.grad, finite_differences(loss, parameter), atol=1e-7)


def test_whole_updates_match_the_pytorch_peer(torch, backend, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    agent = filled(DDPG(*SPACES, hidden=[16, 16], batch_size=8, batches_per_draw=1, target_every=1, seed=0))
    agent.reward_range[0] = -1
    peer = __import__("torch_ddpg").TorchDDPG(agent, fused=False)
    fields = __import__("workloads").FIELDS
    for _ in range(30):
        losses = agent.update()
        saved = agent.checkpoint_arrays()  # it holds the batch that was drawn
        expected = peer.update(*(torch.from_numpy(saved[f"work.{name}"][0]) for name in fields))
        np.testing.assert_allclose(list(losses.values()), [loss.item() for loss in expected], atol=1e-4)
    for ours, theirs in zip(agent.target_actor.parameters(), peer.target_actor.parameters(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), atol=1e-5)


@pytest.mark.slow
def test_whole_updates_match_the_jax_peer():
    needs(importlib.util.find_spec("jax"), "JAX")
    result = python(
        "-c", JAX_UPDATES, cwd=ROOT / "benchmarks"
    )  # its threads would trouble the tests that fork
    assert result.returncode == 0, result.stderr


JAX_UPDATES = """
import jax_peers, minitensor as mt, numpy as np, workloads
workloads.STANDING_STILL |= {"actor_lr": 1e-3, "critic_lr": 1e-3}
batches = workloads.ready_batches(workloads.filled_agent(16, 8, transitions=50))
agent = workloads.filled_agent(16, 8, transitions=1)
agent.reward_range[0] = -1
ours = mt.zeros(2)
state, update = jax_peers.ddpg_state(agent), workloads.agent_update(agent, batches, ours)
for turn in range(10):
    update(1)
    state, losses = jax_peers.ddpg_step(agent.settings, state, [part[turn].numpy() for part in batches])
    np.testing.assert_allclose(ours, losses, atol=1e-4)
for layer, (weight, _) in zip(agent.target_actor, state[2], strict=True):
    np.testing.assert_allclose(layer.weight.T, weight, atol=1e-5)
"""


def constant_critic(value):
    def make(inputs, outputs):
        layer = mt.Linear(inputs, outputs)
        layer.weight[...], layer.bias[...] = 0, value
        return layer

    return make


@pytest.mark.parametrize(
    ("reward", "next_value", "terminated", "truncated", "target"),
    [
        (1, 5, False, True, 5.5),
        (1, 5, True, False, 1),
        (1, 5, True, True, 1),
        (1, 50, False, False, 10),  # rewards in [0, 1] allow returns in [0, 10]
        (1, -50, False, False, 0),
        (-1, 50, False, False, 0),
        (-1, -50, False, False, -10),
        (1000, 5, True, False, 10),  # rescaled
        (0, 5, False, False, 0),
    ],
)
def test_the_critics_target(reward, next_value, terminated, truncated, target):
    agent = DDPG(*SPACES, critic=constant_critic(next_value), gamma=0.9)
    agent.observe(np.zeros(3), np.zeros(2), reward, np.zeros(3), terminated, truncated)
    assert agent.update()["critic_loss"] == pytest.approx((next_value - target) ** 2, rel=1e-4)


@pytest.mark.parametrize(("every", "moves"), [(501, 10), (7, 715), (1, 5010)])
def test_targets_move_on_their_own_schedule(every, moves):
    agent = filled(DDPG(*SPACES, hidden=[], batch_size=2, actor_lr=0, target_every=every, polyak=0.9995))
    agent.target_actor[0].bias += 1
    for _ in range(501):
        agent.update(10)
    gap = (agent.target_actor[0].bias - agent.actor[0].bias).numpy()
    np.testing.assert_allclose(gap, 0.9995**moves, rtol=1e-4)


@pytest.mark.parametrize(("reward", "terminated", "target"), [(1, False, 10), (1, True, 1), (-1, False, -1)])
def test_a_distance_critic_learns_the_shortfall_from_the_best_return(reward, terminated, target):
    agent = DDPG(*SPACES, critic_embedding=2, gamma=0.9)
    for parameter in (*agent.critic.parameters(), *agent.target_critic.parameters()):
        parameter[...] = 0
    agent.observe(np.zeros(3), np.zeros(2), reward, np.zeros(3), terminated)
    best = 10 * max(reward, 0)
    assert agent.update()["critic_loss"] == pytest.approx((target - best) ** 2, abs=1e-3)


@pytest.mark.parametrize("pieces", [[10], [1] * 10, [2, 5, 3]])
def test_the_actor_learns_on_its_own_schedule(backend, pieces):
    agent = filled(DDPG(*SPACES, hidden=[4], batch_size=2, actor_every=3, target_every=4, batches_per_draw=7))
    for count in pieces:
        losses = agent.update(count)
    saved = agent.state_dict()
    assert (saved["critic_optimizer.0.step"], saved["actor_optimizer.0.step"]) == (10, 4)
    assert all(losses.values())


def test_an_average_of_past_actors_acts_and_is_saved(backend):
    options = {"actor": constant_critic(0), "actor_lr": 0, "target_every": 5, "acting_polyak": 0.9}
    agent, other = filled(DDPG(*SPACES, hidden=[], **options)), DDPG(*SPACES, hidden=[], **options)
    agent.actor.bias[...] = 1
    agent.update(15)
    other.load_state_dict(agent.state_dict())
    for action in (agent.act(np.ones(3), False), other.act(np.ones(3), False), agent.policy()(np.ones(3))):
        np.testing.assert_allclose(action, np.tanh(1 - 0.9**3), atol=1e-5)


def test_exploration_is_per_dimension_and_per_row(backend):
    spaces, batch = (SPACES[0], Box([0, -1], [10, 3], 2)), np.zeros((4000, 3))
    options = {"actor": constant_critic(0), "noise": 0.1, "random_steps": 0}
    agent = DDPG(*spaces, random_actions=0, **options)
    assert agent.act(batch[0], explore=False).tolist() == [5, 1]
    np.testing.assert_allclose(agent.act(batch).std(axis=0), [0.5, 0.2], rtol=0.05)
    assert agent.act(batch[0]).tolist() != agent.act(batch[0]).tolist()
    sometimes = DDPG(*spaces, random_actions=0.3, **options | {"noise": 0}).act(batch)
    assert (sometimes[:, 0] != 5).mean() == pytest.approx(0.3, abs=0.03)
    at_first = DDPG(*spaces, **options | {"random_steps": 1}).act(batch)
    np.testing.assert_allclose([at_first.min(axis=0), at_first.max(axis=0)], [[0, -1], [10, 3]], atol=0.03)


def test_compute_reward_is_called_once_for_many_single_updates():
    def counted(achieved, desired, info):
        calls.append(1)
        return -np.abs(achieved - desired).sum(axis=-1)

    spaces, calls = (goal_spaces(2), SPACES[1]), []
    agent = DDPG(*spaces, HindsightReplay(*spaces, counted), hidden=[8])
    observation = {"observation": [0, 0], "achieved_goal": [0, 0], "desired_goal": [0, 1]}
    agent.observe(observation, [0, 1], -1, observation, False)
    agent.update(50)
    calls.clear()
    for _ in range(200):
        agent.update()
    assert len(calls) == 4


def test_state_dict_moves_an_agent_between_backends(backend, tmp_path):
    agent = filled(DDPG(*SPACES, hidden=[8], random_steps=10, seed=1))
    agent.update(15)
    mt.save(agent.state_dict(), tmp_path / "agent")
    mt.set_backend("numpy")
    other = DDPG(*SPACES, hidden=[8], random_steps=10, seed=2)
    other.load_state_dict(mt.load(tmp_path / "agent"))
    np.testing.assert_equal(other.state_dict(), agent.state_dict())
    np.testing.assert_allclose(other.act(np.ones(3)), agent.act(np.ones(3)), atol=1e-5)
    agent.update(60)  # on its own backend still


@pytest.mark.parametrize("updates", [1, 3], ids=["some batches left", "none left"])
def test_learning_from_a_batch_of_ones_own_leaves_the_priorities_alone(updates):
    replay = Replay(*SPACES, capacity=40, prioritized=True)
    agent = filled(DDPG(*SPACES, replay, hidden=[4], batch_size=8, batches_per_draw=3))
    agent.update(updates)
    assert replay.sample(100).weight.var() > 0  # those updates did set priorities
    before = copy.deepcopy(replay.checkpoint())
    widths = {"observation": 3, "next_observation": 3, "action": 2, "reward": 1, "discount": 1}
    fields = {name: mt.rand(8, width) for name, width in widths.items()}
    agent.learn(Batch(**fields, weight=1.0, actor_is_due=True))
    assert agent.state_dict()["critic_optimizer.0.step"] == updates + 1
    np.testing.assert_equal(replay.checkpoint(), before)


def test_a_seeded_agent_leaves_the_default_stream_alone():
    expected = mt.rand(3).tolist()
    mt.seed(0)
    filled(DDPG(*SPACES, seed=5, hidden=[4])).update()
    assert mt.rand(3).tolist() == expected


def test_a_buffer_filled_directly_still_gets_normalised():
    agent = DDPG(*SPACES, hidden=[4])
    agent.replay.add([100, 0, 0], [0, 0], 0, [100, 0, 0], False)
    agent.observe([50, 0, 0], [0, 0], 0, [50, 0, 0], False)
    agent.update()
    assert agent.state_dict()["input.observation.mean"][0] == 75


def test_divergence_is_an_error_and_never_an_action():
    agent = filled(DDPG(*SPACES, hidden=[4]))
    agent.critic[0].weight[0, 0] = np.nan
    with pytest.raises(FloatingPointError, match="critic_loss is nan"):
        agent.update(2)  # the first spreads it through the critic, and the second to the actor
    with pytest.raises(FloatingPointError, match="NaN action"):
        agent.act(np.zeros(3), explore=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"gamma": 1}, r"gamma must lie in \[0, 1\)"),
        ({"actor": lambda *_: mt.Linear(4, 2)}, "actor must be a Layer from 3 inputs to 2 outputs"),
        ({"critic": lambda i, _: mt.Linear(i, 2)}, r"critic must be a Layer from 5 inputs.*\(2, 2\)"),
        ({"replay": "her"}, "replay must be a Replay"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DDPG(*SPACES, **options)


def test_a_custom_actor_that_ends_in_tanh_reaches_the_bounds():
    class Saturated(mt.Layer):
        def __init__(self, inputs, outputs):
            self.inner = constant_critic(50)(inputs, outputs)

        def forward(self, x):
            return mt.tanh(self.inner(x))

    agent = DDPG(*SPACES, actor=Saturated)
    assert agent.act(np.zeros(3), explore=False).tolist() == agent.policy()(np.zeros(3)).tolist() == [1, 1]
