"""Letting a thread finish `state[key] += 1`, which is a read and then a write."""

import threading
import time
from dataclasses import dataclass

PATIENCE = 0.02
"""Seconds that a thread which has read a key is given to write it."""
RECENT = 0.5
"""Seconds after which a read is no longer taken to lead to a write."""


@dataclass(slots=True, eq=False)
class _Read:
    """A thread's recent read of a key, which may lead to a write."""

    thread: int
    time: float
    is_back: bool = False
    """Whether its thread is waiting for the state's lock, perhaps to write."""


class KeyLocks:
    """A short lock for each key, taken by a use and given up by a change or after a moment.

    `take` and `release` are called with `lock` held.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._released = threading.Condition(lock)
        self._reads: dict[str, _Read] = {}

    def announce(self, key: str) -> None:
        """Note that this thread is about to `take` a key, so that it keeps the key if it has it."""
        if (read := self._reads.get(key)) and read.thread == threading.get_ident():
            read.is_back = True

    def take(self, key: str) -> None:
        thread = threading.get_ident()
        while (read := self._reads.get(key)) and read.thread != thread:
            is_old = time.monotonic() - read.time > RECENT
            if is_old or not (self._await_end(key, read) or read.is_back):
                del self._reads[key]
        read = self._reads.setdefault(key, _Read(thread, 0))
        read.time = time.monotonic()
        read.is_back = False

    def release(self, key: str) -> None:
        if self._reads.pop(key, None):
            self._released.notify_all()

    def _await_end(self, key: str, read: _Read) -> bool:
        return self._released.wait_for(lambda: self._reads.get(key) is not read, PATIENCE)
