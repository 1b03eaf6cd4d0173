"""Subclasses of the released agents, which could use any name that the release did not."""

import warnings

import numpy as np
import pytest

from minitensor import rl

COMMON = {"steps": 64, "hidden": [4], "eval_episodes": 1}
SETTINGS = {
    rl.DQN: COMMON | {"random_steps": 16, "update_every": 8, "batch_size": 4},
    rl.PPO: COMMON | {"rollout": 32, "envs": 1},
}
NAMES = """
    actions advantages backend checkpoint epsilon filled mean normalizer restore returns rewards rollout step
    store tensors update_every updates_per_step value writer
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("base", SETTINGS)
def test_a_subclass_keeps_its_own_attributes_and_methods(base):
    class Mine(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            vars(self).update(dict.fromkeys(NAMES, "mine"))

        def observe(self, *step):
            super().observe(*step)

        def learn(self, total_timesteps):
            raise AssertionError("training must not call it")

        def prepare(self):
            raise AssertionError("training must not call it")

    plain = rl.train("CartPole-v1", base, **SETTINGS[base])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mine = rl.train("CartPole-v1", Mine, **SETTINGS[base])
    assert any("does not call Mine.learn" in str(warning.message) for warning in caught)
    np.testing.assert_equal(mine.metrics[-1]["critic_loss"], plain.metrics[-1]["critic_loss"])


def test_updates_that_a_subclass_puts_off_are_made_up():
    class Late(rl.DQN):
        def update(self, count=1):
            return super().update(count) if self.steps > 40 else {}

    settings = SETTINGS[rl.DQN] | {"updates_per_step": 1}
    assert rl.train("CartPole-v1", Late, **settings).metrics[-1]["updates"] == 56
