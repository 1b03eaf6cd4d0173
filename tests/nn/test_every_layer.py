"""Every layer against PyTorch and against finite differences, eager and captured, on every backend.

The cases are in layer_cases.py. To hold a new layer to all of this, add it there.
"""

import math
import re

import numpy as np
import pytest

import minitensor as mt
from minitensor.nn.tangents import tangent
from tests.nn.layer_cases import CASES, MISFITS, Input

pytestmark = pytest.mark.kernels


def cases(condition=lambda case: True):
    chosen = {name: case for name, case in CASES.items() if condition(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=list(chosen))


# Arguments and results are nested: an LSTM gives (output, (h, c)).


def each(function, nested):
    if isinstance(nested, tuple | list) and not isinstance(nested, Input):
        return tuple(each(function, item) for item in nested)
    return None if nested is None else function(nested)


def flat(nested):
    found = []
    each(found.append, nested)
    return found


def is_float(array):
    return array.dtype.kind == "f"


def tensor(array):
    return mt.Tensor(array, array.dtype)


def draw(arguments, random, dtype):
    """NumPy arrays for a case's arguments."""
    arrays = each(lambda one: np.asarray(one.draw(random, one.shape)), arguments)
    return each(lambda array: array.astype(dtype) if is_float(array) else array, arrays)


def laid_out(x, layout):
    """The same values under other strides."""
    if layout == "dense":
        return x
    if layout == "transposed":
        return x.T.copy().T
    if layout == "channels last":
        return x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if x.ndim == 4 else x
    step = {"stepped": 2, "reversed": -1}[layout]
    view = mt.zeros([abs(step) * length for length in x.shape], x.dtype)[(slice(None, None, step),) * x.ndim]
    view[...] = x
    return view


def scrambled(state, random):
    """A state with no ones and zeros, which would hide a missing factor or term."""
    changed = {}
    for key, value in state.items():
        factor, term = random.uniform(0.5, 1.5, value.shape), random.uniform(0, 0.1, value.shape)
        changed[key] = np.asarray(value * factor + term, value.dtype) if is_float(value) else value
    return changed


def our_layer(case, dtype):
    layer = case.build(mt).copy(dtype)
    layer.train(case.training)
    return layer


def both_passes(layer, case):
    """A function from the arguments and the outputs' gradients to the outputs and the inputs' gradients."""

    def run(arguments, dy):
        # A captured function's arguments are copied, so their strides have to be made in here.
        arguments, dy = each(lambda x: laid_out(x, case.layout), (arguments, dy))
        y = layer(*arguments)
        return y, layer.compute_gradient(dy)

    return run


def assert_close(got, expected, dtype, what):
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, dtype if is_float(expected) else expected.dtype), what
    tolerance = {"float32": 2e-5, "float64": 1e-11}[dtype] * max(1, np.abs(expected).max())
    if not (np.abs(np.asarray(got) - expected) <= tolerance).all():
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=what)


def assert_all_close(got, expected, dtype, what):
    for position, (ours, theirs) in enumerate(zip(flat(got), flat(expected), strict=True)):
        assert_close(ours, theirs, dtype, f"{what} {position}")


def compare_with_pytorch(torch, case, mode, dtype):
    """Two calls, so that a recording is replayed, gradients add up, and running statistics move twice."""
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    theirs = (case.peer or case.build)(torch.nn).double().train(case.training)
    ours = our_layer(case, dtype)
    start = scrambled(ours.state_dict(), random)
    theirs.load_state_dict({key: torch.from_numpy(value) for key, value in start.items()}, strict=False)
    ours.load_state_dict(theirs.state_dict())

    def to_torch(array):
        value = torch.from_numpy(array)
        return value.double().requires_grad_() if is_float(array) else value

    step = mode(both_passes(ours, case))
    for _ in range(2):
        arguments = draw(case.arguments, random, dtype)
        their_arguments = each(to_torch, arguments)
        their_y = theirs(*their_arguments)
        dy = each(lambda y: random.normal(size=y.shape).astype(dtype), their_y)
        torch.autograd.backward(flat(their_y), flat(each(torch.from_numpy, dy)))

        given = each(tensor, (arguments, dy))
        y, dx = step(*given)
        assert_all_close(y, each(torch.detach, their_y), dtype, "output")
        assert_all_close(dx, each(lambda x: x.grad, their_arguments), dtype, "gradient of input")
        for after, before in zip(flat(given), flat((arguments, dy)), strict=True):
            assert np.array_equal(after.numpy(), before), "the layer wrote to its argument"

    their_parameters = dict(theirs.named_parameters())
    assert [name for name, _ in ours.named_parameters()] == list(their_parameters)
    for name, parameter in ours.named_parameters():
        assert_close(parameter.grad, their_parameters[name].grad, dtype, f"gradient of {name}")

    prediction = mode(ours.predict)(*each(tensor, arguments))
    assert_all_close(prediction, each(torch.detach, theirs.eval()(*their_arguments)), dtype, "prediction")

    # PyTorch repeats a shared layer's tensors under each of its names. We keep the first name.
    first_keys = {value.data_ptr(): key for key, value in reversed(theirs.state_dict().items())}
    their_state = {key: value for key, value in theirs.state_dict().items() if key in first_keys.values()}
    assert list(ours.state_dict()) == list(their_state)
    for key, value in ours.state_dict().items():
        assert_close(value, their_state[key], dtype, key)


@cases(lambda case: not case.is_random)
@pytest.mark.filterwarnings("ignore:Using padding='same'")  # PyTorch's note on its own speed
class TestAgainstPyTorch:
    def test_in_float32(self, torch, case, backend, mode):
        compare_with_pytorch(torch, case, mode, "float32")

    def test_in_float64(self, torch, case):
        """The reference backend is held this closely. The others are held to it, op by op."""
        mt.set_backend("numpy")
        compare_with_pytorch(torch, case, lambda function: function, "float64")


