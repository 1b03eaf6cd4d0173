"""A policy file is data from strangers."""

import copy
import json

import numpy as np
import pytest

import minitensor as mt
from minitensor import state
from minitensor.policy.export import c_header, onnx_model
from tests.policy.programs import MATRIX, WIDTH, convolution, function_of, observations, policy_of


def saved(function):
    description, constants = policy_of(function).describe()
    return json.loads(json.dumps(description, allow_nan=False)), constants


def load(folder, description, constants, **options):
    state.write_file(folder / "p", constants, {"policy": description})
    return mt.load_policy(folder / "p", **options)


def changed(description, path, value):
    result = copy.deepcopy(description)
    branch = result
    for key in path[:-1]:
        branch = branch[key]
    branch[path[-1]] = value
    return result


def leaf_paths(tree, path=()):
    if not isinstance(tree, dict | list) or not tree:
        return [path]
    keys = tree if isinstance(tree, dict) else range(len(tree))
    return [leaf for key in keys for leaf in leaf_paths(tree[key], (*path, key))]


# The ops are v1 = v0 @ c2, and v3 = v1 / a number.
@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("ops", 0, 0), "adam", "no op adam"),
        (("ops", 0, 1), "gate", "do not fit"),
        (("ops", 0, 2), "float64", "do not fit"),
        (("ops", 0, 5, 1), [5, 6], "do not fit"),
        (("ops", 0, 5, 2), [7, 1], "reaches outside c2"),
        (("ops", 0, 5, 2), [-6, 1], "reaches outside c2"),
        (("ops", 0, 5, 3), 1, "reaches outside c2"),
        (("ops", 0, 5, 3), 0.5, "whole number"),
        (("ops", 0, 3, 0), "v0", "writes to a constant or an input"),
        (("ops", 1, 3, 0), "c2", "writes to a constant or an input"),
        (("ops", 1, 3, 2), [0, 0], "writes an element twice"),
        (("ops", 1, 1), "clip", "do not fit"),
        (("ops", 1, 1), "bitwise_or", "do not fit"),
        (("ops", 1, 4, 0), "v3", "used before it is set"),
        (("variables", "v1", 1), 10**15, "used before it is set"),
        (("variables", "v0", 1), 10**15, "only part of its variable"),
        (("variables", "v1", 0), "object", "object"),
        (("outputs", 0, 1), [1, 5], "a policy for these spaces"),
        (("ops",), [], "never set"),
        (("ops",), [0] * 100_001, "more than 100,000 ops"),
    ],
)
def test_an_unsound_op_is_refused_by_its_fault(path, value, message, tmp_path):
    description, constants = saved(lambda x: x @ MATRIX)
    with pytest.raises(ValueError, match=f"is damaged.*{message}"):
        load(tmp_path, changed(description, ("trace", *path), value), constants)


def test_absurd_work_is_refused_before_it_begins(tmp_path):
    description, constants = saved(lambda x: x @ MATRIX)
    trace = description["trace"]
    trace["variables"]["big"] = ["float32", 10**12]
    trace["ops"].append(["map", "copy", "float32", ["big", [10**12], [1], 0], 0])
    with pytest.raises(ValueError, match=r"touch 1,000,000,000,.* numbers"):
        load(tmp_path, description, constants)
    side = 6000
    trace["variables"]["big"] = ["float32", side**2]
    repeated = ["v0", [side, side], [0, 0], 0]
    trace["ops"][-1] = [
        "matmul",
        "identity",
        "float32",
        ["big", [side, side], [side, 1], 0],
        repeated,
        repeated,
    ]
    with pytest.raises(ValueError, match=r"take 216,000,000,.* multiplications"):
        load(tmp_path, description, constants)


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("conv", (1,), "relu"),
        ("conv", (2,), "int64"),
        ("conv", (5, 1), [1, 2, 1, 1, 3]),  # the filters' shape
        ("pool", (1,), "max_gradient"),
        ("pool", (4, 2, 5), 0),  # the stride of the windows' channels
    ],
)
def test_an_unsound_conv_or_pool_is_refused(kind, path, value, tmp_path):
    description, constants = saved(convolution())
    at = [op[0] for op in description["trace"]["ops"]].index(kind)
    with pytest.raises(ValueError, match=f"is damaged.*operands of a {kind}"):
        load(tmp_path, changed(description, ("trace", "ops", at, *path), value), constants)


@pytest.mark.parametrize("case", ["attention", "scattered", "ranks", "narrow", "convolution"])
def test_a_file_with_any_one_value_changed_is_refused_or_runs(case, tmp_path):
    description, constants = saved(function_of(case))
    paths = leaf_paths(description)
    generator = np.random.default_rng(0)
    values = [-1, 0, 1, 2, 3, 2**40, 2**70, 0.5, "nan", None, [], {}, "v0", "v1", "int64", "bool", "sum"]
    refusals = 0
    for at in generator.integers(len(paths), size=150):
        damaged = changed(description, paths[at], values[generator.integers(len(values))])
        try:
            policy = load(tmp_path, damaged, constants, compile=True)
            assert policy(observations(3)).shape == (3, WIDTH)
        except (ValueError, IndexError, FloatingPointError):
            refusals += 1
            continue
        assert c_header.render(policy, "policy", "")
        assert onnx_model.render(policy, "policy", "")
    assert 75 < refusals < 150


def test_a_custom_actor_of_format_1_is_supplied_once(tmp_path):
    class Doubled(mt.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    description, _ = saved(lambda x: x)
    del description["trace"]
    description["actions"] |= {"low": [-1] * WIDTH, "high": [1] * WIDTH}
    description |= {"actor": {"layer": "custom", "class": "Doubled"}, "readout": [1.0], "adds_tanh": True}
    description["input"] = {"clip": 1.0, "min_std": 1e-4, "relative_goal": True}
    arrays = {"actor.weight": MATRIX, "actor.bias": MATRIX[0]}
    for part, width in (("observation", WIDTH), ("goal", 0)):
        arrays[f"input.{part}.count"] = np.array(9)
        arrays |= {
            f"input.{part}.{name}": np.full(width, 0.5) for name in ("mean", "variance", "shift", "scale")
        }
    state.write_file(tmp_path / "old", arrays, {"format": 1, "policy": description})

    with pytest.raises(ValueError, match=r"custom layer Doubled.*actor=network"):
        mt.load_policy(tmp_path / "old")
    with pytest.raises(ValueError, match="does not fit the given actor"):
        mt.load_policy(tmp_path / "old", actor=Doubled(5, WIDTH))
    mt.load_policy(tmp_path / "old", actor=Doubled(WIDTH, WIDTH)).save(tmp_path / "new")
    inputs = np.clip((observations(3) - 0.5) * 0.5, -1, 1)
    expected = np.tanh(2 * (inputs @ MATRIX.T + MATRIX[0]))
    np.testing.assert_allclose(mt.load_policy(tmp_path / "new")(observations(3)), expected, atol=1e-6)
