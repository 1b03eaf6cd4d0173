"""Pictures of an environment, on a machine that may have no display."""

from __future__ import annotations

import importlib
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from minitensor.backends.dtypes import Array
from minitensor.envs.make import Env
from minitensor.envs.playing import play
from minitensor.envs.stalls import unstalled

_TRIAL = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).render()"
_working: set[str] = set()  # the libraries that have passed the trial


def _no_opengl(wanted: str) -> RuntimeError:
    state = f"MUJOCO_GL={wanted} fails" if wanted else "none works"
    return RuntimeError(
        f"MuJoCo needs an OpenGL library to draw, and {state}. "
        "Install libosmesa6 (Debian, Ubuntu) or mesa-libOSMesa (Fedora); for a GPU, libegl1"
    )


def _choose_opengl() -> str:
    """Each library is tried in a process of its own, since a failed one may crash, and cannot be undone."""
    wanted = os.environ.get("MUJOCO_GL", "")
    if wanted in _working:
        return wanted
    if wanted:
        libraries = [wanted]
    elif os.environ.get("DISPLAY"):
        libraries = ["egl", "osmesa", "glfw"]
    else:
        libraries = ["egl", "osmesa"]
    for library in libraries:
        trial = subprocess.run(
            [sys.executable, "-c", _TRIAL], env=os.environ | {"MUJOCO_GL": library}, capture_output=True
        )
        if trial.returncode == 0:
            os.environ["MUJOCO_GL"] = library
            _working.add(library)
            return library
    raise _no_opengl(wanted)


def import_mujoco() -> None:
    """MuJoCo loads the library that MUJOCO_GL names as it is imported, and fails obscurely without it."""
    try:
        importlib.import_module("mujoco")
    except (AttributeError, OSError, RuntimeError) as error:
        if wanted := os.environ.get("MUJOCO_GL"):
            raise _no_opengl(wanted) from error
        raise


def opengl_context(width: int, height: int) -> Any:
    """For MuJoCo to draw in. `mujoco.GLContext` is of the library that was named when MuJoCo was imported."""
    # A forked worker would wait for ever on Mesa's threads, which it lacks. Small images do not need them.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    library = _choose_opengl().lower().strip() if sys.platform == "linux" else ""
    module = f"mujoco.{library}" if library in ("egl", "osmesa", "glfw") else "mujoco"
    return importlib.import_module(module).GLContext(width, height)


def _picture(env: Env) -> Array:
    frame = np.asarray(env.render())
    if frame.ndim != 3 or frame.shape[2] not in (3, 4) or frame.dtype != np.uint8:
        raise ValueError(
            'with render_mode="rgb_array", the environment\'s render() must return a uint8 array of shape '
            f"(height, width, 3); got {frame.dtype} of shape {frame.shape}"
        )
    return np.array(frame[..., :3], order="C")


def frames(env: Env, policy: Callable[[Any], Any], seeds: Iterable[int], most_steps: int) -> Iterator[Array]:
    """A frame after each step of each episode."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if sys.platform == "linux" and hasattr(env.unwrapped, "mujoco_renderer"):
        _choose_opengl()
    for seed in seeds:
        for _ in itertools.islice(play(env, unstalled(policy, env), seed), max(most_steps, 1)):
            try:
                yield _picture(env)
            except NotImplementedError:
                raise ValueError(
                    "the environment has no render(): give it one that returns an RGB array"
                ) from None
