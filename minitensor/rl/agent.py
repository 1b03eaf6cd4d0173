"""Agent: networks, optimisers and a rule for learning. It knows nothing of environments or processes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import math
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minitensor import state
from minitensor.backends import selection
from minitensor.backends.base import Backend
from minitensor.backends.dtypes import Array
from minitensor.config.live import LiveSettings, changed, tunable_names
from minitensor.config.schedule import is_schedule, schedules_in
from minitensor.config.settings import Settings, check_names
from minitensor.datasets.demonstrations import read_steps
from minitensor.envs.steps import StepWriter
from minitensor.functions import zeros
from minitensor.nn.layer import Layer
from minitensor.nn.sequential import MLP, Sequential
from minitensor.optim.adam import Adam
from minitensor.optim.clipping import clip_grad_norm
from minitensor.optim.groups import Params
from minitensor.optim.optimizer import Optimizer
from minitensor.parameter import Parameter
from minitensor.policy.policy import Policy
from minitensor.random import drawing_from, new_stream, randint
from minitensor.rl.actor import Actor, policy_of
from minitensor.rl.agent_settings import AgentSettings
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.encoder import Encoder, ImageEncoder
from minitensor.rl.encoder_pass import EncoderPass
from minitensor.rl.input_layout import lay_out
from minitensor.rl.networks import ActionOutput, Network, Without, checked_network
from minitensor.rl.rates import LearningRates, value_of
from minitensor.rl.recurrent import RecurrentEncoder
from minitensor.rl.shard import current_shard
from minitensor.rl.weights import copied_to, is_running_statistic, tensors_of
from minitensor.spaces.actions import actions_of
from minitensor.spaces.masks import given_or_own
from minitensor.spaces.memory import Memory
from minitensor.spaces.normalizer import NetworkInput
from minitensor.spaces.observations import MASK_KEY, Observations
from minitensor.spaces.schema import Schema, Steps
from minitensor.tensor import Tensor


class Task(NamedTuple):
    """What a run tells an agent before it is built."""

    spaces: tuple[Any, Any]  # of observations and actions
    goal_functions: Callable[[], tuple[Any, Any]]  # gives compute_reward and compute_terminated, or Nones
    seed: int
    steps: int  # the most that the agent will observe
    envs: int  # the copies whose steps take turns on their way to it
    symmetries: Sequence[Any] = ()  # of the environment, if the run uses them


class Agent(ABC):
    """The base of every agent. To write one, subclass `OnPolicyAgent` or `OffPolicyAgent`.

    The networks, optimisers and tensors that `build` puts in public attributes are saved with it.
    """

    settings_type: ClassVar[type[AgentSettings]] = AgentSettings
    """The frozen dataclass of its settings. Subclass it, and declare each new field with `setting`."""
    metric_names: ClassVar[tuple[str, ...]] = ()
    """The keys of what `learn` returns. Each becomes a column of metrics.csv."""
    action_spaces: ClassVar[tuple[str, ...]] = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
    """The kinds of Gymnasium action space that it takes, by name."""
    info_keys: ClassVar[tuple[str, ...]] = ()
    """Numbers in the environment's `info` to keep with each step."""
    extras: ClassVar[Mapping[str, int]] = {}
    """What the actor records with each step, and the width of each."""
    runner: ClassVar[str] = "sync"
    """The runner that `train` uses by default: "sync", "hogwild", "queue" or "batched"."""

    # What `train` needs to know of a family of agents.
    run_settings: ClassVar[tuple[type[Settings], ...]] = ()  # its settings that the constructor does not take
    has_replay: ClassVar[bool] = False
    replay_defaults: ClassVar[Mapping[str, Any]] = {}  # where they differ from `Replay`'s own
    preset_tables: ClassVar[tuple[str, ...]] = ()
    needs_steps: ClassVar[bool] = True  # false if it learns from a dataset alone
    sees_global_state: ClassVar[bool] = False  # whether its critic gets a PettingZoo environment's state
    squashes_actions: ClassVar[bool] = False  # whether a tanh follows its actor, or only clipping
    stores_raw_actions: ClassVar[bool] = False  # as the actor drew them, before they were clipped
    adam_options: ClassVar[dict[str, Any]] = {}  # of its optimisers, the image encoder's among them
    counter_names: ClassVar[tuple[str, ...]] = ("steps", "updates")

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        actor: Network | None = None,
        critic: Network | None = None,
        encoder: Encoder | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        name = type(self).__name__
        check_names(settings, self.settings_type)
        self.own_backend = selection.current()
        self.shard = current_shard()
        self._settings = LiveSettings(self.settings_type(**settings))
        self._stream = new_stream(seed)

        self.actions = actions_of(action_space)
        """The action space, as networks see it.

        `actions.outputs` is how many outputs a network needs. For choices, `actions.scores(output)` gives
        what `Categorical` takes, and `actions.best(output)` gives the likeliest action.
        """
        if self.actions.space not in self.action_spaces:
            raise TypeError(
                f"{name} needs {' or '.join(self.action_spaces)} actions, and the action space is "
                f"{action_space!r}. PPO takes it"
            )
        observations = self._lay_out(observation_space, [actor, critic], encoder)
        if Observations.of(observation_space, self.settings.images).images and not observations.images:
            self._settings.update(dataclasses.replace(self.settings, images="off"))
        self.schema = Schema(observations, self.actions, self.extras, self.info_keys)
        self.step_writer = StepWriter(self.schema)
        clip = self.settings.input_clip if self.settings.normalize_inputs else float(np.finfo(np.float32).max)
        self.input_normalizer = NetworkInput(
            observations, clip, self.settings.min_std, self.settings.relative_goal
        )
        self.input_size = self.input_normalizer.width
        """The width of an observation as networks see it: any features, then the normalised vectors."""
        self.image_encoder: ImageEncoder | None = None
        """The network that turns the observation's images into features, or None if it has no images."""
        self.image_optimizer: Optimizer | None = None
        self.image_pass: EncoderPass | None = None  # while `learn` runs
        self.recurrent_encoder: RecurrentEncoder | None = None
        self.recurrent_optimizer: Optimizer | None = None
        self.action_size = self.schema.actions.width
        """The width of an action. Box actions lie in [−1, 1], and others are indices from 0."""

        self.steps = 0
        """How many steps it has observed."""
        self.updates = 0
        """How many updates it has made. For an on-policy agent, an update is a whole rollout."""
        self.is_lagged = False  # a runner sets it if steps may come from older weights
        self.dataset_digest = ""  # tells its demonstrations from others, if it has any
        self.last_choice = np.zeros((0, 0), np.float32)  # the actor's output in the latest `act`
        self._metrics = zeros(len(self.metric_names))
        self._rates = LearningRates()
        self._schedules = schedules_in(self.settings)
        self._acting_memory = Memory(observations.memory_width)  # between calls of `act`
        self._observed_memory = Memory(observations.memory_width)  # and of `observe`
        self._last_mask: Array | None = None  # that `act` was given
        self._has_actor = False  # whether `network` has made one

        networks = {role: net for role, net in (("actor", actor), ("critic", critic)) if net is not None}
        self._check_roles(networks)
        earlier_attributes = set(vars(self))
        with self.own_context():
            self._build_encoders(encoder)
            self._make_storage()
            self.build(**networks)
            if observations.privileged_leaves and not self._has_actor:
                raise ValueError(
                    f'privileged needs an actor that {name} makes with self.network("actor", ...)'
                )
            self._actor = self.make_actor()
            self._actor.reseed(randint(2**53).item())
        self._built_attributes = vars(self).keys() - earlier_attributes
        tensors = tensors_of(vars(self))
        self._batch_norm_statistics = [tensors[name] for name in tensors if is_running_statistic(name)]
        self.behavior = self._actor
        """The `Actor` that explores. It may be a copy on another backend."""

    def _lay_out(
        self, space: Any, networks: Sequence[Network | None], encoder: Encoder | None
    ) -> Observations:
        return lay_out(space, self.actions, self.settings, networks, encoder)

    def _check_roles(self, networks: Mapping[str, Network]) -> None:
        for role in networks:
            try:
                inspect.signature(self.build).bind(**{role: None})
            except TypeError:
                raise TypeError(f"{type(self).__name__} has no {role} that you can replace") from None

    @classmethod
    def for_run(cls, task: Task, values: Mapping[str, Any], *args: Any, **networks: Any) -> Agent:
        """The agent of a run whose settings are `values`."""
        own = {name: values[name] for name in cls.settings_type.names() if name in values}
        observation_space, action_space = task.spaces
        return cls(observation_space, action_space, *args, seed=task.seed, **networks, **own)

    # What an algorithm defines

    @abstractmethod
    def build(self) -> None:
        """Make the networks and optimisers. It may take the user's `actor` and `critic` as arguments."""

    @abstractmethod
    def make_actor(self) -> Actor:
        """The `Actor` that chooses this agent's actions."""

    @abstractmethod
    def learn(self, batch: Batch) -> Losses:
        """One gradient step. It is Tensor code, and is recorded. Returns scalars, by `metric_names`."""

    # What it can use for that

    def mlp(self, inputs: int, outputs: int, hidden: Sequence[int] | None = None) -> MLP:
        """A network with the layers that the settings `hidden`, `activation` and `layer_norm` describe."""
        sizes = [inputs, *(self.settings.hidden if hidden is None else hidden), outputs]
        return MLP(sizes, self.settings.activation, layer_norm=self.settings.layer_norm)

    def network(self, role: str, given: Network | None, inputs: int, outputs: int) -> Layer:
        """The user's network for `role`, built if need be and checked; or an `mlp` if they gave none.

        A "critic" follows the setting `critic_hidden`. An "actor" never sees the `privileged` keys.
        """
        if given is None:
            hidden = getattr(self.settings, "critic_hidden", ()) if role == "critic" else ()
            given = functools.partial(self.mlp, hidden=hidden) if hidden else self.mlp
        if role != "actor":
            return checked_network(role, given, inputs, outputs)
        self._has_actor = True
        features = self.input_size - self.input_normalizer.width
        privileged = self.input_normalizer.privileged
        unseen = slice(features + privileged.start, features + privileged.stop)
        layers = [checked_network(role, given, inputs - (unseen.stop - unseen.start), outputs)]
        if unseen.stop > unseen.start:
            layers.insert(0, Without(unseen))
        if self.settings.action_output == ("clip" if self.squashes_actions else "tanh"):
            layers.append(ActionOutput(self.settings.action_output, self.schema.actions.box_width))
        return Sequential(layers) if len(layers) > 1 else layers[0]

    def adam(self, parameters: Params, lr: str | float, **options: Any) -> Adam:
        """An optimiser that follows `decay_steps`. If `lr` names a setting, it also follows `retune`."""
        optimizer = Adam(parameters, value_of(lr, self.settings), **options)
        self._rates.add(optimizer, lr, self.settings)
        return optimizer

    def apply_gradients(self, *optimizers: Optimizer, max_norm: float | None = None) -> None:
        """Step along the gradients, each optimiser's shortened to `max_norm`.

        Under MPI the gradients, and any BatchNorm's running statistics, are first averaged over the ranks,
        all in one message.
        """
        gradients = [one.grad for optimizer in optimizers for one in optimizer.parameters()]
        self.shard.average(gradients + self._batch_norm_statistics)
        for optimizer in optimizers:
            if max_norm is not None:
                clip_grad_norm(optimizer.parameters(), max_norm)
            optimizer.step()

    def batch_mean(self, values: Tensor) -> Tensor:
        """The mean of a batch's values. Under MPI, it is over every rank's batch."""
        return self.shard.mean(values.mean())

    @contextmanager
    def own_context(self) -> Iterator[None]:
        """In the block, tensors are made on the agent's backend, and random ones from its own stream."""
        with selection.using(self.own_backend), drawing_from(self._stream):
            yield

    # The encoders, which its networks share

    def _build_encoders(self, given: Encoder | None) -> None:
        layout = self.schema.observations
        if layout.images:
            self.image_encoder = ImageEncoder(layout.images, self.settings, given)
            self.input_size += self.image_encoder.width
            if parameters := self.image_encoder.parameters():
                self.image_optimizer = self.adam(parameters, "encoder_lr", **self.adam_options)
        if layout.additions.state:
            # It sees neither the privileged keys nor the goal, which hindsight may replace.
            inputs = self.input_size - self.input_normalizer.width + self.input_normalizer.privileged.start
            self.recurrent_encoder = RecurrentEncoder(inputs, self.settings)
            self.input_size += self.recurrent_encoder.width
            parameters = self.recurrent_encoder.parameters()
            self.recurrent_optimizer = self.adam(parameters, "encoder_lr", **self.adam_options)

    def encoder_weight(self, network: Layer, inputs: Tensor) -> float:
        """How much a network's loss counts in the encoders'. With 0 it leaves them alone."""
        return 1.0

    # Settings

    @property
    def settings(self) -> Any:
        """A frozen dataclass. In recorded code its tunable values are scalar tensors."""
        return self._settings.current()

    @settings.setter
    def settings(self, settings: Any) -> None:
        self._take_settings(settings)

    def _take_settings(self, settings: Any) -> None:
        retuned = changed(self.settings, settings)
        self._settings.update(settings)
        self._actor.settings = settings
        self._rates.set(settings, retuned)

    def retune(self, **changes: float) -> None:
        """Change tunable settings, such as `gamma` or a learning rate, from the next update on."""
        check_names(changes, self.settings_type)
        tunable = tunable_names(self.settings)
        for name in changes.keys() - tunable:
            raise ValueError(
                f"{name} is fixed once the agent is built. These can change: {', '.join(tunable)}"
            )
        for name in filter(lambda name: is_schedule(changes[name]), changes):
            raise TypeError(f"retune takes a number for {name}. A schedule is given when the run starts")
        self.settings = dataclasses.replace(self.settings, **changes)
        self._rates.set(self.settings, changes)  # a loaded state may hold other rates than the settings do

    def _follow_schedules(self, progress: int) -> None:
        """Call it before each round of updates."""
        due = {name: schedule.at(progress) for name, schedule in self._schedules.items()}
        if changes := {name: value for name, value in due.items() if value != getattr(self.settings, name)}:
            self.retune(**changes)
        self._rates.follow(self.settings, progress)

    @property
    def _moves_normalizer(self) -> bool:
        return bool(self.settings.normalize_inputs and not self.settings.warm_start)

    # Acting and observing

    def act(self, observation: Any, explore: bool = True, *, mask: Any = None) -> Any:
        """An action for the environment's own observation, or a batch of actions for a batch of them.

        It obeys `mask`, or else any that the observation holds. An agent with memory remembers each call,
        until `reset` or the end of an episode that it observes.
        """
        layout = self.schema.observations
        vectors, pixels, batch = layout.encode_rows(observation)
        if layout.added_width or mask is not None:
            self._last_mask = self._add_mask(vectors, observation, mask)
            vectors[:, layout.memory] = self._acting_memory.read(len(vectors))
            if self._last_mask is not None and self.schema.actions.choices:
                self.schema.actions.choices.check_mask(self._last_mask)
        self.behavior.epsilon = self.random_action_chance()
        self.last_choice = self.behavior(vectors, bool(explore), pixels=pixels)
        if layout.memory_width:
            self._acting_memory.rows = self.last_choice[:, -layout.memory_width :]
            self.last_choice = self.last_choice[:, : -layout.memory_width]
        actions = self.last_choice[:, : self.action_size]
        return self.schema.actions.decode(actions.reshape(*batch, self.action_size))

    def _add_mask(self, vectors: Array, observation: Any, mask: Any) -> Array | None:
        layout = self.schema.observations
        if not layout.additions.mask:
            if mask is not None:
                raise ValueError(f'a mask was given: build the {type(self).__name__} with masks="on"')
            return None
        rows = given_or_own(mask, observation, layout, len(vectors), layout.additions.mask)
        if rows is not None:
            vectors[:, layout.mask] = rows
        return rows

    def reset(self, rows: Any = None) -> None:
        """Begin an episode for `act`, or in a batch, for those rows. It does nothing without memory."""
        self._acting_memory.reset(rows)

    def random_action_chance(self) -> float | None:
        """The chance of a uniformly random action now, or None if the agent never takes one."""
        return None

    def acting_copy(self, backend: Backend) -> Agent:
        """An agent that can only act, with an actor and settings of its own, for a worker process."""
        twin = copy.copy(self)
        actor = self.behavior.copy_to(backend)
        settings = copied_to(backend, self._settings)
        vars(twin).update(behavior=actor, _actor=actor, _settings=settings, _rates=LearningRates())
        return twin

    def policy(self) -> Policy:
        """A copy of the deterministic policy as it is now, to call or to `save`."""

        with selection.using(self.own_backend):
            return policy_of(self._actor, self.schema)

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
        """Store one step. The last step of an episode must be terminated or truncated.

        With masks, the step's is the one that `act` last had, and the next is `info["action_mask"]`, unless
        the observations hold them.
        """
        step = self.step_writer(observation, action, reward, next_observation, terminated, truncated, info)
        self.recall_choice(step.together(self.schema.actor_fields))
        if self.schema.observations.added_width:
            self._add_to_step(step, observation, next_observation, info or {})
        if terminated or truncated:
            self._acting_memory.reset()
        self.store_steps(step)
        self.steps += 1

    def _add_to_step(self, step: Steps, observation: Any, following: Any, info: Mapping[str, Any]) -> None:
        layout = self.schema.observations
        if layout.additions.mask and not layout.has_own_mask:
            self._add_mask(step["observation"], observation, self._last_mask)
            self._add_mask(step["next_observation"], following, info.get(MASK_KEY))
            self._last_mask = None
        if layout.remembered_width:
            if step["begins"].item():
                self._observed_memory.reset()
            step["observation"][:, layout.memory] = self._observed_memory.read(1)
            chosen = self.behavior(step["observation"], False, pixels=step.get("pixels"))
            self._observed_memory.rows = step["next_observation"][:, layout.memory] = chosen[
                :, self.action_size :
            ]

    def recall_choice(self, rows: Array) -> None:
        """Where rows hold the actions that `act` last returned, fill in what the actor gave with them."""
        if rows.shape != self.last_choice.shape or not (self.extras or self.stores_raw_actions):
            return
        size = self.action_size
        first = 0 if self.stores_raw_actions else size
        for row, choice in zip(rows, self.last_choice, strict=True):
            taken = self.schema.actions.encode(self.schema.actions.decode(choice[:size]))
            if np.array_equal(row[:size], taken.astype(np.float32)):
                row[first:] = choice[first:]

    def learn_from(self, dataset: state.PathLike) -> None:
        """Use a Minari dataset's episodes, by its folder or id, in every update from now on."""
        if self.recurrent_encoder:
            raise ValueError("demonstrations have no recurrent states: use the setting history for memory")
        steps = read_steps(dataset, Schema(self.schema.observations, self.schema.actions))
        with self.own_context():
            self._keep_demonstrations(steps)
            if self._moves_normalizer and not self.updates:
                self.input_normalizer.update(Tensor(steps["observation"]))
        checksum = 0
        for table in steps.tables.values():
            checksum = zlib.crc32(table.data, checksum)
        self.dataset_digest = f"{len(steps):,} steps, checksum {checksum:08x}"

    def _keep_demonstrations(self, steps: Steps) -> None:
        raise TypeError(f"{type(self).__name__} cannot use demonstrations. BC, DDPG, TD3 and D4PG can")

    # What a family of agents defines, for runners

    steps_between_updates: int = 1  # steps between calls of `catch_up`
    steps_before_updates: int = 0  # before the first
    first_update_settings: str = "steps"  # the settings that decide those two, for a message
    collects_ahead: bool = False  # whether the next steps may be collected while it learns
    needs_infos: bool = False  # whether `store` reads the steps' whole infos

    def _make_storage(self) -> None:  # noqa: B027
        """Allocate whatever holds the steps."""

    @abstractmethod
    def store_steps(self, steps: Steps) -> None:
        """Keep encoded steps to learn from."""

    @abstractmethod
    def update(self) -> dict[str, float]:
        """Learn from the stored steps, and return the losses."""

    @abstractmethod
    def catch_up(self, step: int, updates: int) -> dict[str, float]:
        """Do the updates that a run owes at that step, having made `updates`. Returns any losses."""

    def method_name(self) -> str:
        return type(self).__name__

    def _hook(self, name: str, parameter: str) -> Any:
        """The method that the algorithm defines under that name, which is known by its one parameter.

        A subclass may use the same name for something else, as in learn(total_timesteps).
        """
        methods = [vars(base)[name] for base in type(self).__mro__ if name in vars(base)]
        for method in methods:
            is_hook = callable(method) and list(inspect.signature(method).parameters)[1:] == [parameter]
            if is_hook and not getattr(method, "__isabstractmethod__", False):
                if method is not methods[0]:
                    warnings.warn(
                        f"training does not call {type(self).__name__}.{name}, since its one parameter is "
                        f"not named {parameter}",
                        stacklevel=2,
                    )
                return method.__get__(self)
        return getattr(self, name)

    # Metrics

    def _record_losses(self, losses: Losses) -> None:
        if not isinstance(losses, Mapping):
            raise TypeError(f"{type(self).__name__}.learn() must return a dict of losses, got {losses!r}")
        for name, value in losses.items():
            if name not in self.metric_names:
                raise ValueError(f"learn() returned {name!r}: add it to {type(self).__name__}.metric_names")
            if isinstance(value, Tensor) and value.size != 1:
                raise ValueError(f"learn() must return one number as {name!r}, got shape {value.shape}")
            self._metrics[self.metric_names.index(name)] = value

    def _named_losses(self, values: Sequence[float]) -> dict[str, float]:
        losses = dict(zip(self.metric_names, values, strict=False))
        for name, value in losses.items():
            if not math.isfinite(value):
                raise FloatingPointError(
                    f"{name} is {value} after {self.updates:,} updates: learning diverged"
                )
        return losses

    # Saving

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensors of `state_dict`."""
        streams = {"random": self._stream, "acting_random": self.behavior.stream}
        parts = {
            name: part
            for name, part in vars(self).items()
            if name in self._built_attributes or isinstance(part, Layer | Optimizer | Parameter)
        }
        return streams | tensors_of(parts) | state.prefixed("input", self.input_normalizer.tensors())

    def state_dict(self) -> state.StateDict:
        """The networks, optimisers, normalisers, counters and random streams; not the stored steps."""
        counters = {name: np.array(getattr(self, name)) for name in self.counter_names}
        return state.snapshot(self.named_tensors()) | counters

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state that `state_dict` gave. If any entry does not fit, nothing changes."""
        with self.own_context():
            counters = {name: zeros((), "int64") for name in self.counter_names}
        state.restore(self.named_tensors() | counters, state_dict)
        for name, counter in counters.items():
            setattr(self, name, counter.item())
        self._rates.forget()

    def checkpoint_arrays(self) -> state.StateDict:
        """The state dict under "agent", and all else that decides the next update."""
        return state.prefixed("agent", self.state_dict())

    def restore_arrays(self, arrays: state.StateDict) -> None:
        """Go on from a `checkpoint`."""
        self.load_state_dict(state.under("agent", arrays))

    def reusable_steps(self, arrays: state.StateDict) -> Steps | None:
        """The steps in a checkpoint that are worth keeping when a run goes on with other processes."""
        return None

    def inherit(self, steps: Steps) -> None:
        """Store such steps. The normalisers have seen them already."""
        self.store_steps(steps)
