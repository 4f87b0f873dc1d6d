"""Each command on a small project and on large ones, and the library on large jobs."""

import asyncio
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

from retinue import Agent, Session, tool
from retinue.testing import ScriptedModel, call

from run import markdown, model_server, number
from spec import payload

TOOLS = """
from retinue import Context, flow, tool
import spec

globals().update({function.__name__: tool(read_only=True)(function) for function in spec.TOOLS})

@tool(approval=True)
async def pay() -> str:
    return "paid"

@flow
async def chores(ctx: Context, steps: int) -> str:
    for step in range(steps):
        await ctx.call(lookup, key=str(step))
    return await ctx.call(pay)
"""
LONG = """
from retinue import Agent
from retinue.testing import ScriptedModel, call
from tools import chores, pay

def asked(request):
    return call("chores", steps=int(request.messages[0].text))

long = Agent("long", model=ScriptedModel(asked, "done"), tools=[chores])
"""


def seconds(*command: object, prepare: Callable[[], object] = dict, status: int = 0) -> float:
    samples = []
    for _ in range(5):
        prepare()
        start = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True)
        samples.append(time.perf_counter() - start)
        assert done.returncode == status, (command, done.stderr[-500:])
    return median(samples)


def project(folder: Path, skills: int, agents: int) -> None:
    files = {"tools.py": TOOLS, "long.py": LONG, "retinue.toml": 'tools = ["tools.py", "long.py"]'}
    for kind, count in (("skills/s{}/SKILL.md", skills), ("agents/a{}.md", agents)):
        for n in range(count):
            words = " ".join(f"w{(n * 31 + k * k * 977) % 9973}" for k in range(30))
            header = f"name: {kind[0]}{n}\ndescription: Handles {words}.\nallowed-tools: Read, Grep"
            files[kind.format(n)] = f"---\n{header}\n---\n{payload(str(n)) * 4}"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commands(folder: Path, skills: int, agents: int, sessions: int, events: int) -> list[float]:
    project(folder, skills, agents)
    os.chdir(folder)
    os.environ["RETINUE_STORE"] = store = str(folder / "sessions.sqlite")
    ours = Path(sys.executable).with_name("retinue")

    def pause() -> None:
        subprocess.run([ours, "sessions", "delete", "s"], capture_output=True)
        start = [ours, "run", "--trust", "--agent", "long", "--session", "s", str(events // 3)]
        assert subprocess.run(start, capture_output=True).returncode == 3

    pause()
    with closing(sqlite3.connect(store)) as db, db:
        db.executemany(
            "INSERT INTO sessions (id, status, epoch, length, created, updated, title, profile) "
            "SELECT ?1, 'done', 1, 0, ?2, ?2, title, profile FROM sessions WHERE id = 's'",
            ((f"old{n}", n) for n in range(sessions)),
        )
    return [
        seconds(ours, "list"),
        seconds(ours, "check", "--trust"),
        seconds(ours, "sessions"),
        seconds(ours, "show", "s"),
        seconds(ours, "approve", "s", prepare=pause),
        seconds(ours, "run", "--trust", "loop 1"),
    ]


async def library(store: str) -> list[list[str]]:
    async def result_of(size: int) -> None:
        big = tool(name="big")(lambda: "é line\n" * (size // 8))
        agent = Agent("main", model=ScriptedModel(call("big"), "end"), tools=[big])
        assert (await Session(agent, store=store).send("go")).status == "done"

    async def at_once(count: int) -> None:
        steps = [*(call("act", n=n) for n in range(3)), "end"]

        async def act(n: int) -> str:
            return payload(str(n))

        agent = Agent("main", model=ScriptedModel(*steps, delay=0.2), tools=[act])
        ends = await asyncio.gather(*(Session(agent, store=store).send("go") for _ in range(count)))
        assert {end.status for end in ends} == {"done"}

    rows = [["Job", "Size", "CPU ms", "Ten times the size", "Ratio", "Peak MB"]]
    for label, work, size in (("Result bytes", result_of, 10**6), ("Sessions", at_once, 500)):
        await work(8)
        costs = []
        for scale in (1, 10):
            start = time.process_time()
            await work(size * scale)
            costs.append((time.process_time() - start) * 1e3)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        rows.append([label, f"{size:,}", *map(number, (*costs, costs[1] / costs[0], peak))])
    return rows


def main(url: str, folder: Path) -> None:
    os.environ.update(HOME=str(folder), PYTHONPATH=str(Path(__file__).resolve().parent))
    os.environ.update(RETINUE_MODEL="openai-chat:m", OPENAI_BASE_URL=f"{url}/v1", no_proxy="*")
    floor = seconds(sys.executable, "-c", "import asyncio")
    helping = seconds(Path(sys.executable).with_name("retinue"), "--help")
    print(f"--help: {helping * 1e3:.0f} ms, {helping / floor:.2f}x `import asyncio`\n")
    sizes = {
        "Small": (5, 3, 10, 30),
        "5,000 skills, 1,500 agents": (5000, 1500, 10, 30),
        "100,000 sessions, one of 50,000 events": (5, 3, 100_000, 50_000),
    }
    rows = [["ms", "list", "check", "sessions", "show", "approve", "run"]]
    for place, (label, size) in enumerate(sizes.items()):
        rows.append([label, *(number(s * 1e3) for s in commands(folder / str(place), *size))])
    print(markdown(rows), markdown(asyncio.run(library(f"{folder}/library"))), sep="\n\n")


if __name__ == "__main__":
    with model_server() as address, tempfile.TemporaryDirectory() as scratch:
        main(address, Path(scratch))
