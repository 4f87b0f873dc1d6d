"""What each feature costs, as a ratio or a bound from one run: `python features.py [NAME...]`."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any

from retinue import Agent, Context, Limits, Permissions, Session, Tasks, Workspace, flow, tool
from retinue.messages import Reply, ToolCall, Usage
from retinue.models import Model, ModelRequest, Sink
from retinue.models.resolve import build
from retinue.testing import ScriptedModel, call

from run import markdown, number
from spec import TOOLS, payload

Rows = list[tuple[str, str]]
TESTS = Path(__file__).resolve().parents[1] / "tests"


async def timed(work: Callable[[], Awaitable[Any]], rounds: int = 7) -> float:
    samples = []
    for _ in range(rounds):
        start = time.perf_counter()
        await work()
        samples.append(time.perf_counter() - start)
    return median(samples)


async def use(folder: Path, one: ToolCall) -> None:
    workspace = Workspace(folder, mode="bypassPermissions")
    agent = Agent("main", model=ScriptedModel(one, "end"), tools=[workspace[one.name]])
    await Session(agent, store=":memory:").send("go")
    assert not agent.model.requests[-1].messages[-1].failed


async def search(folder: Path) -> Rows:
    for n in range(50_000):
        (folder / f"d{n // 100}").mkdir(exist_ok=True)
        text = payload(f"k{n}") + "\nneedle\n" * (n % 50 == 0)
        (folder / f"d{n // 100}/f{n}.{'py' if n % 2 else 'txt'}").write_text(text)

    async def ripgrep(*flags: str) -> None:
        subprocess.run(["rg", *flags, folder], capture_output=True, check=True)

    jobs = {
        "Grep": (call("Grep", pattern="needle", output_mode="content"), ("-n", "needle")),
        "Glob": (call("Glob", pattern="**/*.py"), ("--files", "--sortr=modified", "-g", "*.py")),
    }
    rows = []
    for name, (one, flags) in jobs.items():
        theirs = await timed(lambda flags=flags: ripgrep(*flags))
        ours = await timed(lambda one=one: use(folder, one))
        label = f"{name} over 50,000 files, to ripgrep's time for the same job"
        rows.append((label, f"{ours / theirs:.2f}x ({number(ours * 1e3)} ms)"))
    return rows


async def gigabyte(folder: Path) -> Rows:
    with (folder / "big").open("w") as file:
        file.writelines(["x" * 1023 + "\n"] * 2**20)
    await use(folder, call("Read", file_path="big", offset=1_000_000))
    await use(folder, call("Bash", command="cat big"))
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if "HWM" in line
    )
    label = "Peak memory after reading the end of a 1 GB file, and a command that prints it"
    return [(label, f"{int(peak.split()[1]) // 1000} MB")]


async def children(folder: Path) -> Rows:
    tasks = Tasks([Agent("worker", model=ScriptedModel("done", delay=0.2))])

    def run(count: int) -> Callable[[], Awaitable[Any]]:
        calls = [call("Task", prompt=str(n), subagent_type="worker") for n in range(count)]
        agent = Agent("main", model=ScriptedModel(calls, "end"), tools=[tasks])
        return lambda: Session(agent, store=folder / "s").send("go")

    ratio = await timed(run(20), 3) / await timed(run(1), 3)
    return [("Twenty tasks on a 200 ms model, to the time of one", f"{ratio:.2f}x")]


async def saving(folder: Path) -> Rows:
    """Three specialities, each with 2 KB of instructions, ten tools and eight 1 KB look-ups."""
    read = 0

    class Counted(ScriptedModel):
        async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
            nonlocal read
            read += request.size()
            return await super().reply(request, sink)

    kits = {s: [tool(name=f"{s}_{one.__name__}")(one) for one in TOOLS] for s in "abc"}
    steps = {s: [call(f"{s}_lookup", key=f"k{n}") for n in range(8)] for s in "abc"}
    notes = {s: payload(s) * 2 for s in "abc"}
    everything = [one for kit in kits.values() for one in kit]
    script = Counted(*steps["a"], *steps["b"], *steps["c"], "end")
    generalist = Agent("main", "".join(notes.values()), model=script, tools=everything)
    experts = [
        Agent(s, notes[s], model=Counted(*steps[s], "x" * 400), tools=kits[s]) for s in "abc"
    ]
    script = Counted(*(call("Task", prompt="y" * 400, subagent_type=s) for s in "abc"), "end")
    totals = []
    for agent in (generalist, Agent("main", "Delegate.", model=script, tools=[Tasks(experts)])):
        read = 0
        await Session(agent, store=":memory:").send("go")
        totals.append(read)
    label = "Input tokens (estimated) for one scripted job: a generalist, then delegation"
    return [(label, f"{totals[0]:,}, {totals[1]:,} ({totals[0] / totals[1]:.1f}x fewer)")]


def late_to_early(times: list[float]) -> str:
    tenth = len(times) // 10
    return f"{(times[-1] - times[-1 - tenth]) / (times[2 * tenth] - times[tenth]):.2f}x"


async def steps(folder: Path) -> Rows:
    times = []

    @tool(read_only=True)
    async def step(n: int) -> int:
        times.append(time.process_time())
        return n

    @flow
    async def job(ctx: Context, task: str) -> str | None:
        for n in range(1000):
            await ctx.call(step, n=n)
        return await ctx.ask("Go on?")

    await Session(job, id="s", store=folder / "s").send("go")
    resume = await timed(lambda: Session(job, id="s", store=folder / "s").answer(None, "yes"), 1)
    return [
        ("A 1,000-step flow: CPU of its last tenth, to its second", late_to_early(times)),
        ("Resuming that flow", f"{number(resume * 1e3)} ms"),
    ]


async def compaction(folder: Path) -> Rows:
    times = []

    class Small(Model):
        window = 8000

        async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
            usage = Usage(1, request.size(), 10)
            if request.aside or len(times) == 2000:
                return Reply("Done.", usage=usage)
            times.append(time.process_time())
            arguments = json.dumps({"key": str(len(times))})
            return Reply(calls=(ToolCall("1", "lookup", arguments),), usage=usage)

    agent = Agent("main", model=Small(), tools=[tool(read_only=True)(TOOLS[0])])
    await Session(agent, store=folder / "s", limits=Limits(requests=5000)).send("go")
    label = "2,000 turns in an 8,000-token window: CPU of the last tenth, to the second"
    return [(label, late_to_early(times))]


SERVER = """
import time
from retinue.testing import call
from support.server import Server
with Server() as server:
    server.typed = False
    server.scripts[""] = [*(call("lookup", key=f"k{n}") for n in range(20)), "done"]
    print(server.url, flush=True)
    time.sleep(300)
