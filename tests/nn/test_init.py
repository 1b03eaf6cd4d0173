import numpy as np
import pytest

import minitensor as mt
from minitensor.nn import init


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(5, 5), (3, 7), (7, 3), (1, 4), (4, 2, 3, 2), (9, 1, 2, 2)])
def test_orthogonal(backend, shape):
    weight = mt.Parameter(np.zeros(shape), "float64")
    assert init.orthogonal_(weight, gain=2) is weight
    singular_values = np.linalg.svd(weight.numpy().reshape(shape[0], -1), compute_uv=False)
    np.testing.assert_allclose(singular_values, 2, rtol=1e-12)


def test_orthogonal_favours_no_sign():
    corners = [init.orthogonal_(mt.zeros((2, 2)))[0, 0].item() for _ in range(100)]
    assert 30 < np.sum(np.array(corners) > 0) < 70


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("kaiming_uniform_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("kaiming_normal_", {"nonlinearity": "tanh"}),
        ("xavier_uniform_", {"gain": 3}),
        ("xavier_normal_", {}),
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 2, "std": 0.1}),
        ("constant_", {"val": 0.5}),
        ("zeros_", {}),
        ("ones_", {}),
    ],
)
def test_distributions_match_pytorch(torch, name, arguments):
    torch.manual_seed(0)
    ours = getattr(init, name)(mt.Conv2d(40, 200, (3, 2)).weight, **arguments).numpy()
    theirs = getattr(torch.nn.init, name)(torch.empty(ours.shape), **arguments).numpy()
    quantiles = [0.02, 0.25, 0.5, 0.75, 0.98]
    np.testing.assert_allclose(
        np.quantile(ours, quantiles), np.quantile(theirs, quantiles), atol=0.06 * theirs.std()
    )


def test_gains_match_pytorch(torch):
    for case in [
        ["linear"],
        ["conv2d"],
        ["sigmoid"],
        ["tanh"],
        ["relu"],
        ["leaky_relu"],
        ["leaky_relu", 0.2],
    ]:
        assert init.calculate_gain(*case) == pytest.approx(torch.nn.init.calculate_gain(*case))


@pytest.mark.parametrize("fill", [init.orthogonal_, init.kaiming_normal_])
def test_the_seed_decides_and_a_slice_is_filled_in_place(fill):
    first, second = mt.Parameter(np.zeros((6, 3))), mt.Parameter(np.zeros((6, 3)))
    for weight in (first, second):
        mt.seed(4)
        fill(weight[:3])
    assert first.tolist() == second.tolist()
    assert first[:3].all()
    assert not first[3:].any()
    assert fill(mt.zeros((3, 0))).shape == (3, 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: init.orthogonal_(mt.zeros(3)), r"at least 2 axes, got shape \(3,\)"),
        (lambda: init.kaiming_normal_(mt.Linear(2, 2)), "such as layer.weight; got Linear"),
        (lambda: init.kaiming_normal_(mt.zeros((2, 2), "int64")), "needs a float tensor"),
        (lambda: init.kaiming_normal_(mt.zeros((2, 2)), mode="fanin"), "Did you mean 'fan_in'"),
        (lambda: init.calculate_gain("rleu"), "unknown nonlinearity"),
        (lambda: init.uniform_(mt.zeros(2), 1, 0), "b must lie in"),
        (lambda: mt.capture(init.orthogonal_)(mt.zeros((2, 2))), "cannot call orthogonal_"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake()
