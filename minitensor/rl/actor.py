"""Actor: the part of an agent that chooses actions. Collectors, workers and policies see nothing else."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.capture import Captured
from minitensor.config.live import LiveSettings
from minitensor.functions import tanh, where, zeros
from minitensor.nn.layer import Layer
from minitensor.policy.policy import Inputs, Policy
from minitensor.random import drawing_from, new_stream, rand, randn
from minitensor.rl import noise
from minitensor.rl.encoder import ImageEncoder, side_by_side
from minitensor.rl.recurrent import RecurrentEncoder
from minitensor.rl.weights import copied_to, tensors_of
from minitensor.spaces import history
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import Observations
from minitensor.spaces.schema import Schema
from minitensor.tensor import Tensor

Self = TypeVar("Self", bound="Actor")
Choice = Tensor | tuple[Tensor, Mapping[str, Tensor]]  # actions, or actions and extras
_UNIFORM_SLOPE = 0.85  # tanh(0.85 z) is nearly uniform in [−1, 1], for a standard normal z


class Owner(Protocol):
    """What an actor takes from its agent."""

    own_backend: Backend
    schema: Schema
    input_normalizer: NetworkInput
    image_encoder: ImageEncoder | None
    recurrent_encoder: RecurrentEncoder | None

    @property
    def settings(self) -> Any: ...


class Actor(ABC):
    """Subclass it and write `choose`. It is made as `MyActor(agent, network)`, in `Agent.make_actor`.

    Worker processes get a copy of it, and then the tensors of its public attributes after each update.
    So keep networks in attributes, and do not keep the agent.
    """

    def __init__(self, agent: Owner, network: Layer) -> None:
        self.network = network
        """The network that it was made with."""
        self.actions = agent.schema.actions
        """The agent's `actions`. Inside `choose`, its `best` and `scores` obey the step's action mask."""
        self.image_encoder = agent.image_encoder
        self.recurrent_encoder = agent.recurrent_encoder
        self._layout = agent.schema.observations
        self._noise: Tensor | None = None  # while `choose` runs, if noise is correlated in time
        self.epsilon: float | None = None  # the chance of a uniformly random action, if it ever takes one
        self._extras = agent.schema.extras
        self._normalizer = agent.input_normalizer
        # Weights travel as float32, so a copy of the actor would round anything wider.
        self._settings = LiveSettings(agent.settings, "float32")
        self._stream = new_stream(0)
        self.place_on(agent.own_backend)

    def place_on(self, backend: Backend) -> None:
        self.backend = backend
        self._recorded_act = Captured(self.act, backend)

    @property
    def settings(self) -> Any:
        """The agent's settings."""
        return self._settings.current()

    @settings.setter
    def settings(self, settings: Any) -> None:
        self._settings.update(settings)

    @abstractmethod
    def choose(self, observation: Tensor, explore: bool) -> Choice:
        """Actions (batch, action_size) for normalised observations. It is Tensor code, and is recorded.

        Box actions lie in [−1, 1], and others are indices from 0, as floats. If the agent has `extras`,
        it returns (actions, extras) when it explores. Without `explore` it draws no random numbers.
        """

    def noise(self, rows: int) -> Tensor:
        """In `choose`, standard normal noise (rows, action_size). It follows the setting `noise_steps`."""
        return randn(rows, self.actions.width) if self._noise is None else self._noise

    def network_input(
        self, vectors: Tensor, pixels: Tensor | None = None, first_row: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The recurrent layer's and the images' features, then the normalised vectors; and the next state.

        A worker has pixels only for its own rows, from `first_row` on. The other rows' features are 0.
        """
        inputs = self._normalizer(vectors)
        if self.image_encoder:
            features = self.image_encoder.predict(pixels)
            if len(features) < len(vectors):
                own_features = features
                features = zeros((len(vectors), self.image_encoder.width))
                features[first_row : first_row + len(own_features)] = own_features
            inputs = side_by_side(features, inputs)
        state = vectors[:, self._layout.state]
        if self.recurrent_encoder:
            state = self.recurrent_encoder.step(inputs, state)
            inputs = side_by_side(state[:, : self.recurrent_encoder.width], inputs)
        return inputs, state

    def act(
        self,
        observation: Tensor,
        explore: bool,
        epsilon: float | None = None,
        pixels: Tensor | None = None,
        first_row: int = 0,
        mask: Tensor | None = None,
    ) -> Tensor:
        """From encoded observations to columns: the action, the extras if it explores, and the next memory.

        Without a `mask`, it obeys any that the encoded observations hold.
        """
        layout = self._layout
        if mask is None and layout.additions.mask:
            mask = observation[:, layout.mask]
        inputs, state = self.network_input(observation, pixels, first_row)
        noise_state = observation[:, layout.noise]
        with drawing_from(self._stream):
            drawn = None
            if explore and layout.additions.noise:
                drawn, noise_state = noise.correlated(
                    noise_state, self.settings.noise_steps, self.settings.noise_share
                )
            with self._choosing(mask, drawn):
                columns = self._chosen_columns(inputs, explore, epsilon)
        if layout.additions.history > 1:
            columns.append(history.advanced(layout, observation))
        return side_by_side(*columns, state, noise_state)

    @contextmanager
    def _choosing(self, mask: Tensor | None, drawn: Tensor | None) -> Iterator[None]:
        actions = self.actions
        self.actions = actions.restricted_to(mask)
        self._noise = drawn
        try:
            yield
        finally:
            self.actions = actions
            self._noise = None

    def _chosen_columns(self, inputs: Tensor, explore: bool, epsilon: float | None) -> list[Tensor]:
        choice = self.choose(inputs, explore)
        action, extras = choice if isinstance(choice, tuple) else (choice, {})
        self._check("actions", action, (len(inputs), self.actions.width))
        if not explore:
            return [action]
        if epsilon is not None:
            is_random = rand(len(action), 1) < epsilon
            action = where(is_random, self._random_actions(len(action)), action)
        for name, width in self._extras.items():
            self._check(f"the extra {name!r}", extras.get(name), (len(inputs), width))
        return [action, *(extras[name] for name in self._extras)]

    def _random_actions(self, rows: int) -> Tensor:
        if self._noise is None:
            return self.actions.at_random(rows)
        return tanh(_UNIFORM_SLOPE * self._noise)

    def _check(self, what: str, value: object, shape: tuple[int, int]) -> None:
        if not isinstance(value, Tensor) or value.shape != shape:
            given = f"shape {value.shape}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{type(self).__name__}.choose() must give {what} of shape {shape}, got {given}")

    def __call__(
        self, observations: Array, explore: bool = True, pixels: Array | None = None, first_row: int = 0
    ) -> Array:
        """`act` on NumPy arrays, as a recording."""
        images = () if pixels is None else (pixels, first_row)
        return self._recorded_act(observations, explore, self.epsilon, *images).numpy()  # type: ignore[arg-type]

    # What a runner needs, to act in another process

    def weights(self) -> list[Tensor]:
        """All that learning changes in it."""
        own = tensors_of(vars(self)).values()
        return [*own, *self._normalizer.coefficients(), *self._settings.tensors.values()]

    def copy_to(self: Self, backend: Backend) -> Self:
        """The same actor, with tensors of its own."""
        twin = copy.copy(self)
        parts = {name: part for name, part in vars(self).items() if name not in ("backend", "_recorded_act")}
        vars(twin).update(copied_to(backend, parts))
        twin.place_on(backend)
        return twin

    @property
    def stream(self) -> Tensor:
        """The state of its random numbers."""
        return self._stream

    def draw_from(self, stream: Tensor) -> None:
        """Share another actor's `stream`. Call it before this one first acts."""
        self._stream = stream

    def reseed(self, seed: int) -> None:
        with selection.using(self.backend):
            self._stream[...] = new_stream(seed)

    def get_state(self) -> dict[str, Any]:
        """What decides its next actions, apart from the weights. It is plain data."""
        return {"stream": self._stream.numpy(), "epsilon": self.epsilon}

    def set_state(self, values: Mapping[str, Any]) -> None:
        self._stream[...] = values["stream"]
        self.epsilon = values["epsilon"]


def policy_of(actor: Actor, schema: Schema) -> Policy:
    """What the actor computes when it does not explore. The policy never asks for the privileged keys."""
    layout = schema.observations
    seen = Observations([leaf for leaf in layout.leaves if leaf not in layout.privileged_leaves])
    action_width = schema.actions.width

    def act(inputs: Inputs) -> tuple[Tensor, Tensor]:
        vectors = inputs.vectors
        if layout.width > seen.width:
            vectors = zeros((1, layout.width))
            vectors[:, layout.shared] = inputs.vectors[:, seen.proper]
            vectors[:, layout.desired.start :] = inputs.vectors[:, seen.desired.start :]
            vectors[:, layout.history.start : layout.state.stop] = inputs.state
        mask = inputs.mask if schema.actions.mask_width else None
        pixels = inputs.pixels if layout.images else None
        chosen = actor.act(vectors, False, None, pixels, mask=mask)
        return chosen[:, :action_width], chosen[:, action_width : action_width + layout.remembered_width]

    policy = Policy.traced_with_state(seen, schema.actions, layout.remembered_width, act)
    policy.uses_masks = layout.additions.mask > 0
    return policy
