"""Timeouts that share one timer for each event loop.

Every model request, chunk and tool call has a timeout, and almost none is reached. Setting and
cancelling a timer for each would be a large share of what they cost.
"""

import asyncio
import threading
from contextvars import Context
from math import inf
from types import TracebackType
from typing import Self


class Timeout:
    """Like `asyncio.timeout`, but entered by a plain `with`."""

    __slots__ = ("_cancelling", "_seconds", "_task", "_watch", "due", "has_expired")

    def __init__(self, seconds: float) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._watch = _watch_of(task.get_loop())
        self._seconds = seconds
        self._cancelling = task.cancelling()
        self.due = self._watch.loop.time() + seconds
        self.has_expired = False

    def __enter__(self) -> Self:
        self._watch.running.add(self)
        if self.due < self._watch.next_check:
            self._watch.check_at(self.due)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watch.running.discard(self)
        if self.has_expired:
            is_only_cause = self._task.uncancel() <= self._cancelling
            if is_only_cause and isinstance(error, asyncio.CancelledError):
                raise TimeoutError from error

    def restart(self) -> None:
        self.due = self._watch.loop.time() + self._seconds

    def expire(self) -> None:
        self._watch.running.discard(self)
        self.has_expired = True
        self._task.cancel()


class _Watch:
    """The timeouts that are running on one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.running: set[Timeout] = set()
        self.next_check = inf

    def check_at(self, when: float) -> None:
        # One step later, so that input which came while the loop was stalled is seen first.
        self.loop.call_at(when, self.loop.call_soon, self._check, when, context=Context())
        self.next_check = when

    def _check(self, when: float) -> None:
        if when != self.next_check:  # An earlier check has taken its place.
            return
        now = max(when, self.loop.time())
        for timeout in [one for one in self.running if one.due <= now]:
            timeout.expire()
        self.next_check = inf
        if (due := min((one.due for one in self.running), default=inf)) < inf:
            self.check_at(due)


_latest = threading.local()


def _watch_of(loop: asyncio.AbstractEventLoop) -> _Watch:
    watch: _Watch | None = getattr(_latest, "watch", None)
    if watch is None or watch.loop is not loop:
        watch = _latest.watch = _Watch(loop)
    return watch
