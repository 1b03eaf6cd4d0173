"""Eager code's direct route to NumPy gives what the ops give, and keeps their guards."""

import copy
import itertools
import operator
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minitensor as mt
from minitensor.backends import direct, dispatch, dtypes, ops, recording, reference, selection
from minitensor.backends.cpu import compiled_ops
from minitensor.tensor import ArrayArgument, Number, apply, wrap

UNARY = ("copy", "negative", "abs", "sign", *ops.FLOAT_ONLY[2:])
TERNARY = ("clip", "where", "lerp")
BINARY = [name for name in ops.FUNCTIONS["map"] if name not in UNARY + TERNARY]
VALUES = np.array([[-300.5, -2, -1, 0], [0.25, 1, 3, 2**31 - 1]])


def tensors():
    """Each dtype as a transposed matrix, and a few as a row or a scalar."""
    with np.errstate(all="ignore"):
        matrices = [mt.Tensor(VALUES.astype("int64" if d.kind != "f" else d), d).T for d in dtypes.ALL]
    return [*matrices, mt.Tensor([np.nan, np.inf]), mt.Tensor(2.5, "float64"), mt.Tensor(3)]


def outcome(function, *values):
    try:
        result = function(
            *[x.copy() if isinstance(x, mt.Tensor) and function in IN_PLACE else x for x in values]
        )
    except (TypeError, ValueError, OverflowError) as error:
        return repr(error)
    return result.dtype, result.shape, result.view.contiguous, str(result.tolist())


IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow, operator.ior)


def assign(target, source):
    target = target.copy()
    target[...] = source
    return target


def close_the_direct_route(monkeypatch):
    for name in ("elementwise", "assign", "matmul", "reduce"):
        monkeypatch.setattr(direct, name, lambda *_: None)


def test_the_direct_route_gives_the_bits_and_the_errors_of_the_ops(monkeypatch):
    arrays = tensors()
    operands = [*arrays, True, -2, 300, 0.1, np.float64(0.1), [1, 2], mt.ones(3)]
    pairs = list(itertools.product(arrays, operands))
    calls = [(apply, name, x) for name in UNARY for x in arrays]
    calls += [(apply, name, *order) for name in BINARY for pair in pairs for order in (pair, pair[::-1])]
    calls += [(apply, name, arrays[5], *pair) for name in TERNARY for pair in pairs]
    calls += [(function, *pair) for function in (*IN_PLACE, assign) for pair in pairs]
    calls += [(operator.matmul, x.T, y) for x, y in itertools.product(arrays, arrays)]
    calls += [
        (getattr(mt, name), x.copy(), axis)
        for name, x, axis in itertools.product(("sum", "max", "min"), arrays, (None, 0, -1, ()))
    ]
    directly = [outcome(*call) for call in calls]
    close_the_direct_route(monkeypatch)
    for call, result in zip(calls, directly, strict=True):
        assert result == outcome(*call), call


def random_view(random, tensor):
    """Stepped, reversed, indexed or transposed, and sometimes empty."""
    items = [slice(None), slice(2), slice(2, None), slice(None, None, -2), slice(1, 3), slice(0), 1]
    view = tensor[(*(items[at] for at in random.choice(7, 3, p=[0.1, *[0.18] * 4, 0.02, 0.16])), ...)]
    return view.transpose(random.permutation(view.ndim).tolist())


def random_program(seed):
    """The results of random operations on views of two tensors, which often overlap."""
    random = np.random.default_rng(seed)
    bases = [mt.Tensor(random.integers(-4, 5, (4, 4, 4)), random.choice(dtypes.ALL[:3])) for _ in range(2)]
    functions = [
        *(operator.add, operator.mul, operator.lt, operator.matmul, mt.maximum, *IN_PLACE[:2]),
        lambda a, b: a.__setitem__(..., b) or a,
        lambda a, b: a.copy().sum(-1),
        lambda a, b: a.max(0),
    ]
    results = []
    for _ in range(20):
        a, b = (random_view(random, bases[random.integers(2)]) for _ in range(2))
        function = functions[random.integers(len(functions))]
        results.append(outcome(lambda: function(a, b)))  # noqa: B023
    return results, [(base.tolist(), base.view.buffer.version) for base in bases]


def test_the_direct_route_agrees_with_the_ops_on_random_views(monkeypatch):
    directly = [random_program(seed) for seed in range(100)]
    assert sum(isinstance(result, tuple) for results, _ in directly for result in results) > 1000
    close_the_direct_route(monkeypatch)
    for seed, expected in enumerate(directly):
        assert random_program(seed) == expected, seed


@pytest.mark.parametrize("kind", [Number, ArrayArgument])
def test_a_stand_in_widens_nothing_in_eager_code_either(kind):
    stand_in = wrap(mt.Tensor(0.1, "float64").view, kind)
    assert (mt.ones(2) * stand_in).dtype == mt.exp(stand_in).dtype == "float32"
    assert type(stand_in * 2) is kind


def test_common_operations_build_no_op(monkeypatch):
    x, bias = mt.randn(4, 4), mt.Parameter(mt.zeros(4))
    monkeypatch.setattr(dispatch, "Op", None)
    bias.grad += (mt.tanh(x @ x.T + bias) * (x > 0) / 2).sum(axis=0)
    assert bias.has_gradient.item() == 1


