"""Glob and Grep. Files are listed first, so that nothing is shown of one that Read may not read."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.messages import well_formed
from retinue.permissions.policy import Policy
from retinue.permissions.rules import Access
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.workspace.sandbox.environment import clean_environment
from retinue.workspace.tools.base import WorkspaceTool, optional

GLOB_RESULTS, GREP_RESULTS = 100, 250
MAX_OUTPUT = 32 * 2**20
_LISTING = ("--hidden", "--no-require-git", "--glob=!.git", "--null")


class _Search(WorkspaceTool):
    """The base of Glob and Grep, which keeps to the files that the agent may read."""

    kind = "read"
    read_only = True

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [self.workspace.places(ctx).access("read", self.where(values))]

    def where(self, values: Any) -> str:
        return str(values["path"] or ".")

    def start(self, ctx: Context, values: Any) -> str:
        path = self.workspace.places(ctx).resolve(self.where(values))
        if not (os.path.isdir(path) or os.path.isfile(path)):
            raise ToolError(f"{path} is no file or folder.")
        return path

    def readable(self, ctx: Context, start: str, listing: bytes, glob: str) -> Iterator[str]:
        """Yield the listed files that fit the glob and may be read.

        The call was allowed for `start`, which covers all below it but secrets and rules.
        """
        places = self.workspace.places(ctx)
        policy = Policy.at(ctx)
        fits = _matcher(glob)
        confined = getattr(Conversation(ctx).tools.get("Read"), "confined_to", ())
        for path in map(os.fsdecode, listing.split(b"\0")[:-1]):
            if confined and not any(
                r.matches(None, "Read", places.judged("read", path)) for r in confined
            ):
                continue
            if path == start:
                yield path
            elif fits(path[len(start) :].lstrip("/")):
                access = places.judged("read", path)
                if access.needs == "any":
                    if not policy.restriction(None, self.name, access):
                        yield path
                elif policy.judge(ctx, None, "Read", access).action == "allow":
                    yield path

    def shown(self, ctx: Context, text: str) -> str:
        return well_formed(text.removeprefix(self.workspace.places(ctx).root + "/"))


class Glob(_Search):
    """The tool that finds files by a pattern for their paths."""

    description = "Find files by a pattern such as src/**/*.py, newest first. Honours .gitignore."
    fields = {"pattern": str, "path": optional(str), "offset": optional(int)}

    def where(self, values: Any) -> str:
        return os.path.join(values["path"] or ".", _fixed_part(values["pattern"])[0])

    async def run(self, ctx: Context, values: Any) -> Outcome:
        start = self.start(ctx, values)
        glob = _fixed_part(values["pattern"])[1]
        listing = await _ripgrep("--files", "--sortr=modified", *_LISTING, *_by_name(glob), start)
        paths = (self.shown(ctx, path) for path in self.readable(ctx, start, listing, glob))
        return _page(paths, values["offset"], GLOB_RESULTS)


class Grep(_Search):
    """The tool that searches files' contents with a regular expression."""

    description = "Search files with a regular expression. Honours .gitignore."
    fields = {
        "pattern": str,
        "path": optional(str),
        "glob": optional(str),
        "type": optional(str, "Such as py."),
        "output_mode": optional(Literal["files_with_matches", "content", "count"]),
        **dict.fromkeys(("-i", "-n", "-o", "multiline"), optional(bool)),
        **dict.fromkeys(("-A", "-B", "-C", "context", "head_limit", "offset"), optional(int)),
    }

    async def run(self, ctx: Context, values: Any) -> Outcome:
        start = self.start(ctx, values)
        glob = values["glob"] or ""
        match = [f"--regexp={values['pattern']}"]
        if values["-i"]:
            match.append("--ignore-case")
        if values["multiline"]:
            match += ["--multiline", "--multiline-dotall"]
        names = [f"--type={values['type']}"] if values["type"] else _by_name(glob)
        listing = await _ripgrep("--files-with-matches", *_LISTING, *match, *names, start)
        ordered = b"\0".join([*sorted(listing.split(b"\0")[:-1]), b""])
        paths = self.readable(ctx, start, ordered, glob)
        offset = max(values["offset"] or 0, 0)
        limit = values["head_limit"]
        limit = GREP_RESULTS if limit is None else limit if limit > 0 else 100_000
        if values["output_mode"] in (None, "files_with_matches"):
            return _page((self.shown(ctx, path) for path in paths), offset, limit)
        wanted = offset + limit + 1
        lines = list[str]()
        match += ["--with-filename", "--threads=1", *_detail(values, wanted)]
        while len(lines) < wanted and (batch := list(islice(paths, min(wanted, 300)))):
            found = await _ripgrep(*match, *batch, most_lines=wanted - len(lines))
            lines += found.decode(errors="replace").replace("\r\n", "\n").split("\n")[:-1]
        return _page((self.shown(ctx, line) for line in lines), offset, limit)


