"""A trained policy on its own: raw observations in, deterministic actions out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.dtypes import FLOAT32, Array, DType
from minitensor.capture import Captured
from minitensor.envs.preprocessing import Preprocessing
from minitensor.functions import concat, zeros
from minitensor.policy import batching, trace_format
from minitensor.policy.trace import Trace, record
from minitensor.spaces.actions import Actions, actions_described, actions_of
from minitensor.spaces.masks import given_or_own
from minitensor.spaces.memory import Memory
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

_MOST_RECORDINGS = 4
_MOST_RECORDED_ROWS = 1024
_NETWORKS = "networks"  # the prefix of their arrays in a file


class Inputs(NamedTuple):
    """What a policy computes from, a row for each observation. Its trace takes those with columns."""

    vectors: Any
    pixels: Any
    mask: Any  # it has columns if the actions are discrete, whether or not training had masks
    state: Any

    def filled(self) -> list[Any]:
        return [rows for rows in self if rows is not None and rows.shape[1]]


class Networks(NamedTuple):
    """What a new run needs, to start from a trained agent. A policy's ops alone cannot be trained."""

    settings: dict[str, Any]
    spaces: dict[str, Any] | None
    arrays: state.StateDict  # of the agent's state dict


def _input_rows(observations: Observations, actions: Actions, state_size: int) -> list[tuple[int, DType]]:
    """The width and dtype of each of `Inputs`."""
    images = observations.images
    pixels = (images.size, np.dtype(images.dtype))
    return [(observations.width, FLOAT32), pixels, (actions.mask_width, FLOAT32), (state_size, FLOAT32)]


