import json

import numpy as np
import pytest
from gymnasium import spaces

import minitensor as mt
from minitensor.spaces.actions import actions_described, actions_of
from minitensor.spaces.observations import Observations

MIXED = spaces.Dict(
    grid=spaces.Box(0, 9, (2, 2), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
)
SAMPLE = {"grid": np.array([[1, 2], [3, 4]]), "parts": (-1, np.array([1, 2]), np.array([0, 1]))}


def test_nested_spaces_flatten_and_survive_json():
    described = json.loads(json.dumps(Observations.of(MIXED).describe()))
    for layout in (Observations.of(MIXED), Observations.from_description(described)):
        assert layout.encode(SAMPLE).tolist() == [1, 2, 3, 4, 1, 0, 0, 0, 1, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("goal", "value"),
    [
        (spaces.Box(-1, 1, (2, 2)), np.float32([[0, 1], [0.5, -1]])),
        (spaces.Discrete(4, start=2), np.int64(3)),
        (spaces.MultiBinary(3), np.int8([1, 0, 1])),
    ],
)
def test_goals_come_last_and_decode_as_they_were(goal, value):
    layout = Observations.of(spaces.Dict(achieved_goal=goal, desired_goal=goal, zest=spaces.Box(0, 9, ())))
    vector = layout.encode({"achieved_goal": goal.sample(), "desired_goal": value, "zest": 7})
    assert vector[layout.proper].tolist() == [7]
    np.testing.assert_array_equal(layout.decode_goals(vector[None, layout.desired])[0], value, strict=True)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"grid": SAMPLE["grid"]}, r"observation\['parts'\]\[0\] is missing"),
        (SAMPLE | {"grid": np.ones(4)}, r"\['grid'\] has shape \(4,\), but its space has \(2, 2\)"),
        (SAMPLE | {"grid": np.full((2, 2), np.nan)}, r"\['grid'\] holds a NaN"),
        (SAMPLE | {"parts": (2, *SAMPLE["parts"][1:])}, "is 2, which is outside its space"),
    ],
)
def test_bad_observations(observation, message):
    with pytest.raises(ValueError, match=message):
        Observations.of(MIXED).encode(observation)


def test_uneven_and_fixed_and_integer_bounds():
    actions = actions_of(spaces.Box(np.float32([0, -1, 2]), np.float32([10, 3, 2])))
    assert actions.decode(np.zeros(3)).tolist() == [5, 1, 2]
    assert actions.encode([10, -1, 2]).tolist() == [1, -1, 0]
    assert actions_of(spaces.Box(0, 4, (1, 1), np.int32)).decode(np.array([0.4])).tolist() == [[3]]


def test_unsupported_spaces():
    with pytest.raises(TypeError, match=r"unsupported observation space Text.*Use a Gymnasium Box"):
        Observations.of(spaces.Text(4))
    with pytest.raises(TypeError, match=r"unsupported action space Text.*Use a Gymnasium Box"):
        actions_of(spaces.Text(4))
    with pytest.raises(ValueError, match="finite bounds"):
        actions_of(spaces.Box(-np.inf, 1, (1,)))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 4], [3, 1]], start=[[5, -2], [0, 0]]),
        spaces.MultiBinary(3),
    ],
)
def test_choices_cover_their_space_and_no_more(space):
    actions = actions_described(actions_of(space).describe())
    for drawn in (actions.at_random(500), actions.best(mt.randn(500, actions.outputs))):
        decoded = actions.decode_each(drawn.numpy())
        assert all(map(space.contains, decoded))
        assert len(np.unique(decoded, axis=0)) == actions.counts.prod()
        np.testing.assert_array_equal([actions.encode(action) for action in decoded], drawn)
        np.testing.assert_array_equal(actions.decode_tensor(drawn), decoded)
    for bad in (decoded[0] + 9, decoded[0] + 0.5, [decoded[0]]):
        with pytest.raises(ValueError, match="the space has whole actions"):
            actions.encode(bad)
    with pytest.raises(FloatingPointError, match="NaN action"):
        actions.decode(actions.best(mt.full((1, actions.outputs), np.nan)).numpy())
