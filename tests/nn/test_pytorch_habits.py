"""Arguments that PyTorch users reach for, and mistakes that they make."""

import numpy as np
import pytest

import minitensor as mt
from minitensor.optim import lr_scheduler

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(5, 3))
SOFT = RANDOM.dirichlet(np.ones(3), 5)
LABELS = np.array([0, 2, 1, 2, 0])
LOSSES = [
    *[(name, {}, SOFT) for name in ("MSELoss", "L1Loss", "HuberLoss", "BCEWithLogitsLoss")],
    ("CrossEntropyLoss", {"label_smoothing": 0.1}, SOFT),
    ("CrossEntropyLoss", {"label_smoothing": 0.1}, LABELS),
    ("CrossEntropyLoss", {"ignore_index": 2}, LABELS.astype(np.uint8)),
    ("CrossEntropyLoss", {"ignore_index": -100, "label_smoothing": 0.2}, np.array([0, -100, 1, 2, -100])),
]


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("name", "options", "target"), LOSSES)
def test_a_loss_matches_pytorch(torch, mode, name, options, target, reduction):
    logits = torch.tensor(LOGITS, requires_grad=True)
    theirs = getattr(torch.nn, name)(reduction=reduction, **options)(logits, torch.tensor(target))
    theirs.backward()
    loss = getattr(mt, name)(reduction=reduction, **options)
    run = mode(lambda x, t: (loss(x, t), loss.compute_gradient()))
    value, gradient = run(mt.Tensor(LOGITS, "float64"), mt.Tensor(target, target.dtype))
    assert value.item() == pytest.approx(theirs.item())
    np.testing.assert_allclose(gradient.numpy(), logits.grad.numpy(), atol=1e-12)


def test_a_batch_of_ignored_labels_costs_nothing():
    loss = mt.CrossEntropyLoss(ignore_index=-1)
    assert loss(mt.randn(2, 3), [-1, -1]).item() == 0
    assert not loss.compute_gradient().any()


def test_classes_on_axis_one():
    logits = mt.randn(2, 3, 4, 5)
    with pytest.warns(UserWarning, match="transpose"):
        mt.CrossEntropyLoss()(logits, mt.softmax(logits, 1))
    with pytest.raises(ValueError, match="transpose"):
        mt.CrossEntropyLoss()(logits, mt.zeros((2, 4, 5), "int64"))


@pytest.mark.parametrize(
    "use", [mt.ReLU(), mt.GELU(), lambda y: mt.MSELoss()(y, y[0]), lambda y: mt.CrossEntropyLoss()(y, [[0]])]
)
def test_both_outputs_of_a_gru_are_refused(use):
    with pytest.raises(TypeError, match="returns='output'"):
        use(mt.GRU(3, 4)(mt.randn(1, 1, 3)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mt.MSELoss(reduction="none"), "Choose from: mean, sum"),
        (lambda: mt.CrossEntropyLoss(label_smoothing=2), "label_smoothing must lie in"),
        (lambda: mt.LayerNorm([4, 4]), "only the last axis"),
        (lambda: mt.export(mt.ReLU(), "z.onnx", mt.ones(2)), "takes the path last"),
        (lambda: mt.set_rng_state(3), "what get_rng_state"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_layer_norm_takes_a_shape():
    assert mt.LayerNorm([4]).weight.shape == (4,)


def test_a_float64_layer_keeps_an_arrays_digits():
    net = mt.Sequential(mt.Tanh(), mt.Linear(3, 2, dtype="float64"))
    expected = np.tanh(LOGITS) @ net[1].weight.numpy().T + net[1].bias.numpy()
    for run in (net.predict, mt.capture(net), net):
        np.testing.assert_allclose(run(LOGITS).numpy(), expected, atol=1e-13)
    assert net.compute_gradient(expected).dtype == np.float64
    assert mt.Linear(3, 2)(LOGITS).dtype == np.float32


def test_the_random_stream_resumes(tmp_path):
    drop, x = mt.capture(mt.Dropout()), mt.ones(64)
    drop(x)
    mt.save({"random": mt.get_rng_state()}, tmp_path / "state")
    expected = drop(x).tolist(), mt.randn(3).tolist()
    mt.set_rng_state(mt.load(tmp_path / "state")["random"])
    assert (drop(x).tolist(), mt.randn(3).tolist()) == expected


def test_a_decay_made_beside_a_warm_up_starts_from_the_initial_rate():
    optimizer = mt.optim.SGD([mt.Parameter([0.0])], 1.0)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.01, total_iters=3)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 10)
    rates = [optimizer.lr]
    for step in range(4):
        (warm_up if step < 3 else decay).step()
        rates.append(optimizer.lr)
    assert rates == pytest.approx([0.01, 0.34, 0.67, 1, 0.9755], abs=1e-4)
    optimizer.lr = 0.5
    assert lr_scheduler.StepLR(optimizer, 2).base_lrs == [0.5]
