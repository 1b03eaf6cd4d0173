"""A captured function gives what eager code gives, or says that it cannot."""

import dataclasses
import itertools
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import minitensor as mt

pytestmark = pytest.mark.filterwarnings("error")

TOTAL = None


@pytest.mark.parametrize("start", [lambda: mt.zeros(()), lambda: np.zeros(()), lambda: 0.0, lambda: 0])
def test_an_item_replaced_in_an_argument_is_replaced_for_the_caller(backend, start):
    @mt.capture
    def count(state):
        state["h"] = state["h"] + 1
        state["inner"][0][0] = state["inner"][0][0] + 2

    untouched, inner = mt.ones(2), [start()]
    state = {"h": start(), "inner": (inner,), "untouched": untouched}
    count(state), count(state), count(state)
    assert (float(state["h"]), float(inner[0])) == (3, 6)
    count.repeat(4, state)
    assert float(state["h"]) == 7
    assert state["untouched"] is untouched


def test_items_added_to_and_removed_from_an_argument():
    @mt.capture
    def shift(window, x):
        window.append(x * 2)
        return window.pop(0)

    window = [mt.zeros(()), mt.zeros(())]
    assert [shift(window, mt.full((), float(n))).item() for n in range(1, 5)] == [0, 0, 2, 4]


def test_an_inner_captured_function_changes_its_callers_dict():
    inner = mt.capture(lambda state: state.update(h=state["h"] + 1))
    outer, state = mt.capture(lambda state: inner.repeat(2, state)), {"h": mt.zeros(())}
    outer(state), outer(state)
    assert state["h"].item() == 4


@dataclasses.dataclass(slots=True)
class Slotted:
    h: mt.Tensor


class Momentum:
    def __init__(self):
        self.v = mt.zeros(())

    def step(self, x):
        self.v = self.v + x
        return self.v


class Decay:
    def __init__(self):
        self.t = 0

    def step(self, x):
        self.t += 1
        return x / self.t


class LazyMomentum:
    def __init__(self):
        self.v = {}

    def step(self, x):
        self.v["x"] = 0.9 * self.v.get("x", 0) + x
        return self.v["x"]


class SharedCounter:
    t = 0

    def __call__(self, x):
        type(self).t += 1
        return x * self.t


class Recurrent(mt.Layer):
    h = None

    def forward(self, x):
        self.h = x if self.h is None else self.h + x
        return self.h


def in_a_closure():
    total = mt.zeros(())

    def step(x):
        nonlocal total
        total = total + x

    return step


def in_a_global():
    global TOTAL
    TOTAL = mt.zeros(())

    def helper(x):
        global TOTAL
        TOTAL = TOTAL + x

    return lambda x: helper(x)


def in_nested_containers():
    state = SimpleNamespace(layers=[{"h": (mt.zeros(()), 1)}])
    return lambda x: state.layers[0].update(h=(state.layers[0]["h"][0] + x, 1))


def in_slots():
    state = Slotted(mt.zeros(()))
    return lambda x: setattr(state, "h", state.h + x)


def in_a_deque():
    frames = deque([mt.zeros(()), mt.zeros(())], maxlen=2)
    return lambda x: frames.append(x + 1) or mt.stack(frames)


def in_an_array():
    count = np.zeros(1)
    return lambda x: x * count.__iadd__(1)


def by_swapping():
    pair = [mt.zeros(()), mt.ones(())]
    return lambda x: pair.reverse() or pair[0] + x


def in_an_optimiser_that_a_step_calls():
    optimizer = Decay()
    return lambda x: optimizer.step(x)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Momentum().step, r"self\.v"),
        (lambda: Decay().step, r"self\.t"),
        (lambda: LazyMomentum().step, r"self\.v\['x'\]"),
        (SharedCounter, r"SharedCounter\.t"),
        (lambda: mt.Sequential(Recurrent()), r"self\[0\]\.h"),
        (in_a_closure, "total"),
        (in_a_global, "TOTAL"),
        (in_nested_containers, r"state\.layers\[0\]\['h'\]"),
        (in_slots, r"state\.h"),
        (in_a_deque, r"frames\[1\]"),
        (in_an_array, "count"),
        (by_swapping, r"pair\[0\]"),
        (in_an_optimiser_that_a_step_calls, r"optimizer\.t"),
    ],
)
def test_state_carried_in_a_python_variable_is_refused_by_name(make, name):
    step = mt.capture(make())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"changes {name}, which a captured function does only once"):
            step(mt.ones(()))


