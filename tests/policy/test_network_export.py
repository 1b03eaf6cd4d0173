"""`mt.export`, against `predict`."""

import re
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces

import minitensor as mt
from minitensor.backends import recording, selection
from minitensor.functions import empty
from minitensor.policy.export import onnx_model
from minitensor.policy.export.standalone import with_int8_weights
from minitensor.rl import Policy
from minitensor.spaces.actions import BoxActions
from minitensor.spaces.observations import Observations
from tests.policy.exported import Header, Onnx, assert_same, predicted
from tests.policy.programs import STEPS, assert_close, observations

N = "batch"


@pytest.fixture(autouse=True)
def in_numpy():
    mt.seed(0)
    with selection.using(selection.named("numpy")):
        yield


def data(layout, count):
    """A list is the shape of an array, after a dtype if that is not float32. Tuples nest."""
    generator = np.random.default_rng(count)

    def make(part):
        if not isinstance(part, list):
            return part and tuple(map(make, part))
        dtype, *shape = part if part[:1] and isinstance(part[0], type) else (np.float32, *part)
        shape = [count if length == N else length for length in shape]
        if np.dtype(dtype).kind == "f":
            return np.asarray(generator.normal(size=shape), dtype)
        return generator.integers(0, {np.uint8: 256, bool: 2}.get(dtype, 7), shape).astype(dtype)

    return make(layout)


def cnn():
    return mt.Sequential(
        mt.Conv2d(2, 8, 3, padding=1, input_scale=1 / 255),
        mt.ReLU(),
        mt.MaxPool2d(2),
        mt.Conv2d(8, 45, 3, padding=1, activation="relu"),
        mt.MaxPool2d(3, 2, 1),
        mt.Flatten(),
        mt.Dropout(0.5),
        mt.Linear(45 * 3 * 2, 10),
    )


def trained(norm, *shape):
    norm(2 * mt.randn(shape) + 1)
    return norm


def frames():
    """Each step of a sequence is an image."""
    conv, pool = mt.Conv2d(2, 4, 3, padding=1, groups=2), mt.MaxPool2d(2)
    return lambda x: pool(conv(x.reshape(-1, 2, 4, 6))).reshape(len(x), 3, -1)


def interleaved(x):
    y = empty((len(x), 40, 2))
    y[:, :, 0] = x
    y[:, ::-1, 1] = 2 * x
    return y.reshape(len(x), -1)[:, 1:] * 3, y.transpose(0, 2, 1)[:, :, ::3]


def beside_a_parameter():
    net, log_std = mt.Linear(3, 2), mt.Parameter(mt.randn(2))
    return lambda x: (net(x), log_std)