def _detail(values: Any, wanted: int) -> list[str]:
    if values["output_mode"] == "count":
        return ["--count"]
    around = values["-C"] or values["context"] or 0
    flags = [
        f"--max-count={wanted}",
        "--max-columns=500",
        "--max-columns-preview",
        f"--after-context={max(values['-A'] or around, 0)}",
        f"--before-context={max(values['-B'] or around, 0)}",
    ]
    if values["-n"] is not False:
        flags.append("--line-number")
    if values["-o"]:
        flags.append("--only-matching")
    return flags


def _page(lines: Iterable[str], offset: int | None, limit: int) -> Outcome:
    start = max(offset or 0, 0)
    page = list(islice(lines, start, start + limit + 1))
    if len(page) > limit:
        page[-1] = f"[More follow. Go on with offset={start + limit}.]"
    return Outcome("\n".join(page) or "Nothing matches.")


def _fixed_part(pattern: str) -> tuple[str, str]:
    """An absolute pattern, or one that climbs, as the folder to search and the rest."""
    match = re.fullmatch(r"((?:/|~/|\.\./)(?:[^*?\[{]*/)?)(.*)", pattern, re.DOTALL)
    return (match[1], f"/{match[2]}") if match else ("", pattern)


def _alternatives(glob: str) -> list[str]:
    globs = [glob]
    while len(globs) < 100 and (braces := re.search(r"\{([^{}]*)\}", globs[0])):
        head = globs[0][: braces.start()]
        tail = globs.pop(0)[braces.end() :]
        globs += [head + option + tail for option in braces[1].split(",")]
    return globs


def _matcher(glob: str) -> Callable[[str], bool]:
    """Compile a glob into a test of paths. One without a slash matches at any depth."""
    negated = glob.startswith("!")
    glob = glob.removeprefix("!") or "*"
    glob = re.sub(r"^\.?/", "", glob) if "/" in glob else f"**/{glob}"
    parts = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(piece: re.Match[str]) -> str:
        is_class = len(piece[0]) > 2 and piece[0][0] == "["
        return (
            re.sub(r"^\[!", "[^", piece[0])
            if is_class
            else parts.get(piece[0], re.escape(piece[0]))
        )

    patterns = (re.sub(r"\*\*+/?|\[!?[\w-]+\]|.", translate, one) for one in _alternatives(glob))
    whole = re.compile("|".join(patterns), re.DOTALL)
    return lambda path: bool(whole.fullmatch(path)) != negated


def _by_name(glob: str) -> list[str]:
    """Return ripgrep's flags for a first filter by file name.

    They use a file type, since ripgrep's own --glob would override .gitignore.
    """
    name = glob.rpartition("/")[2]
    if not re.fullmatch(r"[\w*?.-]*\.([\w]+|\{[\w,]+\})", name) or glob[0] == "!":
        return []
    return [f"--type-add=wanted:{name}", "--type=wanted"]


async def _ripgrep(*arguments: str, most_lines: int = sys.maxsize) -> bytes:
    fallback = [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "slow_ripgrep.py")]
    process = await asyncio.create_subprocess_exec(
        *([found] if (found := shutil.which("rg")) else fallback),
        "--no-config",
        "--no-messages",
        *arguments,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=clean_environment(),
        limit=2**22,
    )
    assert process.stdout
    output = bytearray()
    try:
        while most_lines > 0 and (block := await process.stdout.read(2**22)):
            output += block
            most_lines -= block.count(b"\n")
            if len(output) > MAX_OUTPUT:
                raise ToolError("Too much matches. Search a smaller folder, or be more specific.")
    finally:
        if process.returncode is None and not process.stdout.at_eof():
            with suppress(ProcessLookupError):
                process.kill()
        _, complaint = await process.communicate()
    if process.returncode == 2 and complaint and not output:
        raise ToolError(complaint.decode(errors="replace")[:1000].strip())
    return bytes(output)
