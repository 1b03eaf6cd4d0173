"""The NumPy functions that are made of several ops, against NumPy: eager and captured, on every backend."""

import math

import numpy as np
import pytest

import minitensor as mt
from minitensor.backends import recording, selection

pytestmark = pytest.mark.kernels
DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool")
CASES = 12


def random_values(random, shape, dtype):
    low = 0 if dtype in ("uint8", "bool") else -3
    values = random.uniform(low, 3, shape)
    return np.asarray(values > 1.5 if dtype == "bool" else values).astype(dtype)


def cases(least_axes=0, least_length=0):
    """Seeded (random, array, tensor) triples. The tensors are transposed, stepped and reversed views."""
    for seed in range(CASES):
        random = np.random.default_rng(seed)
        lengths = [least_length, 1, 2, 3, 3, 4, 5, 7]
        shape = random.choice(lengths, max(seed % 5, least_axes))
        steps = random.choice([1, 1, 2, -1], len(shape))
        array = random_values(random, shape * abs(steps), DTYPES[seed % len(DTYPES)])
        key = (*(slice(None, None, int(step)) for step in steps), ...)
        order = random.permutation(len(shape)).tolist()
        yield random, array[key].transpose(order), mt.Tensor(array, array.dtype)[key].transpose(order)


def run(mode, function):
    """Tensors come through the closure, since an argument would be copied and lose its strides."""
    return mode(function)()


def same(tensor, expected):
    expected = np.asarray(expected)
    assert tensor.shape == expected.shape
    assert tensor.dtype == ("int64" if expected.dtype == "uint64" else expected.dtype)
    if expected.dtype.kind == "f":
        tolerance = 1e-5 if expected.dtype == "float32" else 1e-12
        np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(tensor.numpy(), expected.astype(tensor.dtype))


def check(mode, tensor, array, name, *args, **kwargs):
    result = run(mode, lambda: getattr(mt, name)(tensor, *args, **kwargs))
    same(result, getattr(np, name)(array, *args, **kwargs))


def some_axis(random, ndim):
    return None if not ndim or random.random() < 0.2 else int(random.integers(-ndim, ndim))


def some_axes(random, ndim):
    chosen = random.permutation(ndim)[: random.integers(ndim + 1)]
    return tuple(int(axis - ndim * random.integers(2)) for axis in chosen)


def ops_of(function):
    with recording.record(selection.current()) as recorded:
        function()
    return recorded.ops


def test_along_one_axis(backend, mode):
    for random, array, tensor in cases():
        axis = some_axis(random, array.ndim)
        check(mode, tensor, array, "cumsum", axis)
        check(mode, tensor, array, "argsort", axis, kind="stable")


def test_prod(backend, mode):
    for random, array, tensor in cases():
        check(mode, tensor, array, "prod", some_axes(random, array.ndim), keepdims=random.random() < 0.5)


@pytest.mark.parametrize(
    "name", ["sum", "max", "min", "any", "all", "argmax", "argmin", "mean", "var", "std"]
)
def test_reductions_as_functions(name):
    for random, array, tensor in cases(least_length=1):
        if name in ("mean", "var", "std"):
            array, tensor = array.astype("float64"), tensor.astype("float64")
        axis = (some_axis if name.startswith("arg") else some_axes)(random, array.ndim)
        check(lambda function: function, tensor, array, name, axis, keepdims=random.random() < 0.5)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "cumsum"])
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_a_dtype_applies_to_the_elements_and_the_result(name, dtype, mode):
    array = np.array([[1.5, 2.5, -3.75], [4, 5.5, 6]], np.float32)
    check(mode, mt.Tensor(array), array, name, 1, dtype)


def test_cumsum_and_prod_of_every_short_length():
    for length in range(20):
        array = np.arange(1, length + 1)
        same(mt.Tensor(array).cumsum(), array.cumsum())
        same(mt.Tensor(array).prod(), array.prod())


@pytest.mark.parametrize("name", ["cumsum", "prod"])
def test_a_long_axis_takes_few_ops_and_linear_work(name):
    x = mt.ones(100_001)
    ops = ops_of(getattr(x, name))
    assert len(ops) <= 4 * math.log2(x.size)
    assert sum(op.outputs[0].size for op in ops) <= 4 * x.size


def test_cumsum_does_not_drift():
    assert mt.full(1_000_000, 0.1).cumsum()[-1].item() == pytest.approx(1e5, rel=1e-6)


