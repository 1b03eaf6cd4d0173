import numpy as np
import pytest

from minitensor.envs import episodes, playing
from minitensor.envs.evaluation import evaluate
from tests.toy_envs import Endless, Point


def test_transitions_are_copies_though_the_environment_reuses_its_array():
    steps = [step for step, _ in playing.play(Point(length=3), lambda _: np.float32([10, 1]), seed=0)]
    moves = [step.next_observation["observation"][0] - step.observation["observation"][0] for step in steps]
    assert moves == pytest.approx([0.25] * 3)


def test_seeds_of_neighbouring_runs_and_of_evaluation_never_meet():
    seeds = {episodes.training_seed(run, episode) for run in (0, 1) for episode in range(500)}
    assert len(seeds) == 1000
    assert 2**30 <= min(seeds) < max(seeds) < 2**31


def test_success_is_judged_at_the_last_step():
    class Visits(Point):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": self.time == 1}

    played = evaluate(Visits(), lambda _: np.float32([5, 1]), episodes=3)
    assert [episode.success for episode in played] == [0, 0, 0]


def test_an_endless_evaluation_is_cut_off_with_a_warning():
    with pytest.warns(UserWarning, match="time limit"):
        (episode,) = evaluate(Endless(), lambda observation: observation, episodes=1)
    assert episode.length == episodes.LONGEST_UNLIMITED_EPISODE
