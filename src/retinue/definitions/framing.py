"""From a file's bytes to its header and body."""

import re
import textwrap
from dataclasses import dataclass

from retinue.definitions.keys import KNOWN, RESTRICTIONS, usual_key
from retinue.definitions.record import Problem

MAX_FILE = 2**20

_OPENING = re.compile(r"(?>\s+|<!--.*?-->|#[^\n]*)*+(?P<fence>-{3,})[^\S\n]*\n", re.DOTALL)
_CLOSING = re.compile(r"\n(?:-{3,}|\.\.\.)[^\S\n]*(?:\n|\Z)")
_INDENTED_CLOSING = re.compile(r"\n[^\S\n]*-{3,}[^\S\n]*(?:\n|\Z)")
_KEY_LINE = re.compile(r"^[\s*#>-]{0,8}([A-Za-z][\w -]{0,30}?)\**[:：]", re.MULTILINE)


class Unreadable(Exception):
    """Raised for a file that cannot be read. Its `problem` says why."""

    def __init__(self, line: int, cause: str, mend: str) -> None:
        self.problem = Problem("error", line, cause, mend)


@dataclass(slots=True)
class Framed:
    """A file's text, split into its header and its body."""

    header: str
    header_line: int
    """The number of the header's first line."""
    text: str
    body_start: int

    @property
    def body(self) -> str:
        body = self.text[self.body_start :]
        return (textwrap.dedent(body) if body.lstrip("\n")[:1] in " \t" else body).strip()


def read_text(path: str, problems: list[Problem]) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.read(2**16)
            while len(data) <= MAX_FILE and (more := file.read(2**16)):
                data += more
    except OSError as error:
        cause = f"It cannot be read: {error.strerror}."
        raise Unreadable(1, cause, "Check the path and its permissions.") from None
    if len(data) > MAX_FILE:
        raise Unreadable(1, "It is over 1 MB.", "Move long material into files beside it.")
    if data[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in data[:64]:
        raise Unreadable(1, "It is saved as UTF-16, or is not text.", "Save it as UTF-8.")
    text = data.decode("utf-8", "replace").lstrip("\ufeff")
    if "\r" in text:
        text = re.sub(
            "\r+\n?", lambda ends: "\n" if ends[0][-1] == "\n" else "\n" * len(ends[0]), text
        )
    if (bad := text.find("\ufffd")) >= 0 and "\ufffd".encode() not in data:
        cause = "It holds bytes that are not UTF-8, which were replaced."
        problems.append(
            Problem("warning", text.count("\n", 0, bad) + 1, cause, "Save it as UTF-8.")
        )
    return text


def frame(text: str) -> Framed:
    opening = _OPENING.match(text)
    if opening is None:
        if text.startswith("+++"):
            raise Unreadable(1, "Its header is TOML.", "Write it as YAML, between lines of ---.")
        _refuse_lost_fences(text)
        return Framed("", 1, text, 0)
    start = opening.end()
    fence = opening.start("fence")
    line = text.count("\n", 0, start) + 1
    indented = fence > 0 and text[fence - 1] in " \t"
    closing = None if indented else _CLOSING.search(text, start - 1)
    closing = closing or _INDENTED_CLOSING.search(text, start - 1)
    header = text[start : closing.start() + 1] if closing else text[start:]
    if "#" in text[:fence] and not _starts_with_key(header):  # A rule under a heading.
        return Framed("", 1, text, 0)
    if closing is None:
        raise Unreadable(line - 1, "The header is never closed.", "End it with a line of ---.")
    return Framed(textwrap.dedent(header) if indented else header, line, text, closing.end())


def _starts_with_key(header: str) -> bool:
    return any(usual_key(key) in KNOWN for key in _KEY_LINE.findall(header.lstrip()[:300]))


def _refuse_lost_fences(text: str) -> None:
    """Raise `Unreadable` for a header that has lost its `---` lines.

    Read as plain Markdown, such a file would lose its restrictions.
    """
    top = text[:3000].split("\n")[:20]
    keyed = [
        (number, line.strip(), match[1])
        for number, line in enumerate(top, 1)
        if (match := _KEY_LINE.match(line))
        and usual_key(match[1]) in ("name", "description", "model", *RESTRICTIONS)
    ]
    keys = {usual_key(key) for _, _, key in keyed}
    as_in_yaml = any(line.startswith(key) and key[0].islower() for _, line, key in keyed)
    if as_in_yaml or ({"name", "description"} <= keys and keyed[0][0] <= 2):
        shown = "\n".join(f"    {line[:70]}" for _, line, _ in keyed)
        raise Unreadable(
            keyed[0][0],
            "Its header is not between two lines of --- at the top, as can happen when it is "
            "pasted from a web page.",
            f"Start the file like this:\n    ---\n{shown}\n    ---",
        )
