import numpy as np
import pytest

import minitensor as mt
from minitensor.gradcheck import finite_differences

RANDOM = np.random.default_rng(0)
PREDICTION = 2 * RANDOM.normal(size=(6, 4))
CASES = {
    "mse": (mt.MSELoss, "MSELoss", {}, RANDOM.normal(size=(6, 4))),
    "huber": (mt.HuberLoss, "HuberLoss", {"delta": 1.5}, RANDOM.normal(size=(6, 4))),
    "l1": (mt.L1Loss, "L1Loss", {}, np.where(np.eye(6, 4), PREDICTION, 0.5)),
    "binary": (mt.BCEWithLogitsLoss, "BCEWithLogitsLoss", {}, np.linspace(0, 1, 24).reshape(6, 4)),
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


@pytest.mark.parametrize("kind", [mt.MSELoss, mt.HuberLoss, mt.L1Loss])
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
    with pytest.raises(ValueError, match="binary cross-entropy: use BCEWithLogitsLoss"):
        mode(mt.CrossEntropyLoss())(mt.Tensor(logits), mt.Tensor(target))


def test_flat_logits_with_a_label_for_each_warn():
    with pytest.warns(UserWarning, match="binary cross-entropy"):
        mt.CrossEntropyLoss()(mt.ones(3), mt.Tensor([1.0, 0.0, 1.0]))


@pytest.mark.kernels
@pytest.mark.parametrize("make_weight", [lambda w: w, np.array, mt.Tensor])
def test_weighted_binary_cross_entropy_matches_pytorch_at_any_size(torch, backend, mode, make_weight):
    logits = np.array([[1000, -1000, 0], [-1000, 1000, 30], [1000, -30, 1e-4], [-1000, 2, -2]], np.float32)
    target = np.array([[1, 1, 0.5], [0, 0, 1], [0.25, 0, 1], [0.75, 1, 0]], np.float32)
    weight = [3, 0.5, 1]
    loss = mt.BCEWithLogitsLoss(pos_weight=make_weight(weight))
    value, gradient = mode(lambda z, t: (loss(z, t), loss.compute_gradient()))(logits, target)
    theirs = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight))(
        theirs, torch.tensor(target).double()
    )
    expected.backward()
    assert value.item() == pytest.approx(expected.item(), rel=1e-6)
    np.testing.assert_allclose(gradient, theirs.grad, rtol=1e-5, atol=1e-16)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_binary_labels_may_be_integers_or_booleans(mode, dtype):
    loss = mt.BCEWithLogitsLoss()
    step = mode(lambda z, t: (loss(z, t), loss.compute_gradient()))
    value, gradient = step(mt.zeros((2, 1), "float64"), mt.Tensor([[1], [0]], dtype))
    assert (value.item(), gradient.tolist()) == (pytest.approx(np.log(2), rel=1e-14), [[-0.25], [0.25]])


def test_binary_cross_entropy_refuses_what_does_not_fit(mode):
    with pytest.raises(ValueError, match=r"prediction's shape, \(2, 1\), got \(2,\)"):
        mode(mt.BCEWithLogitsLoss())(mt.ones((2, 1)), mt.Tensor([1, 0]))
    with pytest.raises(IndexError, match="index -1 is out of range"):
        mode(mt.BCEWithLogitsLoss())(mt.ones(2), mt.Tensor([1, -1]))
    with pytest.raises(ValueError, match=r"pos_weight of shape \(2,\).*\(2, 1\)"):
        mode(mt.BCEWithLogitsLoss(pos_weight=[1, 2]))(mt.ones((2, 1)), mt.ones((2, 1)))
    with pytest.raises(ValueError, match="pos_weight must hold"):
        mt.BCEWithLogitsLoss(pos_weight=-1)
