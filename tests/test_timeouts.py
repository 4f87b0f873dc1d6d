"""Timeouts that share a timer end what is due, and nothing else."""

import asyncio
import random
import socket
import time
from math import inf

import pytest

from retinue.timeouts import Timeout


async def waits_out(seconds, work):
    try:
        with Timeout(seconds):
            await work
    except TimeoutError:
        return False
    return True


async def test_each_ends_at_its_own_time_in_any_order():
    limits = random.Random(1).choices([0.01, 0.02, 0.05, 60, inf], k=200)
    go_on = asyncio.Event()
    tasks = [asyncio.create_task(waits_out(limit, go_on.wait())) for limit in limits]
    await asyncio.wait([task for task, limit in zip(tasks, limits, strict=True) if limit < 1])
    go_on.set()
    assert await asyncio.gather(*tasks) == [limit > 1 for limit in limits]


async def test_one_that_was_left_cancels_nothing_later():
    assert await waits_out(0.01, asyncio.sleep(0))
    assert await waits_out(60, asyncio.sleep(0.05))
    assert not await waits_out(0.01, asyncio.Future())
    assert not asyncio.current_task().cancelling()


async def test_a_cancellation_is_not_taken_for_a_timeout():
    async def also_cancelled():
        try:
            await asyncio.Future()
        finally:
            task.cancel()

    task = asyncio.create_task(waits_out(0.01, also_cancelled()))
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_input_that_came_while_the_loop_was_stalled_is_no_silence():
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)

    def stall():
        theirs.send(b"x")
        time.sleep(0.6)

    with theirs, Timeout(0.5) as silence:
        asyncio.get_running_loop().call_soon(stall)
        await reader.read(1)
        silence.restart()
        await asyncio.sleep(0.01)
    writer.close()
    assert not silence.has_expired
