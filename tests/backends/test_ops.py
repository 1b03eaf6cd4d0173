"""Every op replayed on every backend, against the reference, at awkward sizes and strides.

On `cpu`, each also runs on two and three threads, which must give the same bits as one.
"""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minitensor.backends import dispatch, dtypes, ops, recording, selection
from minitensor.backends.cpu.compiled_ops import Plan
from minitensor.backends.memory import View
from minitensor.backends.ops import Op
from minitensor.backends.program import Program

pytestmark = pytest.mark.kernels

# Around the vector widths, the matmul tile and panel, and the map kernel's chunk.
LENGTHS = st.sampled_from([1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33, 63, 65, 100])
LONG = st.one_of(LENGTHS, LENGTHS, st.sampled_from([255, 256, 257, 385, 513, 1025]))
FLOATS = st.sampled_from([dtypes.FLOAT32, dtypes.FLOAT64])
ARITHMETIC = st.sampled_from([dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT64])
ANY_DTYPE = st.sampled_from(dtypes.ALL)
SEEDS = st.integers(0, 2**32 - 1)
LAYOUTS = st.sampled_from(["dense", "dense", "padded", "transposed", "stepped", "reversed"])
MARGIN = 3  # elements on each side of an operand, to catch stray writes


class Operand:
    """Random values under some layout, inside a larger buffer."""

    def __init__(self, seed, shape, dtype, layout="dense", values=None, special=False, density=0.8):
        self.shape, self.layout = tuple(shape), layout if shape else "dense"
        self.whole = {
            "padded": (*shape[:-1], shape[-1] + 5) if shape else (),
            "stepped": tuple(2 * n for n in shape),
            "transposed": tuple(shape[::-1]),
        }.get(self.layout, self.shape)
        random, size = np.random.default_rng(seed), int(np.prod(self.whole)) + 2 * MARGIN
        if dtype.kind == "f":
            self.memory = (random.normal(size=size) * (random.random(size) < density)).astype(dtype)
            if special:
                self.memory[random.integers(size, size=size // 8)] = random.choice([np.nan, np.inf, -np.inf])
        else:
            low = -9 if dtype.kind == "i" else 0
            self.memory = random.integers(low, 2 if dtype.kind == "b" else 10, size).astype(dtype)
        if values is not None:
            self.memory[MARGIN:-MARGIN] = np.ravel(values)

    def on(self, backend):
        flat = recording.constant(backend, self.memory)
        view = flat.sliced([slice(MARGIN, -MARGIN)]).reshaped(self.whole)
        ndim = len(self.shape)
        if self.layout == "transposed":
            return view.permuted(range(ndim)[::-1])
        cuts = {"stepped": [slice(None, None, 2)] * ndim, "reversed": [slice(None, None, -1)] * ndim}
        return view.sliced(cuts.get(self.layout, [slice(n) for n in self.shape]))


class Strided(Operand):
    """Random values under any strides: overlapping, zero or negative."""

    def __init__(self, seed, shape, strides, dtype, special=False):
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        super().__init__(seed, [1 + sum(map(abs, reaches))], dtype, special=special)
        self.shape, self.strides = tuple(shape), tuple(strides)
        self.offset = MARGIN - sum(reach for reach in reaches if reach < 0)
        if dtype == dtypes.UINT8:
            self.memory[::7] = 255  # negative, if it were read as signed

    def on(self, backend):
        return View(recording.constant(backend, self.memory).buffer, self.shape, self.strides, self.offset)


def scrambled_strides(random, shape, keeps_last):
    """Strides under which no elements overlap, with the axes in any order, spaced out or reversed."""
    free_axes = len(shape) - keeps_last
    strides = [1] * len(shape)
    step = shape[-1] if keeps_last else 1
    order = random.permutation(free_axes) if random.random() < 0.6 else reversed(range(free_axes))
    for axis in order:
        step += int(random.random() < 0.2)
        strides[axis] = -step if random.random() < 0.2 else step
        step *= shape[axis]
    return strides


def scrambled(seed, shape, dtype, keeps_last=True, special=False):
    strides = scrambled_strides(np.random.default_rng(seed), shape, keeps_last)
    return Strided(seed, shape, strides, dtype, special)


def outcome(backend, replayed, kind, function, dtype, outputs, inputs, threads=None):
    """Each operand's whole buffer after the op."""
    views = {id(x): x.on(backend) for x in (*outputs, *inputs) if isinstance(x, Operand)}
    op = Op(kind, function, dtype, *(tuple(views.get(id(x), x) for x in xs) for xs in (outputs, inputs)))
    if replayed:
        with recording.record(backend) as recorded:
            recording.emit(op)
        program = Program(recorded, [])
        program.run.compiled.run(Plan(threads), 1) if threads else program.run(1)
    else:
        recording.emit(op)
    return [backend.read(View(view.buffer, (view.buffer.size,), (1,))) for view in views.values()]


def differing(these, those):
    """The pairs whose bits differ. Most buffers are inputs, and NumPy's assertions are slow on large ones."""
    return [(a, b) for a, b in zip(these, those, strict=True) if a.tobytes() != b.tobytes()]


@pytest.fixture
def check(backend):
    def compare(*op, terms=1, scale=1):
        actual = outcome(selection.named(backend), True, *op)
        for threads in (2, 3) if backend == "cpu" else ():
            for got, expected in differing(outcome(selection.named(backend), True, *op, threads), actual):
                np.testing.assert_equal(got, expected)
        for got, expected in differing(actual, outcome(selection.named("numpy"), False, *op)):
            if expected.dtype.kind != "f":
                np.testing.assert_array_equal(got, expected)
                continue
            tolerance = 4e-6 if dtypes.FLOAT32 in (op[2], expected.dtype) else 1e-13
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * terms**0.5 * scale)

    return compare


def arity(function):
    if function in ("clip", "where", "lerp"):
        return 3
    unary = {"copy", "negative", "abs", "sign", *ops.FLOAT_ONLY} - {"divide", "power"}
    return 1 if function in unary else 2


@pytest.mark.parametrize("function", ops.FUNCTIONS["map"])
@settings(max_examples=25)
@given(data=st.data(), seed=SEEDS)
def test_map(check, function, data, seed):
    choices = FLOATS if function in ops.FLOAT_ONLY else ARITHMETIC
    dtype = dtypes.INT64 if function in ops.BITWISE else data.draw(choices)
    shape = data.draw(st.one_of(st.lists(LENGTHS, max_size=2), st.tuples(LONG), st.just((3, 2, 5, 37))))
    # Floats are never narrowed to integers here: that is undefined for a NaN. test_cast covers the rest.
    sources = st.sampled_from([dtype] * 3 + [d for d in dtypes.ALL if dtype.kind == "f" or d.kind != "f"])
    inputs = []
    for position in range(arity(function)):
        form = data.draw(st.sampled_from(["full", "full", "broadcast", "number"]))
        if form == "number":
            inputs.append(data.draw(st.sampled_from([-2, 0, 3] if dtype.kind == "i" else [-1.5, 0.0, 2])))
            continue
        own = [n if form == "full" or data.draw(st.booleans()) else 1 for n in shape]
        inputs.append(Operand(seed + position, own, data.draw(sources), data.draw(LAYOUTS), special=True))
    result = data.draw(st.sampled_from([dtype, dtype, dtypes.FLOAT32, dtypes.BOOL]))
    out = Operand(seed + 3, shape, result, data.draw(LAYOUTS))
    if isinstance(inputs[0], Operand) and data.draw(st.booleans()):
        inputs[0] = out if result == dtype else inputs[0]  # in place
    check("map", function, dtype, [out], inputs)


@given(source=ANY_DTYPE, target=ANY_DTYPE, length=LONG, layouts=st.tuples(LAYOUTS, LAYOUTS), seed=SEEDS)
def test_cast(check, source, target, length, layouts, seed):
    x = Operand(seed, [length], source, layouts[0])
    x.memory = np.abs(x.memory * x.memory) if target == dtypes.UINT8 else x.memory
    check("map", "copy", dtypes.arithmetic(source), [Operand(seed, [length], target, layouts[1])], [x])


@pytest.mark.parametrize("function", ops.FUNCTIONS["matmul"])
@settings(max_examples=120)
@given(data=st.data(), m=LONG, n=LENGTHS, k=LONG, dtype=FLOATS, seed=SEEDS)
def test_matmul(check, function, data, m, n, k, dtype, seed):
    m, n = (n, m) if data.draw(st.booleans()) else (m, n)
    a, b = (
        Operand(seed, [m, k], dtype, data.draw(LAYOUTS)),
        Operand(seed + 1, [k, n], dtype, data.draw(LAYOUTS)),
    )
    out = Operand(seed + 2, [m, n], dtype, data.draw(st.sampled_from(["dense", "padded"])))
    bias = Operand(seed + 3, [n], dtype)
    bias.on = lambda backend: Operand.on(bias, backend).broadcast((m, n))
    choices = [[Operand(seed + 4, [m, n], dtype, "padded")], [bias]]
    addend = data.draw(st.sampled_from(choices if function == "gate" else [*choices, [], [out]]))
    check("matmul", function, dtype, [out], [a, b, *addend], terms=k)


@pytest.mark.parametrize("density", [0, 0.03, 0.3, 0.6, 1])
@settings(max_examples=12)
@given(
    data=st.data(),
    m=st.sampled_from([5, 37, 133, 270]),
    n=st.sampled_from([31, 64, 70, 129]),
    k=st.sampled_from([1, 7, 64, 65, 200, 300]),
    dtype=FLOATS,
    seed=SEEDS,
)
def test_matmul_at_each_density(check, density, data, m, n, k, dtype, seed):
    layouts = st.sampled_from(["dense", "transposed", "padded"])
    a = Operand(seed, [m, k], dtype, data.draw(layouts), density=density)
    b, out = Operand(seed + 1, [k, n], dtype, data.draw(layouts)), Operand(seed + 2, [m, n], dtype, "padded")
    if data.draw(st.booleans()):
        a.memory[seed % a.memory.size] = np.nan
    function, extra = data.draw(
        st.sampled_from([("identity", [out]), ("relu", []), ("gate", [Operand(seed + 3, [m, n], dtype)])])
    )
    check("matmul", function, dtype, [out], [a, b, *extra], terms=k)


@pytest.mark.parametrize("density", [0.2, 1])
def test_matmul_wider_than_one_block_of_strips(check, density):
    a, b = Operand(0, [140, 9], dtypes.FLOAT32, density=density), Operand(1, [9, 2100], dtypes.FLOAT32)
    check("matmul", "relu", dtypes.FLOAT32, [Operand(2, [140, 2100], dtypes.FLOAT32)], [a, b], terms=9)


@pytest.mark.parametrize("function", ["identity", "relu", "tanh"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 40), (40, 40), (40, 1)])
@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_weight_surfaces_even_against_zeros(check, function, rows, depth, layout, bad):
    x, out = Operand(0, [rows, depth], dtypes.FLOAT32, density=0), Operand(2, [rows, 150], dtypes.FLOAT32)
    weights = Operand(1, [depth, 150], dtypes.FLOAT32, layout)
    weights.memory[77] = bad
    check("matmul", function, dtypes.FLOAT32, [out], [x, weights, out])


