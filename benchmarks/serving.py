"""What `retinue serve` adds to the library's cost: `python serving.py`."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from retinue import Agent, Limits, Session, tool
from retinue.project import Project
from retinue.testing import ScriptedModel, call

from run import markdown, number

SESSIONS = 500
MODEL = """
import time
from retinue.testing import call
from support.server import Server
Server.request_queue_size = 2048
with Server() as server:
    server.typed = False
    steps = [*(call("lookup", key=str(n)) for n in range(4)), "done"]
    server.scripts[""] = lambda seen: time.sleep(0.2) or steps[seen.replies]
    print(server.url, flush=True)
    time.sleep(300)
"""
TOOLS = """
from retinue import tool

@tool(read_only=True)
async def lookup(key: str) -> str:
    return "x" * 1024
"""


def cpu_of(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


@asynccontextmanager
async def serving() -> AsyncIterator[tuple[subprocess.Popen, aiohttp.ClientSession]]:
    command = ["retinue", "serve", "--trust", "--agent", "a", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Listening")).split()[-1]
            async with aiohttp.ClientSession(
                url, headers={"Authorization": "Bearer t"}, connector=aiohttp.TCPConnector(limit=0)
            ) as http:
                yield process, http
        finally:
            process.kill()


def copy_session(times: int) -> None:
    """Rows alone, which is all that a list reads."""
    columns = "owner, status, epoch, length, created, updated, title, profile"
    insert = f"INSERT INTO sessions (id, {columns}) SELECT ?, {columns} FROM sessions WHERE key = 1"
    with sqlite3.connect(os.environ["RETINUE_STORE"]) as db:
        db.executemany(insert, ((f"copy-{n}",) for n in range(times)))


async def cpu_for_all(one: Callable[[], Awaitable[str]], clock: Callable[[], float]) -> float:
    await one()
    start = clock()
    assert set(await asyncio.gather(*(one() for _ in range(SESSIONS)))) == {"done"}
    return clock() - start


async def main() -> None:
    project = Project(".", trust=True)

    async def directly() -> str:
        return (await project.session(agent="a").send("go")).output

    library = await cpu_for_all(directly, time.process_time)
    steps = [[call("step", n=10 * n + k) for k in range(10)] for n in range(480)]
    step = tool(name="step", read_only=True)(lambda n: n)
    long = Agent("a", model=ScriptedModel(*steps, "end"), tools=[step])
    origin = project.session(agent="a").origin
    session = Session(long, id="long", origin=origin, limits=Limits(requests=1000))
    await session.send("go")
    copy_session(100_000)
    async with serving() as (process, http):

        async def over_http() -> str:
            async with http.post("/api/sessions?wait=true", json={"prompt": "go"}) as response:
                return (await response.json())["output"]

        served = await cpu_for_all(over_http, lambda: cpu_of(process))

        async def fetch(path: str) -> tuple[Any, str]:
            start = time.perf_counter()
            async with http.get(f"/api/{path}", raise_for_status=True) as response:
                return await response.json(), f"{number((time.perf_counter() - start) * 1e3)} ms"

        view, opening = await fetch("sessions/long")
        lists = [(await fetch(path))[1] for path in ("sessions", "requests")]
    rows = [
        ("what", "figure"),
        (f"CPU for {SESSIONS} sessions over HTTP, to the library's", f"{served / library:.2f}x"),
        (f"Fetching a session of {view['seq']:,} events", opening),
        ("The list, then the inbox, at 100,000 sessions", ", ".join(lists)),
    ]
    print(markdown(rows))


if __name__ == "__main__":
    tests = Path(__file__).resolve().parents[1] / "tests"
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, "-c", MODEL], cwd=tests, stdout=subprocess.PIPE) as model,
    ):
        os.chdir(folder)
        os.mkdir("agents")
        Path("tools.py").write_text(TOOLS)
        header = "description: A.\ntools: lookup\nmodel: openai-chat:m"
        Path("agents/a.md").write_text(f"---\n{header}\n---\nGo.")
        os.environ |= {
            "OPENAI_BASE_URL": model.stdout.readline().decode().strip(),
            "RETINUE_STORE": f"{folder}/store",
            "RETINUE_TOKEN": "t",
        }
        try:
            asyncio.run(main())
        finally:
            model.kill()
