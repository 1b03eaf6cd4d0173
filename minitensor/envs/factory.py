"""Making copies of an environment, in the quickest form that it has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from minitensor.backends import selection
from minitensor.envs import make
from minitensor.envs.atari import AtariGame
from minitensor.envs.copies import Copies, SeparateCopies
from minitensor.envs.episodes import construction_seed
from minitensor.envs.game import wrapped_like
from minitensor.envs.preprocessed import PreprocessedCopies, PreprocessedEnv
from minitensor.processes.workers import CAN_FORK


class EnvFactory(NamedTuple):
    """Where copies come from. `env` is the one that is already open, which evaluation uses."""

    source: make.EnvSource
    arguments: Mapping[str, Any]
    env: make.AnyEnv

    @property
    def can_copy(self) -> bool:
        return make.fixed_copies(self.source, self.env) is None

    @property
    def steps_in_threads(self) -> bool:
        """Whether its copies use every core without worker processes."""
        return isinstance(self.source, str) and isinstance(self.env, AtariGame)

    def check_can_fork(self, workers: int) -> None:
        if workers and not self.can_copy:
            raise ValueError(
                f"workers={workers} needs an id or a function that makes one environment. A vector "
                "environment, or one that is already made, steps in this process"
            )
        if workers and not CAN_FORK:
            raise ValueError(f"workers={workers} needs fork(), which this system lacks: use workers=0")

    @contextlib.contextmanager
    def copies(
        self, count: int, seeds: Sequence[int] | None = None, has_masks: bool = False
    ) -> Iterator[Copies]:
        """`seeds` are those of `construction_seeds`, one for each copy."""
        if isinstance(self.env, PreprocessedEnv):
            with self._replace(env=self.env.env).copies(count, seeds, has_masks) as raw:
                yield PreprocessedCopies(raw, self.env.preprocess)
            return
        if isinstance(self.source, str) and isinstance(self.env, AtariGame):
            threads = selection.named("cpu").options()["threads"]
            with contextlib.closing(self.env.copies(count, threads)) as games:
                yield games
            return
        if make.is_address(self.source) and not has_masks:  # a batch's reset gives no infos
            from minitensor.envs.remote.client import RemoteCopies

            with contextlib.closing(RemoteCopies(cast(Any, self.env), count)) as remote:
                yield remote
            return
        if self._is_stock_robotics_task():
            from minitensor.envs import fetch  # here, so that other environments do not wait for MuJoCo

            if fetch.can_batch(self.env):
                yield fetch.FetchCopies(self.env, count)
                return
        if make.is_made(self.source) and make.tensor_env(self.env):
            raise ValueError(
                f"here each copy of {make.id_of(self.env)} steps by itself, as when an agent overrides "
                "act(), so give its id, or a function that makes it"
            )
        with contextlib.ExitStack() as stack:
            envs: list[Any] = []
            for index in range(count):
                seed = seeds[index] if seeds else None
                env = stack.enter_context(make.opened(self.source, self.arguments, seed))
                envs.append(wrapped_like(self.env, env))
            distinct = {id(env.unwrapped) for env in [self.env, *envs]}
            if len(distinct) <= count:
                raise ValueError("with several copies or a worker, each call must make a new environment")
            yield SeparateCopies(envs)

    def _is_stock_robotics_task(self) -> bool:
        """Only a plain id is sure to give the task unchanged."""
        is_plain_id = isinstance(self.source, str) and ":" not in self.source
        return is_plain_id and "gymnasium_robotics" in type(self.env.unwrapped).__module__


def construction_seeds(run_seed: int, envs: int) -> list[int]:
    """A seed for making each copy. Number 0 is the evaluation's environment, which a lone copy may be."""
    numbers = [0] if envs == 1 else range(1, envs + 1)
    return [construction_seed(run_seed, number) for number in numbers]