def test_overflow_is_silent_and_the_users_error_state_stays():
    x = mt.full((2, 2), 3e38)
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        results = [x * x, x @ x, x.sum(), x / 0, mt.exp(x), x * 1e300, x.reshape(1, 1, 2, 2) * 2]
        x += x
        assert set(np.geterr().values()) == {"raise"}
    assert all(np.isinf(result.numpy()).all() for result in (*results, x))


def test_threads_compute_at_once():
    x = mt.ones((300, 300))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: (x * n).sum().item(), range(100))) == [90_000 * n for n in range(100)]


@pytest.mark.parametrize("code", ["x + y", "y @ x", "x.__iadd__(y)", "x.__setitem__(..., y)"])
def test_tensors_that_have_kept_their_arrays_are_still_checked(code):
    x = mt.ones((2, 2)) + 1
    with selection.using(selection.named("numpy")):
        foreign = mt.ones((2, 2)) + 1
    with pytest.raises(ValueError, match="mixed backends"):
        eval(code, {"x": x, "y": foreign})
    escaped = []
    mt.capture(lambda: escaped.append(x * 2) or escaped[-1])()
    with pytest.raises(recording.EscapedError):
        eval(code, {"x": x, "y": escaped[0]})


def test_an_update_counts_passes_its_sources_on_and_can_be_undone():
    x, y = mt.ones(2) * 1, mt.ones(2) * 1
    x.view.buffer.sources = {1: 5, 2: 1}
    y.view.buffer.sources = {2: 3}
    assert (x @ (y[:, None] + 1)).sum().view.buffer.sources == {1: 5, 2: 3, -2: 1}
    y += x
    assert (y.view.buffer.version, y.view.buffer.sources) == (1, {1: 5, 2: 3, -2: 1})

    log = recording.UndoLog(exempt=[])
    with recording.logging_to(log):
        y += 1
        made_inside = y * 2
        made_inside += 1
    log.undo()
    assert (y.tolist(), made_inside.tolist()) == ([2, 2], [7, 7])


def test_an_update_reads_overlapping_memory_before_it_writes():
    x = mt.arange(6.0)
    x[1:] += x[:-1]
    x[1:] = x[:-1]
    assert x.tolist() == [0, 0, 1, 3, 5, 7]
    x[1::2] = x[1:4]
    assert x.tolist() == [0, 0, 1, 1, 5, 3]


def test_a_deep_copy_of_a_view_takes_no_array_along():
    view = (mt.ones(3) * 2)[1:].view
    view.keep_array()
    assert copy.deepcopy(view).array is None


def test_a_training_step_does_not_load_numba():
    program = """
import sys
import minitensor as mt
net = mt.MLP([3, 8, 1])
net.compute_gradient(net(mt.randn(4, 3)))
mt.optim.Adam(net.parameters()).step()
mt.MaxPool2d(2)(mt.Conv2d(1, 2, 3)(mt.randn(1, 1, 6, 6)))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def images(*shape):
    """(N, C, H, W) over (N, H, W, C) memory, and its values."""
    n, c, h, w = shape
    tensor = mt.randn(n, h, w, c).transpose(0, 3, 1, 2)
    return tensor, tensor.numpy()


@pytest.mark.kernels
def test_channels_last_images_stay_so(backend, mode):
    x, values = images(2, 3, 4, 5)
    scale = mt.randn(3, 1, 1)

    def results():
        made = [scale * x + 1, x.astype("float64"), mt.ones_like(x), mt.pad(x, 0)]
        assert all(tensor.view.channels_last for tensor in made)
        assert x.copy().view.contiguous
        return made

    expected = [scale.numpy() * values + 1, values, np.ones_like(values), values]
    for result, wanted in zip(mode(results)(), expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, atol=1e-6)


def test_reductions_of_channels_last_images(mode):
    x, values = images(2, 3, 4, 5)
    for count in range(5):
        for axes in itertools.combinations(range(4), count):
            np.testing.assert_allclose(
                mode(lambda axes: x.sum(axes))(axes).numpy(), values.sum(axes), atol=1e-5
            )
    for axis in (None, 0, 1, 2, 3):
        assert mode(lambda axis: x.argmax(axis))(axis).tolist() == values.argmax(axis).tolist()


def test_ops_on_channels_last_images_see_them_flat():
    x, _ = images(2, 3, 4, 5)
    with recording.record(selection.current()) as recorded:
        (x * x).sum((0, 2, 3))
        x.max((2, 3))
    assert [op.kind for op in recorded.ops] == ["map", "reduce", "reduce"]
    assert all(view.contiguous for op in recorded.ops for view in op.views())


def convolve_and_pool(backend):
    mt.set_backend(backend)
    mt.seed(0)
    net = mt.Sequential(mt.Conv2d(4, 16, 3), mt.MaxPool2d(2))
    dx = net.compute_gradient(net(mt.randn(8, 4, 26, 26)))
    return [dx.numpy(), *(parameter.grad.numpy() for parameter in net.parameters())]


def test_a_large_eager_convolution_is_compiled_or_else_done_in_blocks(monkeypatch):
    kinds = set()
    compiled = compiled_ops.CompiledOps
    monkeypatch.setattr(
        compiled_ops, "CompiledOps", lambda ops, *rest: kinds.add(ops[0].kind) or compiled(ops, *rest)
    )
    monkeypatch.setattr(reference, "_LARGEST_BLOCK", 5000)
    for ours, theirs in zip(convolve_and_pool("cpu"), convolve_and_pool("numpy"), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-3)
    assert kinds == {"conv", "pool"}
