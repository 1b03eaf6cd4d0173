"""What every agent shares: spaces, normalised inputs, acting, observing and saving."""

from __future__ import annotations

import copy
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.config.settings import Settings, check_names, setting
from minitensor.datasets.demonstrations import read_steps
from minitensor.envs.steps import NOT_SAID, Columns, Steps, StepWriter
from minitensor.functions import tanh, zeros
from minitensor.nn.layer import Layer
from minitensor.nn.sequential import MLP
from minitensor.optim.adam import Adam
from minitensor.optim.clipping import clip_grad_norm
from minitensor.optim.optimizer import Optimizer
from minitensor.parameter import Parameter
from minitensor.policy.policy import Policy
from minitensor.processes.ranks import current_shard
from minitensor.random import drawing_from, new_stream, randint
from minitensor.rl.agents.acting import acting_weights, copied_to
from minitensor.spaces.actions import actions_of
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import Observations
from minitensor.tensor import Tensor

Network = Layer | Callable[[int, int], Layer]  # a network, or a function of its (inputs, outputs)
_STAIRS = 500
_LAST_LR_SHARE = 0.02  # not 0, so that a run which is made longer still learns


@dataclass(frozen=True)
class AgentSettings(Settings):
    gamma: float = setting(0.99, "discount for each step", "[0, 1)")
    hidden: tuple[int, ...] = setting((128, 128), "widths of the hidden layers in each network", 1)
    activation: str = setting("relu", "of the hidden layers", ("relu", "tanh"))
    layer_norm: bool = setting(False, "put a LayerNorm in each hidden layer")
    decay_steps: int = setting(0, "if not 0, learning rates fall to 2% of themselves over this many steps", 0)
    normalize_inputs: bool = setting(True, "shift and scale each input by its running mean and deviation")
    input_clip: float = setting(5.0, "normalised inputs are clipped to this many deviations", "(0, inf)")
    min_std: float = setting(1e-4, "least standard deviation that an input is divided by", "(0, inf)")
    relative_goal: bool = setting(True, "also give the networks the desired minus the achieved goal")


