"""A client's connection to a server. It sends one request at a time, and reconnects after a break."""

from __future__ import annotations

import time
import warnings
from typing import Any

from minitensor.checks import real_number
from minitensor.envs.episodes import EpisodesLostError
from minitensor.envs.remote import wire
from minitensor.envs.remote.channel import Channel
from minitensor.envs.remote.endpoint import Endpoint, HandshakeError, RefusedError
from minitensor.processes.signals import stop_is_pending

_CONNECT_SECONDS = 10.0
_RETRY_SECONDS = 0.25
# An environment's errors of these types keep them, since callers tell them apart.
_KEPT_ERRORS = {
    error.__name__: error for error in (ValueError, TypeError, IndexError, KeyError, NotImplementedError)
}


class Connection:
    """`hello` is the server's description of its environment. Only a reconnection waits for a server."""

    def __init__(self, endpoint: Endpoint, timeout: float, reconnect_seconds: float) -> None:
        self._endpoint = endpoint
        self._address = endpoint.address
        self._timeout = real_number("timeout", timeout, "(0, inf)")
        self._reconnect_seconds = real_number("reconnect_seconds", reconnect_seconds, "[0, inf]")
        self._channel: Channel | None = None
        self.has_episodes = False  # on the server, which drops them when the connection ends
        self.episodes_are_over = False  # then losing them needs no warning
        try:
            self.hello = self._connect()
        except (RefusedError, HandshakeError):
            raise
        except OSError as error:
            raise ConnectionError(
                f"cannot reach {self._address} ({error}). Is `minitensor serve` running there, and for "
                "another machine, with --host?"
            ) from None

    def another(self) -> Connection:
        """A second connection to the same server, which has environments of its own."""
        return Connection(self._endpoint, self._timeout, self._reconnect_seconds)

    def call(self, *request: Any, needs_episodes: bool = False) -> Any:
        """After a break the request is sent again, unless it needs the episodes that were in progress."""
        content = wire.packed(list(request))
        if len(content) > self.hello["max_message"]:
            raise RefusedError(
                f"a request of {len(content):,} bytes is more than {self._address} takes: raise its "
                "--max-message, or lower envs or batches_per_draw"
            )
        deadline = None  # set at the first reconnection
        while self.has_episodes or not needs_episodes:
            if self._channel is None:
                if deadline is None:
                    deadline = time.monotonic() + self._reconnect_seconds
                self.reconnect(deadline)
            assert self._channel is not None
            try:
                self._channel.send(content)
                answer = self._channel.receive()
            except OSError as error:
                self._handle_break(error, deadline)
            except BaseException:
                self.close()  # after Ctrl-C, the next request would get this one's answer
                raise
            else:
                return self._result_of(answer)
        raise EpisodesLostError(f"{self._address} has no episode in progress, or lost it: call reset()")

    def reconnect(self, deadline: float) -> None:
        """Tries until `deadline`, which is a value of time.monotonic()."""
        while True:
            try:
                hello = self._connect()
                break
            except RefusedError:
                raise
            except OSError as error:
                if stop_is_pending[0]:
                    raise ConnectionError(f"stopped while waiting for {self._address} ({error})") from None
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"{self._address} has been away for {self._reconnect_seconds:g} s ({error}). "
                        "To wait longer, set env.reconnect_seconds"
                    ) from None
                time.sleep(_RETRY_SECONDS)
        # The descriptions hold arrays, so they are compared as bytes.
        if wire.packed(hello["env"]) != wire.packed(self.hello["env"]):
            self.close()
            raise RefusedError(f"{self._address} now serves another environment: {hello['env']['id']}")
        self.hello = hello

    def close(self) -> None:
        channel = self._channel
        self._channel = None
        self.has_episodes = False
        if channel is not None:
            channel.close()

    def _connect(self) -> dict[str, Any]:
        """Returns the server's first message."""
        self._channel = self._endpoint.connect(min(_CONNECT_SECONDS, self._timeout))
        try:
            self._channel.socket.settimeout(self._timeout)
            hello: dict[str, Any] = self._result_of(self._channel.receive())
        except BaseException:
            self.close()
            raise
        return hello

    def _handle_break(self, error: OSError, deadline: float | None) -> None:
        loses_episodes = self.has_episodes and not self.episodes_are_over
        self.close()
        if loses_episodes:
            warnings.warn(f"lost {self._address} ({error}), and the episodes in progress", stacklevel=3)
        if deadline is not None:  # this request has already needed a reconnection
            if time.monotonic() > deadline:
                raise ConnectionError(f"{self._address} keeps failing to answer: {error}") from None
            time.sleep(_RETRY_SECONDS)

    def _result_of(self, answer: bytes) -> Any:
        """An answer is [None, result], or [an exception's name, its text]."""
        error_name, result = wire.unpacked(answer)
        if error_name is None:
            return result
        message = f"on the server {self._address}: {result}"
        if error_name in _KEPT_ERRORS:
            raise _KEPT_ERRORS[error_name](message)
        raise RuntimeError(f"{error_name} {message}")
