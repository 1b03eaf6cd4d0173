"""Recurrent agents, a history of observations, and noise that is correlated in time."""

import functools

import numpy as np
import pytest

import minitensor as mt
from minitensor import rl
from minitensor.rl import noise
from minitensor.rl.recurrent import RecurrentEncoder, RecurrentSettings, Sequences
from tests.policy.exported import policy_in_c, policy_in_onnx
from tests.research_envs import Cue, TensorCue
from tests.runs import timeless

QUIET = {"hidden": [16], "eval_every": 0, "eval_episodes": 20, "workers": 0}
SMALL = {"recurrent_size": 16, "sequence_length": 6, "encoder_lr": 1e-2}
USUAL = {
    "ppo": {"steps": 2048, "rollout": 256, "envs": 4, "actor_lr": 5e-3},
    "a2c": {"steps": 6400, "envs": 4, "actor_lr": 5e-3},
    "impala": {"steps": 8192, "envs": 4, "actor_lr": 5e-3},
    "dqn": {"steps": 1500, "random_steps": 200, "envs": 2, "lr": 3e-3, "exploration_steps": 500},
    "sac": {"steps": 1500, "random_steps": 200, "batch_size": 48, "actor_lr": 3e-3, "critic_lr": 3e-3},
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(algo, env=None, **settings):
    usual = QUIET | USUAL[algo] | (SMALL if "recurrent" in settings else {})
    return rl.train(env or functools.partial(Cue, continuous=algo == "sac"), algo, **usual | settings)


def score(run):
    return run.metrics[-1]["eval_return"]


@pytest.mark.parametrize(
    "algo, settings",
    [
        ("ppo", {"recurrent": "gru"}),
        ("ppo", {"recurrent": "lstm"}),
        ("a2c", {"recurrent": "gru"}),
        ("impala", {"recurrent": "gru", "workers": 1}),
        ("dqn", {"recurrent": "gru", "burn_in": 2}),
        ("dqn", {"recurrent": "lstm", "burn_in": 0, "n_step": 2}),
        ("sac", {"recurrent": "gru", "burn_in": 1}),
        ("ppo", {"history": 4}),
        ("dqn", {"history": 4}),
        ("sac", {"history": 4}),
    ],
)
def test_a_cue_is_remembered(algo, settings):
    assert score(trained(algo, **settings)) == 1


def test_a_history_that_is_too_short_misses_the_cue():
    assert score(trained("ppo", history=3)) < 0.8


@pytest.mark.parametrize("memory", [{"recurrent": "gru"}, {"history": 3}])
def test_memory_and_masks_work_inside_a_recorded_environment(memory):
    assert score(trained("ppo", TensorCue, **memory)) == 1


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_recurrent_layers_gradient_reaches_the_image_encoder(algo):
    settings = QUIET | SMALL | USUAL[algo] | {"recurrent": "gru", "encoder_hidden": [8], "conv_channels": [4]}
    with rl.Trainer(functools.partial(Cue, pictures=True), algo, **settings) as trainer:
        for network in (getattr(trainer.agent, "actor", None), trainer.agent.critic):
            if network is not None:  # it now sees the recurrent layer alone
                network[0].weight[:, 16:] = 0
                network[0].requires_grad_(False)
        before = trainer.agent.image_encoder.state_dict()
        trainer.run_until(256)
        after = trainer.agent.image_encoder.state_dict()
    assert all((before[name] != after[name]).any() for name in before)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("burn_in", [0, 2])
def test_sequences_match_single_steps_and_no_gradient_crosses_a_restart(kind, burn_in):
    encoder = RecurrentEncoder(3, RecurrentSettings(recurrent=kind, recurrent_size=4)).copy("float64")
    x = mt.randn(12, 3, dtype="float64")
    stored = mt.randn(12, 4 if kind == "gru" else 8, dtype="float64")
    follows = np.ones((12, 1), bool)
    follows[[1, 4, 9]] = False
    sequences = Sequences(stored, mt.Tensor(follows), length=6, burn_in=burn_in)

    def by_single_steps(x):
        rows = []
        for at in range(12):
            state = rows[-1] if at % 6 and follows[at] else stored[at : at + 1]
            rows.append(encoder.step(x[at : at + 1], state))
        return sequences.trained(mt.concat(rows)[:, :4]).numpy()

    np.testing.assert_allclose(encoder(x, sequences).numpy(), by_single_steps(x), atol=1e-12)
    dy = mt.randn(12 - 2 * burn_in, 4, dtype="float64")
    dx = encoder.compute_gradient(dy).numpy()
    nudges = 1e-6 * np.eye(36).reshape(36, 12, 3)
    changes = [(by_single_steps(x + nudge) - by_single_steps(x - nudge)) / 2e-6 for nudge in nudges]
    expected = (
        np.sum(changes * dy.numpy(), axis=(1, 2)).reshape(12, 3) * (np.arange(12) % 6 >= burn_in)[:, None]
    )
    np.testing.assert_allclose(dx, expected, atol=1e-7)


def test_the_state_is_zero_after_an_episode_and_the_first_ratio_is_one():
    class Watched(rl.PPO):
        def build(self):
            super().build()
            self.first_gap = mt.full((), -1.0)

        def objective(self, log_prob, batch):
            gap = abs(log_prob - batch.log_prob).max()
            self.first_gap[...] = mt.where(self.first_gap < 0, gap, self.first_gap)
            return super().objective(log_prob, batch)

    settings = (
        QUIET | SMALL | {"recurrent": "lstm", "rollout": 75, "envs": 3, "batch_size": 25, "actor_lr": 0.05}
    )
    with rl.Trainer(Cue, Watched, steps=225, **settings) as trainer:
        trainer.run_until(150)
        trainer.agent.first_gap[...] = -1
        trainer.run_until(225)
    assert 0 <= trainer.agent.first_gap.item() < 1e-5
    steps = trainer.agent.rollout_steps.numpy()
    states = steps["observation"][:, trainer.agent.schema.observations.state]
    assert (states.any(axis=1) == (steps["begins"] == 0)).all()


@pytest.mark.parametrize(
    "algo, settings",
    [
        ("ppo", {"recurrent": "lstm", "rollout": 40, "workers": 2}),
        ("ppo", {"recurrent": "gru", "rollout": 40, "env": TensorCue}),
        ("dqn", {"recurrent": "gru", "random_steps": 20, "update_every": 10}),
        ("sac", {"history": 2, "noise_steps": 10, "random_steps": 20, "update_every": 10}),
    ],
)
def test_memory_resumes_to_the_same_bits(algo, settings):
    settings = settings | {"steps": 160, "log_every": 70}
    trained(algo, out="whole", **settings)
    for _ in range(3):
        trained(algo, out="parts", callback=lambda row: True, **settings)
    np.testing.assert_equal(timeless("parts"), timeless("whole"))


@pytest.mark.parametrize(
    "memory", [{"recurrent": "gru"}, {"recurrent": "lstm", "history": 2}, {"history": 3}]
)
def test_a_policy_and_its_exports_keep_their_state(memory, tmp_path):
    env = Cue(continuous=True)
    agent = rl.SAC(env.observation_space, env.action_space, **memory)
    agent.policy().save("policy.safetensors")
    policy = mt.load_policy("policy.safetensors")
    seen = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    expected = [agent.act(one, explore=False) for one in seen]
    np.testing.assert_allclose([policy(one) for one in seen], expected, atol=1e-6)
    assert policy(seen[0]) != pytest.approx(expected[0], abs=1e-5)
    with pytest.raises(ValueError, match=r"call reset\(\)"):
        policy(seen)

    policy.reset()
    policy(seen[[0, 3]])
    policy.reset([False, True])
    np.testing.assert_allclose(policy(seen[[1, 0]]), [expected[1], expected[0]], atol=1e-6)

    in_onnx = policy_in_onnx(policy)
    in_c = policy_in_c(policy, tmp_path)
    onnx_state = np.zeros((1, policy.state_size), np.float32)
    c_state = onnx_state.copy()
    for one, action in zip(seen, expected, strict=True):
        outputs = in_onnx(observation=one[None], state=onnx_state)
        onnx_state = outputs["next_state"]
        np.testing.assert_allclose([outputs["action"][0], in_c(one, c_state)[1]], [action] * 2, atol=1e-5)


def test_reset_does_nothing_to_a_policy_without_memory():
    policy = rl.PPO(Cue().observation_space, Cue().action_space).policy()
    action = policy([1.0, 0.0])
    policy.reset()
    assert (policy([1.0, 0.0]), policy.state_size) == (action, 0)


def test_your_own_loop_stores_a_history_that_ends_with_its_episode():
    env = Cue(length=2)
    agent = rl.PPO(env.observation_space, env.action_space, history=3, rollout=4, normalize_inputs=False)
    for first in (1, 5):
        agent.observe([first, 0], 0, 0, [first + 1, 0], False)
        agent.observe([first + 1, 0], 0, 0, [first + 2, 0], True)
    seen = [
        agent.input_normalizer(agent.rollout_steps[name])[:, ::2]
        for name in ("observation", "next_observation")
    ]
    assert seen[0].tolist() == [[1, 1, 1], [1, 1, 2], [5, 5, 5], [5, 5, 6]]
    assert seen[1].tolist() == [[1, 1, 2], [1, 2, 3], [5, 5, 6], [5, 6, 7]]


@pytest.mark.parametrize(
    "algo, settings, message",
    [
        ("trpo", {"recurrent": "gru"}, "no recurrent form"),
        ("rainbow", {"recurrent": "gru"}, "prioritized=false"),
        ("ppo", {"recurrent": "rnn"}, "Choose from: lstm, gru, off"),
        ("ppo", {"history": 10**6}, "history must be at most"),
        ("ppo", {"recurrent": "gru", "recurrent_size": 10**7}, "recurrent_size=10,000,000 is too large"),
    ],
)
def test_what_cannot_work_is_refused(algo, settings, message):
    with pytest.raises((ValueError, MemoryError), match=message):
        rl.Trainer(Cue, algo, **settings)


@pytest.mark.parametrize("share", [1.0, 0.5, 0.0])
def test_correlated_noise_has_unit_variance_from_the_first_step(share):
    state = mt.zeros((20_000, noise.state_width(1)))
    draws = []
    for _ in range(11):
        draw, state = noise.correlated(state, longest=100, share=share)
        draws.append(draw.numpy()[:, 0])
    np.testing.assert_allclose(np.var(draws, axis=1), 1, atol=0.04)
    expected = share * np.exp(-10 / np.array([1, 10, 100])).mean()
    assert np.corrcoef(draws[0], draws[10])[0, 1] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("random_steps", [0, 1000])
@pytest.mark.parametrize("agent_class", [rl.DDPG, rl.TQC])
def test_exploration_follows_noise_steps(agent_class, random_steps):
    env = Cue(continuous=True)

    def correlation(noise_steps):
        settings = {"noise_steps": noise_steps, "random_steps": random_steps, "random_actions": 0.0}
        agent = agent_class(env.observation_space, env.action_space, **settings)
        first, second = (agent.act(np.zeros((2000, 2)))[:, 0] for _ in range(2))
        return np.corrcoef(first, second)[0, 1]

    assert abs(correlation(0)) < 0.1
    assert correlation(100) > 0.6
