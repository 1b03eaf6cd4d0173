"""Every agent learns from images, through one shared encoder."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import minitensor as mt
from minitensor import rl
from minitensor.config.encoder import EncoderSettings
from minitensor.policy.export import onnx_model
from minitensor.rl.algorithms.dqn import GreedyActor
from minitensor.runs import migrations
from minitensor.spaces.observations import Observations
from minitensor.tasks import TensorEnv
from tests.conftest import needs_minari
from tests.pixel_tasks import Spot, SpotWithGoal
from tests.runs import timeless

SMALL = {"encoder_hidden": [16], "conv_channels": [8], "hidden": [16]}
ON_POLICY = SMALL | {"rollout": 64, "envs": 4}
OFF_POLICY = SMALL | {"random_steps": 64, "batch_size": 16, "update_every": 16, "updates_per_step": 0.5}
ContinuousSpot = functools.partial(Spot, continuous=True)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score(env, algo, steps, **settings):
    return rl.train(env, algo, steps, eval_episodes=20, **settings).metrics[-1]["eval_return"]


def play(agent, env, steps):
    """Returns the observations that the agent acted on."""
    seen = []
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        seen.append(observation)
        action = agent.act(observation)
        following, reward, terminated, truncated, info = env.step(action)
        agent.observe(observation, action, reward, following, terminated, truncated, info)
        observation = env.reset()[0] if terminated or truncated else following
    return seen


def agent_for(env, algo, **settings):
    return algo(env.observation_space, env.action_space, seed=0, **SMALL | settings)


def weights_of(layer):
    return np.concatenate([parameter.numpy().ravel() for parameter in layer.parameters()])


# Learning. A policy that does not look scores 2 of 4, or 0 with continuous actions.


def test_ppo_learns_from_pixels():
    assert score(Spot, "ppo", 1024, workers=0, batch_size=16, **ON_POLICY) > 3.7


def test_with_centred_windows_the_features_ignore_the_backgrounds_brightness():
    dark = np.zeros((1, 120), np.uint8)
    dark[0, 50] = 100

    def features(pixels, **settings):
        return agent_for(Spot(), rl.PPO, **settings).image_encoder.predict(mt.Tensor(pixels)).numpy()

    centred = features(dark, center_windows=True)
    assert centred.any()
    np.testing.assert_allclose(features(dark + 90, center_windows=True), centred, atol=1e-5)
    np.testing.assert_allclose(features(dark, center_windows=True, pixel_gain=4), 4 * centred, atol=1e-5)
    assert not np.allclose(features(dark + 90), features(dark), atol=1e-2)


def test_dqn_learns_from_pixels():
    assert score(Spot, "dqn", 800, gamma=0.5, **OFF_POLICY) > 3.7


def test_sac_learns_from_pixels():
    assert score(ContinuousSpot, "sac", 800, gamma=0.5, temperature=0.02, **OFF_POLICY) > 3


LAYOUTS = {
    "grey": lambda: Spot(lambda frame: frame),
    "channels last": lambda: Spot(lambda frame: np.stack([frame, 0 * frame, frame], axis=-1)),
    "floats": lambda: Spot(lambda frame: frame[..., None], dtype=np.float32),
    "beside a vector": lambda: Spot(lambda frame: {"camera": frame, "speed": np.ones(2, np.float32)}),
    "a stack of colour frames": lambda: gymnasium.wrappers.FrameStackObservation(
        Spot(lambda frame: np.stack([frame] * 3, axis=-1)), 2
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_learns(layout):
    settings = ON_POLICY | {"workers": 0, "batch_size": 16, "gamma": 0.5}
    assert score(LAYOUTS[layout], "ppo", 1024, **settings) > 3.5


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("reinforce", ON_POLICY | {"workers": 0}),
        ("impala", ON_POLICY | {"slices": 2}),
        ("impala", ON_POLICY | {"workers": 1}),
        ("a3c", ON_POLICY | {"workers": 2}),
        ("ga3c", ON_POLICY | {"workers": 2}),
        ("rainbow", OFF_POLICY),
        ("td3", OFF_POLICY),
        ("d4pg", OFF_POLICY | {"runner": "queue", "workers": 1}),
    ],
)
def test_other_agents_and_runners_train_the_encoder(algo, settings):
    with rl.Trainer(ContinuousSpot if algo in ("td3", "d4pg") else Spot, algo, 256, **settings) as trainer:
        before = weights_of(trainer.agent.image_encoder)
        trainer.run_until(256)
        assert (weights_of(trainer.agent.image_encoder) != before).mean() > 0.2


@pytest.mark.parametrize("critic_embedding", [0, 4])
def test_hindsight_with_two_cameras(critic_embedding):
    with rl.Trainer(SpotWithGoal, "ddpg", 128, critic_embedding=critic_embedding, **OFF_POLICY) as trainer:
        cameras = trainer.agent.image_encoder.networks
        before = [weights_of(camera) for camera in cameras]
        trainer.run_until(128)
        assert trainer.agent.method_name() == "DDPG+HER"
        assert len(cameras) == 2
        for camera, old in zip(cameras, before, strict=True):
            assert (weights_of(camera) != old).any()


# Which arrays are images


@pytest.mark.parametrize(
    ("shape", "dtype", "high", "rule", "planes"),
    [
        ((4, 84, 84), np.uint8, 255, "auto", (4, 84, 84)),
        ((210, 160, 3), np.uint8, 255, "auto", (3, 210, 160)),
        ((3, 48, 64), np.float32, 1, "auto", (3, 48, 64)),
        ((48, 64), np.uint8, 255, "auto", (1, 48, 64)),
        ((4, 48, 64, 3), np.uint8, 255, "auto", (12, 48, 64)),
        ((4, 3, 48, 64), np.uint8, 255, "auto", (12, 48, 64)),
        ((10, 10, 16), bool, 1, "auto", (16, 10, 10)),
        ((7, 7, 3), np.uint8, 255, "auto", None),
        ((7, 7, 3), np.uint8, 255, "channels_last", (3, 7, 7)),
        ((12, 16, 10), np.uint8, 255, "channels_first", (12, 16, 10)),
        ((20, 30), np.float32, np.inf, "auto", None),
        ((4, 128), np.uint8, 255, "auto", None),
        ((4, 84, 84), np.uint8, 255, "off", None),
    ],
)
def test_the_space_says_what_is_an_image(shape, dtype, high, rule, planes):
    space = spaces.Box(0, high, shape, dtype, seed=0)
    layout = Observations.of(space, rule)
    assert [leaf.planes for leaf in layout.images.leaves] == ([planes] if planes else [])
    batch = np.stack([space.sample(), space.sample()])
    vectors, pixels, _ = layout.encode_rows(batch)
    np.testing.assert_array_equal(layout.decode(vectors, pixels), batch)


def test_every_layout_of_a_picture_gives_the_same_features():
    picture = np.random.default_rng(0).integers(0, 256, (3, 10, 12), np.uint8)

    def features(image, high):
        agent = rl.A2C(spaces.Box(0, high, image.shape, image.dtype), spaces.Discrete(2), seed=0, **SMALL)
        _, pixels, _ = agent.schema.observations.encode_rows(image)
        assert pixels.dtype == image.dtype
        return agent.image_encoder.predict(mt.Tensor(pixels)).numpy()

    expected = features(picture, 255)
    assert 0.1 < expected.max() < 10
    np.testing.assert_array_equal(features(picture.transpose(1, 2, 0), 255), expected)
    np.testing.assert_allclose(features(picture / np.float32(255), 1), expected, atol=1e-5)
    np.testing.assert_allclose(features(picture.astype(np.float32), 255), expected, atol=1e-5)


def test_the_default_convolutions_see_every_pixel():
    nature = EncoderSettings().convolutions((4, 84, 84))
    assert [(one.output[0], one.kernel, one.stride) for one in nature] == [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    assert nature[-1].output == (64, 7, 7)
    for side in range(1, 260):
        left = side
        for one in EncoderSettings().convolutions((1, side, side)):
            assert (one.output[1] - 1) * one.stride + one.kernel >= left + one.padding[0]
            left = one.output[1]
        assert 1 <= left <= 16


def test_bad_images_and_settings_are_named():
    env = Spot()
    agent = agent_for(env, rl.PPO)
    image = env.reset(seed=0)[0]
    with pytest.raises(ValueError, match="unscaled"):
        agent.act(image / 510)
    with pytest.raises(ValueError, match=r"has shape \(10, 12, 1\)"):
        agent.act(image.transpose(1, 2, 0))
    with pytest.raises(ValueError, match="NaN"):
        agent_for(Spot(dtype=np.float32), rl.PPO).act(np.full((1, 10, 12), np.nan, np.float32))
    with pytest.raises(ValueError, match="equally long"):
        agent_for(env, rl.PPO, conv_strides=[2, 2])
    with pytest.raises(ValueError, match="too large for the image"):
        agent_for(env, rl.PPO, conv_kernels=[11])
    with pytest.raises(MemoryError, match="conv_channels"):
        rl.train(Spot, "ppo", conv_channels=[10**9])


# The encoder's gradient


class Probe(rl.OnPolicyAgent):
    """Two networks, one on the observation and one on some of its rows beside the action."""

    def build(self):
        self.actor = mt.MLP([self.input_size, 2])
        self.critic = self.mlp(1 + self.input_size, 1)
        self.next_observation = mt.zeros((8, self.input_size))

    def make_actor(self):
        return GreedyActor(self, self.actor)

    def prepare(self, steps):
        self.next_observation[...] = steps.next_observation
        return steps

    def learn(self, batch):
        self.actor.compute_gradient(self.actor(batch.observation))
        joined = mt.concat([batch.action[2:], batch.observation[2:]], axis=1)
        self.critic.compute_gradient(self.critic(joined))
        self.critic.compute_gradient(self.critic(joined), parameters=False)
        return {}

    def apply_gradients(self, *optimizers, max_norm=None):
        """The gradients stay where they are."""


class ProbeInBatches(Probe):
    def learn_rollout(self):
        self.on_rollout(self.learn)


@pytest.mark.parametrize("algo", [Probe, ProbeInBatches])
def test_the_encoder_gets_the_sum_of_its_networks_gradients(algo):
    env = gymnasium.wrappers.TimeLimit(Spot(lambda frame: {"eye": frame, "v": np.ones(1, np.float32)}), 3)
    agent = agent_for(env, algo, rollout=8, normalize_inputs=False)
    play(agent, env, 8)
    steps = agent.rollout_steps
    encoder = agent.image_encoder.copy()
    agent.update()

    following = mt.concat([encoder.predict(steps["next_pixels"]), steps["next_observation"]], axis=1)
    np.testing.assert_allclose(agent.next_observation.numpy(), following.numpy(), atol=1e-5)

    observation = mt.concat([encoder(steps["pixels"]), steps["observation"]], axis=1)
    gradient = agent.actor.compute_gradient(agent.actor(observation)).copy()
    joined = mt.concat([steps["action"], observation], axis=1)[2:]
    gradient[2:] += agent.critic.compute_gradient(agent.critic(joined))[:, 1:]
    encoder.compute_gradient(gradient[:, :-1])
    for ours, expected in zip(agent.image_encoder.parameters(), encoder.parameters(), strict=True):
        assert np.abs(expected.grad.numpy()).max() > 1e-3
        np.testing.assert_allclose(ours.grad.numpy(), expected.grad.numpy(), rtol=1e-3, atol=1e-5)


def test_an_agent_that_gives_the_encoder_no_gradient_is_told():
    class Blind(rl.A2C):
        def learn(self, batch):
            return super().learn(batch.replace(observation=mt.tanh(batch.observation)))

    agent = agent_for(Spot(), Blind, rollout=4)
    play(agent, Spot(), 4)
    with pytest.warns(UserWarning, match="encoder learns nothing"):
        agent.update()


def test_only_the_critic_trains_the_encoder_of_continuous_control():
    def trained_encoder(**settings):
        agent = agent_for(ContinuousSpot(), rl.DDPG, batch_size=8, **settings)
        play(agent, ContinuousSpot(), 12)
        before = weights_of(agent.image_encoder)
        agent.update()
        return weights_of(agent.image_encoder) - before

    change = trained_encoder(action_penalty=0.0)
    assert change.any()
    np.testing.assert_array_equal(trained_encoder(action_penalty=1e4), change)


def test_dqns_target_includes_the_encoder():
    class Watched(rl.DQN):
        def build(self):
            super().build()
            self.seen = mt.zeros((2, 4, self.input_size))

        def learn(self, batch):
            self.seen[0] = batch.next_observation
            self.seen[1] = self.online(batch.next_observation)
            return super().learn(batch)

    agent = agent_for(Spot(), Watched, batch_size=4, polyak=0.0, target_every=3, encoder_lr=0.01)
    play(agent, Spot(), 8)
    agent.update(2)
    assert np.abs(agent.seen[0].numpy() - agent.seen[1].numpy()).max() > 1e-3
    agent.update(2)  # the target has just been copied
    np.testing.assert_allclose(agent.seen[0].numpy(), agent.seen[1].numpy(), atol=1e-6)


def test_trpos_trust_region_covers_the_encoder():
    agent = agent_for(Spot(), rl.TRPO, rollout=64, epochs=2, critic_lr=0.1)
    pixels = mt.Tensor(np.reshape(play(agent, Spot(), 64), (64, -1)))

    def probabilities():
        scores = np.exp(agent.actor.predict(agent.image_encoder.predict(pixels)).numpy().astype(float))
        return scores / scores.sum(axis=1, keepdims=True)

    old, weights = probabilities(), weights_of(agent.image_encoder)
    reported = agent.update()["kl"]
    assert (weights_of(agent.image_encoder) != weights).any()
    assert 0.002 < reported <= 0.01
    assert (old * np.log(old / probabilities())).sum(axis=1).mean() == pytest.approx(reported, rel=0.01)


# The user's own networks


def test_an_encoder_of_ones_own():
    def encoder(shape):
        convolution = mt.Conv2d(shape[0], 4, 3, 3, activation="relu", input_scale=1 / 255)
        return mt.Sequential(convolution, mt.Flatten())

    with rl.Trainer(Spot, "a2c", 64, encoder=encoder, workers=0, rollout=32) as trainer:
        before = weights_of(trainer.agent.image_encoder)
        trainer.run_until(64)
        assert trainer.agent.input_size == 4 * 3 * 4
        assert (weights_of(trainer.agent.image_encoder) != before).any()
    with pytest.raises(ValueError, match=r"uint8 images \(batch, 1, 10, 12\)"):
        agent_for(Spot(), rl.DQN, encoder=mt.Conv2d(1, 2, 3))
    with pytest.raises(ValueError, match="2 images"):
        agent_for(SpotWithGoal(), rl.SAC, encoder=encoder((3, 10, 12)))
    with pytest.raises(ValueError, match="no image"):
        agent_for(gymnasium.make("CartPole-v1"), rl.PPO, encoder=encoder)


def test_a_network_for_the_flattened_image_still_gets_it():
    env = ContinuousSpot()
    replay = rl.Replay(env.observation_space, env.action_space, capacity=50)
    agent = agent_for(env, rl.DDPG, actor=mt.MLP([120, 8, 1]), replay=replay, batch_size=4)
    play(agent, env, 8)
    assert np.isfinite(agent.update()["actor_loss"])
    assert (agent.image_encoder, agent.settings.images) == (None, "off")

    for steps in (64, 128):  # the second call resumes
        run = rl.train(Spot, "a2c", steps, out="run", actor=mt.MLP([120, 2]), rollout=32)
    assert run.metrics[-1]["step"] == 128


def test_a_run_from_before_the_setting_keeps_its_images_flat():
    assert migrations.lacking_settings({"gamma": 0.9}, {"images": "auto"}) == {"images": "off"}


# Runs


@pytest.mark.parametrize(
    ("algo", "settings"),
    [("ppo", ON_POLICY | {"workers": 0}), ("dqn", OFF_POLICY | {"n_step": 2, "envs": 2, "workers": 0})],
)
def test_a_run_resumes_with_the_same_bits(algo, settings):
    settings = settings | {"log_every": 50, "eval_episodes": 1}
    whole = rl.train(Spot, algo, 200, out="whole", **settings)
    rl.train(Spot, algo, 200, out="parts", callback=lambda row: row["step"] == 150, **settings)
    resumed = rl.train(Spot, algo, 200, out="parts", **settings)
    assert timeless("parts")[-1] == timeless("whole")[-1]
    for ours, theirs in zip(*(run.policy.describe()[1].values() for run in (resumed, whole)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_workers_collect_the_steps_that_one_process_does():
    def rollout(workers):
        with rl.Trainer(Spot, "ppo", 64, workers=workers, **ON_POLICY) as trainer:
            trainer.run_until(64)
            return trainer.agent.rollout_steps.numpy().tables

    alone, shared = rollout(0), rollout(2)
    assert alone["uint8"].any()
    for dtype in ("uint8", "float32"):
        np.testing.assert_array_equal(shared[dtype], alone[dtype])


def test_a_subclass_acts_on_and_observes_the_environments_own_images():
    seen = []

    class Watching(rl.A2C):
        def act(self, observation, explore=True):
            seen.append(observation)
            return super().act(observation, explore)

        def observe(self, observation, *step):
            np.testing.assert_array_equal(observation, seen.pop(0), strict=True)
            super().observe(observation, *step)

    with rl.Trainer(LAYOUTS["channels last"], Watching, 8, rollout=8, eval_episodes=0, **SMALL) as trainer:
        trainer.run_until(8)
        assert (trainer.agent.updates, seen) == (1, [])


@pytest.mark.parametrize("make_env", [LAYOUTS["floats"], LAYOUTS["a stack of colour frames"], SpotWithGoal])
def test_a_saved_policy_takes_raw_observations(make_env):
    env = make_env()
    env.observation_space.seed(0)
    box = spaces.Box(-1, 1, (2,))
    agent = rl.DDPG(
        env.observation_space, box, rl.Replay(env.observation_space, box, capacity=9), seed=0, **SMALL
    )
    agent.policy().save("policy.safetensors")
    policy = mt.load_policy("policy.safetensors")
    batch = gymnasium.vector.utils.batch_space(env.observation_space, 3).sample()
    expected = agent.act(batch, explore=False)
    np.testing.assert_allclose(policy(batch), expected, atol=1e-5)
    singly = gymnasium.vector.utils.iterate(
        gymnasium.vector.utils.batch_space(env.observation_space, 3), batch
    )
    np.testing.assert_allclose([policy(one) for one in singly], expected, atol=1e-5)


def test_demonstrations_keep_their_images():
    needs_minari()

    def expert(frame):
        return int(frame[..., -1].any())

    rl.record(Spot(), expert, "demos", episodes=20)
    assert score(Spot, "bc", 150, demos="demos", batch_size=16, **SMALL) == 4


def test_an_exported_policy_takes_unscaled_pixels():
    onnxruntime = pytest.importorskip("onnxruntime")
    env = ContinuousSpot(lambda frame: np.stack([frame, 0 * frame, frame], axis=-1))
    policy = agent_for(env, rl.BC).policy()
    images = np.stack([env.reset(seed=seed)[0] for seed in range(3)])
    session = onnxruntime.InferenceSession(onnx_model.render(policy, "policy", "Spot"))
    (actions,) = session.run(None, {"observation": images.astype(np.float32)})
    np.testing.assert_allclose(actions, policy(images), atol=1e-5)


class Lives(Spot):
    """Every step pays 30, and the second loses a life."""

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, 30.0, terminated, truncated, {"lives": 3 - (self.steps >= 2)}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_learner_gets_clipped_lives_and_the_report_whole_games(workers):
    settings = SMALL | {"clip_rewards": True, "end_at_life_loss": True, "eval_episodes": 1}
    with rl.Trainer(Lives, "a2c", 8, rollout=8, workers=workers, **settings) as trainer:
        trainer.run_until(8)
        steps = trainer.agent.rollout_steps
        assert steps["reward"].tolist() == [1] * 8
        assert steps["terminated"].tolist() == [0, 1] * 4
    assert trainer.metrics[-1]["return"] == trainer.metrics[-1]["eval_return"] == 120


class Lamp(TensorEnv):
    """The action pays if it says whether the lamp is on."""

    observation_space = spaces.Box(0, 255, (8, 9, 2), np.uint8)
    action_space = spaces.Discrete(2)
    max_episode_steps = 1

    def start(self, count):
        return (mt.randint(2, size=count),)

    def advance(self, state, action):
        return state, (action == state[0]).astype("float32"), True

    def observe(self, state):
        return (255 * state[0][:, None, None, None] * mt.ones((8, 9, 2), "int64")).astype("uint8")


@pytest.mark.parametrize(("algo", "settings"), [("ppo", ON_POLICY | {"batch_size": 16}), ("dqn", OFF_POLICY)])
def test_a_tensor_environment_gives_images(algo, settings):
    assert score(Lamp, algo, 512, **settings) == 1
