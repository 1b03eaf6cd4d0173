"""The `minitensor` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import minitensor
from minitensor.checks import unknown
from minitensor.cli import check, doctor, evaluate, export, plot, record, serve, settings, train, tune, video

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "tune": tune,
    "settings": settings,
    "check": check,
    "plot": plot,
    "video": video,
    "export": export,
    "record": record,
    "serve": serve,
    "doctor": doctor,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minitensor", description="Train small RL agents, fast.")
    parser.add_argument("--version", action="version", version=f"minitensor {minitensor.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # No abbreviations: one that works today could break when a flag is added.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser


def _describe(error: Exception) -> str:
    """Our own errors explain themselves. For one from the user's code, the place matters too."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).is_relative_to(Path(minitensor.__file__).parent)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if ours and not isinstance(error, KeyError | AttributeError | AssertionError):
        return str(error)
    place = f"{frame.filename}, line {frame.lineno}, in {frame.name}"
    return f"{type(error).__name__}: {error} ({place}; --traceback shows more)"


def _format_warning(message: object, *_: object, **__: object) -> str:
    plain = re.sub(r"\x1b\[[\d;]*m|WARN: ", "", str(message))  # Gymnasium colours its own
    return f"minitensor: warning: {plain}\n"


def _prepare_streams() -> None:
    """Output to a closed stream is dropped, and a character that the encoding lacks is escaped."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # this also keeps a run's files off the stream's descriptor
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def _flush_or_drop_output() -> None:
    """Output that cannot be written is dropped, or Python would complain of it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def _environment_errors() -> Iterator[None]:
    """From the user's code, these two are failures. From ours, they are a signal and a closed stdout."""
    try:
        yield
    except (SystemExit, BrokenPipeError) as error:
        from minitensor.runs import failures

        if failures.is_ours(error):
            raise
        if isinstance(error, SystemExit):
            raise failures.error_for_exit(error) from error
        raise ConnectionError(_describe(error)) from error


def main(argv: Sequence[str] | None = None) -> int:
    _prepare_streams()
    argv = sys.argv[1:] if argv is None else argv
    if argv and not argv[0].startswith("-") and argv[0] not in _COMMANDS:
        print(f"minitensor: error: {unknown('command', argv[0], _COMMANDS)}", file=sys.stderr)
        return 2
    args = _parser().parse_args(argv)
    sys.path.append(os.getcwd())  # for module:function, with the module beside the user
    warnings.formatwarning = _format_warning
    try:
        with _environment_errors():
            _COMMANDS[args.command].run(args)
        sys.stdout.flush()  # so that a full disk is reported like any other error
    except KeyboardInterrupt:
        from minitensor.processes.launcher import launched

        rank, _ = launched()
        if rank == 0:
            print("minitensor: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as with `| head`
        return 141
    except Exception as error:
        if args.traceback:
            raise
        print(f"minitensor: error: {_describe(error)}", file=sys.stderr)
        return 1
    finally:
        _flush_or_drop_output()
    return 0