class Agent(ABC):
    """Its public attributes that are networks, optimisers or parameters go into `state_dict`."""

    settings_type: ClassVar[type[AgentSettings]]
    metric_names: ClassVar[tuple[str, ...]]  # of what `update` returns
    loop_metric_names: ClassVar[tuple[str, ...]] = ()  # that only its own kind of loop can measure
    action_spaces: ClassVar[tuple[str, ...]]
    _COUNTERS: ClassVar[tuple[str, ...]] = ("steps", "updates")

    def __init__(
        self, observation_space: Any, action_space: Any, seed: int | None, settings: Mapping[str, Any]
    ) -> None:
        for name in settings.keys() & {"actor", "critic"}:
            raise TypeError(
                f"{type(self).__name__} has no {name}" + ": it acts by its critic" * (name == "actor")
            )
        check_names(settings, self.settings_type)
        self.settings = given = self.settings_type(**settings)
        self._backend, self._shard = selection.current(), current_shard()
        self._observations, self._actions = Observations.of(observation_space), actions_of(action_space)
        if self._actions.space not in self.action_spaces:
            raise TypeError(
                f"{type(self).__name__} needs {' or '.join(self.action_spaces)} actions, and the action "
                f"space is {action_space!r}. PPO takes it"
            )
        self._columns = Columns(self._observations, self._actions)
        self._writer, self._stream = StepWriter(self._columns), new_stream(seed)
        clip = given.input_clip if given.normalize_inputs else float(np.finfo(np.float32).max)
        self._inputs = NetworkInput(self._observations, clip, given.min_std, given.relative_goal)
        self.steps = self.updates = 0
        self._demonstrated = ""  # what tells its demonstrations from others, if it has any
        self._metrics = zeros(len(self.metric_names))
        self._first_rates: list[tuple[Optimizer, float]] = []
        self._lr_share = math.nan  # of those, as last set

    # Building

    @contextmanager
    def _own_context(self) -> Iterator[None]:
        with selection.using(self._backend), drawing_from(self._stream):
            yield

    def _mlp(self, inputs: int, outputs: int) -> MLP:
        given = self.settings
        return MLP([inputs, *given.hidden, outputs], given.activation, layer_norm=given.layer_norm)

    def _network(self, role: str, network: Network | None, inputs: int, outputs: int) -> Layer:
        """The user's network, built if need be, and tried on a batch; or else an MLP."""
        network = self._mlp if network is None else network
        with self._own_context():
            layer = (
                network if isinstance(network, Layer) or not callable(network) else network(inputs, outputs)
            )
            needs = f"the {role} must be a Layer from {inputs} inputs to {outputs} outputs"
            if not isinstance(layer, Layer):
                raise TypeError(f"{needs}, or a function of those two numbers that makes one; got {layer!r}")
            try:
                shape = layer.predict(zeros((2, inputs))).shape
            except (ValueError, TypeError) as error:
                raise ValueError(f"{needs}: {error}") from error
        if shape != (2, outputs):
            raise ValueError(f"{needs}, but a batch of 2 gave shape {shape}")
        return layer

    def _adam(self, parameters: Sequence[Parameter], lr: float, **options: Any) -> Adam:
        optimizer = Adam(parameters, lr, **options)
        self._first_rates.append((optimizer, lr))
        return optimizer

    def _act_with(self, network: Layer) -> None:
        """Name the network that `_choose` is to get. This ends the building."""
        self._act_on(self._backend, self._inputs, network)

    def _act_on(self, backend: Backend, inputs: NetworkInput, network: Layer) -> None:
        with self._own_context():
            seed = randint(2**53).item()
        with selection.using(backend):
            self._acting, self._acting_stream = (inputs, network), new_stream(seed)
        self._recorded_act = Captured(self._act, backend)

    # What an algorithm defines

    @abstractmethod
    def _choose(self, network: Layer, inputs: Tensor, explore: bool) -> Tensor:
        """Encoded actions (batch, actions) for normalised inputs. It is recorded."""

    @abstractmethod
    def _store(self, steps: Steps) -> None: ...

    @abstractmethod
    def update(self) -> dict[str, float]: ...

    @abstractmethod
    def policy(self) -> Policy:
        """A copy of the deterministic policy as it is now, to call or to `save`."""

    def _policy_of(self, actor: Layer, readout: Sequence[float] = (1.0,), adds_tanh: bool = False) -> Policy:
        """The actor gives len(readout) groups of outputs, which are summed with those weights."""

        def encoded_actions(vectors: Tensor) -> Tensor:
            output = actor.predict(self._inputs(vectors))
            if len(readout) > 1:
                groups = output.reshape(len(output), len(readout), self._actions.outputs)
                output = (groups * [[float(weight)] for weight in readout]).sum(axis=1)
            return self._actions.best(tanh(output) if adds_tanh else output)

        with self._own_context():
            return Policy.traced(self._observations, self._actions, encoded_actions)

    # Acting

    def act(self, observation: Any, explore: bool = True) -> Any:
        """An action for the environment's own observation, or a batch of actions for a batch of them."""
        states = self._observations.encode(observation)
        self._chosen = self._encoded(states.reshape(-1, states.shape[-1]), bool(explore))
        return self._actions.decode(self._chosen.reshape(*states.shape[:-1], self._actions.width))

    def _encoded(self, states: Array, explore: bool) -> Array:
        return self._recorded_act(states, explore, self._randomness()).numpy()  # type: ignore[arg-type]

    def _randomness(self) -> float:
        """The chance of a uniformly random action while exploring."""
        return 0.0

    def _act(self, states: Tensor, explore: bool, randomness: float) -> Tensor:
        inputs, network = self._acting
        with drawing_from(self._acting_stream):
            return self._choose(network, inputs(states), explore)

    def _acting_weights(self) -> list[Tensor]:
        return acting_weights(*self._acting)

    def _acting_twin(self) -> Agent:
        """An agent that can only act, on the host and with tensors of its own, for a worker process."""
        twin = copy.copy(self)
        twin._backend = self._backend if self._backend.is_host else selection.named("cpu")
        twin._acting, twin._acting_stream = copied_to(twin._backend, (self._acting, self._acting_stream))
        twin._recorded_act = Captured(twin._act, twin._backend)
        twin._backend.load_kernels()  # once, and not in each worker
        return twin

    # Observing

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool = False,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """Remember one step. The last step of an episode must be terminated or truncated."""
        step = self._writer(observation, action, reward, next_observation, terminated, truncated, info)
        self._recall_draws(np.asarray(step.rows)[:, self._columns.action])
        self._store(step)
        self.steps += 1

    def _recall_draws(self, actions: Array) -> None:  # noqa: B027
        """Where these encoded actions are what `act` last returned, it may put back what they came from."""

    # A training loop works on many encoded steps at once, but goes through a subclass's `act` and `observe`.

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Agent, method)

    def _needs_infos(self) -> bool:
        return self._overrides("observe")

    def _explore(self, states: Array) -> Array:
        if not self._overrides("act"):
            return self._encoded(states, True)
        layout, lone = self._observations, len(states) == 1
        actions = [self.act(layout.decode_each(states)[0])] if lone else self.act(layout.decode(states))
        encoded = np.array([self._actions.encode(action) for action in actions], np.float32)
        self._recall_draws(encoded)
        return encoded

    def _observe_steps(self, steps: Steps) -> None:
        if not self._overrides("observe"):
            self._store(steps)
            self.steps += len(steps.rows)
            return
        rows, columns, decode = np.asarray(steps.rows), self._columns, self._observations.decode_each
        before, after = decode(rows[:, columns.state]), decode(rows[:, columns.next_state])
        for at, action in enumerate(self._actions.decode_each(rows[:, columns.action])):
            reward, terminated, truncated, success, begins, copy = rows[at, columns.scalars].tolist()
            self._writer.begins, self._writer.copy = bool(begins), int(copy)
            self._chosen = rows[at : at + 1, columns.action]
            info = (
                steps.infos[at]
                if steps.infos
                else {}
                if success == NOT_SAID
                else {"is_success": bool(success)}
            )
            self.observe(before[at], action, reward, after[at], bool(terminated), bool(truncated), info)

    # Learning

    def learn_from(self, dataset: state.PathLike) -> None:
        """Use a Minari dataset's episodes, by its folder or id, in every update from now on."""
        rows = read_steps(dataset, self._columns)
        with self._own_context():
            self._keep_demonstrations(rows)
            if self.settings.normalize_inputs and not self.updates:
                self._inputs.update(Tensor(rows[:, self._columns.state]))
        self._demonstrated = f"{len(rows):,} steps, checksum {zlib.crc32(rows.tobytes()):08x}"

    def _keep_demonstrations(self, rows: Array) -> None:
        raise TypeError(f"{type(self).__name__} cannot use demonstrations. BC, DDPG, TD3 and D4PG can")

    def _progress(self) -> int:
        """What `decay_steps` counts."""
        return self.steps

    def _descend(self, *optimizers: Optimizer, max_norm: float | None = None) -> None:
        """Step along the gradients. They are all taken first, so that ranks exchange them in one message."""
        self._shard.average([one.grad for optimizer in optimizers for one in optimizer._parameters])
        for optimizer in optimizers:
            if max_norm is not None:
                clip_grad_norm(optimizer._parameters, max_norm)
            optimizer.step()

    def _decay_learning_rates(self) -> None:
        """In a few hundred stairs, since setting a rate costs as much as a small update."""
        if not self.settings.decay_steps:
            return
        share = max(1 - _STAIRS * self._progress() // self.settings.decay_steps / _STAIRS, _LAST_LR_SHARE)
        if share != self._lr_share:
            self._lr_share = share
            for optimizer, first in self._first_rates:
                optimizer.lr = first * share

    def _checked(self, values: Sequence[float]) -> dict[str, float]:
        metrics = dict(zip(self.metric_names, values, strict=False))
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise FloatingPointError(
                    f"{name} is {value} after {self.updates:,} updates: learning diverged"
                )
        return metrics

    # Saving

    def state_dict(self) -> state.StateDict:
        """The networks, optimisers, normalisers, counters and random streams; not the stored steps."""
        counters = {name.lstrip("_"): np.array(getattr(self, name)) for name in self._COUNTERS}
        return state.snapshot(self._tensors()) | counters

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self._own_context():
            counters = {name.lstrip("_"): zeros((), "int64") for name in self._COUNTERS}
        state.restore(self._tensors() | counters, state_dict)
        for name, counter in zip(self._COUNTERS, counters.values(), strict=True):
            setattr(self, name, counter.item())
        self._lr_share = math.nan

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {"random": self._stream, "acting_random": self._acting_stream}
        seen = set()  # one network may have two names
        for name, part in vars(self).items():
            if name.startswith("_") or id(part) in seen:
                continue
            seen.add(id(part))
            if isinstance(part, Layer | Optimizer):
                tensors |= state.prefixed(name, part._tensors())
            elif isinstance(part, Parameter):
                tensors[name] = part
        return tensors | state.prefixed("input", self._inputs.tensors())

    @abstractmethod
    def _checkpoint(self) -> state.StateDict:
        """The state dict under "agent", and all else that decides the next update."""

    @abstractmethod
    def _restore(self, arrays: state.StateDict) -> None: ...

    def _inherit(self, steps: Steps) -> None:  # noqa: B027
        """Keep steps that the normalisers have seen, from a run that had other ranks."""
