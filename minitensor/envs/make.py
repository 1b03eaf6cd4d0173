"""From what a user names (an id, `module:Id`, `module:function`, a factory) to an environment."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import gymnasium
from gymnasium.envs.registration import get_env_id, parse_env_id
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from minitensor.checks import unknown
from minitensor.envs import global_random, sb3, wrappers
from minitensor.envs.game import Game
from minitensor.envs.seats import is_pettingzoo_class
from minitensor.envs.symmetries import Symmetry, fetch_mirrors
from minitensor.spaces.observations import is_a
from minitensor.tasks import TensorEnv

Env = gymnasium.Env[Any, Any]
VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]
AnyEnv = Env | VectorEnv
EnvSource = str | Callable[..., AnyEnv] | AnyEnv


def is_made(source: object) -> TypeGuard[AnyEnv]:
    return isinstance(source, gymnasium.Env | gymnasium.vector.VectorEnv)


def adapted(source: Any) -> Any:
    """A PettingZoo environment or a Stable-Baselines3 VecEnv as Gymnasium's. Others stay as they are."""
    return Game(source) if is_pettingzoo_class(type(source)) else sb3.adapted(source)


def is_address(source: object) -> TypeGuard[str]:
    """Whether it names a server. No id is all digits, so HOST:PORT is not module:Id."""
    return isinstance(source, str) and bool(re.fullmatch(r"\w+://.*|[^/]+:\d+(/.*)?", source))


def is_vector(env: object) -> TypeGuard[VectorEnv]:
    return isinstance(env, gymnasium.vector.VectorEnv)


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Gymnasium's own two share their metadata with every other environment of the class, so it may lie.
    declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))


def spaces(env: AnyEnv) -> tuple[Any, Any]:
    """The observation space and the action space of one copy."""
    observation_space = env.single_observation_space if is_vector(env) else env.observation_space
    return observation_space, action_space(env)


def action_space(env: AnyEnv) -> Any:
    """The action space of one copy. `ClipAction` declares no bounds, so those that it clips to are used."""
    space = env.single_action_space if is_vector(env) else env.action_space
    if not wrappers.is_unbounded(space):
        return space
    inner = wrappers.beneath_clipping(env)
    if inner is not env:
        return action_space(inner)
    if env is not env.unwrapped:  # a wrapper that changes actions, so the bounds beneath it do not apply
        return space
    with one_copy(env) as single:
        return space if single is env else action_space(single)


def statistics_wrappers(env: AnyEnv, single: AnyEnv) -> dict[str, str]:
    """The wrappers with running statistics, around `env` or its copy `single`, and what each one scales."""
    layers = [*wrappers.wrappers_of(env), *wrappers.wrappers_of(single)]
    found = {
        type(layer).__name__: wrappers.scaled_by(layer)
        for layer in layers
        if wrappers.keeps_statistics(layer)
    }
    if isinstance(env, sb3.VecEnvAdapter):
        for layer in env.vec_wrappers():
            if is_a(layer, "VecNormalize") and (layer.norm_obs or layer.norm_reward):
                found["VecNormalize"] = "observations" if layer.norm_obs else "rewards"
    return found


def fixed_copies(source: EnvSource, env: AnyEnv) -> int | None:
    """How many copies there are, or None if more can be made."""
    if is_vector(env):
        return env.num_envs
    if is_made(source) and not tensor_env(env):
        return 1
    return None


def time_limit(env: AnyEnv) -> int:
    """The most steps in an episode, as the environment declares it, or 0."""
    if env.spec and env.spec.max_episode_steps:
        return env.spec.max_episode_steps
    if isinstance(env.unwrapped, TensorEnv):
        return env.unwrapped.max_episode_steps or 0
    return 0


def tensor_env(env: Any) -> tuple[TensorEnv, int | None] | None:
    """The environment in Tensor code and its wrappers' time limit, if nothing else changes what it does."""
    limits = []
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        if type(env) is TimeLimit:
            limits.append(env._max_episode_steps)  # noqa: SLF001 - public only in a spec, which it may lack
        env = env.env
    if not (isinstance(env, TensorEnv) and env.can_be_recorded()):
        return None
    return env, min(limits, default=None)


@contextlib.contextmanager
def one_copy(env: AnyEnv) -> Iterator[Any]:
    """One copy of a vector environment, to ask for its name and goal functions. Any other is given back."""
    inner: Any = env.unwrapped
    if isinstance(inner, gymnasium.vector.SyncVectorEnv):
        yield inner.envs[0]
    elif isinstance(inner, gymnasium.vector.AsyncVectorEnv):  # its own copies are in other processes
        with global_random.seeded(0):
            local = inner.env_fns[0]()
        with contextlib.closing(local):
            yield local
    else:
        yield env


def method(env: Any, name: str) -> Any:
    """From the outermost wrapper that has it, or None."""
    for layer in (*wrappers.wrappers_of(env), env.unwrapped):
        if hasattr(layer, name):
            return getattr(layer, name)
    return None


def symmetries_of(env: AnyEnv) -> Sequence[Symmetry]:
    """Those in its attribute `symmetries`, if it has one."""
    declared: Sequence[Symmetry] | None = method(env, "symmetries")
    if declared is None:
        return fetch_mirrors(env)
    return declared


