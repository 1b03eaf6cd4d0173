"""DAgger (Ross, Gordon and Bagnell, 2011): the student acts, and a teacher says what it should have done."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from minitensor.config.settings import defaults, keys, setting
from minitensor.nn.layer import Layer
from minitensor.rl.actor import Actor
from minitensor.rl.agent import Agent, Task
from minitensor.rl.algorithms.bc import ClonedActor, cloning_gradient
from minitensor.rl.batch import Batch, Losses
from minitensor.rl.networks import Network
from minitensor.rl.off_policy import OffPolicyAgent, OffPolicySettings
from minitensor.rl.teacher import Teacher
from minitensor.spaces.schema import Steps
from minitensor.tensor import Tensor


def _key(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a key of the observation, as text; got {value!r}")
    return value


@dataclass(frozen=True)
@defaults(min_std=0.01, random_steps=200, random_actions=0.05)
class DAggerSettings(OffPolicySettings):
    actor_lr: float = setting(1e-3, "Adam's learning rate for the actor", "[0, inf)", tunable=True)
    weight_decay: float = setting(
        0.1, "as in AdamW. It keeps the actor from learning episodes by heart", "[0, inf)"
    )
    privileged: tuple[str, ...] = setting((), "keys of the observation that only the teacher sees", keys)
    teacher_key: str = setting("", "if not empty, the teacher gets only this key, which is privileged", _key)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher_key and self.teacher_key not in self.privileged:
            object.__setattr__(self, "privileged", (*self.privileged, self.teacher_key))


class DAgger(OffPolicyAgent):
    """Its replay buffer holds the states that it has visited, each with the teacher's action.

    So it learns to recover from its own mistakes, which a teacher's demonstrations never show.
    """

    settings_type = DAggerSettings
    metric_names = ("actor_loss",)
    preset_tables = ("dagger",)

    label: Callable[[Steps], Any] | None = None  # gives the teacher's actions

    @classmethod
    def for_run(cls, task: Task, values: Mapping[str, Any], *args: Any, **networks: Any) -> Agent:
        """A label is for the goal that the teacher saw, so hindsight must not replace that."""
        return super().for_run(task, {**values, "her": "off"}, *args, **networks)

    def build(self, actor: Network | None = None) -> None:
        self.actor = self.network("actor", actor, self.input_size, self.schema.actions.outputs)
        decay = {"weight_decay": self.settings.weight_decay, "decoupled_weight_decay": True}
        self.actor_optimizer = self.adam(self.actor.parameters(), "actor_lr", **decay)

    def make_actor(self) -> Actor:
        return ClonedActor(self, self.actor)

    def learn_from_teacher(self, teacher: Callable[..., Any]) -> None:
        """Ask `teacher` about every step from now on. It is a policy, or a function of an observation."""
        if self.replay.relabels:
            raise ValueError("a teacher's action is for the goal that it saw: use a Replay without hindsight")
        observation_space, action_space = self._spaces
        self.label = Teacher(teacher, observation_space, action_space, self.settings.teacher_key).label

    def store_steps(self, steps: Steps) -> None:
        if self.label is None:
            raise RuntimeError("DAgger has no teacher: call learn_from_teacher(teacher) first")
        labelled = steps.numpy()
        labelled = Steps(labelled.schema, labelled.tables | {"float32": labelled.tables["float32"].copy()})
        labelled["action"] = self.label(labelled)
        super().store_steps(labelled)

    def learn(self, batch: Batch) -> Losses:
        loss = cloning_gradient(self.actor, self.schema.actions, batch)
        self.apply_gradients(self.actor_optimizer)
        return {"actor_loss": loss}

    def encoder_weight(self, network: Layer, inputs: Tensor) -> float:
        """There is no critic, so the actor trains the encoders."""
        return 1.0

    def _keep_demonstrations(self, steps: Steps) -> None:
        raise TypeError(
            "DAgger labels its own steps. To start from demonstrations, clone them with bc, and use init"
        )
