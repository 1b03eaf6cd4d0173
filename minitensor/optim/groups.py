"""Parameter groups: the parameters that share an optimiser's settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from minitensor.backends import dispatch, recording
from minitensor.checks import real_number, unknown
from minitensor.parameter import Parameter
from minitensor.tensor import Number, Tensor, wrap

Settings = Mapping[str, Any]
Params = Iterable[Parameter] | Iterable[Mapping[str, Any]]  # parameters, or a dict for each group


def _listed(parameters: Any) -> list[Any]:
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        raise TypeError(
            f"expected a list of Parameters, like net.parameters(); got {type(parameters).__name__}"
        )
    return list(parameters)


def parameter_list(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Each parameter once, in order."""
    unique = list({id(parameter): parameter for parameter in _listed(parameters)}.values())
    if not unique:
        raise ValueError("the list of parameters is empty")
    for parameter in unique:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"expected Parameters, like net.parameters(); got a {type(parameter).__name__}")
        recording.check_usable(parameter.view, unique[0].view.buffer.backend)
    return unique


def split_into_groups(params: Params, defaults: Settings) -> list[tuple[list[Parameter], Settings]]:
    """Each group's parameters and its whole settings, from a list of parameters or a list of dicts."""
    entries = _listed(params)
    if not any(isinstance(entry, Mapping) for entry in entries):
        return [(parameter_list(entries), dict(defaults))]
    groups = [_group_of(entry, defaults) for entry in entries]
    parameter_list([parameter for parameters, _ in groups for parameter in parameters])  # on one backend

    first_group: dict[int, int] = {}
    for number, (parameters, _) in enumerate(groups):
        for parameter in parameters:
            if first_group.setdefault(id(parameter), number) != number:
                raise ValueError(
                    f"a parameter of shape {parameter.shape} is in more than one parameter group: "
                    f"{first_group[id(parameter)]} and {number}"
                )
    return groups


def _group_of(entry: Any, defaults: Settings) -> tuple[list[Parameter], Settings]:
    if not isinstance(entry, Mapping):
        raise TypeError(f"a list of parameter groups holds only dicts, got a {type(entry).__name__}")
    for key in entry:
        if key != "params" and key not in defaults:
            raise unknown("key in a parameter group:", key, ["params", *defaults])
    if "params" not in entry:
        raise ValueError('a parameter group needs the key "params", as in {"params": net.parameters()}')
    given: list[Any] = [entry["params"]] if isinstance(entry["params"], Tensor) else _listed(entry["params"])
    parameters = parameter_list(given) if given else []
    return parameters, {name: entry.get(name, default) for name, default in defaults.items()}


class ParameterGroup(MutableMapping[str, Any]):
    """An entry of `optimizer.param_groups`: "params", and the settings, of which only "lr" can change."""

    def __init__(self, parameters: list[Parameter], settings: Settings, numbers: Sequence[float]) -> None:
        self.parameters = parameters
        self.fixed_settings = {name: value for name, value in settings.items() if name != "lr"}
        # What ops read: lr, then any others. It is a tensor, so that a replay sees a new lr.
        self.numbers = Tensor(np.array(numbers), "float64")
        # The rate before any schedule was made, and the rate that making the latest one left.
        self.initial_lr: float | None = None
        self.scheduled_lr: float | None = None

    def lr_tensor(self) -> Tensor:
        """The learning rate as it is now: a float64 scalar that, like a float, widens nothing."""
        return wrap(dispatch.copy(self.numbers.view.sliced([0])), Number)

    def __getitem__(self, key: str) -> Any:
        if key == "lr":
            return float(self.numbers[0]) if recording.active() is None else self.lr_tensor()
        return list(self.parameters) if key == "params" else self.fixed_settings[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self:
            raise unknown("key in a parameter group:", key, self)
        if key != "lr":
            raise ValueError(f"only lr can be changed; {key} is fixed when the optimiser is made")
        self.numbers[0] = value if isinstance(value, Tensor) else real_number("lr", value)

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"cannot remove {key!r} from a parameter group")

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self.fixed_settings])

    def __len__(self) -> int:
        return 2 + len(self.fixed_settings)

    def __repr__(self) -> str:
        return repr({**self, "params": [parameter.shape for parameter in self.parameters]})
