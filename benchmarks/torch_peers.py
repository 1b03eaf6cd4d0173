"""PyTorch's side of `cpu.py` and `gpu.py`: each job eager, or as a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import torch
from timing import Work, repeated
from torch_ddpg import TorchDDPG, same_network
from workloads import ACTION, OBSERVATION, ONE_OBSERVATION, chain, nature_cnn

import minitensor as mt

Step = Callable[[], object]


def graphed(step: Step) -> Step:
    """Warm up on a side stream, as PyTorch requires, then capture."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # `step` keeps the tensors that the graph uses alive


def add3_step(ours: mt.Sequential, device: str = "cpu", graph: bool = False, fused: bool = True) -> Work:
    net = same_network(ours).to(device)
    optimizer = torch.optim.SGD(net.parameters(), fused=fused)

    def step() -> None:
        x = torch.rand(1, 3, device=device)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x), 2 * x.sum(1, keepdim=True)).backward()
        optimizer.step()

    return repeated(graphed(step) if graph else step)


def ddpg_update(
    agent: mt.rl.DDPG,
    batches: list[mt.Tensor],
    device: str = "cpu",
    graph: bool = False,
    fused: bool = True,
    compiled: bool = False,
) -> Work:
    """A graph keeps the batch that it was captured with."""
    peer = TorchDDPG(agent, fused, device, capturable=graph)
    if compiled:
        for net in (peer.actor, peer.critic, peer.target_actor, peer.target_critic):
            net.compile(dynamic=False)
    parts = [torch.from_numpy(part.numpy()).to(device) for part in batches]
    turns = itertools.cycle(list(zip(*parts, strict=True)))

    def step() -> None:
        peer.update(*next(turns))

    return repeated(graphed(step) if graph else step)


def one_action(ours: mt.Sequential, device: str = "cpu", graph: bool = False) -> Work:
    net = same_network(ours).to(device)
    x, y = torch.zeros(1, OBSERVATION, device=device), torch.zeros(1, ACTION, device=device)

    def forward() -> None:
        torch.tanh(net(x), out=y)

    with torch.no_grad():
        run = graphed(forward) if graph else forward

    def act_on_gpu() -> np.ndarray:
        x.copy_(torch.from_numpy(ONE_OBSERVATION))
        run()
        return y.cpu().numpy()

    def act_on_cpu() -> np.ndarray:
        return net(torch.from_numpy(ONE_OBSERVATION)).tanh_().numpy()

    return torch.inference_mode()(repeated(act_on_cpu if device == "cpu" else act_on_gpu))


def chain_call(x: np.ndarray, y: np.ndarray, compiled: bool) -> Work:
    function = torch.compile(chain, dynamic=False) if compiled else chain
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    return torch.inference_mode()(repeated(lambda: function(*tensors, torch)))


def _adam_step(net: torch.nn.Module, loss: Callable[[], torch.Tensor], graph: bool) -> Work:
    optimizer = torch.optim.Adam(net.parameters(), fused=True, capturable=graph)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return repeated(graphed(step) if graph else step)


def conv_step(
    hidden: int, frames: mt.Tensor, targets: mt.Tensor, device: str = "cpu", graph: bool = False
) -> Work:
    torch.backends.cudnn.benchmark = True  # it tries its algorithms, and keeps the fastest
    net = nature_cnn(hidden, torch.nn).to(device)
    x, y = (torch.from_numpy(part.numpy()).to(device) for part in (frames, targets))
    return _adam_step(net, lambda: torch.nn.functional.mse_loss(net(x / 255), y), graph)


def lstm_step(sequences: mt.Tensor, targets: mt.Tensor, device: str = "cpu", graph: bool = False) -> Work:
    width = sequences.shape[-1]
    net = torch.nn.LSTM(width, width).to(device)
    x, y = (torch.from_numpy(part.numpy()).to(device) for part in (sequences, targets))
    return _adam_step(net, lambda: torch.nn.functional.mse_loss(net(x)[0], y), graph)
