"""Small training steps on the CPU, beside JAX (jitted and scanned) and PyTorch (eager and compiled).

    python benchmarks/cpu.py [WORK...] [--all-settings] [--rounds N]

Each peer runs at several settings, and its fastest counts. docs/performance.md has the method.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import jax_peers
import numpy as np
import push_snapshot
import sac_peers
import torch
import torch_peers
import workloads
from peak import peak_flops
from timing import Work, machine, race, warmed_up

import minitensor as mt
from minitensor.backends.limits import available_cores

CORES = available_cores()
WARM_UP_SECONDS = 20  # in which a Program is specialised. The peers compile at their first call


class Contest(NamedTuple):
    ours: Callable[[], Work]
    jax: Callable[[jax_peers.Options], Work]
    torch: dict[str, Work]
    flops: int  # of the dense matrix products
    note: str = ""


def flops_of(net: mt.Sequential, batch: int) -> list[int]:
    return [2 * batch * layer.weight.size for layer in net if isinstance(layer, mt.Linear)]


def densities(net: mt.Sequential, x: mt.Tensor) -> str:
    return " ".join(f"{((x := layer.predict(x)) > 0).mean():.2f}" for layer in list(net)[:-1])


def ddpg(agent: mt.rl.DDPG, batches: list[mt.Tensor], note: str = "") -> Contest:
    actor, critic = (flops_of(net, agent.settings.batch_size) for net in (agent.actor, agent.critic))
    note += f"non-zero activations: actor {densities(agent.actor, batches[0])}, "
    note += f"critic {densities(agent.critic, mt.concat(batches[:2], axis=-1))}"
    return Contest(
        lambda: workloads.agent_update(agent, batches),
        lambda options: jax_peers.ddpg_update(agent, batches, options),
        {
            "plain": torch_peers.ddpg_update(agent, batches, fused=False),
            "fused": torch_peers.ddpg_update(agent, batches),
            "compiled": torch_peers.ddpg_update(agent, batches, compiled=True),
        },
        4 * sum(actor) - actor[0] + 6 * sum(critic) - critic[0],
        note,
    )


def push() -> Contest:
    agent, batches, success = push_snapshot.load()
    return ddpg(agent, batches, f"success {success:.0%}; ")


def fresh(size: int) -> Contest:
    agent = workloads.filled_agent(size, size)
    return ddpg(agent, workloads.ready_batches(agent))


def sac() -> Contest:
    agent, batches = sac_peers.agent_and_batches(256, 256)
    actor, critic = (flops_of(net, 256) for net in (agent.actor, agent.critic.first))
    return Contest(
        lambda: workloads.agent_update(agent, batches),
        lambda options: sac_peers.jax_update(agent, batches, options),
        {name: sac_peers.torch_update(agent, batches, name == "compiled") for name in ("fused", "compiled")},
        4 * sum(actor) - actor[0] + 2 * (6 * sum(critic) - critic[0]),
    )


def chain(side: int) -> Contest:
    x, y = np.random.default_rng(0).normal(size=(2, side, side)).astype(np.float32)
    return Contest(
        lambda: workloads.chain_call(x, y),
        lambda options: jax_peers.chain_call(x, y, options),
        {name: torch_peers.chain_call(x, y, name == "compiled") for name in ("plain", "compiled")},
        flops=0,
    )


def add3() -> Contest:
    net = workloads.add3_network(256)
    return Contest(
        lambda: workloads.add3_step(net),
        lambda options: jax_peers.add3_step(net, options),
        {name: torch_peers.add3_step(net, fused=name == "fused") for name in ("plain", "fused")},
        3 * sum(flops_of(net, 1)) - flops_of(net, 1)[0],
    )


def action() -> Contest:
    net = workloads.policy_network(256)
    return Contest(
        lambda: workloads.one_action(net),
        lambda options: jax_peers.one_action(net, workloads.ONE_OBSERVATION, options),
        {"plain": torch_peers.one_action(net)},
        sum(flops_of(net, 1)),
    )


# name: (description, how to set it up)
CONTESTS: dict[str, tuple[str, Callable[[], Contest]]] = {
    "push": ("DDPG update, 3×256, batch 256, from a FetchPush run", push),
    "fresh": ("the same with fresh weights", lambda: fresh(256)),
    "small": ("DDPG update, 3×64, batch 64", lambda: fresh(64)),
    "sac": ("SAC update, 2×256 with ELU and LayerNorm, batch 256", sac),
    "chain256": ("12 elementwise ops on 256×256", lambda: chain(256)),
    "chain1024": ("the same on 1,024×1,024", lambda: chain(1024)),
    "add3": ("add3 step, 3×256, batch 1, SGD", add3),
    "action": ("one action, 3×256, called from Python", action),
}


def on_threads(threads: int, work: Work) -> Work:
    def limited(count: int) -> object:
        torch.set_num_threads(threads)
        mt.set_backend("cpu", threads=threads)
        return work(count)

    return limited


def contenders(contest: Contest) -> dict[tuple[str, str, int], Work]:
    """By (library, setting, threads)."""
    entries = {("JAX", name, CORES): contest.jax(options) for name, options in jax_peers.SETTINGS.items()}
    for threads, (name, work) in product({1, CORES}, contest.torch.items()):
        entries["PyTorch", name, threads] = on_threads(threads, work)
    for threads in {1, CORES}:
        entries["minitensor", "", threads] = warmed_up(on_threads(threads, contest.ours()), WARM_UP_SECONDS)
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(CONTESTS)}; default: all")
    parser.add_argument("--all-settings", action="store_true", help="also list every contender's time")
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contender")
    args = parser.parse_args()
    if unknown := set(args.work) - set(CONTESTS):
        parser.error(f"unknown work {unknown}: choose from {', '.join(CONTESTS)}")
    torch.set_flush_denormal(True)  # or Adam's decaying moments would slow the peer down
    contests = {name: CONTESTS[name][1]() for name in args.work or CONTESTS}
    results, peaks, notes = {}, [], []
    for name, contest in contests.items():
        results[name] = race(contenders(contest), args.rounds)
        peaks.append(peak_flops(CORES))
    peak = max(peaks)
    print(f"{machine('numba', 'jax', 'torch')}; {CORES} cores, peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| Work | µs: minitensor | JAX | PyTorch | × JAX | × PyTorch |", end=" ")
    print("× PyTorch, one thread each | % of peak: minitensor | JAX | PyTorch |\n" + "| --- " * 10 + "|")
    for name, contest in contests.items():
        description, times = CONTESTS[name][0], results[name]
        peers = [min(time for key, time in times.items() if key[0] == peer) for peer in ("JAX", "PyTorch")]
        best = [ours := times["minitensor", "", CORES], *peers]
        alone = min(time for key, time in times.items() if key[::2] == ("PyTorch", 1))
        cells = [description, *(f"{time * 1e6:,.{time < 1e-4:d}f}" for time in best)]
        cells += [f"{peer / ours:.2f}" for peer in peers]
        cells += [f"{alone / times['minitensor', '', 1]:.2f}"]
        cells += [f"{contest.flops / time / peak * 100:.0f}" if contest.flops else "" for time in best]
        print(f"| {' | '.join(cells)} |", flush=True)
        notes += [f"{name}: {contest.note}"] * bool(contest.note)
        notes += [f"{name}: {key} {time * 1e6:.1f} µs" for key, time in times.items()] * args.all_settings
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
