"""A run with a custom layer, used by commands that know nothing of its class."""

import numpy as np
import onnxruntime

import minitensor as mt
from tests.toy_envs import Drawn


def test_a_custom_layer_is_evaluated_filmed_and_exported_with_no_class(cli):
    class Sine(mt.Layer):
        def forward(self, x):
            self.x = x
            return mt.sin(x)

        def compute_gradient(self, dy):
            return dy * mt.cos(self.x)

    def actor(inputs, outputs):
        return mt.Sequential(mt.Linear(inputs, 8), Sine(), mt.Linear(8, outputs))

    run = mt.rl.train("tests.toy_envs:Drawn", "ppo", steps=40, rollout=20, envs=1, out="run", actor=actor)
    for command, *flags in (
        ("eval", "--episodes", "2"),
        ("video", "--episodes", "1", "--out", "a.gif"),
        ("export", "--format", "c", "--int8", "--episodes", "2"),
        ("export", "--format", "onnx"),
    ):
        status, _, errors = cli(command, "run", *flags)
        assert status == 0, errors
    observation = Drawn().reset(seed=0)[0]
    feed = {key: np.float32([value]) for key, value in observation.items()}
    (actions,) = onnxruntime.InferenceSession("run/policy.onnx").run(None, feed)
    np.testing.assert_allclose(actions[0], run.policy(observation), atol=1e-5)