# The lengths of a conv's rows or terms. Their products lie around the sizes of tiles and panels.
THREE_AXES = st.sampled_from(
    [
        (1, 1, 1),
        (1, 1, 5),
        (3, 1, 1),
        (1, 7, 1),
        (3, 3, 1),
        (2, 2, 8),
        (3, 1, 11),
        (3, 3, 7),
        (5, 13, 1),
        (2, 3, 17),
    ]
)
LONG_THREE_AXES = st.one_of(THREE_AXES, THREE_AXES, st.sampled_from([(3, 3, 64), (1, 1, 257), (5, 11, 19)]))


def check_conv(check, function, a, b, addend_form, seed):
    dtype = b.memory.dtype
    shape = (*a.shape[:4], b.shape[-1])
    out = scrambled(seed + 2, shape, dtype)
    addends = {
        "none": [],
        "bias": [Strided(seed + 3, shape, (shape[-1], 0, 0, 0, 1), dtype)],
        "whole": [scrambled(seed + 3, shape, dtype)],
        "out": [out],
    }
    scale = 255 if a.memory.dtype == dtypes.UINT8 else 2
    terms = np.prod(a.shape[4:])
    check("conv", function, dtype, [out], [a, b, *addends[addend_form]], terms=terms, scale=scale)


ADDEND_FORMS = st.sampled_from(["none", "bias", "whole", "out"])


