"""Optimizer: the base class, which does everything but the arithmetic of an update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from minitensor.backends import dispatch, recording, selection
from minitensor.backends.dtypes import FLOAT64
from minitensor.checks import real_number
from minitensor.functions import where, zeros, zeros_like
from minitensor.optim.groups import ParameterGroup, Params, Settings, split_into_groups
from minitensor.parameter import Parameter
from minitensor.state import StateDict, prefixed, restore, snapshot
from minitensor.tensor import Number, Tensor, wrap


class Entry(NamedTuple):
    """All that an optimiser keeps for one parameter."""

    parameter: Parameter
    group: ParameterGroup
    steps: Tensor  # how many updates it has had
    state: dict[str, Tensor]


class Optimizer:
    """Subclass it and write `update`. It then works under `capture`, with groups and with schedules.

    `params` is a list of parameters, or of dicts that each hold "params" and any settings of their own.
    `defaults` holds the settings, "lr" among them. `state` names the tensors to keep for each parameter,
    which start as zeros of its shape.
    """

    def __init__(self, params: Params, defaults: Settings, state: Sequence[str] = ()) -> None:
        recording.refuse("create an optimiser", "build it outside")
        if not isinstance(defaults, Mapping) or "lr" not in defaults:
            raise TypeError(f'defaults must be a dict of settings, such as {{"lr": 0.01}}; got {defaults!r}')
        self._defaults = dict(defaults)
        self._state_names = [state] if isinstance(state, str) else list(state)
        groups = split_into_groups(params, defaults)
        backend = next(parameters[0].view.buffer.backend for parameters, _ in groups if parameters)
        with selection.using(backend):
            self._groups = tuple(
                ParameterGroup(parameters, settings, self._checked_numbers(settings))
                for parameters, settings in groups
            )
            self._entries = [self._entry(one, group) for group in self._groups for one in group.parameters]
        self.param_groups = self._groups
        """A mapping for each group, of "params" and the settings. Its "lr" can be assigned."""

    def _checked_numbers(self, settings: Settings) -> list[float]:
        """Check a group's settings, and return those that ops read from memory, lr first."""
        return [real_number("lr", settings["lr"])]

    def _entry(self, parameter: Parameter, group: ParameterGroup) -> Entry:
        state = self.initial_state(parameter, group)
        for name, value in state.items():
            if name == "step":
                raise ValueError('state["step"] is there already, and counts the updates: leave it out')
            if not isinstance(value, Tensor):
                raise TypeError(f"state[{name!r}] must be a Tensor, got {type(value).__name__}")
        # Copies, so that no two share memory.
        return Entry(parameter, group, zeros((), "int64"), {name: state[name].copy() for name in state})

    # What a subclass writes

    def update(
        self, parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Settings
    ) -> Tensor:
        """Return one parameter's new value, in Tensor code, and assign its new state into `state`.

        `state["step"]` counts the parameter's updates, this one included. It and `group["lr"]` are scalar
        tensors. The other tensors may also be changed in place.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define update(parameter, gradient, state, group)"
        )

    def initial_state(self, parameter: Parameter, group: Settings) -> dict[str, Tensor]:
        """One parameter's state before its first update. Override it for anything but zeros of its shape."""
        return {name: zeros_like(parameter) for name in self._state_names}

    # Stepping

    def step(self) -> None:
        """Update each parameter that has had a gradient since the last step, and clear the gradients."""
        # Three loops and not one, so that threads need not wait for each other at every parameter.
        for parameter, _, steps, _ in self._entries:
            steps += parameter.has_gradient
        self._update_parameters()
        for entry in self._entries:
            dispatch.assign(entry.parameter.has_gradient.view, 0)
            entry.parameter.note_step()

    def _update_parameters(self) -> None:
        for entry in self._entries:
            self._update_one(entry)

    def _update_one(self, entry: Entry) -> None:
        """A replay cannot branch. So `update` always runs, and is undone if there was no gradient."""
        parameter, group, steps, state = entry
        has_gradient = parameter.has_gradient != 0
        old_value = parameter.copy()
        step = wrap(dispatch.copy(steps.view, FLOAT64), Number)
        new_state = {"step": step} | {name: tensor.copy() for name, tensor in state.items()}
        settings = MappingProxyType({"lr": group.lr_tensor(), **group.fixed_settings})
        new_value = self.update(parameter, parameter.grad_sum, new_state, settings)
        self._check_update(entry, new_value, new_state, step)

        for name, tensor in state.items():
            _choose_into(tensor, has_gradient, _without_denormals(new_state[name], tensor.dtype), tensor)
        _choose_into(parameter, has_gradient, new_value, old_value)
        dispatch.assign(parameter.grad_sum.view, 0)

    def _check_update(self, entry: Entry, new_value: Any, new_state: dict[str, Any], step: Tensor) -> None:
        method = f"{type(self).__name__}.update()"
        if new_state.pop("step", None) is not step:
            raise RuntimeError(f'{method} changes state["step"], which already counts this update')
        for name in new_state.keys() ^ entry.state.keys():
            raise RuntimeError(
                f"{method} adds or removes state[{name!r}]. Name all state when the optimiser is made, as "
                f"in super().__init__(params, defaults, state=[{name!r}])"
            )
        _check_like(entry.parameter, new_value, f"{method} must return the parameter's new value as")
        for name, tensor in entry.state.items():
            _check_like(tensor, new_state[name], f"{method} must leave state[{name!r}] as")

    def zero_grad(self) -> None:
        """Discard the gradients without a step. After `step()` there are none to discard."""
        for entry in self._entries:
            entry.parameter.grad = None

    def parameters(self) -> list[Parameter]:
        """Those that it trains."""
        return [entry.parameter for entry in self._entries]

    # Settings

    @property
    def lr(self) -> float:
        """The learning rate of every group.

        Inside a captured function it is a scalar tensor, so that `opt.lr *= 0.99` is recorded.
        """
        rates: list[float] = [group["lr"] for group in self._groups]
        if len(rates) > 1 and (recording.active() is not None or len(set(rates)) > 1):
            raise ValueError('each parameter group has its own rate: read optimizer.param_groups[i]["lr"]')
        return rates[0]

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        for group in self._groups:
            group["lr"] = value

    def __setattr__(self, name: str, value: Any) -> None:
        defaults = vars(self).get("_defaults", {})
        if name != "lr" and name in defaults and value is not defaults[name]:
            raise AttributeError(f"only lr can be changed; {name} is fixed when the optimiser is made")
        super().__setattr__(name, value)

    # Saving

    def named_tensors(self) -> dict[str, Tensor]:
        """The tensors of `state_dict`."""
        tensors = {}
        for number, group in enumerate(self._groups):
            tensors[f"group{number}.lr" if number else "lr"] = group.numbers[0, ...]
        for position, entry in enumerate(self._entries):
            tensors |= prefixed(str(position), {"step": entry.steps, **entry.state})
        return tensors

    def state_dict(self) -> StateDict:
        """The learning rates, and each parameter's step count and state under its position."""
        return snapshot(self.named_tensors())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take what `state_dict()` gave. A state that does not fit changes nothing."""
        restore(self.named_tensors(), state_dict)


def _check_like(old: Tensor, new: Any, demand: str) -> None:
    if not isinstance(new, Tensor):
        raise TypeError(f"{demand} a Tensor, got {type(new).__name__}")
    if new.shape != old.shape:
        raise ValueError(f"{demand} a tensor of shape {old.shape}, got shape {new.shape}")


def _without_denormals(moment: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """A moment that only decays would end as a denormal, which many CPUs handle far more slowly."""
    if dtype.kind != "f":
        return moment
    return where(abs(moment) < float(np.finfo(dtype).tiny), 0, moment)


def _choose_into(target: Tensor, condition: Tensor, new: Tensor, old: Tensor) -> None:
    # Plain assignment would make a pending backward pass stale even where nothing changes.
    dispatch.map_into(target.view, "where", target.dtype, condition.view, new.view, old.view)
