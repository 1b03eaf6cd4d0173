"""The client's side of the handshakes: from an address to an open WebSocket."""

from __future__ import annotations

import os
import socket
import ssl
from http import HTTPStatus
from urllib.parse import urlsplit

from websockets.client import ClientProtocol
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from minitensor.envs.remote import tls
from minitensor.envs.remote.channel import (
    DEFAULT_PORT,
    TOKEN_VARIABLE,
    VERSION,
    Channel,
    authorization,
    format_address,
)

_LARGEST_ANSWER = 2**28  # bytes
_LONGEST_REASON = 500  # bytes of a refusal that are shown


class RefusedError(ConnectionError):
    """Trying again would not help."""


class HandshakeError(ConnectionError):
    """A server was reached, but it is full or it broke off. Trying again may help."""


def _parse(address: str) -> tuple[str, str, int, str]:
    """The scheme, host, port and path."""
    try:
        url = urlsplit(address if "://" in address else f"ws://{address}")
        has_extras = url.username or url.query or url.fragment
        if url.scheme in ("ws", "wss") and url.hostname and not has_extras:
            return url.scheme, url.hostname, url.port or DEFAULT_PORT, url.path
    except ValueError:
        pass
    raise ValueError(
        "an address is ws://HOST:PORT/ENV, wss://HOST:PORT/ENV for TLS, or HOST:PORT for a server's only "
        f"environment; got {address!r}"
    )


class Endpoint:
    """A server's address, with the token to present and the certificates to trust."""

    def __init__(self, address: str, token: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        self.address = address
        scheme, self._host, self._port, path = _parse(address)
        secure = scheme == "wss"
        if ca_file and not secure:
            raise ValueError(f"ca_file needs a wss:// address, and {address} would not be encrypted")
        self._uri = parse_uri(format_address(self._host, self._port, path, secure=secure))
        self._tls_context = tls.client_context(ca_file) if secure else None
        if token is None:
            token = os.environ.get(TOKEN_VARIABLE, "")
        self._token = token.strip()

    def connect(self, timeout: float) -> Channel:
        sock = socket.create_connection((self._host, self._port), timeout)
        if self._tls_context is not None:
            sock = self._start_tls(self._tls_context, sock)
        try:
            return self._open_websocket(sock)
        except BaseException:
            sock.close()
            raise

    def _start_tls(self, context: ssl.SSLContext, sock: socket.socket) -> ssl.SSLSocket:
        try:
            return context.wrap_socket(sock, server_hostname=self._host)  # if it fails, it closes the socket
        except ssl.SSLCertVerificationError as error:
            raise RefusedError(f"{self.address}: {tls.explain_rejection(error, self._host)}") from None
        except OSError as error:
            raise HandshakeError(
                f"{self.address} did not complete a TLS handshake ({error}). If the server was started "
                "without --cert, its address begins with ws://"
            ) from None

    def _open_websocket(self, sock: socket.socket) -> Channel:
        protocol = ClientProtocol(self._uri, subprotocols=[Subprotocol(VERSION)], max_size=_LARGEST_ANSWER)
        channel = Channel(sock, protocol)
        request = protocol.connect()
        if self._token:
            request.headers["Authorization"] = authorization(self._token)
        protocol.send_request(request)
        channel.flush()

        response = channel.next_event()
        if protocol.handshake_exc is None and protocol.subprotocol == VERSION:
            return channel
        reason = bytes(response.body or b"")[:_LONGEST_REASON].decode(errors="replace").strip()
        message = f"{self.address} refused ({response.status_code}): {reason or 'not a minitensor server'}"
        if response.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
            raise HandshakeError(message)
        raise RefusedError(message)
