"""The command line. Each command's module is imported only when it runs."""

import gc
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

GC_THRESHOLD = 20_000
"""New objects between collections. Python's 2,000 spends much of a start-up on finding nothing."""


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(GC_THRESHOLD)
    _fill_closed_streams()
    options = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("retinue")
    log.addHandler(Notices())
    log.propagate = False
    if os.environ.get("RETINUE_DEBUG"):
        log.setLevel(logging.DEBUG)
    module, _, function = options.handler.partition(":")
    if module not in ("serving", "working") and not log.isEnabledFor(logging.DEBUG):
        logging.getLogger("retinue.failures").disabled = True  # The result itself reports them.
    try:
        command = getattr(import_module(f"retinue.cli.{module}"), function)
        gc.freeze()  # What has been imported stays to the end, so collections can skip it.
        status: int = command(options)
        sys.stdout.flush()
    except RetinueError as error:
        complain(f"error: {error}")
        return 2 if isinstance(error, ConfigError | RequestError | UnknownSession) else 1
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Else Python tries it again as it exits.
        if isinstance(error, BrokenPipeError):  # As in `retinue list | head`.
            return 128 + signal.SIGPIPE
        log.debug("", exc_info=True)
        complain(f"error: {error}. What was already stored is safe: see `retinue sessions`.")
        return 1
    except KeyboardInterrupt:
        return 1
    return status


def _fill_closed_streams() -> None:
    """Open the null device for each closed standard stream.

    Else the next file to be opened would take such a stream's place, and be printed into.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