@pytest.mark.parametrize("function", ops.FUNCTIONS["conv"])
@settings(max_examples=50)
@given(data=st.data(), groups=st.integers(1, 3), n=LENGTHS, dtype=FLOATS, addend=ADDEND_FORMS, seed=SEEDS)
def test_conv_under_any_strides(check, function, data, groups, n, dtype, addend, seed):
    rows, terms = data.draw(st.permutations([data.draw(THREE_AXES), data.draw(LONG_THREE_AXES)]))
    random = np.random.default_rng(seed)
    a_strides = random.choice([0, 1, 1, -1, 2, 3, -5, 17, 40], 7).tolist()
    a_dtype = data.draw(st.sampled_from([dtype, dtype, dtypes.UINT8]))
    a = Strided(seed, (groups, *rows, *terms), a_strides, a_dtype)
    b = scrambled(seed + 1, (groups, *terms, n), dtype, keeps_last=data.draw(st.booleans()))
    if data.draw(st.booleans()):  # one filter for all the groups
        b.strides = (0, *b.strides[1:])
    check_conv(check, function, a, b, addend, seed)


@pytest.mark.parametrize("product", ["forward", "weight gradient"])
@settings(max_examples=40)
@given(
    rows=st.sampled_from([(1, 1, 1), (1, 5, 7), (3, 4, 4), (2, 9, 13), (7, 6, 25)]),
    kernel=st.sampled_from([(1, 1), (3, 3), (2, 5), (4, 4)]),
    channels=st.sampled_from([1, 3, 4, 16, 33]),
    stride=st.integers(1, 3),
    channels_are_last=st.booleans(),
    n=LENGTHS,
    dtype=FLOATS,
    is_uint8=st.booleans(),
    addend=ADDEND_FORMS,
    seed=SEEDS,
)
def test_conv_over_an_images_windows(
    check, product, rows, kernel, channels, stride, channels_are_last, n, dtype, is_uint8, addend, seed
):
    height, width = (stride * (places - 1) + size for places, size in zip(rows[1:], kernel, strict=True))
    down, right, deeper = (width * channels, channels, 1) if channels_are_last else (width, 1, height * width)
    row_strides = (height * width * channels, stride * down, stride * right)
    terms, term_strides = (*kernel, channels), (down, right, deeper)
    if product == "weight gradient":
        rows, row_strides, terms, term_strides = terms, term_strides, rows, row_strides
    a = Strided(
        seed, (1, *rows, *terms), (0, *row_strides, *term_strides), dtypes.UINT8 if is_uint8 else dtype
    )
    check_conv(check, "identity", a, Operand(seed + 1, (1, *terms, n), dtype), addend, seed)


