"""Writing to a terminal. Text from models, tools and files stays text."""

import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Escape control characters, and those that reorder text."""
    text = text.replace("\r\n", "\n")
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, width: int) -> str:
    line = " ".join(inert(text[: width * 4]).split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def say(text: str) -> None:
    print(inert(text))


def complain(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print rows in aligned columns. The last column is cut to the terminal's width."""
    cells = [[one_line(cell, 300) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 40) for column in zip(*cells, strict=True)]
    room = shutil.get_terminal_size((160, 24)).columns
    for *first, last in cells:
        start = "".join(f"{cell:{width}}  " for cell, width in zip(first, widths, strict=False))
        print(f"{start}{one_line(last, max(room - len(start), 20))}".rstrip())


def at_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def ask(question: str) -> str:
    print(inert(question), end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.strip()


@contextmanager
def output_reserved() -> Iterator[None]:
    """Redirect standard output to standard error, even that of child processes and native code."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


class Notices(logging.Handler):
    """A log handler that prints each record to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(self.format(record))
