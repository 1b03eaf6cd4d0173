"""Host environments, for training on another machine."""

from __future__ import annotations

import argparse
import os

from minitensor.checks import real_number, whole_number
from minitensor.cli import arguments

_MEBIBYTE = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("envs", metavar="ENV", nargs="+", help="a Gymnasium id, module:Id or module:function")
    parser.add_argument("--host", default="127.0.0.1", help="any other than loopback needs MINITENSOR_TOKEN")
    parser.add_argument("--port", type=int, help="default: 7711; 0 takes any that is free")
    parser.add_argument("--cert", metavar="FILE", help="a PEM certificate: serve wss://, which is encrypted")
    parser.add_argument("--key", metavar="FILE", help="its PEM private key, if that is not in the same file")
    parser.add_argument("--max-clients", type=int, default=64, metavar="N", help="connections; default: 64")
    parser.add_argument("--max-copies", type=int, default=256, metavar="N", help="for each; default: 256")
    parser.add_argument("--max-message", type=float, default=16, metavar="MIB", help="default: 16")
    parser.add_argument(
        "--idle", type=float, default=600, metavar="S", help="a client this silent is dropped; default: 600"
    )
    arguments.add_env_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from minitensor.envs.remote import tls
    from minitensor.envs.remote.channel import DEFAULT_PORT, TOKEN_VARIABLE
    from minitensor.envs.remote.server import Limits, Server
    from minitensor.processes.stopping import deferred_signals

    limits = Limits(
        whole_number("--max-clients", args.max_clients),
        whole_number("--max-copies", args.max_copies),
        round(real_number("--max-message", args.max_message, "[0.001, 1024]") * _MEBIBYTE),
        real_number("--idle", args.idle, "(0, 1e9]"),
    )
    port = DEFAULT_PORT if args.port is None else int(real_number("--port", args.port, "[0, 65535]"))
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if args.key is not None and args.cert is None:
        raise ValueError("--key needs --cert, the certificate that the key belongs to")
    tls_context = None if args.cert is None else tls.server_context(args.cert, args.key)
    server = Server(args.envs, arguments.env_arguments(args), args.host, port, token, limits, tls_context)
    with deferred_signals("closing every connection") as signals:
        for address in server.addresses():
            print(f"serving {address}", flush=True)
        server.serve(signals)