@pytest.mark.parametrize("function", ops.FUNCTIONS["conv"])
@pytest.mark.parametrize("holder", ["a", "b"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_in_a_conv_reaches_its_own_outputs_and_no_others(check, function, holder, bad):
    a = Operand(0, (2, 1, 5, 7, 3, 3, 5), dtypes.FLOAT32, density=0.5)
    b = Operand(1, (2, 3, 3, 5, 37), dtypes.FLOAT32, density=0.5)
    memory = {"a": a, "b": b}[holder].memory
    memory[: MARGIN + 1] = memory[-MARGIN - 1 :] = memory[1000] = bad
    check_conv(check, function, a, b, "bias", seed=0)


@pytest.mark.parametrize("function", ops.FUNCTIONS["pool"])
@settings(max_examples=50)
@given(
    places=THREE_AXES,
    window=st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 4), (5, 2)]),
    n=LENGTHS,
    dtype=FLOATS,
    values=st.sampled_from(["distinct", "tied", "special", "all -inf"]),
    seed=SEEDS,
)
def test_pool(check, function, places, window, n, dtype, values, seed):
    strides = n * np.random.default_rng(seed).choice([0, 1, 1, 2, -1, 7, 20], 5)
    windows = Strided(seed, (*places, *window, n), (*strides.tolist(), 1), dtype, special=values == "special")
    if values == "tied":
        windows.memory = np.round(windows.memory)
    elif values == "all -inf":
        windows.memory[...] = -np.inf
    pooled = scrambled(seed + 1, (*places, n), dtype, special=values == "special")
    if function == "max":
        check("pool", function, dtype, [pooled], [windows])
    else:
        check("pool", function, dtype, [scrambled(seed + 2, windows.shape, dtype)], [windows, pooled])