def test_a_refused_call_leaves_the_state_as_it_was():
    optimizer = Momentum()
    with pytest.raises(RuntimeError, match=r"changes args\[0\]\.v"):
        mt.capture(lambda owner, x: owner.step(x))(optimizer, mt.ones(()))
    assert optimizer.step(mt.ones(())).item() == 1


def test_a_counter_that_changes_no_op_yet_warns_and_counts_once(capsys):
    calls = 0

    @mt.capture
    def double(x):
        nonlocal calls
        calls += 1
        print("recording")
        return x * 2

    with pytest.warns(UserWarning, match="changes calls") as caught:
        assert [double(mt.ones(())).item() for _ in range(3)] == [2, 2, 2]
    assert (calls, capsys.readouterr().out, caught[0].filename) == (1, "recording\n", __file__)


def test_a_constant_that_is_cached_on_first_use_still_works():
    cache = {}

    @mt.capture
    def shift(x):
        if "table" not in cache:
            cache["table"] = mt.arange(2)
        return x + cache["table"]

    with pytest.warns(UserWarning, match=r"changes cache\['table'\]"):
        assert [shift(mt.ones(2)).tolist() for _ in range(2)] == [[1, 2], [1, 2]]


def test_what_is_only_kept_or_logged_is_no_cause_for_a_warning():
    notes, log = SimpleNamespace(rows=0, last=mt.zeros(2)), []

    @mt.capture
    def double(x):
        notes.rows = len(x)
        notes.last = x * 2
        log.append("recorded")
        return notes.last

    assert [double(mt.full(2, value)).tolist() for value in (1.0, 2.0)] == [[2, 2], [4, 4]]
    assert log == ["recorded"]


@pytest.mark.parametrize(
    "make", [lambda: iter([1.0, 2.0]), itertools.count, lambda: (float(n) for n in range(5))]
)
def test_drawing_from_an_iterator_warns(make):
    batches = make()
    with pytest.warns(UserWarning, match="draws from batches"):
        mt.capture(lambda x: x + next(batches))(mt.ones(()))


def test_drawing_from_numpy_warns():
    generator = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="draws from generator"):
        mt.capture(lambda x: x + generator.normal())(mt.ones(()))
    with pytest.warns(UserWarning, match=r"draws from np\.random"):
        mt.capture(lambda x: x + np.random.rand())(mt.ones(()))  # noqa: NPY002


def test_another_threads_work_is_never_undone():
    items, asked, answered, finished = [], threading.Event(), threading.Event(), threading.Event()

    def produce():
        asked.wait()
        items.append(1)
        answered.set()
        finished.wait()

    @mt.capture
    def step(x):
        asked.set()
        answered.wait()
        return x + (items is None)

    producer = threading.Thread(target=produce)
    producer.start()
    try:
        assert (step(mt.ones(())).item(), items) == (1, [1])
    finally:
        asked.set(), finished.set(), producer.join()


@pytest.mark.parametrize("name, file", [("__channelexec__", pytest.__file__), ("namedtuple_Row", "<string>")])
def test_a_librarys_thread_is_not_taken_for_the_users(name, file):
    names = {"__name__": name, "started": threading.Event(), "finished": threading.Event()}
    thread = threading.Thread(
        target=exec, args=(compile("started.set(); finished.wait()", file, "exec"), names)
    )
    thread.start()
    names["started"].wait()
    try:
        test_what_is_only_kept_or_logged_is_no_cause_for_a_warning()
    finally:
        names["finished"].set()
        thread.join()


class Batch:
    def __init__(self, x):
        self.x = x
        self.scale = 1.0
        self.offsets = {"all": np.zeros(2)}
        self.seen = 0

    def total(self):
        return self.x * self.scale + self.offsets["all"]

    def count(self):
        self.seen += 1


def test_an_object_argument_is_read_afresh_when_it_changes():
    recorded, batch = [], Batch(mt.ones(2))
    total = mt.capture(lambda batch: recorded.append(1) or batch.total())
    assert total(batch).tolist() == [1, 1]
    batch.x += 1
    batch.count()
    assert (total(batch).tolist(), len(recorded)) == ([2, 2], 1)
    batch.x = mt.full(2, 3.0)
    assert total(batch).tolist() == [3, 3]
    batch.scale = 2.0
    assert total(batch).tolist() == [6, 6]
    batch.offsets["all"][0] = 1
    assert total(batch).tolist() == [7, 6]


def test_a_function_argument_is_read_afresh_when_its_closure_changes():
    call, scale = mt.capture(lambda function, x: function(x)), 2

    def scaled(x):
        return x * scale

    assert call(scaled, mt.ones(())).item() == 2
    scale = 3
    assert call(scaled, mt.ones(())).item() == 3


