"""The table of cases for test_every_layer.py.

A case builds its layer from a namespace, `nn`, which is `minitensor` for ours and `torch.nn` for PyTorch's.
It needs a `peer` only where the two are spelled differently.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple


class Input(NamedTuple):
    shape: tuple[int, ...]
    draw: Callable = lambda random, shape: random.normal(size=shape)


def normal(*shape):
    return Input(shape)


def wide(*shape):
    """Far into the tails, where exponentials overflow."""
    return Input(shape, lambda random, shape: random.normal(size=shape) * random.choice([1, 8, 300], shape))


def off_centre(*shape):
    """A mean that is large beside the spread."""
    return Input(shape, lambda random, shape: 20 + random.normal(size=shape))


def negative(*shape):
    """Zero padding would be the largest value."""
    return Input(shape, lambda random, shape: -1 - random.random(shape))


def tied(*shape):
    """Only -1, 0 and 1."""
    return Input(shape, lambda random, shape: random.integers(-1, 2, shape).astype(float))


def integers(limit, *shape, dtype="int64"):
    return Input(shape, lambda random, shape: random.integers(0, limit, shape).astype(dtype))


def pixels(*shape):
    return integers(256, *shape, dtype="uint8")


def flags(*shape):
    return Input(shape, lambda random, shape: random.random(shape) < 0.4)


class Case(NamedTuple):
    build: Callable
    inputs: Any  # an Input, or a list with one for each argument
    peer: Callable | None = None
    layout: str = "dense"  # in memory, of the inputs and of the outputs' gradients
    training: bool = True
    is_differentiable: bool = True  # if not, finite differences do not apply
    has_tangent: bool = True
    is_random: bool = False  # if so, PyTorch draws other numbers

    @property
    def arguments(self):
        return [self.inputs] if isinstance(self.inputs, Input) else self.inputs


# PyTorch's side of what it has no one layer for.

ACTIVATIONS = {
    "relu": "ReLU",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "elu": "ELU",
    "gelu": "GELU",
    "silu": "SiLU",
    "leaky_relu": "LeakyReLU",
}


def around(module, forward):
    """The module, computing forward(its own forward pass, *arguments). Its state keys stay as they are."""
    own = module.forward
    module.forward = lambda *arguments: forward(own, *arguments)
    return module


def activated(nn, module, activation):
    function = getattr(nn, ACTIVATIONS[activation])()
    return around(module, lambda own, x: function(own(x)))


def on_pixels(module, scale=1):
    return around(module, lambda own, x: own(x.to(module.weight.dtype) * scale))


def residual(nn, *modules):
    return around(nn.Sequential(*modules), lambda own, x: x + own(x))


def with_resets(module):
    """One step at a time, with the state set to zero before each step that has a reset."""
    time = int(module.batch_first)

    def forward(own, x, state, resets):
        import torch

        outputs = []
        for step, reset in zip(x.split(1, time), resets.unbind(time), strict=True):
            kept = ~reset[:, None]
            if state is not None:
                state = tuple(part * kept for part in state) if isinstance(state, tuple) else state * kept
            output, state = own(step, state)
            outputs.append(output)
        return torch.cat(outputs, time), state

    return around(module, forward)


# Cases.


def layer(name, *arguments, **options):
    """A `build` for a layer that takes the same arguments in both libraries."""
    return lambda nn: getattr(nn, name)(*arguments, **options)


def linear_cases():
    yield "plain", Case(layer("Linear", 7, 5), normal(3, 7))
    yield "across tiles", Case(layer("Linear", 37, 67), normal(41, 37))
    yield "batch of 1", Case(layer("Linear", 5, 1), normal(1, 5))
    yield "unbatched", Case(layer("Linear", 5, 3), normal(5))
    yield ("two batch axes", Case(layer("Linear", 5, 3), normal(2, 3, 5), layout="transposed"))
    yield "no bias", Case(layer("Linear", 1, 3, bias=False), normal(7, 1), layout="stepped")
    for name in ACTIVATIONS:

        def peer(nn, name=name):
            return activated(nn, nn.Linear(5, 7), name)

        yield name, Case(layer("Linear", 5, 7, name), normal(3, 5), peer)


def activation_cases():
    for name in ACTIVATIONS.values():
        yield name, Case(layer(name), wide(3, 5, 7), layout="stepped")
    yield "ELU with alpha", Case(layer("ELU", alpha=0.3), normal(13))
    yield "GELU by tanh", Case(layer("GELU", approximate="tanh"), wide(3, 11))
    yield "LeakyReLU with a slope", Case(layer("LeakyReLU", negative_slope=0.2), normal(13))
    for name in ("ReLU", "LeakyReLU", "ELU"):
        yield f"{name} at 0", Case(layer(name), tied(17), is_differentiable=False)


def layer_norm_cases():
    yield "plain", Case(layer("LayerNorm", 7), normal(3, 7))
    yield "unbatched", Case(layer("LayerNorm", 37), off_centre(37))
    yield "two batch axes", Case(layer("LayerNorm", 5, eps=0.1), normal(2, 3, 5), layout="transposed")


def conv_cases():
    def conv(*arguments, **options):
        return layer("Conv2d", *arguments, **options)

    yield "plain", Case(conv(2, 3, 3), normal(2, 2, 5, 4))
    yield "across tiles", Case(conv(11, 37, 3, padding=1), normal(3, 11, 5, 7))
    yield "long weight gradient", Case(conv(1, 2, 3, padding=1), normal(6, 1, 23, 19))
    yield "unbatched", Case(conv(2, 3, 2), normal(2, 5, 3))
    yield "1x1", Case(conv(5, 3, 1), normal(1, 5, 3, 7), layout="channels last")
    yield "1x1 with a stride", Case(conv(2, 3, 1, stride=2), normal(2, 2, 4, 5))
    yield "non-square", Case(conv(2, 3, (2, 5), (3, 1), (1, 2)), normal(2, 2, 7, 5), layout="stepped")
    yield "kernel as large as the image", Case(conv(3, 5, (5, 3)), normal(2, 3, 5, 3), layout="reversed")
    yield "kernel larger than the image", Case(conv(2, 1, 5, padding=2), normal(1, 2, 1, 2))
    yield "padding wider than the kernel", Case(conv(1, 2, 2, stride=2, padding=3), normal(2, 1, 3, 2))
    yield "stride larger than the kernel", Case(conv(2, 3, 2, stride=(3, 5)), normal(2, 2, 7, 13))
    yield "stride larger than the image", Case(conv(2, 3, 2, stride=7), normal(2, 2, 3, 5))
    yield (
        "rows that no window covers",
        Case(conv(1, 2, 4, stride=3), normal(1, 1, 9, 11), layout="transposed"),
    )
    yield "dilation", Case(conv(2, 3, 3, dilation=(2, 3), padding=(1, 0)), normal(2, 2, 5, 11))
    yield "dilation and stride", Case(conv(2, 1, 3, (2, 3), 2, dilation=2), normal(2, 2, 7, 11))
    yield "groups", Case(conv(6, 4, 3, stride=2, padding=1, groups=2), normal(3, 6, 5, 4))
    yield "depthwise", Case(conv(5, 5, (3, 2), padding=1, groups=5), normal(2, 5, 3, 5))
    yield "same padding", Case(conv(2, 3, (3, 5), padding="same", dilation=(2, 1)), normal(1, 2, 5, 3))
    yield "same padding, even kernel", Case(conv(2, 3, (2, 4), padding="same"), normal(1, 2, 3, 5))
    yield "valid padding, no bias", Case(conv(2, 3, 2, padding="valid", bias=False), normal(2, 2, 3, 3))

    atari = conv(4, 5, 8, stride=4)
    yield "uint8", Case(atari, pixels(2, 4, 13, 17), lambda nn: on_pixels(atari(nn)))
    scaled = conv(3, 2, 3, padding=1, input_scale=1 / 255)

    def scaled_peer(nn):
        return on_pixels(nn.Conv2d(3, 2, 3, padding=1), 1 / 255)

    yield "uint8, scaled and padded", Case(scaled, pixels(2, 3, 5, 7), scaled_peer, "channels last")

    def on_centred_windows(own, x):
        import torch

        windows = torch.nn.functional.unfold(x, 3, padding=1, stride=2)  # (N, terms, positions)
        centred = windows - windows.mean(dim=1, keepdim=True)
        module = own.__self__
        return (module.weight.flatten(1) @ centred + module.bias[:, None]).reshape(2, 4, 3, 4)

    def centred_peer(nn):
        return around(nn.Conv2d(3, 4, 3, 2, 1), on_centred_windows)

    yield "centred windows", Case(conv(3, 4, 3, 2, 1, center_windows=True), normal(2, 3, 5, 7), centred_peer)
    for name in ("relu", "tanh", "gelu"):

        def peer(nn, name=name):
            return activated(nn, nn.Conv2d(2, 4, 2, groups=2), name)

        yield name, Case(conv(2, 4, 2, groups=2, activation=name), normal(2, 2, 3, 5), peer)


def pool_cases(name):
    def pool(*arguments, **options):
        return layer(name, *arguments, **options)

    yield "plain", Case(pool(2), normal(2, 3, 4, 6))
    yield "rows that no window covers", Case(pool(3), normal(1, 37, 5, 7), layout="channels last")
    yield "overlap", Case(pool(3, 2), normal(2, 3, 7, 5), layout="stepped")
    yield "overlap and padding", Case(pool(3, 1, 1), negative(2, 1, 3, 5))
    yield "non-square", Case(pool((2, 3), (1, 2), (0, 1)), normal(3, 2, 5, 7), layout="transposed")
    yield "stride larger than the window", Case(pool(2, 3), normal(2, 7, 5))
    yield "window as large as the image", Case(pool((5, 3)), normal(2, 3, 5, 3), layout="reversed")
    yield "ceil mode", Case(pool((3, 2), 2, 1, ceil_mode=True), negative(2, 2, 6, 5))
    if name == "MaxPool2d":
        yield "dilation", Case(pool(2, 1, 1, dilation=(2, 3)), normal(2, 2, 5, 7))
        yield "ties", Case(pool(2), tied(2, 3, 4, 6), is_differentiable=False)
        yield "ties and overlap", Case(pool(3, 2, 1), tied(2, 17, 5, 7), is_differentiable=False)
    else:
        uncounted = pool(3, 2, 1, ceil_mode=True, count_include_pad=False)
        yield "padding not counted", Case(uncounted, normal(2, 2, 6, 5))


def upsample_cases():
    def upsample(**options):
        return layer("Upsample", **options)

    yield "plain", Case(upsample(scale_factor=2), normal(2, 3, 3, 5))
    yield "non-square", Case(upsample(scale_factor=(1, 3)), normal(1, 1, 2, 3), layout="stepped")
    yield "fraction", Case(upsample(scale_factor=1.7), normal(2, 2, 3, 7))
    yield "size", Case(upsample(size=(11, 3)), normal(2, 2, 3, 7), layout="channels last")
    yield "bilinear", Case(upsample(scale_factor=(2, 1.5), mode="bilinear"), normal(2, 2, 3, 5))
    yield "bilinear, one row", Case(upsample(size=(3, 4), mode="bilinear"), normal(1, 2, 1, 7))
    yield "corners", Case(upsample(size=(7, 1), mode="bilinear", align_corners=True), normal(2, 2, 3, 5))


def flatten_cases():
    yield "plain", Case(layer("Flatten"), normal(2, 3, 5, 7), layout="channels last")
    yield "flat already", Case(layer("Flatten"), normal(1, 7))
    yield "some axes", Case(layer("Flatten", 0, -2), normal(2, 3, 5), layout="stepped")


def batch_norm_cases(name, shape):
    def norm(**options):
        return layer(name, shape[1], **options)

    yield "training", Case(norm(), off_centre(*shape))
    yield "evaluation", Case(norm(), normal(1, *shape[1:]), training=False)
    yield "momentum and eps", Case(norm(momentum=0.7, eps=0.1), normal(*shape), layout="stepped")
    yield "cumulative average", Case(norm(momentum=None), normal(*shape), layout="transposed")
    yield "not affine", Case(norm(affine=False), normal(*shape))
    yield "no running statistics", Case(norm(track_running_stats=False), normal(*shape), training=False)
    if name == "BatchNorm1d":
        yield "sequences", Case(norm(), normal(1, shape[1], 7))
    else:
        yield "batch of 1", Case(layer(name, 37), normal(1, 37, 5, 1), layout="channels last")


def dropout_cases():
    yield "training", Case(layer("Dropout", 0.3), normal(5, 7), layout="stepped", is_random=True)
    yield "evaluation", Case(layer("Dropout"), normal(5, 7), training=False)
    yield "none", Case(layer("Dropout", p=0.0), normal(5))
    yield "all", Case(layer("Dropout", p=1.0), normal(5))


def embedding_cases():
    yield "repeated rows", Case(layer("Embedding", 5, 3), integers(5, 17))
    yield "two axes", Case(layer("Embedding", 11, 37), integers(11, 3, 5), layout="transposed")
    yield "one index", Case(layer("Embedding", 5, 1), integers(5))
    yield "int32", Case(layer("Embedding", 7, 3), integers(7, 5, dtype="int32"), layout="stepped")
    padded = layer("Embedding", 3, 5, padding_idx=1)  # that row is read, and gets no gradient
    yield "padding", Case(padded, integers(3, 13), is_differentiable=False)


def recurrent_cases(name):
    def state(*shape):
        return (normal(*shape), normal(*shape)) if name == "LSTM" else normal(*shape)

    plain = layer(name, 3, 5)
    stacked = layer(name, 3, 2, num_layers=2, batch_first=True)
    yield "plain", Case(plain, normal(4, 2, 3))
    yield "across tiles", Case(layer(name, 7, 17), normal(2, 37, 7), layout="transposed")
    yield "one step of one sequence", Case(plain, [normal(1, 1, 3), state(1, 1, 5)])
    yield "unbatched, no bias", Case(layer(name, 2, 3, bias=False), [normal(3, 2), state(1, 3)])
    yield "two layers", Case(stacked, [normal(5, 2, 3), state(2, 5, 2)], layout="stepped")
    both_ways = layer(name, 3, 2, num_layers=2, bidirectional=True)
    yield "bidirectional", Case(both_ways, [normal(2, 3, 3), state(4, 3, 2)])
    yield "resets", Case(plain, [normal(4, 5, 3), None, flags(4, 5)], lambda nn: with_resets(plain(nn)))
    arguments = [normal(7, 2, 3), state(2, 7, 2), flags(7, 2)]
    yield "resets, state and two layers", Case(stacked, arguments, lambda nn: with_resets(stacked(nn)))


def network_cases():
    def lenet(nn):
        features = nn.Conv2d(1, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*features, nn.Conv2d(3, 5, 2), nn.ReLU(), nn.Flatten(), nn.Linear(10, 3))

    yield "convolutional", Case(lenet, normal(3, 1, 7, 5))

    def tokens(nn):
        return nn.Sequential(nn.Embedding(7, 5), nn.LayerNorm(5), nn.Flatten(), nn.Linear(15, 2))

    yield "tokens", Case(tokens, integers(7, 2, 3))

    def mlp_peer(nn):
        hidden = [(nn.Linear(*sizes), nn.LayerNorm(sizes[1]), nn.ELU()) for sizes in pairwise([3, 7, 5])]
        return nn.Sequential(*hidden[0], *hidden[1], activated(nn, nn.Linear(5, 2), "tanh"))

    yield "MLP", Case(layer("MLP", [3, 7, 5, 2], "elu", "tanh", layer_norm=True), normal(3, 3), mlp_peer)

    def block(nn):
        return nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 3, 1)

    yield (
        "Residual",
        Case(lambda nn: nn.Residual(*block(nn)), normal(2, 3, 3, 5), lambda nn: residual(nn, *block(nn))),
    )

    def narrowing(nn):
        return nn.Residual(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3), shortcut=nn.Linear(5, 3))

    def narrowing_peer(nn):
        block = nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3))
        block.shortcut = nn.Linear(5, 3)
        return around(block, lambda _, x: block.shortcut(x) + block[:3](x))

    yield "Residual with a shortcut", Case(narrowing, normal(1, 5), narrowing_peer)

    def shared_linear(nn):
        linear, tanh = nn.Linear(5, 5), nn.Tanh()
        return nn.Sequential(linear, tanh, nn.Sequential(linear, tanh), linear)

    yield "shared Linear", Case(shared_linear, normal(3, 5))

    def shared_on_images(nn):
        """The second use has another shape."""
        stage = nn.Sequential(nn.Conv2d(2, 2, 2, padding=1, bias=False), nn.BatchNorm2d(2), nn.MaxPool2d(2))
        return nn.Sequential(stage, stage)

    yield "shared convolution", Case(shared_on_images, normal(3, 2, 7, 5))


def without_tangents(cases):
    return [(name, case._replace(has_tangent=False)) for name, case in cases]


FAMILIES = {
    "Linear": linear_cases(),
    "activation": activation_cases(),
    "LayerNorm": layer_norm_cases(),
    "Conv2d": conv_cases(),
    "MaxPool2d": pool_cases("MaxPool2d"),
    "AvgPool2d": pool_cases("AvgPool2d"),
    "Upsample": upsample_cases(),
    "Flatten": flatten_cases(),
    "BatchNorm1d": batch_norm_cases("BatchNorm1d", (7, 5)),
    "BatchNorm2d": batch_norm_cases("BatchNorm2d", (2, 3, 5, 2)),
    "Dropout": dropout_cases(),
    "Embedding": embedding_cases(),
    "GRU": without_tangents(recurrent_cases("GRU")),
    "LSTM": without_tangents(recurrent_cases("LSTM")),
    "network": network_cases(),
}
CASES = {f"{family}: {name}": case for family, cases in FAMILIES.items() for name, case in cases}


class Misfit(NamedTuple):
    """A call with a wrong shape. Its error must show the layer's name, that shape, and the `wanted` one."""

    name: str
    build: Callable
    arguments: list
    given: tuple[int, ...]
    wanted: str  # a regular expression


