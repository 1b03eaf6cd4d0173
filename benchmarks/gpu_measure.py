"""One measuring step of `gpu.py`, which runs it in a process of its own.

Each time is one job, from the call until the GPU has finished.
"""

from __future__ import annotations

import argparse
import functools
import gc
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import gpu_report
import numpy as np
import workloads
from gpu_report import EAGER_PEER, GRAPH_PEER, Emulation, Gpu, Timing, Training
from timing import Work, repeated

import minitensor as mt
from minitensor.backends import selection
from minitensor.backends.cuda.runtime import shared_runtime
from minitensor.backends.cuda.source import DEFAULT_THREADS

WARM_UP_CALLS = 3  # the first ones record, capture or launch


def agent_and_batches(hidden: int) -> tuple[object, ...]:
    agent = workloads.filled_agent(hidden, hidden, transitions=hidden)
    return agent, workloads.ready_batches(agent)


def frames_and_targets(hidden: int) -> tuple[object, ...]:
    """A batch of 32, where `hidden` is 256."""
    batch = max(hidden // 8, 1)
    frames = mt.randint(0, 256, (batch, 4, 84, 84)).astype("uint8")
    return hidden, frames, mt.randn(batch, workloads.ACTION)


def sequences_and_targets(hidden: int) -> tuple[object, ...]:
    """32 steps of 32 sequences with 64 features, where `hidden` is 256."""
    length = max(hidden // 8, 1)
    shape = (length, length, 2 * length)
    return mt.randn(shape), mt.randn(shape)


# Each names a function of workloads.py and of torch_peers.py, and makes its arguments from the layer width.
JOBS: dict[str, Callable[[int], tuple[object, ...]]] = {
    "add3_step": lambda hidden: (workloads.add3_network(hidden),),
    "ddpg_update": agent_and_batches,
    "one_action": lambda hidden: (workloads.policy_network(hidden),),
    "conv_step": frames_and_targets,
    "lstm_step": sequences_and_targets,
}


def our_work(job: str, hidden: int) -> Work:
    return getattr(workloads, job)(*JOBS[job](hidden))


def sample(work: Work, finish: Callable[[], object], seconds: float) -> tuple[float, float]:
    """The median and the 99th percentile of a job's time."""
    for _ in range(WARM_UP_CALLS):
        work(1)
        finish()
    times = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        began = time.perf_counter()
        work(1)
        finish()
        times.append(time.perf_counter() - began)
    return float(np.median(times)), float(np.quantile(times, 0.99))


def build(
    make: Callable[[], Work], used_bytes: Callable[[], int], finish: Callable[[], object]
) -> tuple[Work, int]:
    """The job, run once, and the memory that it then holds."""
    finish()
    gc.collect()
    before = used_bytes()
    work = make()
    work(1)
    finish()
    gc.collect()
    return work, used_bytes() - before


def cpu_timing(job: str, args: argparse.Namespace) -> Timing:
    mt.set_backend("cpu")
    make = functools.partial(our_work, job, args.hidden)
    make()(1)  # so that loading the kernels is not counted as memory
    tracemalloc.start()
    work, nbytes = build(make, lambda: tracemalloc.get_traced_memory()[0], mt.synchronize)
    tracemalloc.stop()
    return Timing(job, "cpu", None, *sample(work, mt.synchronize, args.seconds), nbytes)


def gpu_timings(job: str, backend: str, threads: int, args: argparse.Namespace) -> Iterator[Timing]:
    # A recording is cut into blocks for the size in force, so each size gets its own.
    mt.set_backend(backend, executor="graph", threads_per_block=threads)
    make = functools.partial(our_work, job, args.hidden)
    work, nbytes = build(make, lambda: shared_runtime().pool.used_bytes, mt.synchronize)
    for executor in args.executors:
        try:
            mt.set_backend(backend, executor=executor)
        except RuntimeError as refusal:
            print(f"skipped: {refusal}")
            continue
        times = sample(work, mt.synchronize, args.seconds)
        yield Timing(job, f"{backend}, {executor}", threads, *times, nbytes)


def time_jobs(args: argparse.Namespace) -> Iterator[Timing]:
    (backend,) = args.backends
    if backend == "cpu":
        for job in JOBS:
            yield cpu_timing(job, args)
        return
    # The default size goes first, in case the time runs out.
    for threads in sorted(args.threads, key=lambda threads: threads != DEFAULT_THREADS):
        for job in JOBS:
            yield from gpu_timings(job, backend, threads, args)


def time_peers(args: argparse.Namespace) -> Iterator[Timing]:
    import torch
    import torch_peers

    mt.set_backend("numpy")
    for job, make_arguments in JOBS.items():
        make_work = getattr(torch_peers, job)
        if not torch.cuda.is_available():
            work = make_work(*make_arguments(args.hidden))
            yield Timing(job, "PyTorch, CPU", None, *sample(work, lambda: None, 4 * args.seconds), 0)
            continue
        for label, graph in ((EAGER_PEER, False), (GRAPH_PEER, True)):
            make = functools.partial(make_work, *make_arguments(args.hidden), "cuda", graph)
            work, nbytes = build(make, torch.cuda.memory_allocated, torch.cuda.synchronize)
            yield Timing(job, label, None, *sample(work, torch.cuda.synchronize, 4 * args.seconds), nbytes)
            del work


def train_fetch_reach(args: argparse.Namespace) -> Iterator[Training]:
    threads = DEFAULT_THREADS if DEFAULT_THREADS in args.threads else args.threads[0]
    mt.set_backend("cuda", executor="graph", threads_per_block=threads)
    for backend in args.backends:
        variants = {backend: {}}
        if backend != "cpu":
            variants[f"{backend}, acting on the CPU"] = {"act_on_cpu": True}
        for label, options in variants.items():
            with tempfile.TemporaryDirectory() as out:
                run = mt.rl.train("FetchReach-v4", steps=args.steps, out=out, backend=backend, **options)
                last = run.metrics[-1]
            yield Training(label, last["seconds"], last["eval_success"])


def time_emulator(args: argparse.Namespace) -> Iterator[Emulation]:
    """Agent steps of four frames, with preprocessing, under random actions that are drawn on the backend."""
    from minitensor.atari import batch, console, games, machine
    from tests.atari import cartridges

    if find_spec("ale_py"):
        name, game, loaded = "Pong", games.GAMES["Pong"], machine.load_named("Pong")
    else:
        name, game, loaded = "random drawing", cartridges.RULES, cartridges.random_drawing()
    buttons = [games.buttons_of(action) for action in game.actions.split()]
    frameskip = 4
    first = machine.Machine(loaded, game, console.SHOWS_STACK, frameskip, in_colour=False)
    tables = batch.Batch(first, buttons, stickiness=0.25, starts=30)

    def step(consoles: mt.Tensor) -> None:
        _, is_over = tables.step(consoles, mt.randint(0, len(buttons), (len(consoles),)))
        tables.restart(consoles, is_over)

    (backend,) = args.backends
    mt.set_backend(backend)
    for count in args.consoles:
        captured = mt.capture(functools.partial(step, tables.start(count)))
        seconds, _ = sample(repeated(captured), mt.synchronize, args.seconds)
        yield Emulation(backend, name, count, frameskip * count / seconds)


def describe(args: argparse.Namespace) -> Iterator[Gpu]:
    try:
        description = selection.named("cuda").describe()
    except RuntimeError as error:
        sys.exit(str(error))
    yield Gpu(description)


MEASUREMENTS = {
    "describe": describe,
    "jobs": time_jobs,
    "peers": time_peers,
    "fetch": train_fetch_reach,
    "atari": time_emulator,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("backends", nargs="*")
    parser.add_argument("--executors", nargs="+")
    # gpu.py describes the rest.
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--hidden", type=int, required=True)
    parser.add_argument("--threads", type=int, nargs="+", required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--consoles", type=int, nargs="+")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    for record in MEASUREMENTS[args.measurement](args):
        gpu_report.append(args.out, record)


if __name__ == "__main__":
    main()
