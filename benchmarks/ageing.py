"""What a session costs as it ages: `python ageing.py [STORE]`. The default is a new SQLite file."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

from retinue import Agent, Context, Limits, Media, Session, Store, tool
from retinue.host import Host
from retinue.project import Project
from retinue.testing import ScriptedModel, call

from run import markdown, number
from serving import serving

AGES, IMAGE_AGES, APPENDS = (50, 5000), (10, 500), 2000
REPEATS = 100
Cost = tuple[float, float]
"""CPU seconds, and the process's peak MB."""
TOOLS = '''
import asyncio
from retinue import Agent, Model, Reply, tool
from retinue.messages import ToolCall, ToolMessage

class Clerk(Model):
    """Looks one thing up in each turn. Its window fills, and is compacted, every few turns."""

    name, window = "scripted:clerk", 8000

    async def reply(self, request, sink):
        last = request.messages[-1]
        if request.aside or isinstance(last, ToolMessage):
            return Reply("Here is **what I found**.", model=self.name)
        name = "linger" if last.text == "linger" else "lookup"
        return Reply("", (ToolCall("c", name, "{}"),), model=self.name)

@tool(read_only=True)
async def lookup() -> str:
    return "x" * 1024

@tool(read_only=True)
async def linger() -> None:
    await asyncio.sleep(600)

a = Agent("a", model=Clerk(), tools=[lookup, linger])
'''


def peak_of(process: int | str) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1e3


def cpu_of(process: int) -> float:
    """Of its living threads, in nanoseconds' precision."""
    threads = Path(f"/proc/{process}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


async def cost_of(action: Callable[[], Awaitable[object]], process: int) -> Cost:
    await action()
    start = cpu_of(process)
    for _ in range(REPEATS):
        await action()
    return (cpu_of(process) - start) / REPEATS, peak_of(process)


async def through_library(session: str) -> dict[str, Cost]:
    project, own = Project(".", trust=True), os.getpid()

    def reopened() -> Session:
        return project.session(agent="a", id=session)

    costs = {"one more turn": await cost_of(lambda: reopened().send("go"), own)}
    costs["its result"] = await cost_of(lambda: reopened().result(), own)
    lingering = asyncio.create_task(reopened().send("linger"))
    await asyncio.sleep(0.2)
    costs["an inbox poll while it runs"] = await cost_of(Host(lambda info: None).requests, own)
    await asyncio.gather(reopened().cancel(), lingering)
    return costs


async def through_http(session: str) -> dict[str, Cost]:
    async with serving() as (server, http):

        async def ask(path: str, prompt: str | None = None) -> None:
            method, body = ("POST", {"prompt": prompt}) if prompt else ("GET", None)
            async with http.request(
                method, f"/api/{path}", json=body, raise_for_status=True
            ) as got:
                await got.read()

        messages = f"sessions/{session}/messages"
        costs = {"a view": await cost_of(lambda: ask(f"sessions/{session}"), server.pid)}
        costs["one more turn"] = await cost_of(lambda: ask(f"{messages}?wait=1", "go"), server.pid)
        await ask(messages, "linger")
        costs["an inbox poll while it runs"] = await cost_of(lambda: ask("requests"), server.pid)
        await ask(f"sessions/{session}/cancel?wait=1", "-")
    return costs


def command(*words: str) -> Cost:
    """Under GNU time, since a child's peak memory starts from its parent's."""
    samples = []
    for _ in range(7):
        timed = ["/usr/bin/time", "-f", "%U %S %M", "retinue", *words]
        done = subprocess.run(timed, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        user, system, peak = map(float, done.stderr.split()[-3:])
        samples.append((user + system, peak / 1e3))
    return median(cpu for cpu, _ in samples), median(peak for _, peak in samples)


async def aged(name: str, turns: int, *, with_images: bool = False) -> str:
    session = Project(".", trust=True).session(agent="a", id=f"{name}-{turns}")
    for turn in range(turns):
        images = [Media("image/png", os.urandom(500_000))] if with_images else []
        assert (await session.send(f"Request {turn}", images)).status == "done"
    return session.id


async def costs_at(turns: int) -> dict[str, Cost]:
    child = [sys.executable, __file__, "--library", await aged("library", turns)]
    library = json.loads(subprocess.check_output(child))
    served = await through_http(await aged("http", turns))
    session = await aged("cli", turns)
    return {
        **{f"Library: {what}": cost for what, cost in library.items()},
        **{f"HTTP: {what}": cost for what, cost in served.items()},
        "`run`": command("run", "--session", session, "go"),
        "`show`": command("show", session),
        "`show --json`": command("show", session, "--json"),
    }


async def stored_by_appends(store: str) -> float:
    @tool(idempotent=True)
    async def add(ctx: Context, n: int) -> None:
        ctx.state.setdefault("lines", []).append(f"{n} {'x' * 200}")

    model = ScriptedModel(*(call("add", n=n) for n in range(APPENDS)), "end")
    session = Session(Agent("a", model=model, tools=[add]), store=store, limits=Limits(APPENDS + 1))
    await session.send("go")
    assert len((await session.state())["lines"]) == APPENDS
    await Store(store).journal._database.empty_log()
    return os.path.getsize(store) / 1e6


def row(what: str, young: Cost, old: Cost) -> list[str]:
    cpu = [number(young[0] * 1e3), number(old[0] * 1e3), f"{old[0] / young[0]:.2f}x"]
    return [what, *cpu, number(young[1]), number(old[1]), f"{old[1] / young[1]:.2f}x"]


async def main() -> None:
    young, old = [await costs_at(turns) for turns in AGES]
    rows = [["What", "CPU ms, young", "Old", "Ratio", "Peak MB, young", "Old", "Ratio"]]
    rows += [row(what, young[what], old[what]) for what in young]
    sessions = [await aged("images", turns, with_images=True) for turns in IMAGE_AGES]
    runs = [command("run", "--session", session, "go") for session in sessions]
    print(markdown([*rows, row("`run`, with a 500 KB image in each turn", *runs)]))
    started = time.process_time()
    stored = await stored_by_appends("appends.sqlite")
    cpu = time.process_time() - started
    print(f"\n{APPENDS:,} appends to one list store {stored:.2f} MB, in {cpu:.1f} s of CPU.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--library"]:
        print(json.dumps(asyncio.run(through_library(sys.argv[2]))))
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("tools.py").write_text(TOOLS)
        store = sys.argv[1] if sys.argv[1:] else f"{folder}/store"
        os.environ |= {"RETINUE_STORE": store, "RETINUE_TOKEN": "t"}
        asyncio.run(main())
