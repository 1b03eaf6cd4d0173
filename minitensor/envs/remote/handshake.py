"""The server's side of the TLS and WebSocket handshakes. Nothing here ever waits for a client."""

from __future__ import annotations

import socket
import ssl
import time
from http import HTTPStatus

from websockets.http11 import Request
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from minitensor.envs.remote import tls
from minitensor.envs.remote.channel import VERSION, Channel

# What a client may cost before it has presented its token.
_MOST_BYTES = 2**14
_MOST_SECONDS = 5.0


class RefusalError(Exception):
    """Why a client is not admitted, as an HTTP status and a sentence for its user."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Handshake:
    """A client that has connected, but is not yet admitted."""

    def __init__(
        self, sock: socket.socket, peer: str, tls_context: ssl.SSLContext | None, message_bytes: int
    ) -> None:
        sock.setblocking(False)
        self.peer = peer
        self.deadline = time.monotonic() + _MOST_SECONDS
        # A browser always names an origin, and no web page may drive a server on its visitor's machine.
        self._protocol = ServerProtocol(
            origins=[None], subprotocols=[Subprotocol(VERSION)], max_size=message_bytes
        )
        self.channel = Channel(sock, self._protocol)
        self._tls_context = tls_context
        self._bytes_read = 0

    def advance(self) -> Request | None:
        """Reads what has arrived, and returns the client's HTTP request once it is whole."""
        try:
            if not self._bytes_read:
                self._negotiate_tls()
            self._bytes_read += self.channel.read_some()
        except (BlockingIOError, ssl.SSLWantReadError):
            return None
        if not self.channel.has_event():
            if self._bytes_read > _MOST_BYTES:
                raise ConnectionError("the request is too long")
            return None
        if self._tls_context is not None and not isinstance(self.channel.socket, ssl.SSLSocket):
            raise RefusalError(
                HTTPStatus.BAD_REQUEST, "this server speaks TLS: begin the address with wss://"
            )
        request: Request = self.channel.next_event()
        return request

    def accept(self, request: Request) -> bool:
        """Answers the request. Returns False if it was not a valid opening of a WebSocket."""
        response = self._protocol.accept(request)
        self._protocol.send_response(response)
        self.channel.flush()
        return response.status_code == HTTPStatus.SWITCHING_PROTOCOLS

    def refuse(self, refusal: RefusalError) -> None:
        self._protocol.send_response(self._protocol.reject(refusal.status, str(refusal)))
        self.channel.flush()

    def _negotiate_tls(self) -> None:
        """The first byte tells whether the client speaks TLS, so that one that is mistaken can be told."""
        sock = self.channel.socket
        if not isinstance(sock, ssl.SSLSocket):
            if sock.recv(1, socket.MSG_PEEK) != tls.HANDSHAKE_RECORD:
                return
            if self._tls_context is None:
                raise RefusalError(HTTPStatus.BAD_REQUEST, "this server has no --cert: use ws://, not wss://")
            sock = self._tls_context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            self.channel = Channel(sock, self._protocol)
        sock.do_handshake()  # it goes on from where it stopped, and does nothing once it is done
