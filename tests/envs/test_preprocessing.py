import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import minitensor as mt
from minitensor import rl
from minitensor.cli import main
from minitensor.envs.factory import EnvFactory
from minitensor.envs.preprocessing import Preprocessing
from minitensor.envs.shaping import Shaping
from minitensor.envs.vector import as_copies
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations
from minitensor.spaces.schema import Schema


class Counter(gymnasium.Env):
    """Frames 1, 2, 3, then 7, 8, 9 and so on, all in one array that it overwrites."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.observation_space = spaces.Box(0, 255, (16, 24, 3), np.uint8)
        self.action_space = spaces.Discrete(2)
        self.frame = np.zeros((16, 24, 3), np.uint8)
        self.count = -3

    def reset(self, *, seed=None, options=None):
        self.count = (self.count + 4) % 240
        self.frame[...] = self.count
        return self.frame, {}

    def step(self, action):
        self.count += 1
        self.frame[...] = self.count
        return self.frame, 1.0, self.count % 3 == 0, False, {}

    def render(self):
        return self.frame


class Still(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, observation):
        self.observation_space = space
        self.observation = observation

    def reset(self, *, seed=None, options=None):
        return self.observation, {}


def preprocess(image, high=255, **settings):
    env = Preprocessing(**settings).wrap(Still(spaces.Box(0, high, image.shape, image.dtype), image))
    result, _ = env.reset()
    assert result in env.observation_space
    assert result.dtype == image.dtype
    return result


def test_resizing_averages_areas_in_either_layout():
    image = np.random.default_rng(0).random((16, 24, 3), np.float32)
    expected = image.reshape(8, 2, 8, 3, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(preprocess(image, 1, image_size=(8,)), expected, atol=1e-6)
    planes = preprocess(image.transpose(2, 0, 1), 1, image_size=(8, 8))
    np.testing.assert_allclose(planes, expected.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize("size", [(9, 11), (40, 30)])
def test_white_stays_white_at_any_size(size):
    assert (preprocess(np.full((16, 24), 255, np.uint8), image_size=size) == np.full(size, 255)).all()


def test_grey_is_luminance():
    red = np.zeros((8, 12, 4), np.uint8)
    red[..., [0, 3]] = 255
    assert (preprocess(red, grayscale=True, frame_stack=2) == np.full((2, 8, 12, 1), 76)).all()


def test_a_vector_beside_an_image_passes_through():
    space = spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 3), np.uint8), joints=spaces.Box(-1, 1, (5,)))
    raw = space.sample()
    env = Preprocessing((8,), frame_stack=3).wrap(Still(space, raw))
    observation, _ = env.reset()
    assert observation in env.observation_space
    assert observation["camera"].shape == (3, 8, 8, 3)
    assert (observation["joints"] == raw["joints"]).all()


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((5,), {"frame_stack": 2}, "are for images"),
        ((4, 16, 16, 3), {"frame_stack": 2}, "stacks already"),
        ((2, 16, 16), {"grayscale": True}, "have 2 channels"),
        ((16, 16), {"image_size": (10**6,)}, "too large"),
        ((16, 16), {"frame_stack": 10**9}, "too large"),
        ((16, 16), {"image_size": (8, 8, 8)}, "height, width"),
    ],
)
def test_settings_that_do_not_fit_are_refused(shape, settings, message):
    with pytest.raises(ValueError, match=message):
        preprocess(np.zeros(shape, np.uint8), **settings)


STACKED = Preprocessing((8,), grayscale=True, frame_stack=3)


def vector_of(mode):
    def make():  # Gymnasium does not copy a final observation before it resets
        return gymnasium.wrappers.TransformObservation(Counter(), np.copy, None)

    return VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=mode))


def stacks_of(copies):
    """Each step's stack before and after, as the number in each frame."""
    copies.reset(dict.fromkeys(range(len(copies.observations)), 0))
    seen = []
    while len(seen) < 3:
        step = copies.step([0] * len(copies.observations))[0]
        if step:
            seen.append([stack[:, 0, 0, 0].tolist() for stack in (step.observation, step.next_observation)])
            if step.terminated:
                copies.reset({0: 0})
    return seen


EXPECTED = [[[1, 1, 1], [1, 1, 2]], [[1, 1, 2], [1, 2, 3]], [[7, 7, 7], [7, 7, 8]]]


def test_a_stack_after_a_reset_holds_nothing_from_before_it():
    env = STACKED.wrap(Counter())
    assert stacks_of(as_copies(env)) == EXPECTED
    with EnvFactory(Counter, {}, env).copies(1) as copies:
        assert stacks_of(copies) == EXPECTED


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("outer", [lambda env: env, VectorWrapper])
def test_nor_in_a_vector_environment_that_resets_itself(mode, outer):
    assert stacks_of(as_copies(outer(STACKED.wrap(vector_of(mode))))) == EXPECTED


def test_the_settings_travel_with_the_policy(tmp_path, capsys):
    settings = {"image_size": 8, "grayscale": True, "frame_stack": 3, "rollout": 16, "backend": "numpy"}
    name = "tests.envs.test_preprocessing:Counter"
    rl.train(name, "ppo", 16, out=tmp_path, epochs=1, **settings)
    assert rl.train(name, steps=32, out=tmp_path, backend="numpy").metrics[-1]["step"] == 32
    with pytest.raises(ValueError, match="frame_stack was 3"):
        rl.train(name, steps=48, out=tmp_path, frame_stack=2)

    policy = mt.load_policy(tmp_path)
    observation, _ = policy.preprocessing.wrap(Counter()).reset()
    assert observation.shape == (3, 8, 8, 1)
    assert policy(observation) in (0, 1)
    assert main(["eval", str(tmp_path / "policy.safetensors"), "--env", name, "--episodes", "2"]) == 0
    assert "return 2.00" in capsys.readouterr().out
    assert main(["video", str(tmp_path), "--out", str(tmp_path / "film.gif")]) == 0


def test_a_lost_life_ends_an_episode_for_the_learner_across_a_checkpoint():
    schema = Schema(Observations.of(spaces.Box(0, 1, (1,))), actions_of(spaces.Discrete(2)))
    steps = schema.allocate(6, make=np.zeros)
    steps["reward"] = [30, 0, -7, 0, 0.5, 0]
    steps["begins"] = [1, 0, 0, 0, 0, 1]
    steps["terminated"] = [0, 0, 0, 0, 1, 0]
    steps.infos = [{"lives": lives} for lives in (2, 1, 1, 0, 0, 2)]
    first = Shaping(True, True)
    first.apply(steps.select(slice(2)))
    second = Shaping(True, True)
    second.restore(first.checkpoint())
    second.apply(steps.select(slice(2, None)))
    assert steps["reward"].tolist() == [1, 0, -1, 0, 1, 0]
    assert steps["terminated"].tolist() == [0, 1, 0, 0, 1, 0]
    assert steps["begins"].tolist() == [1, 0, 1, 0, 0, 1]
