import numpy as np
import pytest

import minitensor as mt

INF = np.inf
ROWS = [[1, 2, 3], [1000, 999, -1000], [-1e30, -1e30, -1e30], [0, -INF, 1], [-INF, -INF, -INF], [INF, 0, 1]]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_extreme_rows_match_pytorch(torch, backend, mode, name):
    x = np.array([*ROWS, [np.nan, 0, 1]], np.float32)
    for axis, values in [(-1, x), (0, x.T)]:
        expected = getattr(torch, name)(torch.tensor(values), axis)
        got = mode(getattr(mt, name))(mt.Tensor(values), axis=axis).numpy()
        if name == "log_softmax":  # a row with +inf has no meaning, and PyTorch's kernels differ on it
            got, expected = (np.delete(np.asarray(result), 5, axis + 1) for result in (got, expected))
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("axis", [None, 1, -3, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_any_axes(axis, keepdims):
    x = mt.randn(2, 3, 4, dtype="float64")
    total = np.exp(x.numpy()).sum(axis, keepdims=keepdims)
    np.testing.assert_allclose(mt.logsumexp(x, axis, keepdims=keepdims).numpy(), np.log(total), strict=True)
    np.testing.assert_allclose(mt.softmax(x, axis).sum(axis), 1)
    np.testing.assert_allclose(mt.log_softmax(x, axis), np.log(mt.softmax(x, axis)))


def test_integers_and_lists_become_floats():
    np.testing.assert_allclose(mt.softmax(mt.Tensor([0, 1], "uint8")), [0.268941, 0.731059], atol=1e-6)
    assert mt.logsumexp([0, 0]).item() == pytest.approx(np.log(2))