def test_argsort_keeps_ties_in_order_and_puts_nans_last(backend, mode):
    argsort = mode(lambda x: x.argsort())
    assert argsort(mt.Tensor([math.nan, 1, 0, 1, -math.inf, math.nan])).tolist() == [4, 2, 1, 3, 0, 5]
    assert argsort(mt.Tensor([5.0, 4, 3, 2, 1, 0])).tolist() == [5, 4, 3, 2, 1, 0]
    assert argsort(mt.Tensor([2**60 + 1, 2**60])).tolist() == [1, 0]


def test_rearranging(mode):
    for random, array, tensor in cases(least_axes=1):
        first, second = map(int, random.integers(-array.ndim, array.ndim, 2))
        check(mode, tensor, array, "swapaxes", first, second)
        check(mode, tensor, array, "ravel")
        check(mode, tensor, array, "transpose")
        check(mode, tensor, array, "transpose", random.permutation(array.ndim).tolist())
        check(mode, tensor, array, "reshape", array.shape[::-1])
        check(mode, tensor, array, "squeeze")
        check(mode, tensor, array, "expand_dims", first)
        check(mode, tensor, array, "expand_dims", (-1, 0))
        for cuts in (max(array.shape[first], 1), [1, -1, 9], []):
            parts = run(mode, lambda: mt.split(tensor, cuts, first))  # noqa: B023
            for part, expected in zip(parts, np.split(array, cuts, first), strict=True):
                same(part, expected)


def test_views_share_memory_where_numpys_do():
    x = mt.zeros((2, 4))
    for view in (x.ravel(), x.swapaxes(0, 1), mt.expand_dims(x, 1), *mt.split(x, 2, axis=1)):
        view += 1
    strided = x[:, ::2].ravel()
    strided += 1
    assert x.tolist() == [[4] * 4] * 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_round_is_numpys_to_the_bit(backend, mode, dtype):
    edges = [
        0.49999997,
        0.5,
        1.5,
        2.5,
        2**23 - 0.5,
        2**23 + 1,
        2**52 - 0.5,
        2**52 + 1,
        1e30,
        math.inf,
        math.nan,
    ]
    values = np.array([*edges, 0, 0.125, 25, 35, *np.random.default_rng(0).normal(0, 30, 50)], dtype)
    values = np.concatenate([values, -values])
    for decimals in (0, 2, -1):
        rounded = mode(mt.round)(mt.Tensor(values, dtype), decimals)
        assert rounded.dtype == dtype
        np.testing.assert_array_equal(rounded.numpy(), values.round(decimals))


def test_round_of_integers(mode):
    array = np.array([-25, -14, 5, 15, 26], np.int32)
    for decimals in (1, 0, -1):
        check(mode, mt.Tensor(array), array, "round", decimals)


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_classifying_numbers(backend, mode, name):
    floats = [0, -1, math.inf, -math.inf, math.nan, 3e38]
    for array in (
        np.float32(floats),
        np.float64([*floats, 1e300]),
        np.int64([0, -(2**63)]),
        np.bool_([0, 1]),
    ):
        check(mode, mt.Tensor(array, array.dtype), array, name)


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [
        ("matmul", (5, 3, 4), (5, 4, 2)),
        ("matmul", (3, 4), (2, 3, 4, 19)),
        ("matmul", (2, 1, 3, 4), (3, 4, 2)),
        ("matmul", (4,), (3, 4, 2)),
        ("matmul", (1, 3, 4), (1, 4, 2)),
        ("matmul", (0, 3, 4), (1, 4, 2)),
        ("matmul", (2, 3, 0), (2, 0, 2)),
        ("dot", (), (2, 3)),
        ("dot", (2, 3), ()),
        ("dot", (4,), (4,)),
        ("dot", (2, 3, 4), (4, 2)),
        ("dot", (2, 3, 4), (5, 4, 2)),
        ("dot", (4,), (2, 0, 4, 2)),
    ],
)
def test_products(backend, mode, name, left, right):
    random = np.random.default_rng(0)
    for dtype in ("float32", "int32"):
        a = random_values(random, left, dtype)
        b = random_values(random, right[::-1], dtype)
        x, y = mt.Tensor(a), mt.Tensor(b).T
        same(run(mode, lambda: getattr(mt, name)(x, y)), getattr(np, name)(a, b.T))  # noqa: B023


def test_a_batch_of_small_products_is_one_op():
    a, b = mt.zeros((50, 20, 3, 4)), mt.zeros((50, 20, 5, 4))
    assert [op.kind for op in ops_of(lambda: a @ b.swapaxes(-1, -2))] == ["conv"]