@pytest.mark.parametrize("function", ops.FUNCTIONS["reduce"])
@settings(max_examples=40)
@given(
    shape=st.one_of(st.tuples(st.integers(1, 3), LONG, LENGTHS), st.sampled_from([(2, 9001, 1), (70, 5, 1)])),
    dtype=ARITHMETIC,
    special=st.booleans(),
    seed=SEEDS,
)
def test_reduce(check, function, shape, dtype, special, seed):
    out = Operand(seed, shape[::2], dtypes.INT64 if function.startswith("arg") else dtype)
    check("reduce", function, dtype, [out], [Operand(seed, shape, dtype, special=special)], terms=shape[1])


@pytest.mark.parametrize(
    ("kind", "function"), [(k, f) for k in ("gather", "scatter") for f in ops.FUNCTIONS[k]]
)
@settings(max_examples=40)
@given(data=st.data(), rows=LENGTHS, width=LENGTHS, count=LONG, seed=SEEDS)
def test_gather_and_scatter(check, kind, function, data, rows, width, count, seed):
    dtype = data.draw(ARITHMETIC if function == "add" else ANY_DTYPE)
    table = Operand(seed, [rows, width], dtype, data.draw(st.sampled_from(["dense", "padded"])))
    picks = np.random.default_rng(seed).integers(0 if function == "strict" else -rows, rows, count)
    index, values = Operand(0, [count], dtypes.INT64, values=picks), Operand(seed + 1, [count, width], dtype)
    out, source = (values, table) if kind == "gather" else (table, values)
    check(kind, function, dtype, [out], [source, index], terms=count)


@pytest.mark.parametrize("function", ops.FUNCTIONS["random"])
@settings(max_examples=25)
@given(length=LONG, dtype=FLOATS, key=st.integers(-(2**63), 2**63 - 1), counter=st.integers(0, 2**62))
def test_random(check, function, length, dtype, key, counter):
    state = Operand(0, [2], dtypes.INT64, values=[key, counter])
    check("random", function, dtype, [Operand(0, [length], dtype)], [state])


@pytest.mark.parametrize(("kind", "function"), [(k, f) for k in ("sgd", "adam") for f in ops.FUNCTIONS[k]])
@settings(max_examples=25)
@given(length=LONG, dtype=FLOATS, steps=st.sampled_from([1, 2, 1000]), received=st.integers(0, 1), seed=SEEDS)
def test_optimiser_step(check, kind, function, length, dtype, steps, received, seed):
    moments = {"plain": 0, "decaying": 0, "momentum": 1, "nesterov": 1, "adam": 2, "amsgrad": 3}[function]
    outputs = [Operand(seed + i, [length], dtype) for i in range(2 + moments)]
    for squares in outputs[3:]:
        squares.memory = squares.memory**2 + dtype.type(0.1)
    values = [0.01, -1, 0.1, 0.9, 0.2] if kind == "sgd" else [0.01, -1, 0.1, 0.2, 0.9, 0.99, 1e-6]
    counters = [Operand(0, [], dtypes.INT64, values=[value]) for value in (steps, received)]
    check(
        kind, function, dtype, outputs, [*counters, Operand(0, [len(values)], dtypes.FLOAT64, values=values)]
    )


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64])
def test_tanh_is_accurate_to_a_few_last_places(backend, dtype):
    x = np.concatenate([np.geomspace(1e-30, 1e4, 3000), np.linspace(-25, 25, 3001)])
    out, values = Operand(0, x.shape, dtype), Operand(0, x.shape, dtype, values=x)
    got, _ = outcome(selection.named(backend), True, "map", "tanh", dtype, [out], [values])
    np.testing.assert_allclose(got[MARGIN:-MARGIN], np.tanh(x), rtol=6 * np.finfo(dtype).eps)