"""


async def adapters(folder: Path) -> Rows:
    """The test server signs a reasoning block in every reply, except on Chat Completions."""
    specs = ("openai-chat:m", "anthropic:m", "openai:m", "gemini:m")
    agent = Agent("main", "Go.", tools=[tool(read_only=True)(one) for one in TOOLS])
    cpu: dict[str, list[float]] = {spec: [] for spec in specs}
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=TESTS, stdout=subprocess.PIPE
    ) as server:
        try:
            url = server.stdout.readline().decode().strip()
            for _ in range(15):
                for spec in specs:
                    session = Session(agent, model=build(spec, base_url=url), store=folder / "s")
                    start = time.process_time()
                    assert (await session.send("go")).output == "done"
                    cpu[spec].append(time.process_time() - start)
        finally:
            server.kill()
    ratios = {spec[:-1]: median(cpu[spec]) / median(cpu[specs[0]]) for spec in specs[1:]}
    return [
        (f"CPU a turn on `{name}`, to `openai-chat:`", f"{r:.2f}x") for name, r in ratios.items()
    ]


async def mcp(folder: Path) -> Rows:
    """Each figure is for one call of a hundred. A model's turn is no part of it."""
    from mcp import Client, StdioServerParameters
    from retinue.protocols.mcp import Mcp

    arguments = {"timezone": "UTC"}
    (ours,) = (t for t in Mcp({"t": {"command": "mcp-server-time"}}).tools() if "current" in t.name)

    @flow
    async def job(ctx: Context, task: str) -> None:
        for _ in range(100):
            await ctx.call(ours, **arguments)

    async def journaled() -> None:
        session = Session(job, store=folder / "s", hooks=[Permissions(allow="mcp__t")])
        assert (await session.send("go")).status == "done"

    async with Client(StdioServerParameters(command="mcp-server-time")) as client:

        async def bare() -> None:
            for _ in range(100):
                await client.call_tool("get_current_time", arguments)

        pairs = [(await timed(journaled, 1), await timed(bare, 1)) for _ in range(9)]
    mine, theirs = map(median, zip(*pairs, strict=True))
    label = "A call to `mcp-server-time`, to the bare SDK's time"
    return [(label, f"{mine / theirs:.2f}x ({number(mine * 10)} ms)")]


FEATURES = (gigabyte, search, children, saving, steps, compaction, adapters, mcp)


async def main(names: list[str]) -> None:
    rows = [("what", "figure")]
    for feature in FEATURES:
        if feature.__name__ in names or not names:
            with tempfile.TemporaryDirectory() as folder:
                rows += await feature(Path(folder))
    print(markdown(rows))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
