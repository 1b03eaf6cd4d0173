import copy
import gc
import threading
import weakref

import numpy as np
import pytest

import minitensor as mt
from minitensor.capture import MAX_RECORDINGS
from minitensor.optim import Adam, clip_grad_norm


def train_for_100_steps(decorate):
    """With a changing learning rate, fresh noise and a growing buffer."""
    mt.seed(1)
    net, loss = mt.MLP([3, 17, 9, 2], "tanh", layer_norm=True), mt.HuberLoss()
    optimizer, table, filled = Adam(net.parameters()), mt.zeros((100, 3)), mt.zeros((), "int64")

    @decorate
    def step(row, noise):
        nonlocal filled
        table[filled] = row
        filled += 1
        x = table[mt.randint(0, filled, 8)]
        value = loss(net(x + noise * mt.randn(8, 3)), x[:, :2] * 2)
        net.compute_gradient(loss.compute_gradient())
        clip_grad_norm(net.parameters(), 0.5)
        optimizer.step()
        return value

    values = []
    for i in range(100):
        optimizer.lr = 1e-2 / (1 + i)
        values.append(step(mt.randn(3), 0.01 * i))
    return [value.item() for value in values], net.state_dict()


def test_replay_equals_eager(backend):
    (eager, eager_state), (replayed, state) = (
        train_for_100_steps(lambda f: f),
        train_for_100_steps(mt.capture),
    )
    np.testing.assert_allclose(replayed, eager, rtol=1e-3, atol=1e-5)
    for name, value in state.items():
        np.testing.assert_allclose(value, eager_state[name], atol=1e-4)


def test_what_chooses_a_recording(backend):
    recorded = []

    @mt.capture
    def scale(x, factor, times=1):
        recorded.append((x.shape, times))
        return x * factor * times

    assert [scale(mt.ones(1), f).item() for f in (2.0, 3.0, np.float32(4))] == [2, 3, 4]
    assert scale(np.array([2.0]), 2.0).item() == 4
    assert scale(mt.ones(2), 1.0, times=5).tolist() == [5, 5]
    assert scale(mt.ones(2), 1.0, times=6).tolist() == [6, 6]
    assert scale(np.array([3.0]), 1.0).item() == 3
    assert recorded == [((1,), 1), ((1,), 1), ((2,), 5), ((2,), 6)]


def test_a_float_argument_behaves_as_a_float(backend):
    @mt.capture
    def mix(x, share):
        alias = share
        alias *= 2
        return x * (1 - share), share + 1

    single, number = mix(mt.ones(1), 0.1)
    assert (single.dtype, number) == (np.float32, 1.1)
    assert mix(mt.ones(1, "float64"), 0.1)[0].item() == 0.9


def test_the_cache_is_bounded_and_keeps_the_recent():
    recorded = []
    double = mt.capture(lambda x: recorded.append(len(x)) or x * 2)
    for length in range(2, 3 * MAX_RECORDINGS):
        double(mt.ones(1))
        double(mt.ones(length))
    assert len(double._replays) == MAX_RECORDINGS
    assert recorded.count(1) == 1


def test_results_outlive_later_calls_and_keep_their_structure(backend):
    split = mt.capture(lambda pair: {"sum": pair[0] + pair[1]["b"], "rest": [pair[0], None, "text"]})
    first = split((mt.ones(2), {"b": mt.ones(2)}))
    split((mt.zeros(2), {"b": mt.zeros(2)}))
    assert (first["sum"].tolist(), first["rest"][0].tolist(), first["rest"][1:]) == (
        [2, 2],
        [1, 1],
        [None, "text"],
    )


def test_a_changed_argument_changes_for_the_caller(backend):
    x = mt.zeros((2, 2))
    bump = mt.capture(lambda row: row.__iadd__(1))
    bump(x[:, 0])
    bump.repeat(3, x[1])
    assert x.tolist() == [[1, 0], [4, 3]]


def test_aliased_arguments_equal_eager(backend, mode):
    shared = mt.ones(2)

    @mode
    def through_closure(x):
        shared[...] += 1
        return x * 1

    @mode
    def through_twin(x, y):
        x += 1
        return y * 1

    assert through_closure(shared).tolist() == [2, 2]
    assert through_twin(shared, shared).tolist() == [3, 3]


def test_a_tensor_made_inside_starts_afresh_on_each_replay(backend):
    @mt.capture
    def total(x):
        running = mt.Tensor([10.0])
        running += x
        return running

    assert [total(mt.ones(1)).item() for _ in range(3)] == [11, 11, 11]