@pytest.mark.parametrize("function", ["sigmoid", "erf"])
@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64])
def test_sigmoid_and_erf_are_accurate_near_zero_and_in_the_tails(backend, function, dtype):
    small = np.geomspace(1e-30, 80, 1000)
    x = np.concatenate([small, -small, np.linspace(-6, 6, 1001), [1e30, -1e30, np.inf, -np.inf, np.nan]])
    x = x.astype(dtype)
    out, values = Operand(0, x.shape, dtype), Operand(0, x.shape, dtype, values=x)
    got, _ = outcome(selection.named(backend), True, "map", function, dtype, [out], [values])
    exact = x.astype(np.float64)
    with np.errstate(over="ignore"):
        expected = 1 / (1 + np.exp(-exact)) if function == "sigmoid" else list(map(math.erf, exact))
    np.testing.assert_allclose(got[MARGIN:-MARGIN], expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("function", ["exp", "log", "sqrt"])
def test_float32_functions_are_accurate_over_their_whole_range(backend, function):
    edges = [0, -0.0, -1, np.inf, -np.inf, np.nan, 3.4e38, -200, 200, 88.72]
    x = np.concatenate(
        [np.geomspace(2e-38, 3e38, 3000), np.linspace(-87, 89, 3001), np.linspace(0.5, 2, 999), edges]
    )
    x = np.append(x, [] if "cuda" in backend else [1e-45, 3e-41, -95, -103]).astype(
        np.float32
    )  # a GPU flushes these
    out, values = Operand(0, x.shape, dtypes.FLOAT32), Operand(0, x.shape, dtypes.FLOAT32, values=x)
    got, _ = outcome(selection.named(backend), True, "map", function, dtypes.FLOAT32, [out], [values])
    with np.errstate(all="ignore"):
        expected = getattr(np, function)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got[MARGIN:-MARGIN], expected, rtol=3 * np.finfo(np.float32).eps, atol=2e-45)


@pytest.mark.parametrize("function", ["sin", "cos"])
def test_float32_sines_are_accurate_at_any_angle(backend, function):
    x = np.concatenate([np.geomspace(1e-20, 1e30, 2000), np.linspace(-5000, 5000, 4001), [np.nan, np.inf]])
    x = np.random.default_rng(0).permutation(x).astype(np.float32)
    values = Operand(0, x.shape, dtypes.FLOAT32, values=x)
    (got,) = outcome(selection.named(backend), True, "map", function, dtypes.FLOAT32, [values], [values])
    with np.errstate(all="ignore"):
        expected = getattr(np, function)(x.astype(np.float64))
    np.testing.assert_allclose(got[MARGIN:-MARGIN], expected, rtol=3 * np.finfo(np.float32).eps, atol=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_a_copy_of_long_runs_of_bytes(check, seed):
    target, source = (scrambled(2 * seed + at, (3, 2, 40), dtypes.UINT8) for at in range(2))
    check("map", "copy", dtypes.INT64, [target], [source])


def test_every_kind_of_op_has_a_test_here():
    tested = {"map", "matmul", "conv", "pool", "reduce", "gather", "scatter", "random", "sgd", "adam"}
    tested_in_their_layer = {"distinct", "lookup"}  # by tests/nn/test_distinct_windows.py
    assert set(ops.FUNCTIONS) == tested | tested_in_their_layer | {"rows"}  # the last by tests/atari


def test_a_long_float32_sum_does_not_drift(backend):
    ones = recording.constant(selection.current(), np.full((3_000_000, 2), 0.1, np.float32))
    with recording.record(selection.current()) as recorded:
        totals = [dispatch.reduce("sum", ones, axes) for axes in ([0], [0, 1])]
    Program(recorded, totals).run(1)
    np.testing.assert_allclose(selection.current().read(totals[0]), 300_000, rtol=2e-4)
    np.testing.assert_allclose(selection.current().read(totals[1]), 600_000, rtol=2e-4)
