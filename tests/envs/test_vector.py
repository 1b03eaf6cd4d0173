import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from minitensor.envs.collector import NO_STEP, Collector, Place
from minitensor.envs.evaluation import evaluate
from minitensor.envs.steps import Columns
from minitensor.envs.vector import as_copies
from minitensor.spaces.actions import actions_of
from minitensor.spaces.observations import Observations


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
    columns = Columns(Observations.of(Counter.observation_space), actions_of(Counter.action_space))
    collector = Collector(as_copies(env), range(3), [Place()] * 3, columns, int)
    block = np.empty((14, 3, columns.width), np.float32)
    infos = [info for rows in block for info in collector.tick(idle, rows)]
    env.close()
    steps = list(zip(block[block[..., columns.copy] != NO_STEP], infos, strict=True))
    for copy, length in enumerate(lengths):
        own = [(row, info) for row, info in steps if row[columns.copy] == copy]
        assert len(own) >= 7
        for (row, info), count in zip(own, itertools.cycle(range(1, length + 1))):
            assert (row[0], row[1], row[columns.reward]) == (count - 1, count, 1)
            assert (row[columns.begins], row[columns.terminated]) == (count == 1, count == length)
            assert info == {"count": count, "nested": {"twice": 2 * count}} | (
                {"one": True} if count == 1 else {}
            )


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
