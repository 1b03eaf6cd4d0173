"""The verified games against ALE. `benchmarks/emulator.py verify` is the long form."""

import importlib

import gymnasium
import numpy as np
import pytest

from minitensor.atari.games import GAMES
from minitensor.envs import make
from tests.processes import ROOT

pytestmark = pytest.mark.usefixtures("ale")


@pytest.fixture
def oracle(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("ale_oracle")


@pytest.mark.parametrize("game", GAMES)
def test_every_frame_is_ales(oracle, game):
    found = oracle.compare(game, oracle.random_actions(game, 1, longest_hold=8), frames=600, seed=1)
    assert (found.frames, found.mismatch, found.equal_pixels) == (600, "", 1)


@pytest.mark.parametrize("game", ["Breakout", "Qbert"])
def test_rewards_endings_and_later_games_are_ales(oracle, game):
    policy_rng = np.random.default_rng(0)
    actions = oracle.policy_actions(game, 0, lambda _: policy_rng.integers(4))
    found = oracle.compare(game, actions, frames=3000, seed=0)
    assert (found.frames, found.mismatch, found.equal_pixels) == (3000, "", 1)
    assert found.games and found.rewards


def test_the_comparison_notices_a_difference(oracle, monkeypatch):
    monkeypatch.setitem(GAMES, "Pong", GAMES["Pong"]._replace(start=[]))
    assert oracle.compare("Pong", oracle.random_actions("Pong", 0), frames=10, seed=0).mismatch == "RAM"


@pytest.mark.parametrize("game", ["Pong", "SpaceInvaders"])
@pytest.mark.parametrize("frameskip", [1, 4])
def test_the_stack_is_that_of_ales_vector_environment(game, frameskip):
    arguments = {"noop_max": 0, "repeat_action_probability": 0, "frameskip": frameskip}
    ours = gymnasium.make(f"minitensor/{game}-v0", **arguments)
    with make.opened(f"ALE/{game}-v5", arguments) as theirs:
        assert ours.unwrapped.get_action_meanings() == theirs.get_action_meanings()
        stacks = [(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])]
        for action in np.random.default_rng(0).integers(6, size=60):
            stacks.append((ours.step(action)[0], theirs.step(action)[0]))
    assert np.abs(np.diff(np.array(stacks, int), axis=1)).max() <= 1  # OpenCV rounds a tie to even
