"""A trained policy on its own: raw observations in, deterministic actions out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import FLOAT32, DType
from minitensor.capture import Captured
from minitensor.envs.preprocessing import Preprocessing
from minitensor.functions import zeros
from minitensor.policy import batching, trace_format
from minitensor.policy.trace import Trace, record
from minitensor.spaces.actions import Actions, actions_described, actions_of
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

_MOST_RECORDINGS = 4
_MOST_RECORDED_ROWS = 1024


def _inputs(observations: Observations) -> list[tuple[tuple[int], DType]]:
    """A row of each input of a policy's trace: the vector, then the pixels, where there are any."""
    images = observations.images
    rows = [((observations.width,), FLOAT32), ((images.size,), np.dtype(images.dtype))]
    return [(shape, dtype) for shape, dtype in rows if shape[0]]


def trace_inputs(vectors: Any, pixels: Any) -> list[Any]:
    """Encoded observations, as a policy's trace takes them."""
    return [rows for rows in (vectors, pixels) if rows is not None and rows.shape[1]]


class Policy:
    """Call it with an observation as the environment gives it, or with a batch of them.

    It holds the ops that lead from an encoded observation to an encoded action, and no layers. They run
    in NumPy, or with `compile` on the current backend.
    """

    def __init__(
        self, observations: Observations, actions: Actions, trace: Trace, compile: bool = False
    ) -> None:
        shapes = [view.shape for view in trace.inputs], [view.shape for view in trace.outputs]
        inputs = _inputs(observations)
        expected = [(1, *shape) for shape, _ in inputs], [(1, actions.width)]
        dtypes = [dtype for _, dtype in inputs]
        if shapes != expected or [view.dtype for view in trace.inputs] != dtypes:
            raise ValueError(
                f"a policy for these spaces maps {' and '.join(map(str, dtypes))} {expected[0]} "
                f"to {expected[1]}, not {shapes[0]} to {shapes[1]}"
            )
        self.observations = observations
        self.actions = actions
        self.trace = trace
        # The training environment's wrappers whose running statistics it lacks, and what each one scaled.
        self.statistics_wrappers: dict[str, str] = {}
        self.preprocessing = Preprocessing()
        """What was done to the images in training. `preprocessing.wrap(env)` does it again."""
        self._compile = compile
        self._backend = selection.current() if compile else selection.named("numpy")
        self._placed_trace = trace.on(self._backend) if compile else trace
        self._recorded_counts = {1}
        self._replay = Captured(self._encoded_actions, self._backend)

    @classmethod
    def traced(cls, observations: Observations, actions: Actions, function: Callable[..., Tensor]) -> Policy:
        """What `function` computes now: (batch, observations.width) to (batch, actions.width).

        If there are images, their pixels are its second argument. The function is recorded on the current
        backend, and never run. The tensors that it reads are copied.
        """

        def outputs(*inputs: Tensor) -> list[Tensor]:
            arguments = inputs if observations.width else (zeros((1, 0)), *inputs)
            return [function(*arguments).reshape(1, actions.width)]

        return cls(observations, actions, record(outputs, *_inputs(observations)))

    def _encoded_actions(self, *inputs: Tensor) -> Tensor:
        return batching.run(self._placed_trace, *inputs)[0]

    def _is_worth_recording(self, count: int) -> bool:
        """A recording holds on to its memory, so only the first few small sizes of batch get one."""
        if count <= _MOST_RECORDED_ROWS and len(self._recorded_counts) < _MOST_RECORDINGS:
            self._recorded_counts.add(count)
        return count in self._recorded_counts

    def __call__(self, observation: Any) -> Any:
        """An action in the action space, or a batch of actions for a batch of observations."""
        vectors, pixels, batch = self.observations.encode_rows(observation)
        inputs = [vectors] if pixels is None else trace_inputs(vectors, pixels)
        if self._compile or self._is_worth_recording(len(vectors)):
            encoded = self._replay(*inputs).numpy()
        else:
            with selection.using(self._backend):
                encoded = self._encoded_actions(*map(Tensor, inputs)).numpy()
        return self.actions.decode(encoded.reshape(*batch, self.actions.width))

    def describe(self) -> tuple[dict[str, Any], state.StateDict]:
        """The policy as JSON, and its constants by name."""
        trace, constants = trace_format.describe(self.trace)
        spaces = {"observations": self.observations.describe(), "actions": self.actions.describe()}
        description: dict[str, Any] = spaces | {"trace": trace}
        if self.statistics_wrappers:
            description["statistics_wrappers"] = self.statistics_wrappers
        if self.preprocessing:
            description["preprocessing"] = self.preprocessing.describe()
        return description, constants

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], constants: state.StateDict, compile: bool = False
    ) -> Policy:
        """Undoes `describe`, and raises if any op is unsound."""
        observations = Observations.from_description(description["observations"])
        actions = actions_described(description["actions"])
        trace_format.check_spaces(observations, actions, constants)
        policy = cls(observations, actions, trace_format.described(description["trace"], constants), compile)
        policy.statistics_wrappers = dict(description.get("statistics_wrappers", {}))
        policy.preprocessing = Preprocessing(**description.get("preprocessing", {}))
        return policy

    def save(self, path: state.PathLike) -> None:
        """Write one safetensors file that `load_policy` reads."""
        description, constants = self.describe()
        state.write_file(path, constants, {"policy": description})


def check_fits(policy: Policy, observation_space: Any, action_space: Any) -> None:
    for ours, theirs in (
        (policy.observations.summary(), Observations.of(observation_space).summary()),
        (policy.actions.summary(), actions_of(action_space).summary()),
    ):
        if ours != theirs:
            raise ValueError(f"the policy was trained with {ours}, but this environment has {theirs}")