# What makes each network, and the shapes of its arguments.
IMAGES = [N, 4, 7, 6]
NETWORKS = {
    "mlp": (lambda: mt.MLP([5, 37, 3], layer_norm=True), [N, 5]),
    "activations": (
        lambda: mt.Sequential(mt.GELU(), mt.ELU(), mt.SiLU(), mt.LeakyReLU(), mt.Sigmoid(), mt.Tanh()),
        [N, 2, 5],
    ),
    "float64": (
        lambda: mt.Sequential(mt.Conv2d(4, 3, 3, padding=1, dtype="float64"), mt.GELU(), mt.MaxPool2d(2)),
        [np.float64, *IMAGES],
    ),
    "cnn": (cnn, [np.uint8, N, 2, 10, 8]),
    "strided": (lambda: mt.Conv2d(4, 6, (3, 2), (2, 3), (2, 0), (2, 1), groups=2), IMAGES),
    "same": (lambda: mt.Conv2d(4, 4, (2, 4), padding="same", groups=4, bias=False), IMAGES),
    "pointwise": (lambda: mt.Sequential(mt.Conv2d(4, 1, 1, 2, padding=3), mt.Conv2d(1, 2, (7, 6))), IMAGES),
    "max pool": (lambda: mt.MaxPool2d(3, 2, 1, (2, 1), ceil_mode=True), IMAGES),
    "average pool": (lambda: mt.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGES),
    "upsample": (lambda: mt.Sequential(mt.Upsample(scale_factor=2), mt.Conv2d(4, 2, 3, padding=1)), IMAGES),
    "bilinear": (lambda: mt.Upsample((9, 10), mode="bilinear"), IMAGES),
    "batch norm": (lambda: mt.Residual(trained(mt.BatchNorm2d(4), 5, 4, 2, 2)), IMAGES),
    "batch norm 1d": (lambda: trained(mt.BatchNorm1d(4), 5, 4), [N, 4]),
    "frames": (frames, [N, 3, 2, 4, 6]),
    "embedding": (lambda: mt.Embedding(7, 3), [np.int32, N]),
    "tokens": (lambda: mt.Sequential(mt.Embedding(7, 3), mt.GRU(3, 4, returns="last")), [np.int64, 5, N]),
    "sentences": (
        lambda: mt.Sequential(mt.Embedding(7, 3), mt.LSTM(3, 2, batch_first=True, returns="output")),
        [np.int64, N, 4],
    ),
    "gru": (lambda: mt.GRU(3, 4), [3, N, 3]),
    "gru step": (lambda: mt.GRU(4, 4, batch_first=True), ([N, 1, 4], [1, N, 4])),
    "gru resets": (lambda: mt.GRU(3, 4, 2, bidirectional=True), ([3, N, 3], None, [bool, 3, N])),
    "lstm": (lambda: mt.LSTM(3, 4, 2, batch_first=True), ([N, 3, 3], ([2, N, 4], [2, N, 4]))),
    "lstm step": (lambda: mt.LSTM(3, 4), ([1, N, 3], ([1, N, 4], [1, N, 4]))),
    "attention": (lambda: lambda q, k: mt.softmax(q @ k.transpose(0, 2, 1), -1) @ k, ([N, 2, 3], [N, 4, 3])),
    "mixing tokens": (lambda: lambda x: mt.Tensor(np.tri(5, 4)) @ x, [N, 4, 3]),
    "shared and unused": (lambda: lambda x, scale, _: x * scale, ([N, 3], [], [N])),
    "merged rows": (lambda: lambda x: (x.reshape(-1, 2) + 1, x.argmax(axis=2).T, x > 0, x), [N, 3, 2]),
    "interleaved": (lambda: interleaved, [N, 40]),
    "parameter": (beside_a_parameter, [N, 3]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_onnx_takes_any_batch(name, tmp_path):
    make, layout = NETWORKS[name]
    network = make()
    exported = Onnx(network, data(layout, 1 + len(name) % 3), tmp_path)
    for count in (1, 5):
        assert_same(exported(data(layout, count)), predicted(network, data(layout, count)))


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_c_computes_one_row(name, tmp_path):
    make, layout = NETWORKS[name]
    network = make()
    exported = Header(network, data(layout, 2), tmp_path)
    assert_same(exported(data(layout, 1)), predicted(network, data(layout, 1)))


@pytest.mark.parametrize("name", ["picks", "scattered", "ranks", "table", "batch last", "constant"])
def test_rows_that_index_themselves_are_independent(name, tmp_path):
    exported = Onnx(STEPS[name], observations(2), tmp_path)
    assert_same(exported(observations(7)), predicted(STEPS[name], observations(7)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: x[::-1],
        lambda x: x / len(x),
        lambda x: 1e-9 * (x + mt.arange(len(x))[:, None]),
        lambda x: mt.where(x.max() > 100, x / 255, x),
        lambda x: x[x[:, 0].argmax()][None] + x,
        lambda x: x @ x.T,
        lambda x: x.sum(),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_function_that_mixes_rows_keeps_the_examples_shape(function, count, tmp_path):
    exported = Onnx(function, np.zeros((count, 3)), tmp_path)
    assert exported.inputs == {"input": [count, 3]}
    batch = 200 * data([N, 3], count)
    np.testing.assert_allclose(exported(batch)[0], predicted(function, batch)[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "layout"),
    [
        (lambda: mt.MLP([3, 4, 3]), [3]),
        (mt.ReLU, [3]),
        (lambda: mt.Conv2d(3, 2, 3), [3, 4, 4]),
        (lambda: mt.LSTM(3, 2), ([4, 3], ([1, 2], [1, 2]))),
    ],
)
def test_an_unbatched_example_gives_an_unbatched_model(make, layout, tmp_path):
    network = make()
    exported = Onnx(network, data(layout, 1), tmp_path)
    assert not any(N in shape for shape in exported.inputs.values())
    assert_same(exported(data(layout, 2)), predicted(network, data(layout, 2)))


def test_ports_are_named_in_order_and_declare_their_batch_axes(tmp_path):
    exported = Onnx(mt.LSTM(3, 4, batch_first=True), data(([N, 5, 3], ([1, N, 4], [1, N, 4])), 1), tmp_path)
    assert exported.inputs == {"input_0": [N, 5, 3], "input_1": [1, N, 4], "input_2": [1, N, 4]}
    assert exported.outputs == {"output_0": [N, 5, 4], "output_1": [1, N, 4], "output_2": [1, N, 4]}


def test_an_array_is_float32_unless_the_layer_is_float64(tmp_path):
    for dtype, expected in (("float32", "tensor(float)"), ("float64", "tensor(double)")):
        session = Onnx(mt.Linear(2, 2, dtype=dtype), [[1.0, 2.0]], tmp_path).session
        assert session.get_inputs()[0].type == expected


def test_a_cnn_is_made_of_onnxs_own_layers_and_is_the_size_of_its_weights(tmp_path):
    network = cnn()
    path = Onnx(network, data([np.uint8, N, 2, 10, 8], 1), tmp_path).path
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert (kinds.count("Conv"), kinds.count("MaxPool")) == (2, 2)
    assert not {"Gather", "Transpose", "Concat", "Slice"} & set(kinds)
    assert path.stat().st_size < 2000 + 4 * sum(parameter.size for parameter in network.parameters())


@pytest.mark.parametrize("suffix", [".onnx", ".h"])
def test_a_file_grows_linearly_with_the_sequence(suffix, tmp_path):
    network = mt.GRU(2, 16, bidirectional=True)
    sizes = []
    for steps in (4, 8, 16):
        mt.export(network, mt.zeros((1, steps, 2)).transpose(1, 0, 2), tmp_path / f"net{suffix}")
        sizes.append((tmp_path / f"net{suffix}").stat().st_size)
    assert sizes[2] - sizes[1] < 2.2 * (sizes[1] - sizes[0])


@pytest.mark.kernels
def test_a_network_exports_from_its_own_backend_and_is_left_as_it_was(backend, tmp_path):
    with selection.using(selection.named(backend)):
        network = mt.Sequential(mt.Linear(3, 4), mt.BatchNorm1d(4), mt.Dropout(0.5))
        x = mt.randn(5, 3)
        y = network(x)
        before = network.state_dict()
        expected = [network.predict(x).numpy()]
        dy = mt.ones_like(y)
    for exported in (network, network.predict, mt.capture(network.predict), lambda x: network(x)):
        assert_same(Onnx(exported, x, tmp_path)(x), expected)
    assert_same(Onnx(network, x.numpy(), tmp_path)(x), expected)
    assert network.training
    np.testing.assert_equal(network.state_dict(), before)
    with selection.using(dy.view.buffer.backend):
        assert network.compute_gradient(dy).shape == (5, 3)


@pytest.mark.slow
def test_a_robot_steps_an_lstm_with_its_state_in_place(tmp_path):
    network = mt.LSTM(3, 4, 2)
    h, c = np.zeros((2, 2, 1, 4), np.float32)
    header = Header(network, (np.zeros((1, 1, 3)), (h, c)), tmp_path)
    assert "#define NET_INPUT_1_SIZE 8\n" in header.text
    sequence = data([9, N, 3], 1)
    outputs = np.zeros((9, 1, 4), np.float32)
    for x, y in zip(sequence, outputs, strict=True):
        assert header.run(x, h, c, y, h, c) == 0
    assert_same([outputs, h, c], predicted(network, sequence))


@pytest.mark.slow
def test_c_refuses_a_token_out_of_range(tmp_path):
    header = Header(mt.Embedding(7, 3), np.array([[1]]), tmp_path)
    y = np.full(3, 9, np.float32)
    assert [header.run(np.array([token]), y) for token in (7, -1)] == [1, 1]
    assert y.tolist() == [9, 9, 9]


@pytest.mark.slow
def test_large_images_need_little_stack(tmp_path):
    network = mt.Sequential(mt.Conv2d(1, 32, 3, padding=1), mt.ReLU(), mt.MaxPool2d(8))
    image = data([N, 1, 64, 64], 1)
    assert_same(Header(network, image, tmp_path)(image), predicted(network, image))
    subprocess.run(["gcc", "-Wstack-usage=4096", "-Werror", "-c", "use.c"], check=True, cwd=tmp_path)


def with_infinite_bias():
    network = mt.MLP([3, 2, 2])
    network[1].bias[0] = np.inf
    return network


def calls_the_host(x):
    y = x.copy()
    recording.on_host(lambda array: array.sort(), y.view)
    return y


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: lambda x: x + mt.randn(x.shape), ValueError, "draws random numbers"),
        (lambda: lambda x: x + np.random.default_rng().normal(size=3), ValueError, "np.random"),
        (lambda: calls_the_host, ValueError, "on the host"),
        (lambda: lambda x: x * x.max().item(), RuntimeError, "read a tensor's value"),
        (with_infinite_bias, ValueError, "1.bias is not finite"),
        (lambda: lambda x: x @ np.full((3, 2), np.nan), ValueError, "not finite"),
        (lambda: mt.Linear(4, 2), ValueError, r"Linear.*\(2, 3\)"),
        (lambda: lambda x: x.numpy(), TypeError, "must return a Tensor.*ndarray"),
        (lambda: lambda x: x[:, :0], ValueError, "empty result"),
        (lambda: mt.ReLU, TypeError, "a layer or a function"),
    ],
)
def test_what_cannot_be_exported_leaves_the_old_file(make, error, message, tmp_path):
    (tmp_path / "net.h").write_text("old")
    with pytest.raises(error, match=message):
        mt.export(make(), mt.ones((2, 3)), tmp_path / "net.h")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("example", "file", "error", "message"),
    [
        (np.ones(3), "net.pt", ValueError, r"end in \.onnx"),
        (np.ones(3), "absent/net.h", FileNotFoundError, "no folder .*absent"),
        (np.ones((0, 3)), "net.h", ValueError, "must not be empty"),
        ((1, 3), "net.h", TypeError, "must be a tensor or an array"),
    ],
)
def test_a_bad_path_or_example_is_refused(example, file, error, message, tmp_path):
    with pytest.raises(error, match=message):
        mt.export(mt.Linear(3, 2), example, tmp_path / file)