class Policy:
    """Call it with an observation as the environment gives it, or with a batch of them.

    It holds the ops that lead from an encoded observation to an encoded action, and no layers. They run
    in NumPy, or with `compile` on the current backend.
    """

    def __init__(
        self, observations: Observations, actions: Actions, trace: Trace, compile: bool = False
    ) -> None:
        self.state_size: int = trace.outputs[1].size if len(trace.outputs) > 1 else 0
        """How many numbers it remembers of an episode, or 0 if it has no memory."""
        shapes = [view.shape for view in trace.inputs], [view.shape for view in trace.outputs]
        inputs = [
            (width, dtype) for width, dtype in _input_rows(observations, actions, self.state_size) if width
        ]
        outputs = [(1, width) for width in (actions.width, self.state_size) if width]
        expected = [(1, width) for width, _ in inputs], outputs
        dtypes = [dtype for _, dtype in inputs]
        if shapes != expected or [view.dtype for view in trace.inputs] != dtypes:
            raise ValueError(
                f"a policy for these spaces maps {' and '.join(map(str, dtypes))} {expected[0]} "
                f"to {expected[1]}, not {shapes[0]} to {shapes[1]}"
            )
        self.observations = observations
        self.actions = actions
        self.trace = trace
        self.uses_masks = False
        """Whether it was trained with action masks, and so should be given them."""
        self.has_memory = self.state_size > 0
        # The training environment's wrappers whose running statistics it lacks, and what each one scaled.
        self.statistics_wrappers: dict[str, str] = {}
        self.preprocessing = Preprocessing()
        """What was done to the images in training. `preprocessing.wrap(env)` does it again."""
        self.networks: Networks | None = None  # only if `init` is to take this policy
        self._memory = Memory(self.state_size)
        self._compile = compile
        self._backend = selection.current() if compile else selection.named("numpy")
        self._placed_trace = trace.on(self._backend) if compile else trace
        self._recorded_counts = {1}
        self._replay = Captured(self._run, self._backend)

    @classmethod
    def traced(cls, observations: Observations, actions: Actions, function: Callable[..., Tensor]) -> Policy:
        """What `function` computes now, from (batch, observations.width) to the output for `actions.best`."""

        def act(inputs: Inputs) -> tuple[Tensor, Tensor]:
            output = function(inputs.vectors).reshape(1, actions.outputs)
            return actions.restricted_to(inputs.mask).best(output), inputs.state

        return cls.traced_with_state(observations, actions, 0, act)

    @classmethod
    def traced_with_state(
        cls,
        observations: Observations,
        actions: Actions,
        state_size: int,
        function: Callable[[Inputs], tuple[Tensor, Tensor]],
    ) -> Policy:
        """`function` gives the encoded action and the next state, for one row.

        It is recorded on the current backend, and never run. The tensors that it reads are copied.
        """
        rows = _input_rows(observations, actions, state_size)

        def outputs(*filled: Tensor) -> list[Tensor]:
            remaining = iter(filled)
            inputs = Inputs(*(next(remaining) if width else zeros((1, 0)) for width, _ in rows))
            return [output.copy() for output in function(inputs) if output.size]

        trace = record(outputs, *(((width,), dtype) for width, dtype in rows if width))
        return cls(observations, actions, trace)

    def _run(self, *inputs: Tensor) -> Tensor:
        """The encoded actions, and then the next states."""
        outputs = batching.run(self._placed_trace, *inputs)
        return concat(outputs, axis=1) if self.has_memory else outputs[0]

    def _is_worth_recording(self, count: int) -> bool:
        """A recording holds on to its memory, so only the first few small sizes of batch get one."""
        if count <= _MOST_RECORDED_ROWS and len(self._recorded_counts) < _MOST_RECORDINGS:
            self._recorded_counts.add(count)
        return count in self._recorded_counts

    def __call__(self, observation: Any, *, mask: Any = None, agent: Any = None) -> Any:
        """An action in the action space, or a batch of actions for a batch of observations.

        `mask` has a 1 or True for each discrete action that is allowed. If training read masks from the
        observation, so does this. A policy with memory takes each call for the step after the last one.
        If it was trained on a PettingZoo environment, `agent` names the one whose observation this is.
        """
        if agent is not None:
            raise ValueError(f"this policy was trained for a single agent: leave out agent={agent!r}")
        vectors, pixels, batch = self.observations.encode_rows(observation)
        count = len(vectors)
        inputs = Inputs(vectors, pixels, self._masks(mask, observation, count), self._states(count)).filled()
        if self._compile or self._is_worth_recording(count):
            outputs = self._replay(*inputs).numpy()
        else:
            with selection.using(self._backend):
                outputs = self._run(*map(Tensor, inputs)).numpy()
        width = self.actions.width
        action = self.actions.decode(outputs[:, :width].reshape(*batch, width))
        if self.has_memory:
            self._memory.rows = outputs[:, width:]
        return action

    def _masks(self, mask: Any, observation: Any, count: int) -> Array | None:
        width = self.actions.mask_width
        masks = None
        if mask is not None or self.uses_masks:
            masks = given_or_own(mask, observation, self.observations, count, width)
        if self.actions.choices is None:
            return None
        if masks is None:
            return np.ones((count, width), np.float32)
        self.actions.choices.check_mask(masks)
        return masks

    def _states(self, count: int) -> Array | None:
        if not self.has_memory:
            return None
        if not self._memory.fits(count):
            raise ValueError(
                f"this policy remembers another number of episodes than the {count} in this batch: "
                "call reset() before changing the batch's size"
            )
        return self._memory.read(count)

    def reset(self, rows: Any = None) -> None:
        """Begin an episode; in a batch, only in `rows`, if given. Without memory it does nothing."""
        self._memory.reset(rows)

    def describe(self) -> tuple[dict[str, Any], state.StateDict]:
        """The policy as JSON, and its constants by name."""
        trace, arrays = trace_format.describe(self.trace)
        spaces = {"observations": self.observations.describe(), "actions": self.actions.describe()}
        description: dict[str, Any] = spaces | {"trace": trace}
        if self.uses_masks:
            description["uses_masks"] = True
        if self.statistics_wrappers:
            description["statistics_wrappers"] = self.statistics_wrappers
        if self.preprocessing:
            description["preprocessing"] = self.preprocessing.describe()
        if self.networks:
            description["networks"] = [self.networks.settings, self.networks.spaces]
            arrays = arrays | state.prefixed(_NETWORKS, self.networks.arrays)
        return description, arrays

    @classmethod
    def from_description(
        cls, description: Mapping[str, Any], arrays: state.StateDict, compile: bool = False
    ) -> Policy:
        """Undoes `describe`, and raises if any op is unsound."""
        constants = {name: array for name, array in arrays.items() if not name.startswith(f"{_NETWORKS}.")}
        observations = Observations.from_description(description["observations"])
        actions = actions_described(description["actions"])
        trace_format.check_spaces(observations, actions, constants)
        policy = cls(observations, actions, trace_format.described(description["trace"], constants), compile)
        policy.uses_masks = bool(description.get("uses_masks") and actions.mask_width)
        policy.statistics_wrappers = dict(description.get("statistics_wrappers", {}))
        policy.preprocessing = Preprocessing(**description.get("preprocessing", {}))
        if "networks" in description:
            settings, spaces = description["networks"]
            policy.networks = Networks(dict(settings), spaces, state.under(_NETWORKS, arrays))
        return policy

    def save(self, path: state.PathLike) -> None:
        """Write one safetensors file that `load_policy` reads."""
        description, arrays = self.describe()
        state.write_file(path, arrays, {"policy": description})


def check_fits(policy: Policy, observation_space: Any, action_space: Any) -> None:
    """The environment may have more keys than the policy reads, as it does if some were privileged."""
    offered = Observations.of(observation_space)
    paths = [leaf.path for leaf in policy.observations.leaves]
    if all(any(leaf.path == path for leaf in offered.leaves) for path in paths):
        offered = Observations([leaf for leaf in offered.leaves if leaf.path in paths])
    for ours, theirs in (
        (policy.observations.summary(), offered.summary()),
        (policy.actions.summary(), actions_of(action_space).summary()),
    ):
        if ours != theirs:
            raise ValueError(f"the policy was trained with {ours}, but this environment has {theirs}")
