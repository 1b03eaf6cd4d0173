"""Which call of an inner layer each `compute_gradient` is for, where a pass has called it several times.

The calls are taken from last to first, unless `forward_pass=` names one. Nothing in a gradient says which
call its author meant, so that order is checked as far as it can be.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from minitensor.nn.forward_pass import ForwardPass, latest_pass, tensors_in

_ADVICE = (
    "Name each call: keep `call = layer.latest_forward_pass` after it, and go back with "
    "`layer.compute_gradient(dy, forward_pass=call)`"
)


class _Step(NamedTuple):
    """One unnamed `compute_gradient` of a layer that was called several times."""

    layer: Any
    call: ForwardPass
    dx: Any


class BackwardPass:
    """One `compute_gradient` in progress."""

    forward: ForwardPass
    # Few passes need these, so each is replaced when it changes, and never made in advance.
    remaining: Mapping[int, dict[int, ForwardPass]] = {}  # by layer id, then by number: calls not yet taken
    _recomputed: Mapping[int, list[ForwardPass]] = {}
    _steps: list[_Step]

    def take(self, layer: Any, named: ForwardPass | None) -> ForwardPass:
        """The call of `layer` that its `compute_gradient` now goes back through."""
        key = id(layer)
        calls = self._recomputed[key] if key in self._recomputed else calls_within(self.forward, layer)
        if len(calls) <= 1:
            return named or (calls[0] if calls else latest_pass(layer))
        if not self.remaining:
            self._steps = []
        if key not in self.remaining:
            self.remaining = {**self.remaining, key: {call.number: call for call in calls}}
        remaining = self.remaining[key]
        if named:
            remaining.pop(named.number, None)
            return named
        if not remaining:
            raise RuntimeError(
                f"{type(layer).__name__} was called {len(calls)} times in this pass, and its "
                f"compute_gradient() more often than that. {_ADVICE}"
            )
        return remaining.popitem()[1]

    def note_step(self, layer: Any, call: ForwardPass, dx: Any) -> None:
        """An unnamed `compute_gradient` has returned `dx`."""
        if id(layer) in self.remaining and id(layer) not in self._recomputed:
            self._steps.append(_Step(layer, call, dx))

    def note_call(self, layer: Any, call: ForwardPass) -> None:
        """The backward pass has called a layer itself. From now on, that is the call that counts."""
        self._recomputed = {**self._recomputed, id(layer): [call]}

    def check_order(self, owner: Any, result: Any) -> None:
        """At the end, raise if calls and gradients were mismatched, and warn if they may have been."""
        by_layer: dict[int, list[_Step]] = defaultdict(list)
        for step in self._steps:
            by_layer[id(step.layer)].append(step)
        chained = {key for key, steps in by_layer.items() if _is_chain(steps)}
        certain = chained | _in_step_with(chained, self._steps)
        for key, steps in by_layer.items():
            where = f"{type(owner).__name__} calls one {type(steps[0].layer).__name__} several times"
            if self.remaining[key] and key not in self._recomputed:
                raise RuntimeError(
                    f"{where}, but goes back through only some of the calls, so which ones is unknown. "
                    f"Use predict() for a call that needs no gradient. {_ADVICE}"
                )
            is_in_place = self._returns_in_place(steps, result)
            if is_in_place is False and key not in chained:
                raise RuntimeError(f"{where}, and must go back through them from last to first. {_ADVICE}")
            if not is_in_place and key not in certain:
                warnings.warn(
                    f"{where}, on inputs that do not depend on each other. Its gradients are right only if "
                    f"it goes back through the calls from last to first. {_ADVICE}",
                    stacklevel=3,
                )

    def _returns_in_place(self, steps: list[_Step], result: Any) -> bool | None:
        """Whether each call's dx is returned as the gradient of that call's input. None if it is unknown."""
        gradients = tensors_in(result)
        if len(gradients) != len(self.forward.inputs):
            return None
        returned = {(x, id(dx)) for (x, _), dx in zip(self.forward.inputs, gradients, strict=True)}
        pairs = [(step.call.inputs[0][0] if step.call.inputs else None, id(step.dx)) for step in steps]
        if returned.issuperset(pairs):
            return True
        inputs = {x for x, _ in pairs}
        misplaced = {dx for x, dx in returned.difference(pairs) if x in inputs}
        return False if all(dx in misplaced for _, dx in pairs) else None


def warn_if_meant_for_earlier_call(layer: Any, call: ForwardPass, sources: Mapping[int, int]) -> None:
    """Outside any layer, an unnamed backward pass is about to go through `call` a second time.

    `sources` are those of the call's output and of its gradient.
    """
    earlier = sources.get(-id(layer), 0)
    # A layer that keeps nothing may return its input, and so only seem to depend on an earlier call.
    if earlier > call.latest_finished and (call.kept or call.inner):
        warnings.warn(
            f"{type(layer).__name__}.compute_gradient() is going back through its latest call again, and "
            "never went back through an earlier call that feeds the same result. If this gradient is for "
            f"that call, it is wrong. {_ADVICE}",
            stacklevel=3,
        )


def calls_within(forward: ForwardPass, layer: Any) -> list[ForwardPass]:
    """The calls of `layer` that a pass made, in order. If it made none itself, those of its inner passes."""
    if own := forward.inner.get(id(layer)):
        calls: list[ForwardPass] = own[1]
        return calls
    inner_passes = (call for _, inner in forward.inner.values() for call in inner)
    found = [call for inner in inner_passes for call in calls_within(inner, layer)]
    return sorted(found, key=lambda call: call.number)


def _is_chain(steps: list[_Step]) -> bool:
    """Whether each call's input comes from the call before, so that there is only one way back."""
    return all(
        any(sources.get(id(later.layer), 0) >= earlier.call.number for _, sources in later.call.inputs)
        for later, earlier in pairwise(steps)
    )


def _in_step_with(chained: set[int], steps: list[_Step]) -> set[int]:
    """The layers that take turns with a chained one, both ways, as a read-out does with a recurrent cell."""
    if any(first.call.number < second.call.number for first, second in pairwise(steps)):
        return set()
    layers = {id(step.layer) for step in steps}
    since_chained: set[int] = set()
    for layer, call, _ in steps:
        # A layer that keeps nothing may return its input, and so only seem to be chained.
        if id(layer) in chained and (call.kept or call.inner):
            since_chained.clear()
        elif id(layer) in since_chained:
            layers.discard(id(layer))
        else:
            since_chained.add(id(layer))
    return layers
