"""The events of one action on a session, as it runs."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from retinue.events import Event
from retinue.journal.blobs import names_blob
from retinue.session.runner import Runner


async def events_of(runner: Runner, begin: Callable[[], Awaitable[Any]]) -> AsyncGenerator[Event]:
    """Begin an action, and yield each event once it is committed. Leaving suspends the session."""
    events: list[Event] = []
    arrived = asyncio.Event()
    last = 0

    def listen(event: Event) -> None:
        events.append(event)
        arrived.set()

    runner.listeners.append(listen)
    work = asyncio.ensure_future(begin())
    work.add_done_callback(lambda _: arrived.set())
    try:
        while events or not work.done():
            await arrived.wait()
            arrived.clear()
            batch = events
            events = []
            driver = runner.driver
            lease = driver.run.lease if driver else None
            for event in batch:
                if event.seq:
                    if event.seq <= last:  # Another operation on this session saw it too.
                        continue
                    last = event.seq
                    if lease and last > lease.committed:
                        await lease.commit()
                    if names_blob(event):
                        (event,) = await runner.reader.whole([event])
                yield event
        work.result()
    except GeneratorExit:
        driver = runner.driver
        if driver and driver.task is work:  # Not whatever has begun since.
            driver.suspend()
            await asyncio.wait([work])
        raise
    finally:
        runner.listeners.remove(listen)
        if work.cancel():
            await asyncio.wait([work])
