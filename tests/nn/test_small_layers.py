"""Dropout, Flatten, Embedding and Residual; changing a Sequential; PyTorch's state dicts."""

import numpy as np
import pytest

import minitensor as mt

pytestmark = pytest.mark.filterwarnings("error")


def test_dropout_draws_afresh_and_keeps_the_mean(backend, mode):
    layer, x = mt.Dropout(0.25), mt.ones((40, 50))
    step = mode(lambda: (layer(x), layer.compute_gradient(x)))
    (y, dx), (later, _) = step(), step()
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
    np.testing.assert_array_equal(y, dx)
    assert abs(y.mean().item() - 1) < 0.08 and (y != later).any()
    layer.eval()
    assert (step()[0] == 1).all()


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3, 4, 5)])
@pytest.mark.parametrize("p", [0, 1])
def test_dropout_at_its_limits(shape, p):
    np.testing.assert_array_equal(mt.Dropout(p)(mt.ones(shape)), np.full(shape, 1 - p))


def test_dropout_draws_in_the_order_of_memory():
    layer = mt.Dropout()
    layer(mt.ones((2, 4, 5, 3)).transpose(0, 3, 1, 2))
    assert layer.mask.transpose(0, 2, 3, 1).view.contiguous


@pytest.mark.parametrize(
    ("axes", "shape", "flat"),
    [((), (2, 3, 4), (2, 12)), ((0, -2), (2, 3, 4), (6, 4)), ((), (0, 3, 2), (0, 6)), ((0,), (), (1,))],
)
def test_flatten(axes, shape, flat):
    layer, x = mt.Flatten(*axes), mt.randn(shape[::-1]).T
    y = layer(x)
    np.testing.assert_array_equal(y, x.numpy().reshape(flat), strict=True)
    np.testing.assert_array_equal(layer.compute_gradient(y), x.numpy(), strict=True)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
def test_embedding_adds_up_repeats_and_skips_padding(backend, mode, dtype):
    net = mt.Sequential(mt.Flatten(0), mt.Embedding(4, 2, padding_idx=-1))
    indices = mt.Tensor([[1, 3], [1, 0]], dtype)
    y, dx = mode(lambda at: (net(at), net.compute_gradient(mt.ones((4, 2)))))(indices)
    np.testing.assert_array_equal(y, net[1].weight.numpy()[[1, 3, 1, 0]])
    assert net[1].weight.grad[:, 0].tolist() == [1, 2, 0, 0]
    assert dx is None and not y[1].any()


@pytest.mark.parametrize("index", [-1, 4])
def test_embedding_refuses_an_index_out_of_range(mode, index):
    look_up = mode(mt.Embedding(4, 2))
    look_up(np.array([3]))
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        look_up(np.array([index]))


def test_residual():
    block, x = mt.Residual(mt.Linear(3, 2), mt.Tanh(), shortcut=mt.Linear(3, 2)), mt.randn(4, 3)
    np.testing.assert_allclose(block(x), block.shortcut(x) + mt.tanh(block[0](x)))
    assert list(block.state_dict()) == ["0.weight", "0.bias", "shortcut.weight", "shortcut.bias"]
    assert mt.gradcheck(block, x) and mt.gradcheck(mt.Residual(mt.Dropout(), mt.Linear(3, 3)), x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mt.Dropout(1.5), r"p must lie in \[0, 1\]"),
        (lambda: mt.Dropout()(mt.ones(2, "int64")), "takes float inputs"),
        (lambda: mt.Flatten()(mt.ones(3)), r"Flatten\(\) takes .* got shape \(3,\)"),
        (lambda: mt.Flatten(1.0), "start_dim must be a whole number"),
        (lambda: mt.Embedding(3, 2, 3), "padding_idx must be below"),
        (lambda: mt.Embedding(3, 2)(mt.ones(2)), "takes integer indices"),
        (lambda: mt.Residual(mt.Linear(3, 1))(mt.ones((2, 3))), r"Residual.*\(2, 1\).*\(2, 3\)"),
        (lambda: mt.Residual(), "at least one layer"),
        (lambda: mt.MLP([1, 1]).__setitem__(0, mt.ReLU), "takes Layer instances"),
        (lambda: mt.MLP([1, 1]).__setitem__(-2, mt.ReLU()), "index -2 is out of range"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake()


def test_a_captured_function_follows_a_change_of_layers():
    net, x = mt.MLP([2, 3, 1]), mt.randn(4, 2)
    outer = mt.Residual(mt.Linear(2, 5), shortcut=mt.Linear(2, 5))
    runs = [mt.capture(net), mt.capture(net.predict), mt.capture(lambda x: net[-1](net[0](x)))]
    assert {run(x).shape for run in runs} == {(4, 1)}
    net[-1] = mt.Linear(3, 5)
    for run in runs:
        np.testing.assert_allclose(run(x), net.predict(x), atol=1e-6)

    run = mt.capture(outer)
    run(x)
    outer.shortcut = net
    np.testing.assert_allclose(run(x), outer.predict(x), atol=1e-6)
    with pytest.raises(RuntimeError, match="cannot change a network's layers"):
        mt.capture(lambda: net.append(mt.ReLU()))()


def test_changing_a_sequential():
    net = mt.MLP([2, 3, 1])
    y = net(mt.ones(2))
    del net[-1]
    net.append(mt.Tanh())[:0] = [mt.ReLU()]
    assert repr(net) == "MLP(ReLU(), Linear(2, 3, 'relu'), Tanh())"
    with pytest.raises(RuntimeError, match="have changed since its forward pass"):
        net.compute_gradient(y)


@pytest.mark.slow
def test_pytorchs_state_dict_loads_as_it_is(torch):
    def network(nn):
        shared = nn.Linear(3, 3)
        return nn.Sequential(nn.Embedding(5, 3, 0), shared, nn.Dropout(), shared, nn.Flatten()).eval()

    theirs, ours, indices = network(torch.nn), network(mt), np.array([[0, 4], [2, 2]])
    ours.load_state_dict(theirs.state_dict(keep_vars=True))
    y = theirs(torch.from_numpy(indices))
    y.backward(y.detach())
    ours.compute_gradient(ours(indices))
    for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(our.grad, their.grad, atol=1e-5)
    with pytest.raises(ValueError, match="are one tensor here"):
        ours.load_state_dict(theirs.state_dict() | {"3.bias": torch.ones(3)})
