"""What a settings file may name. It may come from a stranger, and making an environment runs code.

A file may name a registered id, an environment class, a PettingZoo factory, or a function of the user's own.
Modules are judged by where they lie, before they are imported. What the user types is never checked here.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from minitensor.envs.make import is_address
from minitensor.envs.seats import is_pettingzoo_class

_MODULE_AND_NAME = re.compile(r"([^\W\d][\w.]*):([^\W\d][\w./-]*)")
_ENVIRONMENTS = (gymnasium.Env, gymnasium.vector.VectorEnv)
_PETTINGZOO_FACTORIES = ("env", "parallel_env", "raw_env")  # as its convention names them


class UntrustedError(ValueError):
    """A file names something that only the user may name."""


def check_name(name: str, download: Path | None) -> None:
    """`download` is the folder that came with the file, if any. No code in it is trusted."""
    if is_address(name):
        _check_no_token()
        return
    module_name, _, member_name = name.rpartition(":")
    if not module_name:
        return
    check_module(module_name, download)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError:
        return  # making the environment reports this
    member = getattr(module, member_name, None)
    if member_name in _PETTINGZOO_FACTORIES and _builds_on(module_name.partition(".")[0], "pettingzoo"):
        return
    if callable(member):  # otherwise it is an id that the module registers
        _check_factory(member)


def check_own_function(name: str, download: Path | None) -> None:
    """For a "module:function" that is called with observations."""
    module_name, _, member_name = name.partition(":")
    check_module(module_name, download)
    try:
        member = getattr(importlib.import_module(module_name), member_name)
    except (ModuleNotFoundError, AttributeError):
        return  # importing it for use reports this
    home = getattr(member, "__module__", None) or "builtins"
    if not _is_users_own(home):
        raise UntrustedError(f"that function belongs to {home}, and not to your own code")


def check_argument(value: Any, name: str, download: Path | None) -> None:
    """An argument for the environment `name`, which may import, load or connect to what a string names."""
    for text in _strings_in(value):
        reference = _MODULE_AND_NAME.fullmatch(text)
        if text.lower().startswith(("ws://", "wss://")):
            _check_no_token()
        elif reference and _is_importable(reference[1]):
            check_name(text, download)
        elif download and os.path.isfile(text) and _lies_in(Path(text), download):
            raise UntrustedError("that file came in the same folder")
        elif os.path.isabs(text) and not _is_users_own(name.rpartition(":")[0]):
            warnings.warn(f"a settings file gives {name} the path {text!r}", stacklevel=2)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings_in(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)


def _check_no_token() -> None:
    if os.environ.get("MINITENSOR_TOKEN", "").strip():
        raise UntrustedError("MINITENSOR_TOKEN is sent only to a server that you name yourself")


def check_module(module_name: str, download: Path | None) -> None:
    """Importing a module runs it, so this looks only at where it lies."""
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise UntrustedError("that is not the name of a module")
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names or "__main__" in module_name.split("."):
        raise UntrustedError("that module is a program, or is part of Python")
    if not _is_importable(package):
        return
    if download and module_name not in sys.modules and _came_with(module_name, download):
        raise UntrustedError("that module came in the same folder")
    if not _is_users_own(package) and not _builds_on(package, "minitensor", "gymnasium", "pettingzoo"):
        raise UntrustedError(f"the installed package {package} does not depend on Gymnasium")


def _check_factory(factory: Any) -> None:
    """It is judged by the module that defines it, which may not be the one that it was found in."""
    if isinstance(factory, functools.partial):
        has_id = factory.func in (gymnasium.make, gymnasium.make_vec) and bool(factory.args)
        if not has_id:
            _check_factory(factory.func)
        return
    home = getattr(factory, "__module__", None) or "builtins"
    if home.startswith("minitensor.envs.remote"):
        raise UntrustedError("a server is named by its address")
    if isinstance(factory, type):
        if not (issubclass(factory, _ENVIRONMENTS) or is_pettingzoo_class(factory)):
            raise UntrustedError("that class is not an environment")
    elif not _is_users_own(home):
        raise UntrustedError(f"that function belongs to {home}, and not to your own code")


def _is_importable(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _places_of(package: str) -> list[Path]:
    """The folders of a top-level package, or the file of a top-level module. Nothing is imported."""
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package)
    if spec is None:
        return []
    places = spec.submodule_search_locations or [spec.origin]
    return [Path(place) for place in places if place]


def _lies_in(path: Path, folder: Path) -> bool:
    """Whether or not links are followed."""
    as_written = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))
    return as_written or path.resolve().is_relative_to(folder.resolve())


def _is_installed(package: str) -> bool:
    return any({"site-packages", "dist-packages"} & set(place.parts) for place in _places_of(package))


def _came_with(module_name: str, download: Path) -> bool:
    """A package that holds the folder counts too, as `archive.code` does for archive/seed-0."""
    package = module_name.partition(".")[0]
    if _is_installed(package):
        return False
    return any(_lies_in(place, download) or _lies_in(download, place) for place in _places_of(package))


@functools.cache
def _distributions_of(package: str) -> list[importlib.metadata.Distribution]:
    names = importlib.metadata.packages_distributions().get(package, [package])
    return [found for name in names for found in importlib.metadata.distributions(name=name)]


def _is_users_own(module_name: str) -> bool:
    """Code that is not installed, or that was installed from a folder or a repository and not an index."""
    package = module_name.partition(".")[0]
    if package in ("", "minitensor", "gymnasium") or package in sys.stdlib_module_names:
        return False
    if not _is_installed(package):
        return True
    # PEP 610. Conda's packages have this file too, from the folder in which they were built.
    return any(
        found.read_text("direct_url.json") and (found.read_text("INSTALLER") or "").strip() != "conda"
        for found in _distributions_of(package)
    )


def _builds_on(package: str, *libraries: str) -> bool:
    if package in libraries:
        return True
    requirements = [line for found in _distributions_of(package) for line in found.requires or ()]
    return any(line.lower().startswith(libraries) for line in requirements)
