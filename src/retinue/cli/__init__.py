"""The command line. Each command's module is imported only when it runs."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from retinue.cli.arguments import parse
from retinue.cli.terminal import Notices, complain
from retinue.errors import ConfigError, RequestError, RetinueError, UnknownSession


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("retinue")
    log.addHandler(Notices())
    log.propagate = False
    if os.environ.get("RETINUE_DEBUG"):
        log.setLevel(logging.DEBUG)
    module, _, function = options.handler.partition(":")
    try:
        status: int = getattr(import_module(f"retinue.cli.{module}"), function)(options)
        sys.stdout.flush()
    except RetinueError as error:
        complain(f"error: {error}")
        return 2 if isinstance(error, ConfigError | RequestError | UnknownSession) else 1
    except BrokenPipeError:  # As in `retinue list | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 1
    return status
