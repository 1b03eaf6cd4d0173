"""Optimisers and schedules, with PyTorch's arguments, defaults and arithmetic, and gradient clipping."""

from minitensor.optim import lr_scheduler
from minitensor.optim.adam import Adam, AdamW
from minitensor.optim.clipping import clip_grad_norm, clip_grad_value
from minitensor.optim.optimizer import Optimizer
from minitensor.optim.rmsprop import RMSprop
from minitensor.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_grad_norm",
    "clip_grad_value",
    "lr_scheduler",
]
