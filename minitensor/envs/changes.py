"""A change to every copy of an environment during a run, as a curriculum makes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from minitensor.envs import make
from minitensor.envs.game import game_in
from minitensor.envs.wrappers import wrappers_of
from minitensor.processes.plain_data import from_bytes, is_plain, to_bytes
from minitensor.tasks import TensorEnv


class EnvChange(NamedTuple):
    """Set the attribute `name` to args[0], or call the method `name`. It is plain data, for a message."""

    is_call: bool
    name: str
    args: list[Any]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, is_call: bool, name: str, args: Iterable[Any], kwargs: dict[str, Any]) -> EnvChange:
        """The change as a worker would receive it."""
        change = cls(is_call, name, list(args), kwargs)
        if not is_plain(change):
            raise TypeError(
                f"{name} must get numbers, text, arrays, or containers of them, since they may be sent to "
                f"other processes; got {[*change.args, *kwargs.values()]}"
            )
        return cls(*from_bytes(to_bytes(list(change))))

    def apply(self, envs: Iterable[make.AnyEnv]) -> None:
        for env in envs:
            inner: Any = env.unwrapped
            if type(inner).__module__.startswith("minitensor.envs.remote"):
                raise ValueError(f"{self.name} cannot be changed in a server's environment")
            if make.is_vector(env) and hasattr(inner, "set_attr"):
                self._apply_to_vector(inner)
            else:
                self._apply_to_one(env)
            if isinstance(inner, TensorEnv):
                inner.record_again()

    def _apply_to_vector(self, env: Any) -> None:
        if self.is_call:
            env.call(self.name, *self.args, **self.kwargs)
        else:
            env.set_attr(self.name, [self.args[0]] * env.num_envs)

    def _apply_to_one(self, env: Any) -> None:
        """The outermost wrapper that has the name gets the change."""
        layers = [*wrappers_of(env), env.unwrapped]
        if game := game_in(env):
            # PettingZoo's wrappers pass on the reading of an attribute, but not its setting.
            layers = [game.pettingzoo.unwrapped, game.pettingzoo]
        owner = next((layer for layer in layers if hasattr(layer, self.name)), None)
        if owner is None:
            raise ValueError(f"the environment {make.id_of(env)} has no attribute {self.name!r}")
        if self.is_call:
            getattr(owner, self.name)(*self.args, **self.kwargs)
        else:
            setattr(owner, self.name, self.args[0])