@pytest.mark.parametrize("padding", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(backend, mode, padding):
    for random, array, tensor in cases(least_axes=1, least_length=int(padding != "constant")):
        widths = random.integers(0, 5, [(), (2,), (array.ndim, 2)][random.integers(3)]).tolist()
        options = {}
        if padding == "constant":
            values = random.integers(0, 9, [(), (2,), (array.ndim, 2)][random.integers(3)])
            options["constant_values"] = values.tolist()
        check(mode, tensor, array, "pad", widths, padding, **options)


def test_float_arguments_may_change_between_calls(backend, mode):
    pad = mode(lambda low, high: mt.pad(mt.ones(1), 1, constant_values=(low, high)))
    linspace = mode(lambda low, high: mt.linspace(low, high, 3))
    for low, high in ((0.0, 1.0), (-2.0, 4.0)):
        assert pad(low, high).tolist() == [low, 1, high]
        assert linspace(low, high).tolist() == [low, (low + high) / 2, high]


def test_constructors(backend, mode):
    for args in ((3,), (2, 4), (4, 2, -1), (3, 3, 5), (0,)):
        same(mode(mt.eye)(*args), np.eye(*args, dtype="float32"))
    same(mt.eye(2, dtype="bool"), np.eye(2, dtype="bool"))
    for args in ((0, 1), (3, -2, 7, False), (1, 2, 1), (1, 2, 0), ([0, 1], 5, 3)):
        same(mode(mt.linspace)(*args), np.linspace(*args, dtype="float32"))
    values, step = mt.linspace([0, 1], 5, 3, retstep=True, axis=-1)
    assert (values.tolist(), step.tolist()) == ([[0, 2.5, 5], [1, 3, 5]], [2.5, 2])
    same(mt.linspace(-3, 4, 6, dtype="int64"), np.linspace(-3, 4, 6, dtype="int64"))


def test_permutations_are_fresh_and_the_same_on_every_backend(backend, mode):
    rows = np.arange(40).reshape(20, 2)

    def draws(function):
        mt.seed(3)
        return [[part.tolist() for part in function(mt.Tensor(rows))] for _ in range(2)]

    def shuffled(x):
        return mt.permutation(20), mt.permutation(x), mt.permutation(0)

    first, second = draws(mode(shuffled))
    assert first[0] != second[0]
    assert sorted(first[0]) == list(range(20))
    assert sorted(first[1]) == rows.tolist() != first[1]
    with selection.using(selection.named("numpy")):
        assert draws(shuffled) == [first, second]


def test_every_permutation_is_as_likely():
    _, counts = np.unique([mt.permutation(3).tolist() for _ in range(600)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert counts.min() > 70


@pytest.mark.parametrize(
    ("code", "error", "message"),
    [
        ("x.cumsum(2)", ValueError, "axis 2 is out of range"),
        ("x.cumsum((0, 1))", TypeError, "one whole number"),
        ("x.argsort(kind='fast')", ValueError, "unknown kind of sort"),
        ("x.swapaxes(0, -3)", ValueError, "axis -3 is out of range"),
        ("x.round(0.5)", TypeError, "decimals must be a whole number"),
        ("x.dot(x)", ValueError, r"\(2, 3\) and \(2, 3\)"),
        ("x.dot(mt.ones((2, 2, 2)))", ValueError, r"\(2, 3\) and \(2, 2, 2\)"),
        ("mt.ones((2, 3, 3)) @ mt.ones((4, 3, 3))", ValueError, r"\(2, 3, 3\) and \(4, 3, 3\)"),
        ("mt.split(x, 2, axis=1)", ValueError, "into 2 equal parts"),
        ("mt.split(x, 0)", ValueError, "at least 1"),
        ("mt.expand_dims(x, (0, 0))", ValueError, "twice"),
        ("mt.pad(x, -1)", ValueError, "not negative"),
        ("mt.pad(x, (1, 1, 2, 2))", ValueError, "a pair for each of 2 axes"),
        ("mt.pad(x, 1, 'replicate')", ValueError, "unknown padding mode"),
        ("mt.pad(x[:0], 1, 'edge')", ValueError, "empty axis 0"),
        ("mt.linspace(0, 1, 2.5)", TypeError, "num must be a whole number"),
        ("mt.eye(-1)", ValueError, "negative length"),
        ("mt.permutation(-1)", ValueError, "at least 0"),
        ("mt.permutation(x[0, 0])", TypeError, "got a scalar"),
    ],
)
def test_bad_input(mode, code, error, message):
    with pytest.raises(error, match=message):
        mode(lambda x: eval(code, {"mt": mt, "x": x}))(mt.ones((2, 3)))
