"""A client's line to a server: a request and its answer at a time, and dialling again if it breaks."""

from __future__ import annotations

import builtins
import os
import socket
import time
import warnings
from typing import Any
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from minitensor.checks import real_number
from minitensor.envs.episodes import EpisodesLostError
from minitensor.envs.remote import wire
from minitensor.envs.remote.channel import DEFAULT_PORT, TOKEN_VARIABLE, VERSION, Channel
from minitensor.processes.signals import stop_is_pending

_LARGEST_ANSWER = 2**28  # bytes
_DIALLING_SECONDS, _PAUSE_SECONDS = 10.0, 0.25
_BUSY = 503
# An environment's errors of these kinds keep them, since callers tell them apart.
_KEPT_ERRORS = ("ValueError", "TypeError", "IndexError", "KeyError", "NotImplementedError")


class RefusedError(ConnectionError):
    """Trying again would not help."""


class _BusyError(ConnectionError):
    pass


def _parts(address: str) -> tuple[str, int, str]:
    try:
        parts = urlsplit(address if "://" in address else f"ws://{address}")
        if parts.scheme == "ws" and parts.hostname and not (parts.username or parts.query or parts.fragment):
            return parts.hostname, parts.port or DEFAULT_PORT, parts.path
    except ValueError:
        pass
    raise ValueError(
        f"an address is ws://HOST:PORT/ENV, or HOST:PORT for a server's only one; got {address!r}"
    )


class Connection:
    """`hello` is what the server says of its environment. The first dialling does not wait for a server."""

    def __init__(self, address: str, token: str | None, timeout: float, reconnect_seconds: float) -> None:
        self._address, self._place = address, _parts(address)
        self._token = (os.environ.get(TOKEN_VARIABLE, "") if token is None else token).strip()
        self._timeout = real_number("timeout", timeout, "(0, inf)")
        self._patience = real_number("reconnect_seconds", reconnect_seconds, "[0, inf]")
        self._channel: Channel | None = None
        self.has_episodes = False  # in progress on the server; they end with the line
        self.warns = True  # of their loss; not if they were over anyway
        try:
            self.hello = self._dial()
        except (RefusedError, _BusyError):
            raise
        except OSError as error:
            raise ConnectionError(
                f"cannot reach {address} ({error}). Is `minitensor serve` running there, and for another "
                "machine, with --host?"
            ) from None

    def another(self) -> Connection:
        return Connection(self._address, self._token, self._timeout, self._patience)

    def _dial(self) -> dict[str, Any]:
        host, port, path = self._place
        uri = parse_uri(f"ws://{f'[{host}]' if ':' in host else host}:{port}{path}")
        protocol = ClientProtocol(uri, subprotocols=[Subprotocol(VERSION)], max_size=_LARGEST_ANSWER)
        link = socket.create_connection((host, port), min(_DIALLING_SECONDS, self._timeout))
        channel = self._channel = Channel(link, protocol)
        try:
            request = protocol.connect()
            if self._token:
                request.headers["Authorization"] = f"Bearer {self._token.encode().hex()}"
            protocol.send_request(request)
            channel.flush()
            response = channel.next_event()
            if protocol.handshake_exc or protocol.subprotocol != VERSION:
                reason = bytes(response.body or b"")[:500].decode(errors="replace").strip()
                kind = _BusyError if response.status_code == _BUSY else RefusedError
                raise kind(
                    f"{self._address} refused ({response.status_code}): {reason or 'not a minitensor server'}"
                )
            link.settimeout(self._timeout)
            hello: dict[str, Any] = self._answer(channel.receive())
        except BaseException:
            self.close()
            raise
        return hello

    def _redial(self, deadline: float) -> None:
        while True:
            try:
                hello = self._dial()
                break
            except RefusedError:
                raise
            except OSError as error:
                if stop_is_pending[0]:
                    raise ConnectionError(f"stopped while waiting for {self._address} ({error})") from None
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"{self._address} has been away for {self._patience:g} s ({error}). To wait longer, "
                        "set env.reconnect_seconds"
                    ) from None
                time.sleep(_PAUSE_SECONDS)
        if wire.packed(hello["env"]) != wire.packed(self.hello["env"]):
            self.close()
            raise RefusedError(f"{self._address} now serves another environment: {hello['env']['id']}")
        self.hello = hello

    def _answer(self, content: bytes) -> Any:
        kind, answer = wire.unpacked(content)
        if kind is None:
            return answer
        text = f"on the server {self._address}: {answer}"
        raise getattr(builtins, kind)(text) if kind in _KEPT_ERRORS else RuntimeError(f"{kind} {text}")

    def call(self, *request: Any, goes_on: bool = False) -> Any:
        """If it `goes_on` with episodes in progress, a broken line loses them. Any other is sent again."""
        content, deadline = wire.packed(list(request)), None
        if len(content) > self.hello["max_message"]:
            raise RefusedError(
                f"a request of {len(content):,} bytes is more than {self._address} takes: raise its "
                "--max-message, or lower envs or batches_per_draw"
            )
        while self.has_episodes or not goes_on:
            if self._channel is None:
                self._redial(deadline := deadline or time.monotonic() + self._patience)
            assert self._channel is not None
            try:
                self._channel.send(content)
                answer = self._channel.receive()
            except BaseException as error:
                had_episodes = self.has_episodes and self.warns
                self.close()  # on Ctrl-C too, or the next request would get this one's answer
                if not isinstance(error, OSError):
                    raise
                if deadline and time.monotonic() > deadline:
                    raise ConnectionError(f"{self._address} keeps failing to answer: {error}") from None
                if had_episodes:
                    warnings.warn(
                        f"lost {self._address} ({error}), and the episodes in progress", stacklevel=2
                    )
                time.sleep(_PAUSE_SECONDS * bool(deadline))
            else:
                return self._answer(answer)
        raise EpisodesLostError(f"{self._address} has no episode in progress, or lost it: call reset()")

    def close(self) -> None:
        channel, self._channel, self.has_episodes = self._channel, None, False
        if channel:
            channel.close()
