"""Small neural networks and RL agents, with hand-written backprop and recorded steps.

The names in `__all__` here and in `optim`, `rl`, `tasks` and `vision` are public; all else is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from minitensor import optim
from minitensor.backends.selection import close_backend, get_backend, set_backend, synchronize
from minitensor.capture import capture
from minitensor.functions import (
    abs,
    arange,
    clip,
    concat,
    cos,
    dot,
    exp,
    eye,
    floor,
    full,
    isfinite,
    isinf,
    isnan,
    linspace,
    log,
    log1p,
    matmul,
    maximum,
    minimum,
    ones,
    ones_like,
    round,
    sigmoid,
    sign,
    sin,
    sqrt,
    stack,
    tanh,
    where,
    zeros,
    zeros_like,
)
from minitensor.gradcheck import gradcheck
from minitensor.nn import init
from minitensor.nn.activations import ELU, GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from minitensor.nn.batch_norm import BatchNorm1d, BatchNorm2d
from minitensor.nn.convolution import Conv2d
from minitensor.nn.dropout import Dropout
from minitensor.nn.embedding import Embedding
from minitensor.nn.flatten import Flatten
from minitensor.nn.layer import Layer
from minitensor.nn.layer_norm import LayerNorm
from minitensor.nn.linear import Linear
from minitensor.nn.losses import BCEWithLogitsLoss, CrossEntropyLoss, HuberLoss, L1Loss, MSELoss
from minitensor.nn.pooling import AvgPool2d, MaxPool2d
from minitensor.nn.recurrent import GRU, LSTM
from minitensor.nn.residual import Residual
from minitensor.nn.sequential import MLP, Sequential
from minitensor.nn.softmax import log_softmax, logsumexp, softmax
from minitensor.nn.upsample import Upsample
from minitensor.padding import pad
from minitensor.parameter import Parameter
from minitensor.random import get_rng_state, permutation, rand, randint, randn, seed, set_rng_state
from minitensor.reductions import (
    all,
    any,
    argmax,
    argmin,
    argsort,
    cumsum,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from minitensor.shapes import expand_dims, ravel, reshape, split, squeeze, swapaxes, transpose
from minitensor.state import load, save
from minitensor.tensor import Tensor

if TYPE_CHECKING:
    from minitensor import rl as rl
    from minitensor import tasks as tasks
    from minitensor import vision as vision
    from minitensor.envs.remote.client import RemoteEnv
    from minitensor.policy.export.network import export
    from minitensor.runs.policy_file import load_policy

__version__ = "0.1.0"

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "MLP",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "HuberLoss",
    "L1Loss",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "Parameter",
    "ReLU",
    "RemoteEnv",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "Tensor",
    "Upsample",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "capture",
    "clip",
    "close_backend",
    "concat",
    "cos",
    "cumsum",
    "dot",
    "exp",
    "expand_dims",
    "export",
    "eye",
    "floor",
    "full",
    "get_backend",
    "get_rng_state",
    "gradcheck",
    "init",
    "isfinite",
    "isinf",
    "isnan",
    "linspace",
    "load",
    "load_policy",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "permutation",
    "prod",
    "rand",
    "randint",
    "randn",
    "ravel",
    "reshape",
    "round",
    "save",
    "seed",
    "set_backend",
    "set_rng_state",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "sum",
    "swapaxes",
    "synchronize",
    "tanh",
    "transpose",
    "var",
    "where",
    "zeros",
    "zeros_like",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Loaded when used, so that `import minitensor` costs NumPy alone.
        if name == "load_policy":
            return importlib.import_module("minitensor.runs.policy_file").load_policy
        if name == "export":
            return importlib.import_module("minitensor.policy.export.network").export
        if name == "RemoteEnv":
            return importlib.import_module("minitensor.envs.remote.client").RemoteEnv
        if name in ("rl", "tasks", "vision"):
            return importlib.import_module(f"minitensor.{name}")
        raise AttributeError(f"module 'minitensor' has no attribute {name!r}")
