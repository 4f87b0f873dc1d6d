"""The prompt of `retinue run`: its words, and then whatever is piped in."""

import errno
import os
import select
import stat
from contextlib import suppress
from pathlib import Path

from retinue.cli.terminal import complain
from retinue.errors import ConfigError

STDIN = 0
MAX_BYTES = 2**24
GIVE_UP = 3
"""Seconds for a first byte from a caller that may have left standard input open by accident."""
EXPLAIN = 10
"""Seconds of silence after which a wait is explained."""


def read_prompt(words: list[str]) -> str:
    # A dash between words may be a minus, so it stays in the text.
    kept = [word for at, word in enumerate(words) if word != "-" or 0 < at < len(words) - 1]
    typed = " ".join(kept)
    if os.isatty(STDIN) and kept == words:
        return typed
    if typed.strip() and "-" not in words and not _is_ready(GIVE_UP) and _may_stay_silent():
        complain(
            f"Nothing came on standard input in {GIVE_UP} seconds, so only the prompt is sent. "
            "To wait for it, add - after the prompt."
        )
        return typed
    piped = _read_all().decode("utf-8-sig", "replace").rstrip().lstrip("\r\n")
    return "\n\n".join(filter(None, [typed, piped]))


def _is_ready(seconds: float | None) -> bool:
    return bool(select.select([STDIN], [], [], seconds)[0])


def _read_all() -> bytearray:
    data = bytearray()
    explained = False
    while len(data) <= MAX_BYTES:
        if not _is_ready(None if explained else EXPLAIN):
            complain("Waiting for standard input to end. To send nothing there, add < /dev/null.")
            explained = True
            continue
        try:
            chunk = os.read(STDIN, 2**16)
        except OSError as error:
            if error.errno != errno.EBADF:  # nohup leaves it open only for writing.
                raise
            return data
        if not chunk:
            return data
        data += chunk
    raise ConfigError("The prompt is over 16 MB. Give the agent a file to read instead.")


def _may_stay_silent() -> bool:
    """Whether the writer may be the program that started us. In a pipeline it is a sibling."""
    if stat.S_ISSOCK(os.fstat(STDIN).st_mode):
        return True
    try:
        pipe = os.readlink(f"/proc/self/fd/{STDIN}")
    except OSError:  # Without /proc there is no telling, and a hang is the worse mistake.
        return True
    process = "self"
    with suppress(OSError):
        while process != "0":
            if _writes_to(process, pipe):
                return True
            status = Path(f"/proc/{process}/stat").read_bytes()
            process = status.rpartition(b")")[2].split()[1].decode()  # Its parent.
    return False


def _writes_to(process: str, pipe: str) -> bool:
    with suppress(OSError):  # Another user's files are hidden.
        for link in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):  # It was closed meanwhile.
                if os.readlink(link) == pipe and link.lstat().st_mode & stat.S_IWUSR:
                    return True
    return False
