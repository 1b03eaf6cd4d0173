import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minitensor as mt
from minitensor.rl import HindsightReplay, Replay
from minitensor.rl.replay.sum_tree import SumTree
from tests.plain_spaces import Box, goal_spaces

ACTIONS = Box(-1, 1, 1)
NOWHERE = -50.0  # a real goal that no step reaches


def sparse(achieved, desired, info):
    return -(achieved != desired).any(axis=-1).astype(float)


def reached(achieved, desired, info):
    return (achieved == desired).all(axis=-1)


def at(position, goal=NOWHERE):
    return {"observation": [position], "achieved_goal": [position], "desired_goal": [goal]}


def make_replay(reward=sparse, terminated=None, **options):
    return HindsightReplay(
        goal_spaces(1), ACTIONS, reward, terminated, **{"fraction": 1, "seed": 0, **options}
    )


def walk(replay, length, start=0, goal=NOWHERE, end="truncated", info=lambda position: {}):
    for here in range(start, start + length):
        last = here == start + length - 1
        ends = last and end == "terminated", last and end == "truncated"
        replay.add(at(here, goal), [0], -float(here + 1 != goal), at(here + 1, goal), *ends, info(here))


def sampled(replay, count=600):
    """The distinct (position, goal, reward, terminated) in a sample."""
    batch = replay.sample(count)
    np.testing.assert_array_equal(batch.desired_goal, batch.next_desired_goal)
    np.testing.assert_array_equal(batch.next_achieved_goal, batch.observation + 1)
    columns = (batch.observation, batch.desired_goal, batch.reward, batch.terminated)
    return set(map(tuple, np.concatenate(columns, axis=1).tolist()))


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [("future", [[1, 2, 3], [2, 3], [3]]), ("final", [[3]] * 3), ("episode", [[1, 2, 3]] * 3)],
)
def test_strategies(backend, strategy, goals):
    replay = make_replay(strategy=strategy)
    walk(replay, 3)
    expected = {(here, goal, -(goal != here + 1), 0) for here in range(3) for goal in goals[here]}
    assert sampled(replay) == expected


