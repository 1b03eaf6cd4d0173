"""What is particular to the CUDA backends. These run on the emulator, and with --gpu on real hardware."""

import time

import numpy as np
import pytest

import minitensor as mt
from minitensor.backends.cuda import resident
from minitensor.backends.cuda.runtime import shared_runtime
from minitensor.backends.cuda.source import QUEUE_LENGTH, THREAD_COUNTS
from minitensor.rl import DDPG, HindsightReplay
from tests.plain_spaces import Box, goal_spaces
from tests.test_capture import train_for_100_steps

PERSISTENT = pytest.param("persistent", marks=pytest.mark.persistent)


def use(request, name, executor):
    """Skips the one combination that this GPU may be right to refuse."""
    if executor == "persistent":
        assert request.node.get_closest_marker("persistent"), "mark the test, so that it runs apart on a GPU"
        if name == "cuda-managed" and not shared_runtime().device.properties.concurrent_managed_access:
            pytest.skip("refused without concurrent managed access")
    mt.set_backend(name, executor=executor)


@pytest.fixture(params=["graph", "eager", PERSISTENT])
def executor(request, cuda):
    use(request, cuda, request.param)
    return request.param


@pytest.fixture
def persistent(request, cuda):
    use(request, cuda, "persistent")
    return shared_runtime().device


FIRST_TRAINING = {}  # under the graph executor, and on numpy


