"""The `sgd` and `adam` kernels: one pass over a parameter, which also clears its gradient."""

from __future__ import annotations

import math

import numpy as np

from minitensor.backends.cpu.jit import inlined, pasted
from minitensor.backends.cpu.lanes import load_up_to, maximum, store_up_to
from minitensor.backends.cpu.vector import (
    Lanes,
    Record,
    Scalar,
    absolute,
    lane_count,
    pointer,
    select,
    splat,
    sqrt,
)
from minitensor.backends.encoding import function_codes

MOMENTUM, NESTEROV = function_codes("sgd", "momentum", "nesterov")
(AMSGRAD,) = function_codes("adam", "amsgrad")
_TINY32 = np.finfo(np.float32).tiny
_TINY64 = np.finfo(np.float64).tiny


@inlined
def _flushed(moment: Lanes, tiny: Scalar) -> Lanes:
    """Denormals become zero, since many CPUs handle them far more slowly."""
    return select(absolute(moment) < tiny, 0, moment)


@inlined
def _counter(op: Record, from_end: int) -> int:
    """An int64 input. The operands end with `steps`, `received` and `settings`."""
    return int(pointer(op.operands[op.count - from_end].address, np.int64(0))[0])


@pasted
def _sgd(op: Record, tiny: Scalar) -> int:
    steps = _counter(op, 3)
    received = _counter(op, 2)
    if not received:
        return 0
    settings = pointer(op.operands[op.count - 1].address, np.float64(0))  # as in ops.SGD_SETTINGS
    lr = settings[0]
    sign = settings[1]
    weight_decay = settings[2]
    momentum = settings[3]
    dampening = settings[4]

    parameters = pointer(op.operands[0].address, tiny)
    gradients = pointer(op.operands[1].address, tiny)
    velocities = pointer(op.operands[2].address, tiny)
    function = op.function
    size = op.operands[0].size
    zeros = splat(tiny) * 0
    for i in range(0, size, lane_count(parameters)):
        left = size - i
        parameter = load_up_to(parameters, i, left, zeros)
        step = sign * load_up_to(gradients, i, left, zeros) + weight_decay * parameter
        if function >= MOMENTUM:
            velocity = momentum * load_up_to(velocities, i, left, zeros) + (1 - dampening) * step
            velocity = _flushed(step if steps == 1 else velocity, tiny)
            store_up_to(velocities, i, left, velocity)
            step = step + momentum * velocity if function == NESTEROV else velocity
        store_up_to(parameters, i, left, parameter - lr * step)
        store_up_to(gradients, i, left, zeros)
    return 0


@pasted
def _adam(op: Record, tiny: Scalar) -> int:
    steps = _counter(op, 3)
    received = _counter(op, 2)
    if not received:
        return 0
    settings = pointer(op.operands[op.count - 1].address, np.float64(0))  # as in ops.ADAM_SETTINGS
    lr = settings[0]
    sign = settings[1]
    weight_decay = settings[2]
    decoupled_decay = settings[3]
    beta1 = settings[4]
    beta2 = settings[5]
    eps = settings[6]
    step_size = lr / (1 - math.pow(beta1, np.float64(steps)))
    bias_correction = 1 / math.sqrt(1 - math.pow(beta2, np.float64(steps)))

    parameters = pointer(op.operands[0].address, tiny)
    gradients = pointer(op.operands[1].address, tiny)
    means = pointer(op.operands[2].address, tiny)
    squares = pointer(op.operands[3].address, tiny)
    largest_squares = pointer(op.operands[4].address, tiny)
    function = op.function
    size = op.operands[0].size
    zeros = splat(tiny) * 0
    for i in range(0, size, lane_count(parameters)):
        left = size - i
        parameter = load_up_to(parameters, i, left, zeros)
        step = sign * load_up_to(gradients, i, left, zeros) + weight_decay * parameter
        mean = _flushed(beta1 * load_up_to(means, i, left, zeros) + (1 - beta1) * step, tiny)
        square = _flushed(beta2 * load_up_to(squares, i, left, zeros) + (1 - beta2) * step * step, tiny)
        store_up_to(means, i, left, mean)
        store_up_to(squares, i, left, square)
        if function == AMSGRAD:
            square = maximum(load_up_to(largest_squares, i, left, zeros), square)
            store_up_to(largest_squares, i, left, square)
        change = step_size * mean / (sqrt(square) * bias_correction + eps)
        store_up_to(parameters, i, left, parameter * (1 - lr * decoupled_decay) - change)
        store_up_to(gradients, i, left, zeros)
    return 0


def sgd_float32(op: Record, scratch: int) -> int:
    return _sgd(op, _TINY32)


def sgd_float64(op: Record, scratch: int) -> int:
    return _sgd(op, _TINY64)


def adam_float32(op: Record, scratch: int) -> int:
    return _adam(op, _TINY32)


def adam_float64(op: Record, scratch: int) -> int:
    return _adam(op, _TINY64)
