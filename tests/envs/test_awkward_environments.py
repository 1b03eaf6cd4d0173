"""Environments that are wrapped, unbounded, endless or impure, or that draw from global generators."""

# ruff: noqa: NPY002 - these environments use the legacy generator on purpose

import gc
import random
import types
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Tuple

from minitensor import rl
from minitensor.cli import main
from minitensor.envs.copies import SeparateCopies
from minitensor.envs.global_random import GlobalState
from minitensor.envs.goal_functions import goal_function
from tests.runs import BRIEF
from tests.toy_envs import Endless, Point, Target

QUICK = BRIEF | {"steps": 60, "backend": "numpy"}
HERE = __name__


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def policy_bytes(env, **settings):
    return Path(rl.train(env, **QUICK | settings).folder, "policy.safetensors").read_bytes()


# Wrappers with statistics


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_mean = 0.0

    def observation(self, observation):
        self.running_mean += 0.01 * (observation - self.running_mean)
        return observation - self.running_mean


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=10)


def normalised():
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(pendulum()))


def vector(make_one=pendulum, kind=gymnasium.vector.SyncVectorEnv):
    return kind([make_one, make_one])


@pytest.mark.parametrize(
    ("make_env", "name"),
    [
        (normalised, "NormalizeObservation"),
        (lambda: wrappers.NormalizeReward(pendulum()), "NormalizeReward"),
        (lambda: Centred(pendulum()), "Centred"),
        (lambda: wrappers.vector.NormalizeObservation(vector()), "NormalizeObservation"),
        (lambda: wrappers.vector.NormalizeReward(vector()), "NormalizeReward"),
        (lambda: vector(normalised), "NormalizeObservation"),
        (lambda: vector(normalised, gymnasium.vector.AsyncVectorEnv), "NormalizeObservation"),
    ],
)
def test_training_and_export_name_a_wrapper_with_statistics(make_env, name):
    env = make_env()
    with pytest.warns(UserWarning, match=f"the wrapper {name} "):
        run = rl.train(env, out="run", **QUICK)
    env.close()
    run.policy.save("elsewhere.safetensors")
    for saved in ("run", "elsewhere.safetensors"):
        with pytest.warns(UserWarning, match=f"the wrapper {name} "):
            assert main(["export", saved, "--format", "c"]) == 0


def vector_normalised():
    return wrappers.vector.NormalizeObservation(vector())


@pytest.mark.parametrize("factory", ["normalised", "vector_normalised"])
def test_check_names_a_wrapper_with_statistics(factory, capsys):
    assert main(["check", f"{HERE}:{factory}"]) == 0
    assert capsys.readouterr().out.count("warning: the wrapper NormalizeObservation ") == 1


def test_wrappers_without_statistics_cause_no_warning():
    env = wrappers.FrameStackObservation(wrappers.TimeAwareObservation(pendulum()), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run = rl.train(wrappers.RecordEpisodeStatistics(wrappers.ClipReward(env, -1, 1)), **QUICK)
        assert main(["export", str(run.folder), "--format", "c"]) == 0


# Action bounds


def clipped():
    return wrappers.RecordEpisodeStatistics(wrappers.ClipAction(pendulum()))


def test_clip_action_gives_the_policy_of_the_environment_inside():
    assert policy_bytes(clipped, out="run") == policy_bytes(pendulum)
    assert policy_bytes(lambda: vector(clipped)) == policy_bytes(vector)
    assert main(["check", f"{HERE}:clipped"]) == 0
    assert main(["eval", "run", "--episodes", "1"]) == 0


def test_the_vector_clip_action_gives_the_inner_bounds():
    wrapped = policy_bytes(lambda: wrappers.vector.ClipAction(vector()))
    assert wrapped == policy_bytes(lambda: gymnasium.vector.VectorWrapper(vector()))


def with_bounds(low, high):
    env = Target()
    env.action_space = Box(low, high, (1,))
    return env


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: with_bounds(-np.inf, np.inf),
        lambda: with_bounds(0, np.inf),
        lambda: wrappers.ClipAction(with_bounds(-np.inf, np.inf)),
        lambda: wrappers.TransformAction(clipped(), lambda action: 100 * action, None),
    ],
)
def test_unbounded_actions_are_refused_with_how_to_give_a_range(make_env):
    with pytest.raises(ValueError, match=r"Give the range .* Box\(-2.0, 2.0"):
        rl.train(make_env(), **QUICK)


