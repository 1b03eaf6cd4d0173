"""A trained policy on its own: raw observations in, deterministic actions out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minitensor import state
from minitensor.backends import selection
from minitensor.capture import Captured
from minitensor.functions import tanh
from minitensor.nn.layer import Layer
from minitensor.policy import architecture
from minitensor.spaces.actions import Actions, actions_of
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor


class Policy:
    """Call it with an observation as the environment gives it, or with a batch of them.

    The actor gives len(readout) groups of outputs, which are summed with those weights: (1, 0) takes a
    Gaussian's mean and leaves its spread, and equal ones average quantiles.
    """

    def __init__(
        self,
        inputs: NetworkInput,
        actor: Layer,
        actions: Actions,
        readout: Sequence[float] = (1.0,),
        adds_tanh: bool = False,
        compile: bool = False,
    ) -> None:
        self._inputs, self._actor, self._actions = inputs, actor, actions
        self._readout, self._adds_tanh = [float(weight) for weight in readout], bool(adds_tanh)
        self._backend = inputs.goal.shift._view.buffer.backend
        self._forward = Captured(self._encoded_actions) if compile else self._encoded_actions

    def _encoded_actions(self, vectors: Tensor) -> Tensor:
        output = self._actor.predict(self._inputs(vectors))
        if len(self._readout) > 1:
            groups = output.reshape(len(output), len(self._readout), self._actions.outputs)
            output = (groups * [[weight] for weight in self._readout]).sum(axis=1)
        return self._actions.best(tanh(output) if self._adds_tanh else output)

    def __call__(self, observation: Any) -> Any:
        vectors = self._inputs.observations.encode(observation)
        with selection.using(self._backend):
            unit = self._forward(Tensor(vectors.reshape(-1, vectors.shape[-1]))).numpy()
        return self._actions.decode(unit.reshape(*vectors.shape[:-1], self._actions.width))

    def _tensors(self) -> dict[str, Tensor]:
        actor = state.prefixed("actor", self._actor._tensors())
        return actor | state.prefixed("input", self._inputs.tensors())

    def save(self, path: state.PathLike) -> None:
        """Write one safetensors file that `load_policy` reads."""
        description = {
            "observations": self._inputs.observations.describe(),
            "actions": self._actions.describe(),
            "input": self._inputs.describe(),
            "actor": architecture.describe(self._actor),
            "readout": self._readout,
            "adds_tanh": self._adds_tanh,
        }
        state.write_file(path, state.snapshot(self._tensors()), {"policy": description})


def check_fits(policy: Policy, observation_space: Any, action_space: Any) -> None:
    for ours, theirs in (
        (policy._inputs.observations.summary(), Observations.of(observation_space).summary()),
        (policy._actions.summary(), actions_of(action_space).summary()),
    ):
        if ours != theirs:
            raise ValueError(f"the policy was trained with {ours}, but this environment has {theirs}")