def test_frozen_dataclasses_are_told_apart_by_their_tensors():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        x: mt.Tensor
        scale: float

    scaled = mt.capture(lambda pair: pair.x * pair.scale)
    assert [scaled(Pair(mt.full(2, x), 2.0)).tolist() for x in (1.0, 2.0)] == [[2, 2], [4, 4]]


def test_a_pytorch_tensor_is_an_input(torch):
    double, x = mt.capture(lambda x: mt.Tensor(x) * 2), torch.ones(2)
    assert double(x).tolist() == [2, 2]
    x += 1
    assert double(x).tolist() == [4, 4]
    assert double(torch.zeros(2)).tolist() == [0, 0]


def test_a_list_of_floats_is_an_input(backend, mode):
    use = mode(lambda x, row: mt.Tensor([row, [1, 2]]).sum(axis=0) + x * row + x @ row)
    assert [use(mt.ones(2), [a, 1.0]).tolist() for a in (1.0, 2.0)] == [[5, 6], [8, 7]]


ARRAY_CODE = {
    "centred": lambda a: mt.Tensor(a - a.mean()),
    "difference": lambda a: mt.Tensor(a[1:] - a[:-1]),
    "number": lambda a: mt.Tensor((a - 1.7e9) / 2),
    "constant": lambda a: mt.Tensor(a.reshape(1, 2).T - np.array([1.7e9 + 1])),
    "deviation": lambda a: mt.Tensor(a.std()),
    "product": lambda a: mt.Tensor(a @ np.array([-1.0, 1.0])),
    "float64": lambda a: mt.Tensor(a, "float64") - 1.7e9,
    "beside float64": lambda a: mt.full(2, 1.7e9, "float64") - a,
    "beside float32": lambda a: mt.ones(2) * a,
    "function": lambda a: mt.tanh(a - a.min()),
    "layer": lambda a: mt.ReLU()(a - a.mean()),
    "nested": lambda a: mt.capture(lambda b: mt.Tensor(b - b.mean()))(a),
}


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("case", ARRAY_CODE)
def test_a_wide_array_keeps_its_digits_as_in_eager_code(backend, case, dtype):
    captured = mt.capture(ARRAY_CODE[case])
    for gap in (2, 6):
        array = np.array([1.7e9, 1.7e9 + gap]).astype(dtype)
        got, expected = captured(array), ARRAY_CODE[case](array)
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-6)


def test_a_wide_array_is_changed_in_place_with_its_digits(backend):
    array = np.array([1.7e9])
    mt.capture(lambda a: a.__iadd__(1)).repeat(3, array)
    assert array.tolist() == [1.7e9 + 3]


def test_a_float64_array_still_feeds_a_float32_network(backend):
    net, loss = mt.MLP([2, 3, 2]), mt.MSELoss()
    array = np.array([[0.5, -1.0]])
    for function in (
        net.predict,
        lambda a: loss(net(a * 2), a),
        lambda a: net(a[0]),
        lambda a: net(a[:, ::-1]),
    ):
        np.testing.assert_allclose(mt.capture(function)(array), function(array), rtol=1e-5)
    assert mt.capture(lambda a: a * 2)(array).dtype == np.float32


def test_subclasses_of_the_librarys_classes_give_no_warning():
    class OwnAdam(mt.optim.Adam):
        pass

    class OwnLoss(mt.MSELoss):
        pass

    class OwnNetwork(mt.MLP):
        pass

    net, loss = OwnNetwork([2, 3, 2]), OwnLoss()
    optimizer, recorded = OwnAdam(net.parameters()), []

    @mt.capture
    def step(net, loss, optimizer, x):
        recorded.append(1)
        value = loss(net(x), x)
        net.compute_gradient(loss.compute_gradient())
        optimizer.step()
        return value

    values = [step(net, loss, optimizer, mt.ones((1, 2))).item() for _ in range(3)]
    assert values[2] < values[1] < values[0]
    assert recorded == [1]


def test_an_object_argument_is_followed_through_its_operators_and_class_defaults():
    class Table:
        scale = 1

        def __getitem__(self, at):
            return mt.arange(3)[at] * self.scale

    last, table = mt.capture(lambda table: table[2]), Table()
    assert last(table).item() == 2
    table.scale = 5
    assert last(table).item() == 10


def test_an_array_passed_twice_is_one_array():
    array = np.zeros(1)
    assert mt.capture(lambda x, y: (x.__iadd__(1), y * 1)[1])(array, array).tolist() == [1]
    assert array.tolist() == [1]
