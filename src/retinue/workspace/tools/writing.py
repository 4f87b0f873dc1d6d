"""Write and Edit: atomic, and never over a change that the agent has not seen."""

import difflib
import fcntl
import io
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.permissions.policy import Policy
from retinue.permissions.rules import Access
from retinue.runtime.context import Context
from retinue.workspace.sandbox.tripwire import expect_change
from retinue.workspace.tools.base import WorkspaceTool, optional
from retinue.workspace.tools.reading import (
    ALL_LINES,
    MAX_EDITABLE,
    Seen,
    encoding_of,
    open_regular,
    version_of,
)


class _Change(WorkspaceTool):
    """The base of Write and Edit, which checks, previews and writes a file's new text."""

    @abstractmethod
    def changed(self, old: str | None, values: Any, seen: Seen | None) -> str:
        """The file's new text. `old` is None if there is no such file."""

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [self.workspace.places(ctx).access("edit", values["file_path"])]

    def preview(self, ctx: Context, values: Any) -> str:
        path = self.workspace.places(ctx).resolve(values["file_path"])
        try:
            old, new, _ = self._plan(ctx, path, values)
        except ToolError:
            reading = self.workspace.places(ctx).access("read", values["file_path"])
            if Policy.at(ctx).judge(ctx, None, "Read", reading).action == "allow":
                raise
            return ""  # The error would tell the model something of a file that it may not read.
        before, after = (text.replace("\r\n", "\n").split("\n") for text in (old or "", new))
        return "\n".join(
            difflib.unified_diff(before if old else [], after, path, path, lineterm="")
        )

    async def run(self, ctx: Context, values: Any) -> Outcome:
        """Check the file and replace it.

        With no await between check and write, parallel agents cannot come between them.
        """
        path = self.workspace.places(ctx).resolve(values["file_path"])
        self._plan(ctx, path, values)  # A call that cannot work makes no folders.
        try:
            expect_change(path)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)  # Nor can other processes of ours.
                old, _, data = self._plan(ctx, path, values)
                _replace(path, data)
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            raise ToolError(f"{path} was not changed: {error.strerror}.") from None
        if (seen := Seen.of(ctx, path)) or not old:
            moved = ALL_LINES if old and seen and seen.gaps else ()  # An edit renumbers the lines.
            Seen(version_of(io.BytesIO(data)), moved).note(ctx, path)
        return Outcome(f"{'Created' if old is None else 'Updated'} {path}.")

    def _plan(self, ctx: Context, path: str, values: Any) -> tuple[str | None, str, bytes]:
        if not os.path.exists(path):
            new = self.changed(None, values, None)
            return None, new, new.encode()
        with open_regular(path) as file:
            data = file.read(MAX_EDITABLE + 1)
            if not os.fstat(file.fileno()).st_mode & 0o222:
                raise ToolError(f"{path} is read-only.")
        if len(data) > MAX_EDITABLE:
            raise ToolError(f"{path} is over 20 MB, which is too large to change.")
        seen = Seen.of(ctx, path)
        if seen and seen.version != version_of(io.BytesIO(data)):
            raise ToolError(f"{path} has changed since you read it. Read it again first.")
        encoding = encoding_of(data)
        old = data.decode(encoding, "surrogateescape")  # Bytes of another encoding pass through.
        new = self.changed(old, values, seen)
        if not new.isascii() and _UNDECODED.search(old):
            kept = set(old)
            if any(character > "\x7f" and character not in kept for character in new):
                raise ToolError(f"{path} is not UTF-8, so only ASCII text can be added to it.")
        return old, new, new.encode(encoding, "surrogateescape")


_UNDECODED = re.compile("[\udc80-\udcff]")


class Write(_Change):
    """The tool that creates a file, or replaces one that the agent has read."""

    description = "Create a file, or replace one that you have read."
    fields = {"file_path": str, "content": str}

    def changed(self, old: str | None, values: Any, seen: Seen | None) -> str:
        content: str = values["content"]
        if not old:
            return content
        if not seen:
            raise ToolError("That file exists. Read it before you replace it.")
        if seen.gaps:
            raise ToolError(
                "You have seen only part of that file. Use Edit, or first read the rest, from "
                f"line {seen.gaps[0][0]}."
            )
        mark = "\ufeff" if old.startswith("\ufeff") else ""
        return mark + _with_ends_of(old, content).lstrip("\ufeff")


class Edit(_Change):
    """The tool that replaces exact text in a file."""

    description = "Replace exact text in a file. It must occur once, unless replace_all is set."
    fields = {"file_path": str, "old_string": str, "new_string": str, "replace_all": optional(bool)}

    def changed(self, old: str | None, values: Any, seen: Seen | None) -> str:
        target = values["old_string"]
        replacement = values["new_string"]
        if not target and not old:
            return str(replacement)
        if old is None:
            raise ToolError("That file does not exist. Create it with Write.")
        if target in ("", replacement):
            raise ToolError("old_string must be some text, and differ from new_string.")
        pattern = re.compile("\r?\n".join(map(re.escape, re.split("\r?\n", target))))
        new, count = pattern.subn(
            lambda found: _with_ends_of(found[0] if "\n" in found[0] else old[:4096], replacement),
            old,
        )
        if count == 0:
            raise ToolError("old_string is not in the file. Copy it exactly, without line numbers.")
        if count > 1 and not values["replace_all"]:
            raise ToolError(f"old_string occurs {count} times. Add context, or set replace_all.")
        return new


def _with_ends_of(sample: str, text: str) -> str:
    if "\n" not in sample:
        return text
    return re.sub("\r?\n", "\r\n" if sample.count("\r\n") * 2 > sample.count("\n") else "\n", text)


def _replace(path: str, data: bytes) -> None:
    temporary = os.path.join(os.path.dirname(path), f".retinue-{os.urandom(6).hex()}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError):
                old = os.stat(path)
                with suppress(PermissionError):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), old.st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
