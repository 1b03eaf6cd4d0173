"""Making copies of an environment, in the quickest form that it has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from minitensor.envs import make
from minitensor.envs.copies import Copies, SeparateCopies


class Origin(NamedTuple):
    """Where copies come from. `env` is the one that is already open, which evaluation uses."""

    source: make.EnvSource
    arguments: Mapping[str, Any]
    env: make.AnyEnv

    @property
    def can_copy(self) -> bool:
        return make.fixed_copies(self.source, self.env) is None

    @contextlib.contextmanager
    def copies(self, count: int) -> Iterator[Copies]:
        source, arguments, env = self
        if make.is_address(source):
            from minitensor.envs.remote.client import RemoteCopies

            with contextlib.closing(RemoteCopies(cast(Any, env), count)) as remote:
                yield remote
            return
        # Only an id is sure to give the stock task. Other environments should not wait for MuJoCo to load.
        is_plain_id = isinstance(source, str) and ":" not in source
        if is_plain_id and "gymnasium_robotics" in type(env.unwrapped).__module__:
            from minitensor.envs import fetch

            if fetch.can_batch(env):
                yield fetch.FetchCopies(env, count)
                return
        if make.is_made(source) and make.tensor_env(env):
            raise ValueError(
                f"here each copy of {make.id_of(env)} steps by itself, as when an agent overrides act(), "
                "so give its id, or a function that makes it"
            )
        with contextlib.ExitStack() as stack:
            envs: list[Any] = [stack.enter_context(make.opened(source, arguments)) for _ in range(count)]
            if len({id(one.unwrapped) for one in [env, *envs]}) <= count:
                raise ValueError("with several copies or a worker, each call must make a new environment")
            yield SeparateCopies(envs)
