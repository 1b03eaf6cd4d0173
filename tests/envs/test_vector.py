import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from minitensor.envs.evaluation import evaluate
from minitensor.envs.vector import as_copies
from minitensor.rl.collect.stepper import Position, Stepper
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations
from minitensor.spaces.schema import Schema


class Counter(gymnasium.Env):
    observation_space, action_space = Box(0, 99, (1,)), Box(-1, 1, (1,))

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {"count": -1}

    def step(self, action):
        self.count += 1
        info = {"count": self.count, "nested": {"twice": 2 * self.count}} | (
            {"one": True} if self.count == 1 else {}
        )
        return np.float32([self.count]), 1.0, self.count == self.length, False, info


def counters(kind, mode, lengths):
    factories = [lambda length=length: Counter(length) for length in lengths]
    if kind == "async":
        return AsyncVectorEnv(factories, autoreset_mode=mode)
    env = SyncVectorEnv(factories, autoreset_mode=mode, copy=False)
    return VectorWrapper(env) if kind == "wrapped" else env


def idle(observations):
    return np.zeros_like(observations)


EVERY_FORM = list(itertools.product(["sync", "async", "wrapped"], AutoresetMode))


@pytest.mark.parametrize(("kind", "mode"), EVERY_FORM)
def test_only_real_steps_are_collected(kind, mode):
    env, lengths = counters(kind, mode, [3, 2, 1]), [3, 2, 1]
    schema = Schema(Observations.of(Counter.observation_space), actions_of(Counter.action_space))
    stepper = Stepper(as_copies(env), idle, schema, envs=3, share=range(3), seed=0, keeps_infos=True)
    stepper.go_to([Position()] * 3)
    steps = stepper.collect(14)
    env.close()
    assert len(steps.infos) == len(steps)
    for copy, length in enumerate(lengths):
        own = steps.select(np.flatnonzero(steps["copy"] == copy))
        assert len(own) >= 7
        counts = np.arange(len(own)) % length + 1
        np.testing.assert_array_equal(own["observation"][:, 0], counts - 1)
        np.testing.assert_array_equal(own["next_observation"][:, 0], counts)
        np.testing.assert_array_equal(own["reward"], 1)
        np.testing.assert_array_equal(own["begins"], counts == 1)
        np.testing.assert_array_equal(own["terminated"], counts == length)
        for info, count in zip(own.infos, counts, strict=True):
            first = {"one": True} if count == 1 else {}
            assert info == {"count": count, "nested": {"twice": 2 * count}} | first


@pytest.mark.parametrize(("kind", "mode"), EVERY_FORM)
def test_evaluation_does_not_favour_short_episodes(kind, mode):
    env = counters(kind, mode, [1, 9])
    assert [episode.length for episode in evaluate(env, idle, 5)] == [1, 9, 1, 9, 1]
    env.close()


def test_a_form_that_hides_its_resets_is_refused():
    env = AsyncVectorEnv([lambda: Counter(1)], shared_memory=False)
    with pytest.raises(ValueError, match="shared_memory=True"):
        as_copies(env)
    env.close()
