"""Getting more from stored steps: symmetries, redraws and noisy goals."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from minitensor import rl
from minitensor.envs import make

LINE = Box(-100, 100, (1,))
GOALS = Dict(observation=LINE, achieved_goal=LINE, desired_goal=LINE)


def reward(achieved, desired, info):
    return -(np.abs(achieved - desired)[..., 0] > 0.5).astype(float)


def at(place):
    return {"observation": [place], "achieved_goal": [place], "desired_goal": [50.0]}


def left_for_right(observation, action):
    return {key: -part for key, part in observation.items()}, 3 - action


def test_a_whole_chain_is_mirrored_with_its_goal_and_keeps_its_reward(backend):
    replay = rl.HindsightReplay(
        GOALS,
        Discrete(2, start=1),
        reward,
        strategy="final",
        fraction=1,
        n_step=2,
        symmetries=[left_for_right],
    )
    for place in (1, 2, 3):
        replay.add(at(place), 2, -1.0, at(place + 1), False, truncated=place == 3)
    sample = replay.sample(400)
    fields = (sample.observation, sample.action, sample.next_observation, sample.desired_goal, sample.reward)
    rows = np.hstack([field.numpy() for field in fields])
    real = {(1, 1, 3, 4, -2), (2, 1, 4, 4, -1), (3, 1, 4, 4, 0)}
    mirrored = {(-1, 0, -3, -4, -2), (-2, 0, -4, -4, -1), (-3, 0, -4, -4, 0)}
    assert set(map(tuple, rows.tolist())) == real | mirrored
    assert 150 < (rows[:, 0] > 0).sum() < 250


def test_a_symmetry_sees_actions_in_the_environments_units():
    replay = rl.Replay(LINE, Box(0, 10, (1,)), symmetries=[lambda seen, action: (-seen, 10 - action)], seed=0)
    replay.add([1.0], [7.5], 0.0, [2.0], False)
    sample = replay.sample(50)
    np.testing.assert_array_equal(sample.action.numpy(), sample.observation.numpy() / 2)
    assert set(sample.action.numpy().ravel()) == {0.5, -0.5}


@pytest.mark.parametrize(
    "symmetry",
    [
        lambda seen, action: None,
        lambda seen, action: (seen[:1], action),
        lambda seen, action: (seen, action + 2),
    ],
)
def test_a_wrong_result_is_refused(symmetry):
    replay = rl.Replay(LINE, Discrete(2), symmetries=[symmetry], seed=0)
    replay.add([1.0], 1, 0.0, [2.0], False)
    with pytest.raises(ValueError, match=r"a symmetry must return \(observation, action\)"):
        replay.sample(50)


def test_what_cannot_be_mirrored_is_refused():
    with pytest.raises(TypeError, match="a list of functions"):
        rl.Replay(LINE, LINE, symmetries=left_for_right)
    with pytest.raises(ValueError, match="without images"):
        rl.Replay(Box(0, 255, (32, 32, 3), np.uint8), LINE, capacity=9, symmetries=[left_for_right])


class Mirrored(gymnasium.Wrapper):
    symmetries = (lambda seen, action: (seen * [1, -1, -1], -action),)

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))


def test_a_run_uses_the_declared_symmetries_and_resumes_to_the_same_bits(tmp_path):
    def trained(steps, out=None, symmetries=True):
        options = {"random_steps": 50, "hidden": [8], "eval_episodes": 0, "symmetries": symmetries}
        with rl.Trainer(Mirrored, "ddpg", steps=steps, out=out, **options) as trainer:
            trainer.run_until()
        return trainer.agent.actor.state_dict()

    whole = trained(200)
    trained(100, tmp_path)
    np.testing.assert_equal(trained(200, tmp_path), whole)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(trained(200, symmetries=False), whole)


def test_asking_for_symmetries_that_do_not_exist_gets_a_warning():
    with pytest.warns(UserWarning, match="Pendulum-v1 declares none"):
        rl.Trainer("Pendulum-v1", "sac", symmetries=True).close()


@pytest.mark.parametrize(("task", "axis"), [("Push", 0), ("Push", 1), ("PickAndPlace", 1), ("Slide", 1)])
def test_a_mirrored_fetch_episode_is_what_the_simulator_plays(task, axis):
    def play(offset, actions):
        """The object starts at that offset from the gripper, and is struck off its centre."""
        env.reset(seed=0)
        env.unwrapped.data.joint("object0:joint").qpos[:2] = env.unwrapped.initial_gripper_xpos[:2] + offset
        seen = [env.step(action)[0] for action in actions]
        return {key: np.array([one[key] for one in seen]) for key in seen[0]}

    with make.opened(f"Fetch{task}-v4", {}) as env:
        symmetry = make.symmetries_of(env)[axis - 2]
        actions = np.array([[0, 0, -1, -1]] * 3 + [[0.4, 0.1, 0, -1]] * 7, np.float32)
        offset = np.array([0.07, 0.03])
        real = play(offset, actions)
        assert np.abs(real["achieved_goal"][-1] - real["achieved_goal"][0]).max() > 0.03
        expected, mirrored_actions = symmetry(real, actions)
        offset[axis] *= -1
        actual = play(offset, mirrored_actions)
    np.testing.assert_allclose(actual["achieved_goal"], expected["achieved_goal"], atol=0.01)
    # Contacts magnify rounding, so each column is compared as a whole. A wrong sign gives twice its size.
    errors = np.linalg.norm(actual["observation"] - expected["observation"], axis=0)
    sizes = np.linalg.norm(actual["observation"], axis=0)
    if task == "Push":  # its block chatters on the table, which leaves the angular velocity mostly noise
        errors[17:20] = 0
    np.testing.assert_array_less(errors, 0.02 + sizes / 2)


def test_a_changed_fetch_task_has_no_symmetries():
    with make.opened("FetchPush-v4", {}) as env:
        assert make.symmetries_of(gymnasium.wrappers.TransformAction(env, abs, env.action_space)) == []


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("redraws", "share"), [(0, 0.2), (3, 1 - 0.8**4)])
def test_steps_that_moved_nothing_are_drawn_again(backend, prioritized, redraws, share):
    replay = rl.HindsightReplay(GOALS, LINE, reward, redraws=redraws, prioritized=prioritized, seed=0)
    for first, last in [(1, 1.1)] * 4 + [(2, 12)]:
        replay.add(at(first), [0], -1.0, at(first), False)
        replay.add(at(first), [0], -1.0, at(last), False, truncated=True)
    moved = replay.sample(2000).observation.numpy() == 2
    assert moved.mean() == pytest.approx(share, abs=0.04)


def test_noisy_goals_vary_as_real_ones_do_and_get_their_own_reward(backend):
    plane = Box(-100, 100, (2,), np.float64)
    space = Dict(observation=LINE, achieved_goal=plane, desired_goal=plane)
    replay = rl.HindsightReplay(space, LINE, reward, fraction=1, noise=0.2, seed=0)
    for desired in ([20, 7], [30, 7]):
        seen = {"observation": [0], "achieved_goal": [1, 3], "desired_goal": desired}
        replay.add(seen, [0], -1.0, seen, False, truncated=True)
    sample = replay.sample(1000)
    along, across = (sample.desired_goal.numpy() - [1, 3]).T
    assert -2 <= along.min() < -1.8 < 1.8 < along.max() <= 2
    assert not across.any()
    np.testing.assert_array_equal(sample.reward.numpy()[:, 0] == 0, np.abs(along) <= 0.5)
    np.testing.assert_array_equal(sample.next_desired_goal.numpy(), sample.desired_goal.numpy())


def test_whole_number_goals_take_no_noise():
    space = Dict(observation=LINE, achieved_goal=Discrete(3), desired_goal=Discrete(3))
    with pytest.raises(ValueError, match="her_noise needs goals that are real"):
        rl.HindsightReplay(space, LINE, reward, noise=0.1)