def test_every_executor_gives_the_same_bits_and_the_cpus_result(cuda, executor):
    losses, state = train_for_100_steps(mt.capture)
    if not FIRST_TRAINING:
        mt.set_backend(cuda, executor="graph")
        graph = train_for_100_steps(mt.capture)
        mt.set_backend("numpy")
        FIRST_TRAINING.update(graph=graph, numpy=train_for_100_steps(mt.capture))
    np.testing.assert_equal(FIRST_TRAINING["graph"], (losses, state))
    np.testing.assert_allclose(losses, FIRST_TRAINING["numpy"][0], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_block_size_even_for_a_step_recorded_at_another(cuda, threads, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 70, 70)).astype(dtype)
    tensors = mt.Tensor(a, dtype), mt.Tensor(b, dtype)

    def work(a, b):
        tiled = a @ b, a.T @ b.T, a @ b.T, a.T @ b, a[:5, :33:2] @ b[:17, ::-2]
        return *tiled, a[:1] @ b, a @ b[:, :2], a.sum(), a.sum(axis=0), a.argmax(axis=1)

    step = mt.capture(work)
    step(*tensors)
    mt.set_backend(cuda, threads_per_block=threads)
    for got, expected in zip(step(*tensors), work(a, b), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_convolution_and_pooling_at_each_block_size(cuda, threads, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 9, 7), np.uint8)

    def passes():
        mt.seed(0)
        first = mt.Conv2d(4, 37, 3, padding=1, activation="relu", input_scale=1 / 255, dtype=dtype)
        net = mt.Sequential(first, mt.MaxPool2d(2), mt.Conv2d(37, 5, 2, dtype=dtype))
        y, _ = mt.capture(lambda x: (y := net(x), net.compute_gradient(y)))(mt.Tensor(pixels))
        return [y.numpy(), *(parameter.grad.numpy() for parameter in net.parameters())]

    mt.set_backend("numpy")
    expected = passes()
    mt.set_backend(cuda, threads_per_block=threads)
    for got, wanted in zip(passes(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_host_sees_what_the_gpu_wrote_and_the_other_way_round(cuda, executor):
    x = mt.zeros(1000)
    x += 1
    if cuda == "cuda":
        with pytest.raises(RuntimeError, match="device memory"), x.host_view():
            pass
        return
    with x.host_view() as array, x.host_view() as again:
        assert array.sum() == 1000
        assert np.shares_memory(array, again)
        array[0] = 5
        x *= 2  # work launched while a view is open
        assert array[0] == 10
    assert x.sum().item() == 2008


def test_cupy_shares_a_tensor_through_dlpack(cuda, request):
    if not request.config.getoption("--gpu"):
        pytest.skip("the emulator has no CuPy arrays")
    x = mt.arange(6).reshape(2, 3) + 1
    assert __import__("cupy").from_dlpack(x.T).tolist() == x.T.tolist() == mt.Tensor(x.T).tolist()


def test_writes_keep_their_place_in_line(executor):
    x, total = mt.zeros(3), mt.zeros(3)
    add = mt.capture(lambda value: total.__iadd__(value * x))
    for i in range(3 * QUEUE_LENGTH):
        x[...] = np.full(3, i)
        add(float(i))
    assert total.tolist() == [sum(i * i for i in range(3 * QUEUE_LENGTH))] * 3


def test_results_of_a_step_on_host_values_stay_right_whatever_follows(executor):
    """A random mix of calls, reads, writes and waits, against NumPy."""
    random = np.random.default_rng(0)
    total = mt.zeros((2, 3))
    expected_total = np.zeros((2, 3))

    @mt.capture
    def step(x, scale, unused):
        total[...] = total + x
        return (x * scale + total).T, x

    kept = []  # (a result, the values that it should have)
    for _ in range(150):
        x = random.integers(-9, 9, (2, 3)).astype(np.float32)
        scale = float(random.integers(5))
        repeats = int(random.choice([1, 1, 1, 2]))
        argument = mt.Tensor(x) if random.random() < 0.2 else x
        results = step.repeat(repeats, argument, scale, 1.0)
        expected_total += repeats * x
        kept += zip(results, [(x * scale + expected_total).T, x.copy()], strict=True)
        x[...] = 99  # the caller may reuse its array at once
        del results

        result, expected = kept[random.choice([-2, -1, 0])]
        action = random.choice(["read", "read a part", "write", "compute", "wait", "drop", "nothing"])
        if action == "read":
            np.testing.assert_array_equal(result.numpy(), expected)
        elif action == "read a part":
            np.testing.assert_array_equal(result[1, ::-1].numpy(), expected[1, ::-1])
        elif action == "write":
            result[0] = 7
            expected[0] = 7
        elif action == "compute":
            assert result.sum().item() == expected.sum()
        elif action == "wait":
            mt.synchronize()
        elif action == "drop":
            del kept[-2:]
    for result, expected in kept:
        np.testing.assert_array_equal(result.numpy(), expected)


def test_large_elementwise_and_optimiser_ops_reach_every_element(cuda):
    gradient = np.random.default_rng(0).normal(size=70_001).astype(np.float32)
    parameter = mt.Parameter(np.ones_like(gradient))
    optimizer = mt.optim.Adam([parameter], lr=0.5)
    parameter.grad[...] = mt.Tensor(gradient) * 2
    optimizer.step()
    np.testing.assert_allclose(parameter.numpy(), 1 - 0.5 * np.sign(gradient), atol=1e-2)


def test_a_bad_index_is_reported_once(executor):
    table = mt.arange(4)
    with pytest.raises(IndexError, match="index 9 is out of range"):
        mt.capture(lambda i: table[i])(mt.Tensor([9])).numpy()
    assert table[[3]].item() == 3


@pytest.mark.persistent
def test_the_persistent_kernel_leaves_on_close_and_comes_back(persistent):
    x = mt.ones(3) + 1
    assert x.tolist() == [2, 2, 2]
    assert not persistent.finished()
    mt.close_backend()
    assert persistent.finished()
    assert (x + 1).tolist() == [3, 3, 3]


@pytest.mark.persistent
def test_the_persistent_kernel_leaves_when_idle_and_loses_no_job(persistent, monkeypatch):
    mt.close_backend()
    monkeypatch.setattr(resident, "IDLE_SECONDS", 2e-4)
    count = mt.zeros((), "int64")
    for pause in np.linspace(0, 6e-4, 60):  # some jobs come just as it is leaving
        count += 1
        mt.synchronize()
        time.sleep(pause)
    assert count.item() == 60
    deadline = time.monotonic() + 30
    while not persistent.finished() and time.monotonic() < deadline:
        time.sleep(1e-3)
    assert persistent.finished()


@pytest.mark.persistent
def test_each_job_in_the_queue_runs_its_own_number_of_passes(persistent):
    count = mt.zeros((), "int64")
    add_one = mt.capture(lambda: count.add_at((), 1))
    repeats = [1, 5, 1, 1, 40, 2, 300, 1] * 3
    for times in repeats:
        add_one.repeat(times)
    assert count.item() == sum(repeats)


@pytest.mark.persistent
def test_the_host_goes_on_during_a_job_and_ctrl_c_stops_it(persistent, monkeypatch):
    count = mt.zeros((), "int64")
    bump = mt.capture(lambda: count.add_at((), 1))
    bump()
    bump.repeat(10**12)  # returns at once

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(resident.time, "sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mt.synchronize()
    assert persistent.finished()
    assert 1 < count.item() < 10**12


def test_more_memory_than_there_is(cuda):
    if cuda == "cuda-pinned" and shared_runtime().device.properties.name != "emulator":
        pytest.skip("it would pin all of the host's memory before failing")
    with pytest.raises(MemoryError, match=r"out of \w+ memory: .* MiB more is needed"):
        mt.zeros(shared_runtime().device.properties.total_bytes + 2**30, "uint8")
    assert mt.ones(2).sum().item() == 2


@pytest.mark.parametrize(
    ("executor", "act_on_cpu"),
    [("graph", False), pytest.param("persistent", True, marks=pytest.mark.persistent)],
)
def test_hindsight_learns_to_walk_a_line(request, cuda, executor, act_on_cpu):
    use(request, cuda, executor)
    spaces, random = (goal_spaces(1), Box(-1, 1, 1)), np.random.default_rng(0)

    def reward(achieved, desired, info):
        return (np.abs(achieved - desired)[..., 0] < 0.2) - 1.0

    def at(position, goal):
        return {"observation": position, "achieved_goal": position, "desired_goal": goal}

    options = {
        "hidden": [32],
        "batch_size": 32,
        "actor_lr": 0.01,
        "critic_lr": 0.01,
        "gamma": 0.5,
        "polyak": 0.5,
    }
    replay = HindsightReplay(*spaces, reward, capacity=500, seed=0)
    agent = DDPG(*spaces, replay, seed=0, act_on_cpu=act_on_cpu, random_steps=10**6, **options)
    for _ in range(100):
        position, goal = random.uniform(-1, 1, (2, 1))
        for step in range(4):
            action = agent.act(at(position, goal))
            following = position + 0.5 * action
            earned = reward(following, goal, {})
            agent.observe(at(position, goal), action, earned, at(following, goal), False, step == 3)
            position = following
    for _ in range(6):
        agent.update(50)
    position, goal = random.uniform(-1, 1, (2, 100, 1))
    for _ in range(6):
        position = position + 0.5 * agent.act(at(position, goal), explore=False)
    assert (reward(position, goal, {}) == 0).mean() >= 0.9


def test_bad_options(cuda):
    with pytest.raises(ValueError, match="Did you mean 'persistent'"):
        mt.set_backend(cuda, executor="persistant")
    with pytest.raises(ValueError, match=r"threads_per_block must be one of \(64, "):
        mt.set_backend(cuda, threads_per_block=100)
    with pytest.raises(ValueError, match="for the CUDA backends"):
        mt.set_backend("cpu", executor="graph")
    with pytest.raises(ValueError, match="threads is for the 'cpu' backend"):
        mt.set_backend(cuda, threads=2)
    assert mt.get_backend() == cuda
