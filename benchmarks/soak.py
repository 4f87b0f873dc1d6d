"""A long, mixed load on one process, which reports what it holds: `python soak.py [MINUTES]`."""

import asyncio
import gc
import os
import sys
import tempfile
import threading
import time
from contextlib import aclosing
from datetime import timedelta
from pathlib import Path

from retinue import Agent, Session, Store, Tasks, TextDelta, Workspace, tool
from retinue.host import Host
from retinue.messages import Reply
from retinue.models import ModelRequest, Sink
from retinue.models.openai_chat import ChatModel
from retinue.protocols.mcp import Mcp
from retinue.testing import ScriptedModel, call

from run import model_server
from spec import API_KEY, MODEL, TOOLS


class Forgetful(ScriptedModel):
    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        self.requests.clear()
        return await super().reply(request, sink)


@tool(approval=True)
def pay() -> str:
    return "paid"


@tool(timeout=0.05)
async def hang() -> None:
    await asyncio.Future()


def held() -> dict[str, int]:
    gc.collect()
    children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    return {
        "MB": int(Path("/proc/self/statm").read_text().split()[1]) * 4096 // 10**6,
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "processes": len(children.split()),
    }


async def main(minutes: float, url: str, folder: str) -> None:
    store, model = Store(f"{folder}/s"), ChatModel(MODEL, base_url=f"{url}/v1", api_key=API_KEY)
    os.mkdir(f"{folder}/w")
    talker = Agent("main", model=model, tools=[*TOOLS, Agent("worker", tools=TOOLS)])
    payer = Agent("payer", model=Forgetful(call("pay"), "paid"), tools=[pay])
    clock = Mcp({"time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]}})
    calls = [
        call("Task", prompt="pay", subagent_type="payer", run_in_background=True),
        call("Bash", command="sleep 600", run_in_background=True),
        call("Bash", command="echo hi > out"),
        call("mcp__time__get_current_time", timezone="UTC"),
        call("hang"),
    ]
    tools = [Tasks([payer]), Workspace(f"{folder}/w", mode="bypassPermissions"), clock, hang]
    busy = Agent("busy", model=Forgetful(calls, "waiting", "done"), tools=tools)

    async def round_(host: Host) -> None:
        assert (await Session(talker, store=store).send("fan 4 2")).output == "done 4"
        async with aclosing(Session(talker, store=store).stream("stream 50 gap=5")) as events:
            await anext(event async for event in events if isinstance(event, TextDelta))
        session = Session(busy, store=store)
        assert (await (await host.start(session, session.send("go")))).status == "paused"
        async with aclosing(host.events(session.id)) as events:
            await anext(events)
        assert (await session.approve()).status == "done"
        await session.cancel()  # It ends the background shell.

    async with Host(lambda _: None, store) as host:
        start, rounds = time.monotonic(), 0
        for tenth in range(1, 11):
            while time.monotonic() < start + minutes * 6 * tenth:
                await round_(host)
                await asyncio.sleep(1)
                rounds += 1
            await store.prune(timedelta())
            print(f"{minutes * tenth / 10:g} min, {rounds * 3} sessions: {held()}", flush=True)


if __name__ == "__main__":
    with model_server() as address, tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(float(sys.argv[1]) if sys.argv[1:] else 60, address, scratch))
