"""Under capture, the first convolutions on uint8 images are computed once for each distinct window."""

import numpy as np
import pytest

import minitensor as mt
from minitensor.backends.cpu.compiled_ops import Plan


def relu_conv(*arguments, **options):
    return mt.Conv2d(*arguments, activation="relu", **options)


NETWORKS = {
    "nature": lambda: [
        relu_conv(4, 32, 8, 4, input_scale=1 / 255),
        relu_conv(32, 64, 4, 2),
        relu_conv(64, 64, 3),
    ],
    "padded": lambda: [
        mt.Conv2d(4, 5, (3, 5), (1, 2), padding=2, bias=False, input_scale=0.01),
        mt.ReLU(),
        relu_conv(5, 7, 3, padding="same", dilation=2),
        mt.MaxPool2d(2),
    ],
    "skipping": lambda: [relu_conv(4, 150, 3, 5, input_scale=0.01), relu_conv(150, 3, 2, 3), mt.Tanh()],
    "centred": lambda: [relu_conv(4, 8, 8, 4, input_scale=0.01, center_windows=True), relu_conv(8, 4, 3)],
    "single": lambda: [relu_conv(4, 9, 9, 2, input_scale=0.01), mt.Conv2d(9, 2, 1)],
}


def frames(kind, count):
    """(count, 4, 44, 52): a few blocks on a striped background, noise, or nothing."""
    random = np.random.default_rng(0)
    if kind == "noise":
        return random.integers(0, 256, (count, 4, 44, 52), np.uint8)
    images = np.zeros((count, 4, 44, 52), np.uint8)
    if kind == "game":
        images[:, :, ::8] = 90
        for image in images.reshape(-1, 44, 52):
            row, column = random.integers(0, 40, 2)
            image[row : row + 3, column : column + 2] = 255
    return images


def output_and_gradients(net, x, run):
    def step(x):
        y = net(x)
        net.compute_gradient(mt.cos(3 * y))
        return y

    net.zero_grad()
    step = run(step)
    return [step(x).numpy(), *(parameter.grad.numpy() for parameter in net.parameters())], step


def kinds_in(captured):
    (replay,) = captured._replays.values()
    return {op.kind for op in replay.program.ops}


@pytest.mark.parametrize("host", ["cpu", "numpy"])
@pytest.mark.parametrize(("kind", "count"), [("game", 6), ("game", 1), ("noise", 5), ("blank", 2)])
@pytest.mark.parametrize("name", NETWORKS)
def test_it_gives_the_plain_convolutions_output_and_gradients(host, name, kind, count):
    mt.set_backend(host)
    net = mt.Sequential(NETWORKS[name]())
    x = mt.Tensor(frames(kind, count))
    expected, _ = output_and_gradients(net, x.astype("float32"), lambda step: step)

    channels_last = x.transpose(0, 2, 3, 1).copy()
    for given, run in (
        (x, mt.capture),
        (channels_last, lambda step: mt.capture(lambda x: step(x.transpose(0, 3, 1, 2)))),
    ):
        results, captured = output_and_gradients(net, given, run)
        assert "distinct" in kinds_in(captured)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(abs(theirs).max(), 1e-3))


def test_an_images_output_has_the_same_bits_whatever_is_beside_it():
    net = mt.Sequential(NETWORKS["nature"]())
    images = np.concatenate([frames("game", 5), frames("noise", 3)])
    together = mt.capture(net.predict)(images).numpy()
    alone = mt.capture(net.predict)
    np.testing.assert_array_equal([alone(image[None]).numpy()[0] for image in images], together)


def test_a_replay_follows_new_images():
    net = mt.Sequential(NETWORKS["nature"]())
    predict = mt.capture(net.predict)
    for kind in ("blank", "noise", "game"):
        images = frames(kind, 4)
        np.testing.assert_allclose(predict(images), net.predict(images.astype("float32")), atol=1e-5)


@pytest.mark.parametrize("threads", [2, 3])
def test_any_number_of_threads_gives_the_same_bits(threads):
    net = mt.Sequential(*NETWORKS["nature"](), mt.Conv2d(64, 40, 2, padding=1), mt.ReLU(), mt.MaxPool2d(2))
    images = mt.Tensor(frames("game", 18))
    _, step = output_and_gradients(net, images, mt.capture)
    (replay,) = step._replays.values()
    executor = replay.program.run

    def gradients(threads):
        net.zero_grad()
        replay.program.run = lambda repeats: executor.compiled.run(Plan(threads), repeats, executor._shifts)
        step(images)
        return [parameter.grad.numpy() for parameter in net.parameters()]

    np.testing.assert_equal(gradients(threads), gradients(1))


def test_a_wrong_shape_names_the_convolution():
    net = mt.Sequential(relu_conv(4, 8, 8, 4), relu_conv(9, 8, 3))
    with pytest.raises(ValueError, match=r"Conv2d\(9, 8.*\(N, 9, H, W\).*\(2, 8, 10, 12\)"):
        mt.capture(net.predict)(frames("game", 2))
    with pytest.raises(ValueError, match=r"Conv2d\(4, 8.*\(2, 4, 8, 8\).*\(2, 4, 7, 52\)"):
        mt.capture(net.predict)(frames("game", 2)[:, :, :7])
