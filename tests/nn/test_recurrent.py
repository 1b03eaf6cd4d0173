"""GRU and LSTM: against PyTorch, across resets, in a Sequential, and under capture."""

import numpy as np
import pytest

import minitensor as mt
from minitensor import trees
from minitensor.backends import selection

pytestmark = pytest.mark.parametrize("kind", ["GRU", "LSTM"])


def make(kind, *sizes, **options):
    mt.seed(0)
    return getattr(mt, kind)(*sizes, dtype="float64", **options)


def noise(*shape):
    return mt.randn(*shape, dtype="float64")


def noise_like(tree):
    return trees.map_leaves(lambda leaf: noise(*leaf.shape), tree)


def flat(tree):
    """Every number in nested tuples of tensors, ours or PyTorch's."""
    if isinstance(tree, tuple | list):
        return np.concatenate([flat(part) for part in tree])
    return np.asarray(tree.detach() if hasattr(tree, "detach") else tree).ravel()


def assert_close(actual, expected):
    np.testing.assert_allclose(flat(actual), flat(expected), atol=1e-10, equal_nan=False)


def take_gradients(layer):
    gradients = [parameter.grad.copy() for parameter in layer.parameters()]
    layer.zero_grad()
    return gradients


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "shape", "batch_size"),
    [
        ({}, (4, 2, 3), 2),
        ({"bias": False, "num_layers": 3}, (1, 1, 3), 1),
        ({"batch_first": True, "bidirectional": True, "num_layers": 2}, (2, 4, 3), 2),
        ({"batch_first": True, "bidirectional": True}, (4, 3), None),
    ],
)
def test_the_same_as_pytorch(kind, options, shape, batch_size):
    torch = pytest.importorskip("torch")
    ours = make(kind, 3, 5, **options)
    theirs = getattr(torch.nn, kind)(3, 5, dtype=torch.float64, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict({name: torch.tensor(value) for name, value in ours.state_dict().items()})

    def as_torch(tree):
        return trees.map_leaves(lambda leaf: torch.tensor(leaf.numpy(), requires_grad=True), tree)

    def leaves(pair):
        return [pair[0], *pair[1]] if kind == "LSTM" else list(pair)

    inputs = noise(*shape), noise_like(ours.zero_state(batch_size))
    their_inputs = as_torch(inputs)
    outputs, their_outputs = ours(*inputs), theirs(*their_inputs)
    assert [part.shape for part in leaves(outputs)] == [part.shape for part in leaves(their_outputs)]
    assert_close(outputs, their_outputs)

    gradients = noise_like(outputs)
    torch.autograd.backward(leaves(their_outputs), leaves(as_torch(gradients)))
    assert_close(ours.compute_gradient(gradients), [part.grad for part in leaves(their_inputs)])
    assert_close(take_gradients(ours), [parameter.grad for parameter in theirs.parameters()])


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("dtype", ["bool", "float32", "uint8"])
def test_a_reset_parts_a_sequence_in_two(kind, bidirectional, dtype):
    layer = make(kind, 3, 4, num_layers=2, bidirectional=bidirectional, batch_first=True)
    x = noise(2, 5, 3)
    resets = mt.Tensor([[0, 0, 1, 0, 0], [0, 0, 0, 0, 0]], dtype)
    output, _ = layer(x, resets=resets)
    d_output = noise_like(output)
    dx = layer.compute_gradient(d_output)
    gradients = take_gradients(layer)

    for part in np.s_[0, :2], np.s_[0, 2:], np.s_[1]:
        assert_close(layer(x[part])[0], output[part])
        assert_close(layer.compute_gradient(d_output[part]), dx[part])
    assert_close(take_gradients(layer), gradients)


def test_a_nan_does_not_cross_a_reset(kind):
    layer = make(kind, 3, 4)
    x = noise(3, 2, 3)
    broken = trees.map_leaves(lambda part: part + np.nan, layer.zero_state(2))
    expected = layer(x)
    expected_dx = layer.compute_gradient(expected)
    gradients = take_gradients(layer)

    assert_close(layer(x, broken, [[True, True], [False, False], [False, False]]), expected)
    assert_close(layer.compute_gradient(expected), (expected_dx, layer.zero_state(2)))
    assert_close(take_gradients(layer), gradients)


def test_one_step_at_a_time_gives_the_whole_sequence(kind):
    layer = make(kind, 3, 4, num_layers=2)
    x, resets = noise(6, 2, 3), mt.rand(6, 2) < 0.3
    act = mt.capture(layer.predict)
    state = layer.zero_state(2)
    outputs = []
    for t in range(6):
        output, state = act(x[t : t + 1], state, resets[t : t + 1])
        outputs.append(output)
    assert_close((mt.concat(outputs), state), layer(x, resets=resets))


@pytest.mark.parametrize("returns", ["output", "last"])
@pytest.mark.parametrize("shape", [(3, 2, 2), (3, 2)])
def test_in_a_sequential(kind, returns, shape):
    layer = make(kind, 2, 2, bidirectional=True, returns=returns)
    x = noise(*shape)
    output, _ = make(kind, 2, 2, bidirectional=True)(x)
    last = mt.concat([output[-1, ..., :2], output[0, ..., 2:]], axis=-1)
    assert layer(x).shape == (output if returns == "output" else last).shape
    assert_close(layer(x), output if returns == "output" else last)
    assert mt.gradcheck(mt.Sequential(layer, mt.Linear(4, 1, dtype="float64")), x)


def test_an_unused_output_needs_no_gradient(kind):
    layer = make(kind, 3, 4, num_layers=2)
    output, state = layer(noise(4, 2, 3))
    expected = layer.compute_gradient((mt.zeros_like(output), state)), take_gradients(layer)
    assert_close((layer.compute_gradient((None, state)), take_gradients(layer)), expected)
    assert_close(layer.compute_gradient((None, state), parameters=False), expected[0])
    assert not flat(take_gradients(layer)).any()


def test_captured_truncated_bptt_matches_eager(kind):
    def train(wrap):
        layer = make(kind, 3, 4)
        optimizer = mt.optim.Adam(layer.parameters(), lr=0.1)
        state = layer.zero_state(2)

        @wrap
        def step(x):
            output, final = layer(x, state)
            for old, new in zip(state, final, strict=True):
                old[...] = new
            layer.compute_gradient(output)
            optimizer.step()

        for x in noise(3, 4, 2, 3):
            step(x)
        return state, layer.parameters()

    assert_close(train(mt.capture), train(lambda step: step))


def test_bad_arguments_are_named(kind):
    layer = make(kind, 3, 4)
    x = noise(5, 2, 3)
    name = rf"{kind}\(3, 4\)"
    with pytest.raises(ValueError, match=rf"{name} .* \(T, N, 3\) .* \(5, 2, 7\)"):
        layer(noise(5, 2, 7))
    with pytest.raises(ValueError, match="at least one step"):
        layer(x[:0])
    with pytest.raises(TypeError, match="float64 inputs, got float32"):
        layer(x.astype("float32"))
    with pytest.raises(ValueError, match=rf"{name} .* \(1, 2, 4\) .* \(1, 3, 4\)"):
        layer(x, layer.zero_state(3))
    with pytest.raises(TypeError, match="pair" if kind == "LSTM" else "is a Tensor, got tuple"):
        layer(x, noise(1, 2, 4) if kind == "LSTM" else (noise(1, 2, 4),) * 2)
    with pytest.raises(ValueError, match=rf"{name} .* \(5, 2\) .* \(2, 5\)"):
        layer(x, resets=mt.zeros((2, 5)))
    layer(x)
    with pytest.raises(ValueError, match=r"\(5, 2, 4\).* \(2, 4\)"):
        layer.compute_gradient(noise(2, 4))
    with pytest.raises(ValueError, match="dropout must lie in"):
        make(kind, 3, 4, dropout=2)
    with pytest.raises(ValueError, match="Did you mean 'output'"):
        make(kind, 3, 4, returns="outputs")


def test_dropout_acts_between_layers_and_only_in_training(kind):
    x = noise(4, 2, 3)
    layer = make(kind, 3, 4, num_layers=2, dropout=0.5, returns="output")
    expected = make(kind, 3, 4, num_layers=2, returns="output")(x)
    assert_close(layer.predict(x), expected)
    output = layer(x)
    assert output.all()
    assert not np.allclose(output, expected)

    def total(x):
        mt.seed(1)  # the same mask each time
        return layer(x).sum()

    step = 1e-6 * noise_like(x)
    change = total(x + step) - total(x)
    assert (layer.compute_gradient(mt.ones_like(output)) * step).sum().item() == pytest.approx(
        change.item(), 1e-4
    )
    assert_close(layer.eval()(x), expected)


def test_a_vanishing_gradient_never_becomes_denormal(kind):
    mt.seed(0)
    layer = getattr(mt, kind)(2, 4, returns="last")
    dx = np.abs(layer.compute_gradient(layer(mt.randn(300, 2))).numpy())
    assert not dx[0].any()
    assert np.finfo("float32").tiny < dx[dx > 0].min() < 1e-22


def test_a_layer_stays_on_its_own_backend(kind):
    with selection.using(selection.named("numpy")):
        layer = make(kind, 3, 4, returns="last")
        x = noise(2, 3)
    assert layer.compute_gradient(layer(x)).backend == "numpy"
