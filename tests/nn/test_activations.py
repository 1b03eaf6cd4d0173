import numpy as np
import pytest

import minitensor as mt
from minitensor.nn.activations import ACTIVATION_NAMES, activation_layer

LAYERS = [
    ("Sigmoid", ()),
    ("ELU", ()),
    ("ELU", (-0.3,)),
    ("GELU", ()),
    ("GELU", ("tanh",)),
    ("SiLU", ()),
    ("LeakyReLU", ()),
    ("LeakyReLU", (-2.0,)),
]
SIZES = np.array([0, 1e-20, 1e-7, 1e-3, 0.3, 1, 2.5, 6, 20, 90, 1000])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients_match_pytorch(backend, mode, torch, dtype):
    x = np.concatenate([SIZES, -SIZES]).astype(dtype)
    precision = 8 * np.finfo(dtype).eps
    for name, arguments in LAYERS:
        layer = getattr(mt, name)(*arguments)
        y, dx = mode(lambda x, layer=layer: (layer(x), layer.compute_gradient(mt.ones_like(x))))(
            mt.Tensor(x, dtype)
        )
        theirs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
        expected = getattr(torch.nn, name)(*arguments)(theirs)
        expected.sum().backward()
        # The tolerance shrinks with x, so that small values must be right in all of their digits.
        error = np.abs(y.numpy() - expected.detach().numpy())
        assert (error <= precision * np.maximum(np.abs(x), np.abs(y.numpy()))).all(), layer
        np.testing.assert_allclose(dx.numpy(), theirs.grad, atol=2 * precision, err_msg=str(layer))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", ACTIVATION_NAMES)
def test_an_activation_inside_a_linear_equals_its_layer(name, bias):
    fused = mt.Linear(3, 4, name, bias=bias)
    apart = mt.Sequential(mt.Linear(3, 4, bias=bias), activation_layer(name))
    apart[0].load_state_dict(fused.state_dict())
    x = mt.randn(2, 2, 3)
    np.testing.assert_array_equal(fused(x), apart(x))
    assert mt.gradcheck(fused, x)


@pytest.mark.parametrize(("name", "arguments"), LAYERS)
def test_a_nan_passes_through(name, arguments):
    assert np.isnan(getattr(mt, name)(*arguments)(mt.Tensor([np.nan])).item())


@pytest.mark.parametrize("shape", [(3,), (2, 4, 3)])
def test_a_linears_tangent_keeps_the_inputs_batch_axes(shape):
    layer = mt.Linear(3, 2, "silu", bias=False, dtype="float64")
    x, dx = mt.randn(2, *shape, dtype="float64")
    measured = (layer(x + 1e-6 * dx) - layer(x - 1e-6 * dx)) / 2e-6
    layer(x)
    change = layer.tangent(dx, {id(layer.weight): mt.zeros_like(layer.weight)})
    np.testing.assert_allclose(change.numpy(), measured.numpy(), atol=1e-8, strict=True)


def test_a_linear_with_no_bias():
    layer = mt.Linear(3, 2, bias=False)
    assert layer.bias is None
    assert list(layer.state_dict()) == ["weight"]
    assert repr(layer) == "Linear(3, 2, bias=False)"
    np.testing.assert_array_equal(layer(mt.zeros(3)), [0, 0])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Did you mean 'leaky_relu'"):
        mt.Linear(3, 2, "leakyrelu")
    with pytest.raises(ValueError, match="write bias=False"):
        mt.Linear(3, 2, False)
    with pytest.raises(ValueError, match="approximate"):
        mt.GELU("fast")
    with pytest.raises(ValueError, match="alpha"):
        mt.ELU(float("nan"))
    with pytest.raises(TypeError, match="negative_slope"):
        mt.LeakyReLU(True)