def test_repeat_and_nesting(backend):
    count = mt.zeros((), "int64")
    inner = mt.capture(lambda: count.__iadd__(1))
    outer = mt.capture(lambda: inner.repeat(3))
    assert outer.repeat(100).item() == 300
    assert inner().item() == 301


def test_a_schedule_inside_the_step(backend):
    optimizer = Adam([mt.Parameter([1.0])], lr=1.0)

    @mt.capture
    def decay():
        optimizer.lr *= 0.5

    decay.repeat(3)
    assert optimizer.lr == 0.125


class Counter:
    def __init__(self):
        self.value = mt.zeros(())

    @mt.capture
    def add(self, amount):
        self.value += amount


def test_methods_record_for_each_instance_and_do_not_keep_it_alive():
    first = Counter()
    first.add(1.0)
    second = copy.deepcopy(first)
    second.add(5.0)
    assert (first.value.item(), second.value.item()) == (1, 6)
    watched = weakref.ref(first)
    del first
    gc.collect()
    assert watched() is None


def test_threads_get_their_own_answers():
    double, wrong = mt.capture(lambda x: x * 2), []

    def work(value):
        wrong.extend(
            v for v in (double(mt.full(5000, value)).min().item() for _ in range(100)) if v != 2 * value
        )

    threads = [threading.Thread(target=work, args=(float(value),)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.sum().item(), "read a tensor's value on the host"),
        (lambda x: x.numpy(), "read a tensor's value on the host"),
        (lambda x: np.exp(x), "read a tensor's value on the host"),
        (lambda x: x if x.sum() > 0 else -x, "read a tensor's value on the host"),
        (lambda x: x.host_view().__enter__(), "read a tensor's value on the host"),
        (lambda x: mt.Linear(2, 2)(x), "create a Parameter"),
        (lambda x: mt.seed(0), "cannot seed"),
    ],
)
def test_misuse_while_recording_raises_and_changes_nothing(misuse, message):
    kept = mt.zeros(2)

    @mt.capture
    def step(x):
        kept[...] = x
        return misuse(x)

    with pytest.raises(RuntimeError, match=message):
        step(mt.ones(2))
    assert kept.tolist() == [0, 0]


def test_an_escaped_intermediate_cannot_be_used():
    escaped = []
    mt.capture(lambda x: escaped.append(x * 2))(mt.ones(2))
    uses = (
        lambda t: t + 1,
        lambda t: t.numpy(),
        mt.capture(lambda t: t + 1),
        lambda t: mt.capture(lambda: t)(),
    )
    for use in uses:
        with pytest.raises(RuntimeError, match="escaped from a captured function"):
            use(escaped[0])


def test_forward_and_backward_must_share_a_recording():
    net = mt.Linear(2, 2)
    mt.capture(net)(mt.ones((1, 2)))
    with pytest.raises(RuntimeError, match="not in the same captured function"):
        net.compute_gradient(mt.ones((1, 2)))
    net(mt.ones((1, 2)))
    with pytest.raises(RuntimeError, match="not in the same captured function"):
        mt.capture(net.compute_gradient)(mt.ones((1, 2)))


def test_a_bad_index_on_replay_raises(backend):
    table = mt.arange(5)
    pick = mt.capture(lambda index: table[index])
    assert pick(mt.Tensor([4, -5])).tolist() == [4, 0]
    with pytest.raises(IndexError, match="index 5 is out of range"):
        pick(mt.Tensor([0, 5])).numpy()
    assert pick(mt.Tensor([1, 2])).tolist() == [1, 2]


def test_an_unusable_argument_is_named():
    with pytest.raises(TypeError, match="cannot take a set"):
        mt.capture(lambda x: x)({1})


def test_a_changed_array_argument_changes_for_the_caller(backend):
    array = np.zeros(2)
    mt.capture(lambda a: a.__iadd__(1))(array)
    assert array.tolist() == [1, 1]


def test_functions_of_a_float_give_float32_tensors(mode):
    results = mode(lambda a: (mt.exp(a), mt.stack([a, a]), mt.ones_like(a), mt.maximum(a, 1)))(0.5)
    assert [result.dtype for result in results] == [np.float32] * 4


def test_recording_over_and_over_warns():
    shift = mt.capture(lambda x, step: x + step)
    with pytest.warns(UserWarning, match="keeps being recorded afresh"):
        assert [shift(mt.zeros(()), step).item() for step in range(80)] == list(range(80))
