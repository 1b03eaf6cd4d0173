import numpy as np

import minitensor as mt
from minitensor.spaces.normalizer import Normalizer


def test_a_large_mean_and_a_constant_feature(backend):
    rows = np.full((5000, 2), 3, np.float32)
    rows[:, 0] = np.random.default_rng(0).normal(1800, 0.1, len(rows))
    normalizer = Normalizer(2, min_std=1e-4)
    for part in np.split(rows, [1, 2, 50, 3000]):
        normalizer.update(mt.Tensor(part))
    np.testing.assert_allclose(normalizer.variance, rows.astype(np.float64).var(axis=0), rtol=1e-9)
    normalised = normalizer(mt.Tensor(rows)).numpy()
    np.testing.assert_allclose([normalised.mean(axis=0), normalised.std(axis=0)], [[0, 0], [1, 0]], atol=2e-3)
