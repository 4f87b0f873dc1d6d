"""Letting a thread finish `state[key] += 1`, which is a read and then a write."""

import sys
import threading
import time
from traceback import walk_stack

from msgspec import Struct

PATIENCE = 0.02
"""Seconds that a thread which has read a key, and is back in its own code, is given to write it."""
LONGEST = 5.0
"""Seconds after which a thread loses a key whatever it is doing, as when it polls without pause."""


class _Read(Struct, eq=False):
    """A thread's latest read of a key, which may lead to a write."""

    thread: int
    time: float


class KeyLocks:
    """A short lock for each key, taken by a use and given up by a change or after a moment.

    Its methods are called with `lock` held.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._released = threading.Condition(lock)
        self._reads: dict[str, _Read] = {}
        self._wanted: dict[int, str] = {}
        """The key that each waiting thread is waiting for."""

    def take(self, key: str) -> None:
        thread = threading.get_ident()
        while (read := self._reads.get(key)) and read.thread != thread:
            self._wanted[thread] = key
            try:
                self._wait_out(key, read)
            finally:
                del self._wanted[thread]
        self._reads.setdefault(key, _Read(thread, 0)).time = time.monotonic()

    def release(self, key: str) -> None:
        if self._reads.pop(key, None):
            self._released.notify_all()

    def _wait_out(self, key: str, read: _Read) -> None:
        """Wait until a read has led to its write, or end it if none seems to be coming."""
        began = time.monotonic()
        while self._reads.get(key) is read:
            now = time.monotonic()
            is_due = now - min(began, read.time) > PATIENCE
            is_busy = _is_using_state(read.thread) and not self._waits_for_us(read.thread)
            if now - began > LONGEST or (is_due and not is_busy):
                del self._reads[key]
            else:
                self._released.wait(PATIENCE)

    def _waits_for_us(self, thread: int) -> bool:
        for _ in self._wanted:
            read = self._reads.get(self._wanted[thread]) if thread in self._wanted else None
            if read is None:
                return False
            thread = read.thread
            if thread == threading.get_ident():
                return True
        return False


def _is_using_state(thread: int) -> bool:
    """Whether a thread is stopped within a use of the state.

    Python switches threads nowhere else in `state[key] += 1`, and a busy process may leave one
    stopped for any time.
    """
    frame = sys._current_frames().get(thread)
    if frame is None:
        return False
    modules = [one.f_globals.get("__name__", "") for one, _ in walk_stack(frame)]
    return modules[0].startswith("retinue.") or any(
        module.startswith("retinue.runtime.state.") for module in modules
    )
