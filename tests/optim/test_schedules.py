import numpy as np
import pytest

import minitensor as mt
from minitensor import optim
from minitensor.optim import lr_scheduler


def warm_up_then(module, optimizer, make_next):
    return module.SequentialLR(optimizer, [module.LinearLR(optimizer, 0.1, 1, 4), make_next()], [4])


SCHEDULES = {
    "default": lambda s, o: s.LinearLR(o),
    "decay": lambda s, o: s.LinearLR(o, start_factor=1.0, end_factor=0.0, total_iters=9),
    "steps": lambda s, o: s.StepLR(o, 3, 0.5),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, T_max=7.0, eta_min=0.01),
    "warm-up, cosine": lambda s, o: warm_up_then(s, o, lambda: s.CosineAnnealingLR(o, 8)),
    "warm-up, decay": lambda s, o: warm_up_then(s, o, lambda: s.LinearLR(o, 0.9, 0.2, 6)),
}


def two_groups(module, a, b):
    return module.SGD([{"params": [a]}, {"params": [b], "lr": 0.5}], lr=0.1)


def ours(name):
    optimizer = two_groups(optim, mt.Parameter([0.0], "float64"), mt.Parameter([0.0], "float64"))
    return optimizer, SCHEDULES[name](lr_scheduler, optimizer)


@pytest.mark.kernels
@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_match_pytorch(torch, backend, mode, name):
    _, schedule = ours(name)
    their_optimizer = two_groups(torch.optim, torch.zeros(1), torch.zeros(1))
    theirs = SCHEDULES[name](torch.optim.lr_scheduler, their_optimizer)
    step = mode(schedule.step)
    for _ in range(16):
        np.testing.assert_allclose(schedule.get_last_lr(), theirs.get_last_lr(), atol=1e-14)
        step()
        their_optimizer.step()
        theirs.step()
    assert schedule.last_epoch == theirs.last_epoch


@pytest.mark.kernels
def test_a_schedule_moves_on_within_repeat(backend):
    optimizer, schedule = ours("decay")

    @mt.capture
    def step():
        for parameter in optimizer.parameters():
            parameter.grad -= 1
        optimizer.step()
        schedule.step()

    step.repeat(12)
    # The factors are 9/9, 8/9, ... 1/9, and then 0.
    assert [parameter.item() for parameter in optimizer.parameters()] == pytest.approx([0.5, 2.5])


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_state_dict_resumes(name):
    _, schedule = ours(name)
    for _ in range(5):
        schedule.step()
    optimizer, _ = ours(name)
    optimizer.lr = 7
    resumed = SCHEDULES[name](lr_scheduler, optimizer)
    resumed.load_state_dict(schedule.state_dict())
    for _ in range(3):
        assert resumed.get_last_lr() == schedule.get_last_lr()
        schedule.step()
        resumed.step()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, o: s.LinearLR(mt.Linear(1, 1)), "takes an optimiser first"),
        (lambda s, o: s.LinearLR(o, total_iters=0), "total_iters must lie in"),
        (lambda s, o: s.LinearLR(o, 2), "start_factor must lie in"),
        (lambda s, o: s.CosineAnnealingLR(o, "5"), "T_max must be a number"),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)], [3]), "one milestone fewer"),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)] * 2, 3), "a list of the steps"),
        (lambda s, o: s.SequentialLR(o, [s.LinearLR(o)] * 3, [3, 2]), "rising order"),
        (lambda s, o: s.SequentialLR(o, [ours("cosine")[1]], []), "its own optimiser"),
        (lambda s, o: mt.capture(lambda: s.LinearLR(o))(), "cannot create a schedule"),
    ],
)
def test_bad_input(mistake, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        mistake(lr_scheduler, optim.SGD([mt.Parameter([1.0])]))
