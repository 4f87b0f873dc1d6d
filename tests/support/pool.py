"""A project for a pool of workers, whose effects are lines in a file."""

import asyncio
import time
from contextlib import ExitStack

import services

from retinue import Agent, Cluster, Session
from support.folders import write

TOOLS = """
import asyncio, os
from retinue import Agent, Context, tool
from retinue.messages import Reply
from retinue.models import Model
from retinue.testing import ScriptedModel, call

def effect(name, **options):
    async def act(ctx: Context, what: str, seconds: float = 0.05) -> str:
        with open("effects", "a") as file:
            print(f"{ctx.session}/{ctx.path}", os.getpid(), file=file)
        await asyncio.sleep(seconds)
        return what
    return tool(name=name, **options)(act)

def last(request):
    return request.messages[-1].text

def agent(name, *steps, tools=(), delay=0.0):
    return Agent(name, model=ScriptedModel(*steps, delay=delay), tools=tools)

async def gate():
    open("reached", "w").write(str(os.getpid()))
    while not os.path.exists("open"):
        await asyncio.sleep(0.02)

class Talker(Model):
    name = "scripted:talker"

    async def reply(self, request, sink):
        sink.text("first ")
        await gate()
        sink.text("é\\0" * 5000)
        return Reply("first " + "é\\0" * 5000)

write, pay = effect("write"), effect("pay", approval=True)
look = effect("look", read_only=True)
wait = tool(name="wait", read_only=True)(gate)
leaf = agent(
    "leaf", call("write", what="w"), call("pay", what="paid"), last, tools=[write, pay], delay=0.1
)
nested = agent(
    "nested", [call("leaf", context="x"), call("write", what="t")], "all done", "again",
    tools=[leaf, write], delay=0.1,
)
slow = agent("slow", call("write", what="w", seconds=2), call("write", what="x"), last,
             tools=[write])
gated = agent("gated", call("wait"), [call("look", what="l"), call("write", what="w")], last,
              tools=[wait, look, write])
talker = Agent("talker", model=Talker())
"""


class Pool(ExitStack):
    def __init__(self, folder, store, address):
        super().__init__()
        self.store, self.cluster = store, Cluster(store.rpartition("/")[2], address)
        table = f'[cluster]\nqueue = "{self.cluster.queue}"\naddress = "{address}"\n'
        settings = f'agent = "nested"\n{table}'
        self.folder = write(folder, {"tools.py": TOOLS, "retinue.toml": settings})

    def worker(self, *flags, **options):
        return self.enter_context(
            services.worker(self.folder, "--store", self.store, *flags, **options)
        )

    def session(self, agent="nested", **options):
        """Its agent is only a name here: the workers have the model and the tools."""
        return Session(Agent(agent), store=self.store, cluster=self.cluster, **options)

    def effects(self):
        path = self.folder / "effects"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def at_gate(self):
        """The process that waits there."""
        path = self.folder / "reached"
        return path.exists() and int(path.read_text() or 0)

    def open_gate(self):
        (self.folder / "open").touch()


async def until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.02)
    return found
