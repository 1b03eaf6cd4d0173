"""Many consoles on each backend. Without a GPU, the CUDA backend runs the PTX through tests/emulator."""

import importlib.util

import numpy as np
import pytest

import minitensor as mt
from minitensor.atari import batch, console, machine
from minitensor.atari.games import FIRE, GAMES, LEFT, RIGHT
from minitensor.backends.cuda import device, row_kernels
from tests.atari import cartridges
from tests.conftest import needs

BUTTONS = [0, FIRE, LEFT, RIGHT]


@pytest.fixture(autouse=True)
def numba_cuda(request):
    if "cuda" in request.node.name:
        needs(importlib.util.find_spec("numba_cuda"), "numba-cuda")


def new_machine(name, frameskip=4):
    if name in GAMES:
        return machine.Machine(machine.load_named(name), GAMES[name], console.SHOWS_STACK, frameskip, False)
    loaded = cartridges.random_drawing()
    return machine.Machine(loaded, cartridges.RULES, console.SHOWS_STACK, frameskip, False)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["random drawing", "Pong", "MsPacman"])
def test_each_row_has_the_bits_of_one_console_on_the_host(backend, name, request):
    if name in GAMES:
        request.getfixturevalue("ale")
    tables = batch.Batch(new_machine(name), BUTTONS, stickiness=0, starts=1)
    machines = [new_machine(name) for _ in range(19)]  # more than the emulator's blocks, and not a multiple
    start = machines[0].memory.copy()
    consoles = tables.start(len(machines))
    step = mt.capture(tables.step)
    for actions in np.random.default_rng(0).integers(4, size=(5, len(machines))):
        rewards, _ = step(consoles, mt.Tensor(actions))
        expected = [one.step(BUTTONS[action])[0] for one, action in zip(machines, actions, strict=True)]
        assert rewards.tolist() == expected
    rows = np.array([one.memory for one in machines])
    assert len(np.unique(rows, axis=0)) > 1
    assert (consoles.numpy() == rows).all()
    assert (batch.stacks_of(consoles).numpy() == [one.stack for one in machines]).all()

    ended = np.arange(len(machines)) % 3 == 0
    tables.restart(consoles, mt.Tensor(ended))
    rows[ended] = start
    assert (consoles.numpy() == rows).all()


def test_a_step_keeps_the_old_buttons_as_often_as_ale_would():
    """With a chance of 1/2 at each frame, they last through both frames of a step once in four."""
    tables = batch.Batch(new_machine("random drawing", frameskip=2), BUTTONS, stickiness=0.5, starts=1)
    consoles = tables.start(800)
    tables.step(consoles, mt.ones(800, "int64"))
    held = consoles.numpy().view(console.CONSOLE)["buttons"]
    assert (held == 0).mean() == pytest.approx(0.25, abs=0.05)


def test_games_begin_from_every_cached_start():
    tables = batch.Batch(new_machine("random drawing"), BUTTONS, stickiness=0, starts=5)
    assert len({row.tobytes() for row in tables.start(60).numpy()}) == 5


@pytest.mark.slow
def test_the_cuda_form_compiles_for_three_architectures():
    for capability in (7, 2), (8, 7), (9, 0):
        for kernel in (console.STEP, console.RESTART):
            ptx = row_kernels.ptx_of(kernel, capability)
            assert ".target sm_{}{}".format(*capability) in ptx
            assert device.assemble(ptx, capability).startswith(b"\x7fELF")


@pytest.mark.persistent
def test_the_persistent_executor_refuses_consoles(cuda):
    if cuda == "cuda-managed":
        pytest.skip("not every GPU has a persistent executor for managed memory")
    tables = batch.Batch(new_machine("random drawing"), BUTTONS, stickiness=0, starts=1)
    consoles = tables.start(2)
    mt.set_backend(cuda, executor="persistent")
    step = mt.capture(tables.step)
    with pytest.raises(RuntimeError, match="use 'graph'"):
        step(consoles, mt.zeros(2, "int64"))
