from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from safetensors import numpy as safetensors

import minitensor as mt
from minitensor import nested, state


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | mt.Tensor):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(expected), strict=True)
    else:
        assert repr(got) == repr(expected)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


@pytest.mark.kernels
def test_structure_and_types_come_back(backend, path):
    checkpoint = {
        "a.b": np.ones(1),
        "a": {"b": np.zeros(2, np.int8), 1: np.arange(6).reshape(2, 3).T, "1": np.zeros((0, 2)), "": {}},
        "__metadata__": np.array(True),
        "\ud800": np.ones(1, np.float16),
        "plain": [None, True, 3, 2**100, -0.0, float("nan"), -float("inf"), 0.1, "dict", "é\0"],
        "containers": ([], (), ["list"], [0.5, 0.4], {(1, "x"): None, np.int64(2): 2}),
        "tensors": [mt.Tensor([0.1], "float64"), mt.Tensor(3), mt.Tensor([True])],
        "scalars": [np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.bool_(True)],
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    mt.save(checkpoint, path)
    assert_same(mt.load(path), checkpoint)


def test_training_resumes_and_other_programs_find_the_arrays(path):
    net = mt.MLP([2, 3, 1])
    optimizer = mt.optim.Adam(net.parameters(), lr=0.5)
    mt.save({"model": OrderedDict(net.state_dict()), "optimizer": optimizer.state_dict(), "epoch": 3}, path)
    other = mt.MLP([2, 3, 1])
    other_optimizer = mt.optim.Adam(other.parameters())
    checkpoint = mt.load(path)
    other.load_state_dict(checkpoint["model"])
    other_optimizer.load_state_dict(checkpoint["optimizer"])
    assert_same(other.state_dict(), net.state_dict())
    assert (other_optimizer.lr, checkpoint["epoch"]) == (0.5, 3)
    assert_same(safetensors.load_file(path)["model.0.weight"], net[0].weight.numpy())


def test_a_flat_dict_of_numbers_is_still_arrays(path):
    mt.save({"w": mt.ones(2), "epoch": 3, "history": [0.5, 0.4]}, path)
    expected = {"w": np.ones(2, np.float32), "epoch": np.array(3), "history": np.array([0.5, 0.4])}
    assert_same(mt.load(path), expected)
    assert "structure" not in state.read_header(path)


def holding_itself():
    loop = []
    loop += [loop, loop]
    return loop


def doubled(times):
    return [0.5] if times == 0 else [doubled(times - 1)] * 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": {"b": [1, {2}]}}, r"cannot save 'a'\['b'\]\[1\]: it is of type set"),
        (lambda: {"model": mt.MLP([1, 1])}, r"'model': it is of type MLP.*Save its state_dict\(\)"),
        (lambda: {"names": np.array(["x"])}, "'names': it is an array of <U1"),
        (lambda: {"a": {"b": namedtuple("Pair", "x y")(1, 2)}}, "of type Pair"),
        (lambda: {"a": {b"key": 1}}, "of type bytes"),
        (lambda: {"loop": holding_itself()}, "'loop'.*holds itself"),
        (lambda: {"wide": doubled(50)}, "'wide'.*as text"),
        (lambda: {"text": ["x" * 1000] * 1000}, "'text'.*as text"),
        (lambda: [np.ones(1)], "takes a state dict first"),
    ],
)
def test_anything_else_is_refused_and_the_old_file_stays(path, monkeypatch, make, message):
    monkeypatch.setattr(nested, "MAX_TEXT_BYTES", 100_000)
    mt.save({"epoch": None}, path)
    with pytest.raises((TypeError, ValueError), match=message):
        mt.save(make(), path)
    assert mt.load(path) == {"epoch": None}


@pytest.mark.parametrize(
    "value",
    [["set"], ["array", "missing"], ["scalar", "object", 1], ["list", ["tensor", "w"], ["tensor", "w"]], {}],
)
def test_a_damaged_structure_is_refused(path, value):
    state.write_file(path, {"w": np.ones(1)}, {"structure": ["dict", "key", value]})
    with pytest.raises(ValueError, match="is damaged: its structure"):
        mt.load(path)
