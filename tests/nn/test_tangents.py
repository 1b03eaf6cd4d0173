import numpy as np
import pytest

import minitensor as mt
from minitensor.nn.tangents import tangent


class Renamed(mt.Linear):
    pass


class Doubled(mt.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledWithTangent(Doubled):
    def tangent(self, dx, moves):
        return 2 * super().tangent(dx, moves)


class Logged(DoubledWithTangent):
    def forward(self, x):
        self.rows = len(x)
        return super().forward(x)


@pytest.mark.parametrize("last", [mt.Linear, Renamed, DoubledWithTangent, Logged])
def test_a_tangent_matches_finite_differences(last):
    body = mt.MLP([3, 5, 4], "tanh", "relu", layer_norm=True, dtype="float64")
    network = mt.Sequential(body, mt.ReLU(), last(4, 2, "tanh", dtype="float64"))
    x = mt.randn(6, 3, dtype="float64")
    dx = mt.randn(6, 3, dtype="float64")
    moves = {id(p): mt.randn(p.shape, dtype="float64") for p in network.parameters()}
    before = network(x).numpy()
    change = tangent(network, dx, moves).numpy()
    for parameter in network.parameters():
        parameter += 1e-7 * moves[id(parameter)]
    np.testing.assert_allclose(change, (network(x + 1e-7 * dx).numpy() - before) / 1e-7, atol=1e-4)


def test_a_new_forward_pass_with_a_built_in_tangent_is_refused_by_name():
    network = mt.Sequential(Doubled(3, 2))
    network(mt.zeros((1, 3)))
    with pytest.raises(TypeError, match="Doubled is not one"):
        tangent(network, mt.zeros((1, 3)), {})
