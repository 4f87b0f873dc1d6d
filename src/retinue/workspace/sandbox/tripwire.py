"""Moving aside protected paths that a command creates, since a mount shields only what exists."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakSet

from retinue.definitions.discovery import is_inside

_lock = threading.Lock()
_armed: WeakSet[Tripwire] = WeakSet()


def _link(path: str) -> str | None:
    """Return a link's target; empty if the path is no link, and None if it is absent."""
    return os.readlink(path) if os.path.islink(path) else "" if os.path.lexists(path) else None


class Tripwire:
    """Watches `paths`, and whatever `find` comes to give that it did not at first."""

    def __init__(self, paths: Iterable[str], find: Callable[[], set[str]] = set) -> None:
        self._find = find
        self._known = find()
        self._watched = {path: link for path in paths if (link := _link(path)) != ""}
        self.tripped: list[str] = []
        with _lock:
            _armed.add(self)

    def check(self) -> None:
        with _lock:
            self._watched |= dict.fromkeys(self._find() - self._known)
            for path, link in self._watched.items():
                if _link(path) != link:
                    self.tripped.append(path)
                    with suppress(OSError):
                        os.rename(path, f"{path}.blocked-{os.urandom(3).hex()}")
                    if link:
                        with suppress(OSError):
                            os.symlink(link, path)


def expect_change(path: str) -> None:
    """Tell the tripwires of a write that the operator has approved, so no command is blamed."""
    with _lock:
        for wire in _armed:
            wire._known.add(path)
            wire._watched = {p: link for p, link in wire._watched.items() if not is_inside(path, p)}
