"""Report what this machine has, and which backends work on it."""

from __future__ import annotations

import argparse
import os
import platform
from importlib import metadata

import minitensor as mt
from minitensor.backends import selection

_PACKAGES = ("numpy", "numba", "gymnasium", "gymnasium-robotics", "mujoco")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help="default: try all but cuda-managed")


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _trial() -> None:
    """A captured step with a known answer."""
    weights = mt.Tensor([[1.0, 2.0], [3.0, 4.0]])
    answer = mt.capture(lambda x: mt.maximum(x @ weights - 5, 0).sum())(mt.ones((8, 2))).item()
    if answer != 8:
        raise RuntimeError(f"a trial step gave {answer}, and should give 8")


def _report(name: str) -> list[str]:
    try:
        backend = selection.named(name)
    except Exception as error:
        return [f"{name}: does not work: {error}"]
    lines = []
    for executor in backend.executors or [None]:
        label = f"{name}, {executor} executor" if executor else name
        try:
            with selection.configured(backend, executor=executor):
                _trial()
            lines.append(f"{label}: works")
        except Exception as error:
            lines.append(f"{label}: does not work: {error}")
    return lines


def run(args: argparse.Namespace) -> None:
    print(f"minitensor {mt.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(map(_version, _PACKAGES)))
    for label, name in (("CPU", "cpu"), ("GPU", "cuda")):
        try:
            print(f"{label}: {selection.named(name).describe()}")
        except Exception:  # the backend's own line, below, gives the cause
            print(f"{label}: unknown" if name == "cpu" else f"{label}: none usable")
    print()
    # Managed memory is the likeliest kind to crash or stall a GPU, so it is tried only on request.
    chosen = os.environ.get("MINITENSOR_BACKEND", "").strip()
    names = selection.NAMES if args.backend is None else [args.backend]
    for name in names:
        if name == "cuda-managed" and name not in (args.backend, chosen):
            print(f"{name}: not tried; ask for it with --backend {name}")
        else:
            print("\n".join(_report(name)), flush=True)