@pytest.mark.parametrize("bound", [1e6, 1e30, float(np.finfo(np.float32).max)])
def test_huge_action_bounds_cause_a_warning_with_how_to_give_a_range(bound):
    env = with_bounds(-bound, bound)
    with pytest.warns(UserWarning, match="Give the range"):
        rl.DDPG(env.observation_space, env.action_space, hidden=[8])


# Goal functions with side effects


class Restless(Point):
    """As in AntMaze v3, showing a success to a goal function moves the goal."""

    def __init__(self):
        super().__init__()
        self.moves = types.SimpleNamespace(goals=[])

    def compute_terminated(self, achieved, desired, info):
        if self.reached(achieved, desired).any():
            self.goal = self.goal + self.np_random.uniform(-1, 1, 2)
        return np.zeros(np.shape(achieved)[:-1], bool)

    def compute_reward(self, achieved, desired, info):
        self.position += 0.01
        self.moves.goals.append(desired)
        return super().compute_reward(achieved, desired, info)


class Calm(Point):
    def compute_terminated(self, achieved, desired, info):
        return self.reached(achieved, desired) & False


def test_goal_functions_do_not_disturb_the_live_episode():
    env = Restless()
    assert policy_bytes(env) == policy_bytes(Calm())
    assert env.moves.goals == []


def test_goal_functions_see_the_environment_as_it_now_is():
    env = Point()
    compute_reward = goal_function(env, "compute_reward")
    assert compute_reward(np.zeros(2), np.ones(2), {}) == -1
    env.unit = 100
    assert compute_reward(np.zeros(2), np.ones(2), {}) == 0


def test_a_goal_function_changes_no_part_of_the_environment_and_closes_nothing():
    closed = []

    class Task:
        def __init__(self):
            self.goal = np.zeros(2)

        def reward(self, achieved, desired, info):
            self.goal += 1
            return self.goal.sum()

        def __del__(self):
            closed.append(True)

    env = Point()
    env.task = Task()
    env.compute_reward = env.task.reward
    compute_reward = goal_function(env, "compute_reward")
    assert [compute_reward(None, None, {}) for _ in range(3)] == [2, 2, 2]
    gc.collect()
    assert not closed