def name_of(source: EnvSource) -> str:
    """A name that makes the same environment again in another process, or "" if there is none."""
    if isinstance(source, str):
        return source
    module = getattr(source, "__module__", "")
    name = getattr(source, "__qualname__", "")
    importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is source
    return f"{module}:{name}" if importable else ""


def id_of(env: AnyEnv) -> str:
    return env.spec.id if env.spec else type(env.unwrapped).__name__


def _is_registered(name: str) -> bool:
    return any(
        name in (spec.id, get_env_id(spec.namespace, spec.name, None)) for spec in gymnasium.registry.values()
    )


def is_atari_id(env_id: str) -> bool:
    """Whether it is one of ale-py's ids, or looks like one. ale-py need not be installed."""
    if spec := gymnasium.registry.get(env_id):
        return str(spec.entry_point).startswith("ale_py.")
    return bool(re.fullmatch(r"ALE/.*|\w+(NoFrameskip|Deterministic)-v[04]", env_id))


def is_atari(env: AnyEnv) -> bool:
    """Whether it is a game on ALE or on our own emulator."""
    return is_atari_id(id_of(env)) or type(env.unwrapped).__module__ == "minitensor.tasks.atari"


def _remote(address: str, **arguments: Any) -> AnyEnv:
    from minitensor.envs.remote.client import RemoteEnv

    for name in arguments.keys() - {"timeout", "reconnect_seconds", "render_mode"}:
        variables = {"token": "MINITENSOR_TOKEN, so that it is not saved", "ca_file": "MINITENSOR_CA_FILE"}
        where = variables.get(name, "`minitensor serve --set`")
        raise ValueError(f"with a server's address, env.{name} goes in {where}")
    return RemoteEnv(address, **arguments)


def check_is_module(module: str, member: str) -> None:
    if module.endswith(".py") or "/" in module or module.startswith("."):
        given = f"{module}:{member}"
        raise ValueError(f"name a module and not a file, as in {Path(module).stem}:{member}; got {given!r}")


def _factory(name: str) -> Callable[..., AnyEnv]:
    if is_address(name):
        return functools.partial(_remote, name)
    module_name, _, env_id = name.rpartition(":")
    functions = []
    check_is_module(module_name, env_id)
    if module_name:
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise ValueError(f"cannot import the environment {name!r}: {error}") from None
        member = getattr(module, env_id, None)
        if callable(member):
            return member  # type: ignore[no-any-return]
        functions = [
            n for n, value in vars(module).items() if getattr(value, "__module__", "") == module_name
        ]
    elif is_atari_id(env_id):
        from minitensor.envs.atari import make_game

        return functools.partial(make_game, env_id)
    if not _is_registered(env_id):
        with contextlib.redirect_stderr(io.StringIO()):  # it prints a notice about unrelated tasks
            importlib.import_module("gymnasium_robotics")
    if not _is_registered(env_id):
        raise _unknown_environment(env_id, functions)
    return functools.partial(gymnasium.make, env_id)


def _unknown_environment(env_id: str, functions: list[str]) -> ValueError:
    with contextlib.suppress(ImportError):
        importlib.import_module("ale_py")
    game = f"ALE/{re.sub(r'-v[0-9]+$', '', env_id)}-v5"
    if game in gymnasium.registry:
        return ValueError(f"unknown environment {env_id!r}. Did you mean {game!r}?")
    return unknown("environment", env_id, [*functions, *_newest_ids()])


def _newest_ids() -> list[str]:
    by_version = sorted(gymnasium.registry, key=lambda env_id: parse_env_id(env_id)[2] or 0)
    return list({parse_env_id(env_id)[:2]: env_id for env_id in by_version}.values())


@contextlib.contextmanager
def opened(source: EnvSource, arguments: Mapping[str, Any], seed: int | None = None) -> Iterator[AnyEnv]:
    """The environment, closed afterwards unless it was the caller's own.

    `seed` decides what it draws from `np.random` or `random` while it is being made.
    """
    if is_made(source):
        if arguments:
            raise ValueError(
                f"an environment that is already made cannot take the arguments {list(arguments)}"
            )
        yield source
        return
    factory = _factory(source) if isinstance(source, str) else source
    if not callable(factory):
        raise TypeError(
            f"env must be an id, a Gymnasium environment or a function that makes one: {source!r}"
        )
    try:
        with global_random.seeded(seed):
            env: AnyEnv = adapted(factory(**arguments))
    except (TypeError, ImportError, gymnasium.error.Error) as error:
        raise ValueError(f"cannot make the environment {name_of(source) or source!r}: {error}") from error
    if not is_made(env):
        raise TypeError(
            f"{name_of(source) or source!r} must give a gymnasium.Env or VectorEnv, or a PettingZoo "
            f"environment, got {type(env).__name__}"
        )
    try:
        yield env
    finally:
        env.close()


@contextlib.contextmanager
def opened_single(source: EnvSource, arguments: Mapping[str, Any]) -> Iterator[Env]:
    """Of a vector environment, one of its copies."""
    with opened(source, arguments) as env, one_copy(env) as single:
        if is_vector(single):
            raise TypeError(f"{name_of(source)} is a batch of environments, and this needs a single one")
        yield single
