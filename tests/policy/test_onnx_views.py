"""Random reads and writes of strided views, which ONNX must express without strides."""

import numpy as np
import pytest

import minitensor as mt
from minitensor.backends import selection
from tests.policy.exported import Onnx, assert_same, predicted

SHAPES = [(48,), (6, 8), (4, 12), (2, 4, 6), (4, 3, 4), (2, 3, 2, 4)]


def random_view(x, generator):
    """Of a tensor of shape (batch, 48)."""
    shape = SHAPES[generator.integers(len(SHAPES))]
    key = [slice(None)]
    for length in shape:
        start, last = np.sort(generator.integers(length, size=2)).tolist()
        step = int(generator.choice([1, 1, 2, 3, -1, -2]))
        part = slice(start, last + 1, step) if step > 0 else slice(last, None, step)
        key.append(part if generator.random() < 0.6 else slice(None))
    return x.reshape(len(x), *shape)[tuple(key)].transpose(0, *(1 + generator.permutation(len(shape))))


def random_function(seed):
    def function(x):
        generator = np.random.default_rng(seed)
        y = mt.zeros(x.shape)
        for step in range(8):
            target = random_view(y, generator)
            source = random_view(y + x if step % 3 else x, generator).reshape(len(x), -1)
            repeated = mt.concat([source] * 48, axis=1)[:, : target[0].size].reshape(target.shape)
            choice = generator.integers(4)
            if choice == 0:
                target[...] = step
            elif choice == 1:
                target += repeated
            else:
                target[...] = repeated[..., :1] if choice == 2 else repeated
        return y, random_view(y, generator), random_view(y, generator).sum(axis=-1)

    return function


@pytest.mark.parametrize("seed", range(10))
def test_views_are_read_and_written_as_in_numpy(seed, tmp_path):
    function = random_function(seed)
    batch = np.random.default_rng(seed).normal(size=(4, 48)).astype(np.float32)
    with selection.using(selection.named("numpy")):
        assert_same(Onnx(function, batch[:1], tmp_path)(batch), predicted(function, batch))