def test_ant_mazes_goal_stays_where_it_is():
    gymnasium.register_envs(pytest.importorskip("gymnasium_robotics"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that v3 is out of date
        env = gymnasium.make("AntMaze_UMaze-v3")
    goal = env.reset(seed=0)[0]["desired_goal"]
    sites = env.unwrapped.ant_env.model.site_pos.copy()
    assert goal_function(env, "compute_terminated")(goal, goal, {}) is False
    assert np.array_equal(env.unwrapped.goal, goal)
    assert np.array_equal(env.unwrapped.ant_env.model.site_pos, sites)


# Global random generators


def gust(normal=np.random.normal, gauss=random.gauss):
    """As default arguments, the generators' functions are not seen in the bytecode."""
    return normal() + gauss(0, 1)


def rare_gust():
    return random.random()


class Windy(Point):
    """It draws as it is made, as it is reset and as it steps."""

    def __init__(self):
        super().__init__()
        self.drift = 0.01 * gust()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position += 0.1 * gust()
        return self.observe(), {}

    def step(self, action):
        self.position += self.drift + 0.05 * gust()
        return super().step(action)


class RarelyWindy(Point):
    def step(self, action):
        if self.time == 14:
            self.position += rare_gust()
        return super().step(action)


@pytest.mark.parametrize("envs", [1, 3])
def test_a_seed_decides_an_environment_that_draws_from_global_generators(envs):
    np.random.normal()  # which leaves a second value in the generator's cache
    before = GlobalState.current()
    alone = policy_bytes(Windy, envs=envs, workers=0)
    assert GlobalState.current() == before
    gust()
    assert policy_bytes(Windy, envs=envs, workers=min(envs, 2)) == alone
    policy_bytes(Windy, envs=envs, workers=0, out="run", steps=37)
    assert policy_bytes(Windy, envs=envs, workers=0, out="run") == alone


def test_a_seed_decides_a_wrapped_vector_environment_that_draws_from_global_generators():
    def make_env():
        return gymnasium.vector.VectorWrapper(vector(Windy))

    first = policy_bytes(make_env, her="off")
    gust()
    assert policy_bytes(make_env, her="off") == first


def test_a_callback_keeps_its_own_random_numbers():
    drawn = []
    random.seed(1)
    rl.train(Windy, callback=lambda row: drawn.append(random.random()), **QUICK)
    expected = random.Random(1)
    assert drawn
    assert drawn == [expected.random() for _ in drawn]


def last_positions(envs, steps=15):
    copies = SeparateCopies(envs)
    copies.reset({index: index for index in range(len(envs))})
    for _ in range(steps):
        copies.step([np.float32([5, 1])] * len(envs))
    return [observation["observation"].tolist() for observation in copies.observations]


def test_a_rare_draw_is_seeded_however_many_copies_there_are():
    many = last_positions([RarelyWindy() for _ in range(20)])
    assert many[:2] == last_positions([RarelyWindy(), RarelyWindy()])


def test_a_late_draw_that_could_not_be_foreseen_is_reported():
    class Late(Point):
        def step(self, action):
            if self.time > 200:
                self.position += gust()
            return super().step(action)

    with pytest.warns(UserWarning, match="began to draw from np.random or random late"):
        last_positions([Late()], steps=1200)


def test_other_environments_are_soon_stepped_without_swapping_generators():
    class Observer(Point):
        def step(self, action):
            self.saw_callers_state = current() == callers
            return super().step(action)

    current = GlobalState.current
    callers = current()
    env = Observer()
    last_positions([env], steps=110)
    assert env.saw_callers_state


# Episodes that never end


@pytest.mark.filterwarnings("ignore:evaluation cut off")
def test_an_evaluation_that_waits_for_an_endless_episode_is_reported_when_it_is_due():
    warned_by = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def note(row):
            warned_by[row["step"]] = sum("an evaluation is due" in str(one.message) for one in caught)
            return row["step"] == 90

        rl.train(Endless, callback=note, **QUICK | {"steps": 120, "eval_every": 30, "log_every": 10})
    assert [warned_by[step] for step in (20, 30, 90)] == [0, 1, 1]


# Keys of a dataset


class Keyed(Target):
    def __init__(self, key):
        super().__init__()
        self.key = key
        self.observation_space = Tuple([Dict({key: Box(-1, 1, (1,))})])
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return ({self.key: super().reset(seed=seed)[0]},), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return ({self.key: observation},), *rest


@pytest.mark.parametrize("key", [0, ("a", 1), "arm/angle", "/", "", ".", "a\0b", "\udc80"])
def test_a_key_that_a_dataset_cannot_hold_is_refused_before_any_episode(key):
    env = Keyed(key)
    with pytest.raises(ValueError, match="cannot hold the observation's key"):
        rl.record(env, lambda _: [0.0], "demos", episodes=1)
    assert env.episodes == 0
    assert not list(Path().iterdir())


@pytest.mark.parametrize("key", ["..", "arm.angle", "a b", " ", "ángulo", "a\\b", "0", "_index_0", "%s\n"])
def test_other_keys_give_a_dataset_to_learn_from(key):
    pytest.importorskip("minari")
    rl.record(Keyed(key), lambda _: [0.0], "demos", episodes=2)
    run = rl.train(Keyed(key), "bc", steps=2, demos="demos", hidden=[8], backend="numpy", eval_episodes=1)
    assert run.metrics[-1]["updates"] == 2