@settings(max_examples=40)
@given(
    ticks=st.lists(st.tuples(*[st.sampled_from(["step", "step", "end", "end, then rest"])] * 3), min_size=1),
    capacity=st.sampled_from([1, 4, 10, 100]),
    strategy=st.sampled_from(["future", "final", "episode"]),
)
def test_copies_that_take_turns_keep_their_episodes_apart(ticks, capacity, strategy):
    replay, stored = make_replay(capacity=capacity, strategy=strategy, envs=3), []
    positions, resting = [0, 10_000, 20_000], [False] * 3
    for tick in ticks:
        for copy, event in enumerate(tick):
            if resting[copy]:
                resting[copy] = False
                continue
            resting[copy] = "rest" in event
            replay.writer.copy, replay.writer.begins = copy, positions[copy] % 100 == 0
            walk(replay, 1, positions[copy], end="truncated" if "end" in event else None)
            stored.append(positions[copy])
            positions[copy] = (positions[copy] // 100 + 1) * 100 if "end" in event else positions[copy] + 1
    stored = stored[-capacity:]
    for here, goal, *_ in sampled(replay):
        own = [position + 1 for position in stored if position // 100 == here // 100]
        assert here in stored
        assert goal in {"future": own[own.index(here + 1) :], "final": own[-1:], "episode": own}[strategy]


@settings(max_examples=40)
@given(
    lengths=st.one_of(st.just([4, 1, 4, 4]), st.lists(st.integers(1, 14), min_size=1, max_size=8)),
    capacity=st.sampled_from([10, 1, 3, 100]),
    strategy=st.sampled_from(["future", "final", "episode"]),
    finished=st.booleans(),
)
def test_goals_come_from_what_is_left_of_their_own_episode(lengths, capacity, strategy, finished):
    replay, stored = make_replay(capacity=capacity, strategy=strategy), []
    for episode, length in enumerate(lengths):
        walk(
            replay, length, 100 * episode, end="truncated" if finished or episode + 1 < len(lengths) else None
        )
        stored = [*stored, *range(100 * episode, 100 * episode + length)][-capacity:]
        if episode % 2:
            replay.sample(1)
    expected = set()
    for here in stored:
        own = [other + 1 for other in stored if other // 100 == here // 100]
        goals = {"future": [goal for goal in own if goal > here], "final": own[-1:], "episode": own}[strategy]
        expected |= {(here, goal) for goal in goals}
    assert len(replay) == len(stored)
    assert {row[:2] for row in sampled(replay, 20_000)} == expected


def test_the_fraction_and_the_real_rows():
    replay = make_replay(fraction=0.8)
    with pytest.warns(UserWarning, match="reward was -7, but compute_reward gives -1"):
        replay.add(at(0), [0], -7, at(1), True)
    batch = replay.sample(5000)
    real = batch.desired_goal.numpy() == NOWHERE
    assert real.mean() == pytest.approx(0.2, abs=0.02)
    assert set(batch.reward.numpy()[real]) == {-7}


def one_row_only(achieved, desired, info):
    return bool(np.linalg.norm(achieved - desired) < 0.5)  # as in the mazes: one value for a whole batch


@pytest.mark.filterwarnings("ignore:compute_terminated")
@pytest.mark.parametrize(
    "terminated", [reached, one_row_only, lambda a, d, _: np.array_equal(a, d), None, lambda *_: False]
)
def test_a_relabelled_success_is_terminal_and_a_stale_one_is_not(terminated):
    replay = make_replay(terminated=terminated, strategy="episode")
    walk(replay, 2, goal=2, end="terminated")
    assert sampled(replay) == {(0, 1, 0, 1), (0, 2, -1, 0), (1, 1, -1, 0), (1, 2, 0, 1)}


@pytest.mark.parametrize(("terminated", "on_success"), [(reached, 1), (None, 0), (lambda *_: False, 0)])
def test_an_ending_for_another_reason_holds_for_every_goal(terminated, on_success):
    replay = make_replay(terminated=terminated, strategy="episode")
    walk(replay, 2, end="terminated")
    assert sampled(replay) == {(0, 1, 0, on_success), (0, 2, -1, 0), (1, 1, -1, 1), (1, 2, 0, 1)}


def test_a_reward_for_one_row_only_is_right_and_warns_once():
    replay = make_replay(lambda a, d, info: one_row_only(a, d, info) - 1.0)
    walk(replay, 2)
    with pytest.warns(UserWarning, match="compute_reward.*row by row") as caught:
        assert sampled(replay) == sampled(replay) == {(0, 1, 0, 0), (0, 2, -1, 0), (1, 2, 0, 0)}
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("reward", "is_slow"),
    [
        (lambda a, d, info: (a - d)[..., 0] - info["penalty"], False),
        (lambda a, d, infos: (a - d)[..., 0] - np.vectorize(lambda i: i["penalty"])(infos), False),
        (lambda a, d, info: a - d - info["penalty"], True),  # (n, 1) against (n,) would give (n, n)
        (lambda a, d, info: a[0] - d[0] - info["nested"]["penalty"], True),
    ],
)
@pytest.mark.filterwarnings("ignore:a step's reward")
def test_a_reward_that_needs_info(reward, is_slow):
    replay, info = make_replay(reward, strategy="episode"), {"nested": {}, "note": "text"}

    def reused_info(position):
        info["penalty"] = info["nested"]["penalty"] = [2, 0.25, 0.5][position]
        return info

    walk(replay, 3, info=reused_info)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = sampled(replay)
    assert (2, 1, 1.5, 0) in rows
    assert all(reward == here + 1 - goal - [2, 0.25, 0.5][int(here)] for here, goal, reward, _ in rows)
    assert bool(caught) == is_slow


@pytest.mark.filterwarnings("ignore:compute_reward", "ignore:a step's reward")
def test_an_info_key_that_only_some_steps_have():
    replay = make_replay(lambda a, d, info: sparse(a, d, info) - info.get("bump", 0), strategy="final")
    walk(replay, 3)
    assert sampled(replay) == {(0, 3, -1, 0), (1, 3, -1, 0), (2, 3, 0, 0)}
    walk(replay, 2, start=10, info=lambda position: {"bump": 5} if position == 10 else {})
    assert sampled(replay) >= {(0, 3, -1, 0), (10, 12, -6, 0), (11, 12, 0, 0)}


@pytest.mark.filterwarnings("error::UserWarning")
def test_fetch_is_never_terminal_and_takes_one_call():
    calls = []
    from minitensor.envs import make  # not above: a GPU machine may have no Gymnasium

    with make.opened("FetchReach-v4", {}) as env:
        fetch = env.unwrapped
        counted = [
            lambda *arguments, f=function: calls.append(f) or f(*arguments)
            for function in (fetch.compute_reward, fetch.compute_terminated)
        ]
        replay = HindsightReplay(env.observation_space, env.action_space, *counted)
        observation, _ = env.reset(seed=0)
        for _ in range(20):
            action = env.action_space.sample()
            following, reward, *rest = env.step(action)
            replay.add(observation, action, reward, following, *rest)
            observation = following
    replay.sample(100)
    calls.clear()
    batch = replay.sample(5000)
    assert calls == [fetch.compute_reward]
    expected = fetch.compute_reward(batch.next_achieved_goal.numpy(), batch.desired_goal.numpy(), {})
    np.testing.assert_array_equal(batch.reward[:, 0], expected)
    assert set(expected) == {0, -1}
    assert not batch.terminated.any()


def test_plain_replay_keeps_the_latest(backend):
    replay = Replay(Box(0, 1000, 1), Box(0, 10, 1), capacity=300, seed=0)
    for step in range(700):
        replay.add([step], [10], step, [step + 1], False)
    batch = replay.sample(6000)
    assert set(batch.reward.numpy().ravel()) == set(range(400, 700))
    assert set(batch.action.numpy().ravel()) == {1}


def test_bad_input_stores_nothing():
    replay = make_replay()
    for step, message in [
        ((at(0), [0, 0], 0, at(1)), r"shape \(1,\)"),
        ((at(0), [0], np.nan, at(1)), "reward is nan"),
        ((at(0), [0], 0, at(np.inf)), "infinity"),
        ((at([0]), [0], 0, at(1)), "has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            replay.add(*step, False)
    with pytest.raises(RuntimeError, match="empty"):
        replay.sample(1)
    with pytest.raises(ValueError, match="Did you mean 'future'"):
        make_replay(strategy="futur")
    with pytest.raises(ValueError, match="Use Replay"):
        HindsightReplay(ACTIONS, ACTIONS, sparse)


def test_an_abandoned_episode_and_a_reward_for_batches_only():
    replay = make_replay(lambda a, d, info: -np.sign(np.linalg.norm(a - d, axis=1)), strategy="final")
    walk(replay, 1, end=None)
    replay.end_episode()
    replay.end_episode()
    walk(replay, 2, start=10)
    assert sampled(replay) == {(0, 1, 0, 0), (10, 12, -1, 0), (11, 12, 0, 0)}


def spans(batch):
    columns = batch.observation, batch.next_observation, batch.reward, batch.discount, batch.terminated
    return set(map(tuple, np.concatenate(columns, axis=1).tolist()))


@pytest.mark.parametrize(("end", "ends"), [("terminated", 1), ("truncated", 0), (None, 0)])
def test_n_steps_stop_at_the_end_of_the_episode(backend, end, ends):
    replay = Replay(goal_spaces(1), ACTIONS, n_step=3, capacity=6, seed=0)
    walk(replay, 3, start=50)
    walk(replay, 4, end=end)
    assert spans(replay.sample(300, gamma=0.5)) == {
        *((51, 53, -1.5, 0.25, 0), (52, 53, -1, 0.5, 0), (0, 3, -1.75, 0.125, 0)),
        *((1, 4, -1.75, 0.125 * (1 - ends), ends), (2, 4, -1.5, 0.25 * (1 - ends), ends)),
        (3, 4, -1, 0.5 * (1 - ends), ends),
    }


@pytest.mark.parametrize("ends", [False, True])
def test_every_one_of_n_steps_is_relabelled(ends):
    replay = make_replay(terminated=reached if ends else None, n_step=3)
    walk(replay, 3)
    batch = replay.sample(500, gamma=0.5)
    first = batch.observation.numpy()[:, 0] == 0
    found = np.concatenate([batch.desired_goal, batch.reward, batch.discount], axis=1)[first]
    expected = (
        {(1, 0, 0), (2, -1, 0), (3, -1.5, 0)}
        if ends
        else {(1, -0.75, 0.125), (2, -1.25, 0.125), (3, -1.5, 0.125)}
    )
    assert set(map(tuple, found.tolist())) == expected


def test_priorities_set_the_chances_and_the_weights(backend, mode):
    replay = Replay(goal_spaces(1), ACTIONS, capacity=300, prioritized=True, priority_alpha=0.5, seed=0)
    walk(replay, 290)
    replay.sample(1)
    errors = np.zeros(290, np.float32)
    errors[[0, 17, 289]] = 1e4, -4e4, 9e4
    mode(replay.prioritize)(mt.arange(290), mt.Tensor(errors))
    walk(replay, 1, start=290)  # it gets the largest so far
    batch = replay.sample(4000)
    np.testing.assert_array_equal(batch.slots, batch.observation[:, 0])
    np.testing.assert_allclose(
        np.bincount(batch.slots)[[0, 17, 289, 290]] / 4000, np.array([1, 2, 3, 3]) / 9, atol=0.025
    )
    weight = dict(zip(batch.slots.tolist(), batch.weight[:, 0].tolist(), strict=True))
    assert (weight[0] / weight[289], batch.weight.mean().item()) == pytest.approx((3**0.5, 1), rel=1e-4)


@settings(max_examples=25)
@given(data=st.data(), slots=st.sampled_from([1, 2, 16, 17, 257, 5000]))
def test_the_sum_tree_never_draws_an_empty_slot(data, slots):
    masses = data.draw(st.dictionaries(st.integers(0, slots - 1), st.floats(1e-9, 1e9), min_size=1))
    tree = SumTree(slots)
    tree.set(mt.Tensor(list(masses)), mt.Tensor(list(masses.values()), "float64"))
    drawn = np.bincount(tree.draw(2000), minlength=slots) / 2000
    assert set(np.flatnonzero(drawn)) <= set(masses)
    np.testing.assert_allclose(drawn, tree.masses[:slots] / tree.masses.sum(), atol=0.05)
