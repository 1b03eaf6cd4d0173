"""Training in many processes: what each kind gains, and what its messages cost.

    python benchmarks/parallel.py [solve] [compare] [scaling] [projection]
                                  [--seeds N] [--counts N...] [--plot FILE]

It needs the mpi and viz extras.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from timing import machine

import minitensor as mt
from minitensor.backends.limits import available_cores

sys.path.append(str(Path(__file__).parent.parent))
from tests.grid_model import shortfall

CORES, SOLVED, MOST_STEPS, PROJECTED = available_cores(), 475, 400_000, 64
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
# Processes beside the workers: IMPALA's learner, and the one with GA3C's threads.
LEADERS = {"reinforce": 0, "a2c": 0, "a3c": 0, "impala": 1, "ga3c": 1}
NETWORKS = {
    "shared memory": {},
    "TCP, loopback": {
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
    },
}


def job(name: str, ranks: int = 0, variables: dict[str, str] | None = None, **arguments: Any) -> Any:
    """With `ranks`, under mpiexec, and each held to one core if there are enough."""
    launcher = [MPIEXEC, "-n", str(ranks), *["-bind-to", "core"] * (ranks <= CORES)] * bool(ranks)
    command = [*launcher, sys.executable, str(Path(__file__).with_name("parallel_jobs.py")), name]
    environment = os.environ | (variables or {})
    done = subprocess.run(
        [*command, json.dumps(arguments)], env=environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def table(heading: list[str], rows: list[list[str]]) -> None:
    for cells in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def solve(args: argparse.Namespace) -> None:
    rows = []
    for algo in ("a3c", "impala", "ga3c"):
        scores, shortfalls = [], []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as out:
                run = mt.rl.train("CartPole-v1", algo, seed=seed, out=out, eval_every=0, eval_episodes=100)
                scores.append(f"{run.metrics[-1]['eval_return']:.0f}")
                run = mt.rl.train("minitensor/GridWorld-v0", algo, seed=seed, out=f"{out}/grid", workers=2)
                shortfalls.append(f"{shortfall(run.policy):.3f}")
        rows.append([algo, "; ".join(scores), "; ".join(shortfalls)])
    table(["Agent", "CartPole-v1, by seed", "Grid world: short of the best return, by seed"], rows)


def converged(algo: str, count: int, seed: int) -> tuple[float, float, float]:
    """Seconds, steps, and the share of time spent communicating. Two are infinite if it never does."""
    settings = {"env": "CartPole-v1", "algo": algo, "seed": seed, "until": SOLVED, "steps": MOST_STEPS}
    settings |= {"decay_steps": MOST_STEPS, "log_every": 1000}
    if algo in ("reinforce", "a2c"):
        last = job("train", count, **settings)["rows"][-1]
    else:
        last = job("train", workers=count, **settings | ({"tune_every": 0} if algo == "ga3c" else {}))[
            "rows"
        ][-1]
    never = math.inf if last["step"] == MOST_STEPS else 0
    return last["seconds"] + never, last["step"] + never, last["communication_seconds"] / last["seconds"]


def spread(values: Any, form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}}–{max(values):{form}})".replace("inf", "never")


def compare(args: argparse.Namespace) -> None:
    results: dict[tuple[str, int], list[Any]] = {(algo, n): [] for algo in LEADERS for n in args.counts}
    for seed in range(args.seeds):
        for (algo, count), runs in results.items():
            runs.append(converged(algo, count, seed))
    rows = []
    for (algo, count), runs in results.items():
        seconds, steps, shares = zip(*runs, strict=True)
        label = f"{count}" + ", oversubscribed" * (count + LEADERS[algo] > CORES)
        spreads = spread(seconds, ".1f"), spread(np.array(steps) / 1000, ".0f")
        rows.append([algo, label, *spreads, f"{median(shares):.0%}"])
    table(["Agent", "Workers", "Seconds", "Thousands of steps", "Communicating"], rows)
    if args.plot:
        draw(results, args.counts, args.plot)


def draw(results: dict[tuple[str, int], list[Any]], counts: list[int], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    titles = {
        "seconds to converge": 1,
        "thousands of steps to converge": 1e-3,
        "% of time communicating": 100,
    }
    for column, (axes, (title, scale)) in enumerate(zip(figure.subplots(1, 3), titles.items(), strict=True)):
        for place, algo in enumerate(LEADERS):
            values = scale * np.array([results[algo, count] for count in counts])[..., column]
            xs, middles = np.arange(len(counts)) + 0.07 * (place - 2), np.median(values, axis=1)
            (line,) = axes.plot(xs, middles, label=algo)
            axes.vlines(
                xs, values.min(axis=1), np.ma.masked_invalid(values).max(axis=1), line.get_color(), lw=0.8
            )
            faces = ["white" if count + LEADERS[algo] > CORES else line.get_color() for count in counts]
            axes.scatter(xs, middles, c=faces, edgecolors=line.get_color(), zorder=3)
        axes.set(title=title, xlabel="workers", xticks=range(len(counts)), xticklabels=counts, ylim=0)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"CartPole-v1 on {CORES} cores: median and range over seeds; hollow if oversubscribed")
    figure.savefig(path, dpi=100)


def gained(rows: list[Any], name: str) -> float:
    """Over the last two thirds of a run, which leaves out recording and the random steps."""
    return float(rows[-1][name] - rows[len(rows) // 3][name])


WORK = {
    "DDPG+HER, FetchPush-v4": {"env": "FetchPush-v4", "steps": 15_000},
    "A3C, CartPole-v1": {"env": "CartPole-v1", "algo": "a3c", "steps": 90_000},
}


def scaling(args: argparse.Namespace) -> None:
    lines = []
    for name, settings in WORK.items():
        runs = [[job("train", ranks, **settings)["rows"] for ranks in (1, 2)] for _ in range(args.seeds)]
        rates = np.array([[gained(rows, "step") / gained(rows, "seconds") for rows in pair] for pair in runs])
        share = median(gained(two, "communication_seconds") / gained(two, "seconds") for _, two in runs)
        one, two = np.median(rates, axis=0)
        ratios = "; ".join(f"{ratio:.2f}" for ratio in rates[:, 1] / rates[:, 0])
        lines.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}", ratios, f"{share:.0%}"])
    table(["Work", "Steps a second, 1 rank", "2 ranks", "Ratio", "By turn", "Communicating"], lines)


def projection(_: argparse.Namespace) -> None:
    """A rank's compute is measured with its share of the settings, and a message between two ranks."""
    push, a3c = WORK.values()
    share = {
        "envs": 1,
        "batch_size": 256 // PROJECTED,
        "update_every": 3,
        "updates_per_step": 0.4 * PROJECTED,
    }
    runs = [
        job("train", 1, **push),
        job("train", 1, **push | share | {"steps": 600, "random_steps": 50, "log_every": 50}),
    ]
    a_step, an_update = (
        [
            sum(gained(run["rows"], f"{name}_seconds") for name in names) / gained(run["rows"], unit)
            for run in runs
        ]
        for names, unit in ((("simulation", "inference"), "step"), (("learning",), "updates"))
    )
    actor, critic = (
        sum(size for name, size in runs[0]["sizes"].items() if name.startswith(f"agent.{part}."))
        for part in ("actor", "critic")
    )
    gradient = critic + actor // 2  # the actor learns at every second update
    alone, run = a_step[0] + 0.4 * an_update[0], job("train", 1, **a3c)
    cycle = gained(run["rows"], "seconds") / gained(run["rows"], "updates")
    shared = 2 * sum(size for name, size in run["sizes"].items() if name.endswith(("weight", "bias")))
    measured = {
        "FetchPush: µs a step, with 20 copies and with 1": np.multiply(a_step, 1e6),
        "µs an update, on 256 rows and on 4": np.multiply(an_update, 1e6),
        "bytes in a gradient": [4 * gradient],
        "A3C: µs a rollout, with its update": [cycle * 1e6],
        "bytes in the shared vector": [8 * shared],
    }
    table(
        ["Measured", ""],
        [[name, "; ".join(f"{x:,.0f}" for x in values)] for name, values in measured.items()],
    )
    rows = []
    for network, variables in NETWORKS.items():
        latency, whole = job("all_reduce", 2, variables, sizes=[1, gradient])
        a_byte = max(whole - 2 * latency, 0) / (4 * gradient)
        message = 2 * math.log2(PROJECTED) * latency + 2 * (1 - 1 / PROJECTED) * 4 * gradient * a_byte
        together = a_step[1] / PROJECTED + 0.4 * (an_update[1] + message)
        exchange = 2 * 8 * shared * a_byte
        workers = min(PROJECTED * cycle / (cycle + exchange + 8 * latency), cycle / exchange)
        cells = f"{latency * 1e6:.1f}", f"{a_byte * 1e9:.2f}", f"{message * 1e6:.0f}"
        rows.append([network, *cells, f"{alone / together:.1f}×", f"{workers:.0f}×"])
    table(["Messages as over", "α, µs", "β, ns a byte", "All-reduce, µs", "FetchPush", "A3C"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (solve, compare, scaling, projection)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if wrong := set(args.parts) - set(parts):
        parser.error(f"no part named {wrong.pop()}")
    print(f"{machine('numba', 'gymnasium', 'mpi4py')}; {CORES} cores", end="\n\n")
    for name in args.parts:
        parts[name](args)
