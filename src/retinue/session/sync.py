"""The one-liner, for scripts and notebooks."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from retinue.errors import UnknownSession
from retinue.runtime.agent import Agent
from retinue.session.result import Result
from retinue.session.session import Session


def run[Output](agent: Agent[Output], prompt: str, **options: Any) -> Result[Output]:
    """Send one message and wait. `options` are those of `Session`. Ctrl-C cancels the turn."""
    session = Session(agent, **options)
    try:
        return wait_for(lambda: session.send(prompt))
    except KeyboardInterrupt:
        options["id"] = session.id  # The first session may still be running, in another thread.
        with suppress(UnknownSession):
            wait_for(Session(agent, **options).cancel)
        raise


def wait_for[T](work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine to its end.

    If this thread already runs an event loop, as in a notebook, it uses another thread.
    """
    if asyncio._get_running_loop() is None:
        return asyncio.run(work())
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(copy_context().run, lambda: asyncio.run(work())).result()
    finally:
        thread.shutdown(wait=False)
