"""A trained policy on its own: raw observations in, deterministic actions out."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minitensor import state
from minitensor.backends import selection
from minitensor.capture import Captured
from minitensor.envs.actions import Actions, actions_described, actions_of
from minitensor.envs.normalizer import NetworkInput
from minitensor.envs.spaces import Observations
from minitensor.experiment import architecture
from minitensor.experiment.folder import POLICY_FILE
from minitensor.functions import tanh
from minitensor.nn.layer import Layer
from minitensor.random import drawing_from, new_stream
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


def load_policy(path: state.PathLike, *, compile: bool = False, actor: Layer | None = None) -> Policy:
    """Read the policy in a run's folder, or a policy file. It needs no environment.

    It runs in plain NumPy, or with `compile=True` as a captured step on the current backend. A policy
    trained with custom layers needs `actor`: a network of the same structure, of which it fills a copy.
    """
    file = Path(path, POLICY_FILE) if Path(path).is_dir() else Path(path)
    tensors, header = state.read_file(file)
    if "policy" not in header:
        raise ValueError(f"{file} holds tensors but no policy: read it with load()")
    description = header["policy"]
    backend = selection.current() if compile else selection.named("numpy")
    if actor is not None:
        actor = actor.copy()
        backend = next((parameter._view.buffer.backend for parameter in actor.parameters()), backend)
    try:
        # Building layers draws weights, which must not move the caller's random stream.
        with selection.using(backend), drawing_from(new_stream(0)):
            observations = Observations.from_description(description["observations"])
            claimed = observations.width + architecture.parameter_count(description["actor"])
            if claimed > (held := sum(tensor.size for tensor in tensors.values())):
                raise ValueError(f"it describes {claimed:,} numbers, and holds {held:,}")
            inputs = NetworkInput(observations, **description["input"])
            network = architecture.build(description["actor"]) if actor is None else actor
            if architecture.describe(network) != description["actor"]:
                raise ValueError(f"it has the layers {description['actor']}")
            actions = actions_described(description["actions"])
            policy = Policy(
                inputs, network, actions, description["readout"], description["adds_tanh"], compile
            )
        state.restore(policy._tensors(), tensors)
    except architecture.CustomLayerError as error:
        raise ValueError(
            f"the policy in {file} uses the custom layer {error}: pass a network of the same structure, "
            "as load_policy(path, actor=network)"
        ) from None
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        cause = "is damaged" if actor is None else "does not fit the given actor"
        raise ValueError(f"the policy in {file} {cause}: {error!r}") from None
    return policy
