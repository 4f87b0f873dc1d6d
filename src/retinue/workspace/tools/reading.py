"""Read: text in pages, and images and PDFs as they are."""

import io
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from hashlib import file_digest
from typing import IO, Any, NamedTuple

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.messages import Media
from retinue.permissions.rules import Access
from retinue.runtime.context import Context
from retinue.runtime.functions import in_thread
from retinue.runtime.names import choices
from retinue.runtime.slots import Slot
from retinue.workspace.tools.base import WorkspaceTool, optional

LINES, LINE_LENGTH, PAGE = 2000, 2000, 45_000
MAX_MEDIA, MAX_EDITABLE = 5 * 2**20, 20 * 2**20
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF-": "application/pdf",
}


Gaps = Sequence[tuple[int, int]]
"""Runs of line numbers, in order: each from its first up to, and without, its second."""
ALL_LINES: Gaps = ((1, sys.maxsize),)


class Seen(NamedTuple):
    """The version of a file that an agent last saw, and the lines of it that it has not."""

    version: str
    gaps: Gaps = ()

    @classmethod
    def of(cls, ctx: Context, path: str) -> Seen | None:
        return SEEN.get(ctx, path)

    def note(self, ctx: Context, path: str) -> None:
        SEEN.set(ctx, self, path)


SEEN = Slot("file", Seen)


class Read(WorkspaceTool):
    """The tool that reads a file, and notes which of its lines the agent has seen."""

    description = "Read a text file with line numbers, in pages; or an image or a PDF."
    kind = "read"
    read_only = True
    fields = {
        "file_path": str,
        "offset": optional(int, "First line, from 1."),
        "limit": optional(int, "Lines."),
    }

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [self.workspace.places(ctx).access("read", values["file_path"])]

    async def run(self, ctx: Context, values: Any) -> Outcome:
        path = self.workspace.places(ctx).resolve(values["file_path"])
        first = max(values["offset"] or 1, 1)
        count = max(values["limit"] or LINES, 1)
        outcome, (version, gaps) = await in_thread(lambda: _read(path, first, count))
        if (earlier := Seen.of(ctx, path)) and earlier.version == version:
            gaps = [(max(a, c), min(b, d)) for a, b in earlier.gaps for c, d in gaps]
        Seen(version, [(a, b) for a, b in gaps if a < b]).note(ctx, path)
        return outcome


def open_regular(path: str) -> io.BufferedReader:
    """Open a regular file, or raise `ToolError`.

    Opening a pipe or a device could block, or never end.
    """
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode):
            return open(path, "rb")
    except FileNotFoundError:
        near = ""
        with suppress(OSError):
            near = choices(os.path.basename(path), os.listdir(os.path.dirname(path)), 0)
        raise ToolError(
            f"{path} does not exist. {near.partition('Available')[0]}".strip()
        ) from None
    except OSError as error:
        raise ToolError(f"{path} cannot be read: {error.strerror}.") from None
    what = "a folder; list it with Glob" if stat.S_ISDIR(mode) else "not a regular file"
    raise ToolError(f"{path} is {what}.")


def version_of(file: io.BufferedReader | io.BytesIO) -> str:
    return file_digest(file, "sha256").hexdigest()[:24]


def encoding_of(start: bytes) -> str:
    """Return a file's encoding: UTF-8, unless a byte-order mark names another.

    The mark itself stays in the text.
    """
    return {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(start[:2], "utf-8")


def _read(path: str, first: int, count: int) -> tuple[Outcome, Seen]:
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(8192)
        file.seek(0)
        version = version_of(file) if size <= MAX_EDITABLE else "too large"
        file.seek(0)
        mime = next((mime for sign, mime in _SIGNATURES.items() if start.startswith(sign)), None)
        if mime := "image/webp" if start[:4] + start[8:12] == b"RIFFWEBP" else mime:
            if size > MAX_MEDIA:
                raise ToolError(f"{path} is over 5 MB, which is too large to show.")
            return Outcome(f"{path} is attached.", media=(Media(mime, file.read()),)), Seen(version)
        encoding = encoding_of(start)
        if encoding == "utf-8" and b"\0" in start:
            raise ToolError(f"{path} is a binary file of {size} bytes.")
        with io.TextIOWrapper(file, encoding, "replace", newline="\n") as text:
            page, gaps = _page(text, first, count)
        return Outcome(page), Seen(version, gaps)


def _page(text: IO[str], first: int, count: int) -> tuple[str, Gaps]:
    """Return a page of numbered lines, and the lines that it leaves unseen.

    Memory stays small however long the file or its lines are. One line alone may be long.
    """
    number = 1
    rest = ""
    while number < first and (block := text.read(2**20)):
        ends = block.count("\n")
        if number + ends >= first:
            rest = block.split("\n", first - number)[-1]
        number += min(ends, first - number)
    ahead = io.StringIO(rest, newline="\n")
    lines = list[str]()
    size = 0
    longest = 2**22 if count == 1 else LINE_LENGTH
    gaps = [(1, first)]

    def readline(most: int) -> str:
        line = ahead.readline(most)
        return line if line.endswith("\n") else line + text.readline(most - len(line))

    while line := readline(longest + 2):
        if len(lines) >= count or size > PAGE:
            lines.append(f"[More follows. Read on with offset={number}.]")
            gaps.append((number, sys.maxsize))
            break
        shown = line.rstrip("\r\n").removeprefix("\ufeff")
        if len(shown) > longest:
            shown = f"{shown[:longest]} [Cut. For more, read this line alone, with limit=1.]"
            gaps.append((number, number + 1))
        while line and not line.endswith("\n"):
            line = readline(2**20)
        lines.append(f"{number}\t{shown}")
        number = number + 1
        size = size + len(lines[-1]) + 1
    nothing = "The file is empty." if first == 1 else f"It has no line {first}."
    return "\n".join(lines) or nothing, gaps