def test_c_names_come_from_the_files(tmp_path):
    mt.export(mt.Linear(3, 2), np.ones((4, 3)), str(tmp_path / "2 arm.h"))
    text = (tmp_path / "2 arm.h").read_text()
    assert "int network_2_arm_predict(const float *input, float *output);" in text
    assert re.findall(r"#define NETWORK_2_ARM_(\w+)_SIZE (\d+)", text) == [("INPUT", "3"), ("OUTPUT", "2")]


# Policies with such layers


def policy_of(name):
    """The policy, the function that it was made from, and a batch of observations."""
    make, layout = NETWORKS[name]
    network = make()
    batch = data(layout, 5)
    shape = batch.shape[1:]

    def function(vectors):
        x = vectors.reshape(-1, *shape).astype(batch.dtype)
        return getattr(network, "predict", network)(x).reshape(len(x), -1).astype("float32") / 64

    vectors = batch.reshape(5, -1).astype(np.float32)
    expected = 64 * function(mt.Tensor(vectors)).numpy()
    bounds = np.full(expected.shape[1], 64)
    seen = Observations.of(spaces.Box(-9, 9, vectors.shape[1:]))
    return Policy.traced(seen, BoxActions(-bounds, bounds, "float32"), function), vectors, expected


@pytest.mark.parametrize(
    "name",
    ["cnn", "strided", "float64", "average pool", "frames", "mixing tokens", "sentences", "batch norm"],
)
def test_a_saved_policy_with_such_layers_acts_the_same(name, tmp_path):
    policy, vectors, expected = policy_of(name)
    policy.save(tmp_path / "p")
    with selection.using(selection.named("cpu")):
        for loaded in (mt.load_policy(tmp_path / "p"), mt.load_policy(tmp_path / "p", compile=True)):
            for count in (5, 1, 0):
                assert_close(loaded(vectors[:count]), expected[:count])


@pytest.mark.parametrize("name", ["strided", "mixing tokens"])
def test_convolutions_have_int8_weights(name):
    policy, vectors, exact = policy_of(name)
    expected = with_int8_weights(policy)(vectors)
    assert np.abs(expected - exact).max() < 0.05
    session = onnxruntime.InferenceSession(onnx_model.render(policy, "policy", "", int8=True))
    assert_close(session.run(None, {"observation": vectors})[0], expected)