def misfit(name, arguments, shape, wanted):
    return Misfit(name, layer(name, *arguments), [normal(*shape)], shape, wanted)


MISFITS = [
    misfit("Linear", (3, 2), (4, 5), r"\(\.\.\., 3\)"),
    misfit("Linear", (3, 2), (), r"\(\.\.\., 3\)"),
    misfit("LayerNorm", (3,), (3, 1), r"\(\.\.\., 3\)"),
    misfit("Conv2d", (3, 2, 3), (2, 7, 5, 3), r"\(N, 3, H, W\)"),
    misfit("Conv2d", (3, 2, 3), (5, 3), r"\(N, 3, H, W\)"),
    misfit("Conv2d", (3, 2, (3, 5)), (2, 3, 7, 4), r"\(2, 3, 3, 5\)"),
    misfit("MaxPool2d", (2,), (5, 3), r"\(N, C, H, W\)"),
    misfit("MaxPool2d", (3,), (1, 2, 2, 7), r"\(1, 2, 3, 3\)"),
    misfit("AvgPool2d", (2,), (1, 2, 3, 4, 5), r"\(N, C, H, W\)"),
    misfit("AvgPool2d", (3,), (1, 2, 7, 2), r"\(1, 2, 3, 3\)"),
    misfit("Upsample", (4,), (5, 3), r"\(N, C, H, W\)"),
    misfit("Flatten", (2,), (5, 3), "axes 2 to -1"),
    misfit("BatchNorm1d", (3,), (5, 1), r"\(N, 3\)"),
    misfit("BatchNorm1d", (3,), (2, 3, 4, 5), r"\(N, 3, L\)"),
    misfit("BatchNorm2d", (3,), (2, 4, 5, 3), r"\(N, 3, H, W\)"),
    misfit("BatchNorm2d", (3,), (2, 3), r"\(N, 3, H, W\)"),
    misfit("GRU", (3, 5), (4, 2, 5), r"\(T, N, 3\)"),
    misfit("LSTM", (3, 5), (3,), r"\(T, N, 3\)"),
    Misfit("GRU", layer("GRU", 3, 5), [normal(4, 2, 3), normal(1, 1, 5)], (1, 1, 5), r"\(1, 2, 5\)"),
    Misfit("GRU", layer("GRU", 3, 5), [normal(4, 2, 3), None, flags(2, 4)], (2, 4), r"\(4, 2\)"),
    Misfit(
        "LSTM",
        layer("LSTM", 3, 5),
        [normal(4, 2, 3), (normal(1, 2, 5), normal(2, 5))],
        (2, 5),
        r"\(1, 2, 5\)",
    ),
    Misfit("Residual", lambda nn: nn.Residual(nn.Linear(3, 1)), [normal(2, 3)], (2, 3), r"\(2, 1\)"),
]
