"""A child process whose whole group ends with it, and whose output is bounded."""

import asyncio
import atexit
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import IO

HEAD, TAIL = 2**21, 2**16
"""How many of the first and the last bytes are kept, of output that has not been taken."""
WATCH = 0.2

_running: set[Process] = set()


class Process:
    """A child process with bounded output.

    A thread of its own tends it, so it can outlast an event loop.
    """

    def __init__(
        self,
        words: Sequence[str],
        folder: str,
        environment: Mapping[str, str],
        *,
        descriptors: Sequence[int] = (),
        given: bytes = b"",
        errors: IO[bytes] | None = None,
        watch: Callable[[], None] = lambda: None,
    ) -> None:
        self.status: Future[int] = Future()
        self.status.set_running_or_notify_cancel()
        self._killed = False
        self._pid = 0
        self._head = bytearray()
        self._tail = b""
        self._dropped = 0
        self._lock = threading.Lock()

        def start() -> subprocess.Popen[bytes]:
            try:
                with tempfile.TemporaryFile() as source:
                    source.write(given)
                    source.seek(0)
                    return subprocess.Popen(
                        words, cwd=folder, env=environment, pass_fds=descriptors, stdin=source,
                        stdout=subprocess.PIPE, stderr=errors or subprocess.STDOUT,
                        start_new_session=True,
                    )  # fmt: skip
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

        _running.add(self)
        threading.Thread(target=self._tend, args=(start, watch), daemon=True).start()

    async def wait(self, seconds: float) -> int | None:
        """Wait for its exit status, which is None if it timed out.

        A timeout or a cancel ends it.
        """
        done = asyncio.wrap_future(self.status)
        try:
            await asyncio.wait([done], timeout=seconds)
            return done.result() if done.done() else None
        finally:
            if not done.done():
                self.kill()
                await asyncio.wait([done], timeout=2)

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            if self._pid:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._pid, signal.SIGKILL)

    def take_output(self) -> str:
        with self._lock:
            gap = f"\n[{self._dropped} bytes are left out.]\n".encode() if self._dropped else b""
            data = self._head + gap + self._tail
            self._head = bytearray()
            self._tail = b""
            self._dropped = 0
        return data.decode(errors="replace")

    def _tend(
        self, start: Callable[[], subprocess.Popen[bytes]], watch: Callable[[], None]
    ) -> None:
        try:
            with start() as child:
                assert child.stdout
                self._pid = child.pid
                if self._killed:
                    self.kill()
                self._pump(child, child.stdout.fileno(), watch)
                self._pid = 0
            watch()
            self.status.set_result(child.returncode)
        except Exception as error:
            self.status.set_exception(error)
        finally:
            _running.discard(self)

    def _pump(self, child: subprocess.Popen[bytes], pipe: int, watch: Callable[[], None]) -> None:
        """Collect output until the shell has gone and the pipe is drained."""
        poller = select.poll()
        is_open = True
        gone = False
        look = time.monotonic() + WATCH
        poller.register(pipe)
        while True:
            ready = is_open and poller.poll(0 if gone else 20)
            if ready and (block := os.read(pipe, 2**20)):
                self._keep(block)
                if time.monotonic() < look:
                    continue
            elif ready:
                is_open = False
            elif not is_open and not gone:
                time.sleep(0.002)
            if gone:
                return
            if time.monotonic() >= look:
                watch()
                look = time.monotonic() + WATCH
            if gone := child.poll() is not None:
                self.kill()
                look = time.monotonic() + WATCH

    def _keep(self, block: bytes) -> None:
        with self._lock:
            room = HEAD - len(self._head)
            self._head += block[:room]
            tail = self._tail + block[room:]
            self._dropped += max(len(tail) - TAIL, 0)
            self._tail = tail[-TAIL:]


@atexit.register
def _end_all() -> None:
    for process in list(_running):
        process.kill()
        with suppress(Exception):
            process.status.result(1)
