import numpy as np
import pytest

import minitensor as mt
from minitensor.gradcheck import finite_differences

RANDOM = np.random.default_rng(0)
PREDICTION = 2 * RANDOM.normal(size=(6, 4))
CASES = {
    "mse": (mt.MSELoss, "MSELoss", {}, RANDOM.normal(size=(6, 4))),
    "huber": (mt.HuberLoss, "HuberLoss", {"delta": 1.5}, RANDOM.normal(size=(6, 4))),
    "labels": (mt.CrossEntropyLoss, "CrossEntropyLoss", {}, RANDOM.integers(4, size=6)),
    "probabilities": (mt.CrossEntropyLoss, "CrossEntropyLoss", {}, RANDOM.dirichlet(np.ones(4), 6)),
}


@pytest.mark.parametrize("case", CASES)
def test_finite_differences(backend, case):
    kind, _, arguments, target = CASES[case]
    loss, prediction = kind(**arguments), mt.Tensor(PREDICTION, "float64")
    measured = finite_differences(lambda: loss(prediction, target).item(), prediction)
    loss(prediction, target)
    np.testing.assert_allclose(loss.compute_gradient(), measured, atol=1e-8)


@pytest.mark.parametrize("case", CASES)
def test_pytorch_agrees(torch, backend, mode, case):
    kind, name, arguments, target = CASES[case]
    loss = kind(**arguments)
    value, gradient = mode(lambda p, t: (loss(p, t), loss.compute_gradient()))(
        *map(mt.Tensor, (PREDICTION, target))
    )
    prediction = torch.from_numpy(PREDICTION).requires_grad_()
    expected = getattr(torch.nn, name)(**arguments)(prediction, torch.from_numpy(target))
    expected.backward()
    assert value.shape == ()
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, prediction.grad.numpy(), atol=1e-6)


def test_extreme_logits_stay_finite(backend, mode):
    loss = mt.CrossEntropyLoss()
    step = mode(lambda x: (loss(x, mt.Tensor([1])), loss.compute_gradient()))
    value, gradient = step(mt.Tensor([[1e4, 0, -np.inf]]))
    assert (value.item(), gradient.tolist()) == (1e4, [[1, -1, 0]])


@pytest.mark.parametrize("kind", [mt.MSELoss, mt.HuberLoss])
def test_nothing_broadcasts(kind):
    with pytest.raises(ValueError, match=r"prediction's shape, \(2, 1\), got \(2,\)"):
        kind()(mt.Tensor([[1.0], [2.0]]), mt.Tensor([1.0, 2.0]))
    with pytest.raises(TypeError, match="got int64"):
        kind()(mt.Tensor([1.0]), mt.Tensor([1]))
    with pytest.raises(RuntimeError, match="no forward pass"):
        kind().compute_gradient()


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_raises(backend, mode, label):
    with pytest.raises(IndexError, match=f"index {label} is out of range"):
        mode(mt.CrossEntropyLoss())(mt.ones((1, 3)), mt.Tensor([label])).item()


def test_labels_of_the_wrong_form():
    with pytest.raises(ValueError, match=r"integer labels of shape \(2,\)"):
        mt.CrossEntropyLoss()(mt.ones((2, 3)), mt.ones(2))


@pytest.mark.parametrize(
    ("logits", "target"), [([[0.5], [2.0]], [0, 0]), ([[0.5], [2.0]], [[1.0], [0.0]]), ([0.5, 2.0], [0, 1])]
)
def test_one_logit_a_row_points_to_binary_cross_entropy(mode, logits, target):
    with pytest.raises(ValueError, match="binary cross-entropy"):
        mode(mt.CrossEntropyLoss())(mt.Tensor(logits), mt.Tensor(target))


def test_flat_logits_with_a_label_for_each_warn():
    with pytest.warns(UserWarning, match="binary cross-entropy"):
        mt.CrossEntropyLoss()(mt.ones(3), mt.Tensor([1.0, 0.0, 1.0]))