def dot(these, those):
    return sum(np.vdot(np.asarray(a), np.asarray(b)) for a, b in zip(flat(these), flat(those), strict=True))


@cases(lambda case: case.is_differentiable)
def test_finite_differences(case, backend, mode):
    """The loss y · dy changes as the gradients say, along a random direction of all inputs and parameters."""
    random = np.random.default_rng(0)
    layer = our_layer(case, "float64")
    layer.load_state_dict(scrambled(layer.state_dict(), random))
    arguments = each(tensor, draw(case.arguments, random, "float64"))
    forward = mode(layer)
    dy = each(lambda y: random.normal(size=y.shape), forward(*arguments))

    mt.seed(1)  # so that Dropout draws the same each time
    _, dx = mode(both_passes(layer, case))(arguments, each(tensor, dy))
    variables = [*filter(is_float, flat(arguments)), *layer.parameters()]
    gradients = [*flat(dx), *(parameter.grad for parameter in layer.parameters())]
    starts = [variable.numpy() for variable in variables]
    directions = [random.normal(size=variable.shape) for variable in variables]

    def loss_after(distance):
        for variable, start, direction in zip(variables, starts, directions, strict=True):
            variable[...] = tensor(start + distance * direction)
        mt.seed(1)
        return dot(forward(*arguments), dy)

    measured = (loss_after(1e-6) - loss_after(-1e-6)) / 2e-6
    assert dot(gradients, directions) == pytest.approx(measured, rel=1e-6, abs=1e-6)


@cases(lambda case: case.is_differentiable and case.has_tangent)
def test_the_tangent_is_the_gradients_transpose(case):
    """dy · (J v) = (Jᵀ dy) · v, for a direction v of the input and the parameters. TRPO relies on it."""
    mt.set_backend("numpy")
    random = np.random.default_rng(0)
    layer = our_layer(case, "float64")
    layer.load_state_dict(scrambled(layer.state_dict(), random))
    (x,) = each(tensor, draw(case.arguments, random, "float64"))
    dy = mt.randn(layer(x).shape, dtype="float64")
    x_move = mt.randn(x.shape, dtype="float64") * is_float(x)
    moves = {id(parameter): mt.randn(parameter.shape, dtype="float64") for parameter in layer.parameters()}

    forwards = dot(tangent(layer, x_move, moves), dy)
    dx = layer.compute_gradient(dy)
    backwards = sum(dot(parameter.grad, moves[id(parameter)]) for parameter in layer.parameters())
    if is_float(x):
        backwards += dot(dx, x_move)
    assert forwards == pytest.approx(backwards, rel=1e-10, abs=1e-10)


def is_small(case):
    return sum(math.prod(one.shape) for one in flat(case.arguments)) <= 40


@cases(lambda case: case.is_differentiable and is_small(case))
def test_gradcheck_agrees_on_every_element(case):
    mt.set_backend("numpy")
    arguments = draw(case.arguments, np.random.default_rng(0), "float64")
    assert mt.gradcheck(our_layer(case, "float32"), *each(tensor, arguments))


def test_dropout_has_pytorchs_arithmetic(backend, mode):
    """Each element is kept with probability 1 − p and scaled by 1 / (1 − p), anew at each call."""
    layer = mt.Dropout(0.2)
    x, dy = 1 + mt.rand(40, 50), mt.randn(40, 50)
    step = mode(lambda: (layer(x), layer.compute_gradient(dy)))
    masks = []
    for _ in range(2):
        y, dx = step()
        kept = y.numpy() != 0
        assert kept.mean() == pytest.approx(0.8, abs=0.04)
        assert_all_close((y, dx), (x.numpy() * kept / 0.8, dy.numpy() * kept / 0.8), "float32", "result")
        masks.append(kept)
    assert (masks[0] & masks[1]).mean() == pytest.approx(0.8 * 0.8, abs=0.05)


def assert_names(error, *patterns):
    assert all(re.search(pattern, str(error.value)) for pattern in patterns), (str(error.value), patterns)


@pytest.mark.parametrize("misfit", MISFITS, ids=lambda misfit: f"{misfit.name} {misfit.given}")
def test_an_input_of_the_wrong_shape_gets_the_layers_name_and_both_shapes(misfit, mode):
    arguments = each(tensor, draw(misfit.arguments, np.random.default_rng(0), "float32"))
    with pytest.raises(ValueError) as error:
        mode(misfit.build(mt))(*arguments)
    assert_names(error, misfit.name, re.escape(str(misfit.given)), misfit.wanted)


@cases()
def test_a_gradient_of_the_wrong_shape_gets_the_layers_name_and_both_shapes(case):
    """The gradient has an extra axis of length 1, so it would broadcast."""
    layer = our_layer(case, "float32")
    y = layer(*each(tensor, draw(case.arguments, np.random.default_rng(0), "float32")))
    output = flat(y)[0]
    with pytest.raises(ValueError) as error:
        layer.compute_gradient(each(lambda part: part[None] if part is output else part, y))
    assert_names(
        error, type(layer).__name__, re.escape(str(output.shape)), re.escape(str((1, *output.shape)))
    )


def test_every_public_layer_has_a_case():
    public = [getattr(mt, name) for name in mt.__all__ if name[0].isupper() and name in vars(mt)]
    layers = {kind for kind in public if isinstance(kind, type) and issubclass(kind, mt.Layer)}
    assert layers - {mt.Layer} == {type(case.build(mt)) for case in CASES.values()}
