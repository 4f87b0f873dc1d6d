import gc
import json
import subprocess
import sys
import tracemalloc

import pytest
from support.agents import Latch, scripted
from support.apis import MODELS
from support.server import Raw

from retinue import Agent, Limits, Session, Skill, Skills, Tasks, Workspace, tool
from retinue.errors import ContextOverflow
from retinue.events import Compacted, ModelReplied
from retinue.messages import Reply, ToolCall, Usage
from retinue.models import Model
from retinue.testing import _check_pairing, call

page = tool(name="page", read_only=True)(lambda n: f"page {n} " + "lorem ipsum " * 80)


class Reader(Model):
    """Makes these calls, then reads pages. Like a provider, it refuses what is over its window."""

    def __init__(self, turns, first=(), declared=True, on_turn=lambda turn: None):
        self.window, self.turn, self.summaries = 4000 if declared else None, 0, 0
        self._turns, self._first, self._on_turn = turns, first, on_turn

    async def reply(self, request, sink):
        _check_pairing(request.messages)
        size = (len(request.system) + sum(len(message.text) for message in request.messages)) // 4
        if size > 4000:
            assert not self.window, "it knew the window, and went over it"
            raise ContextOverflow("too long")
        if request.aside:
            self.summaries += 1
            return Reply("SUMMARY", usage=Usage(1, size, 2))
        self.turn, self.last = self.turn + 1, request
        self._on_turn(self.turn)
        calls = self._first if self.turn == 1 and self._first else [call("page", n=self.turn)]
        numbered = tuple(
            ToolCall(f"{self.turn}.{n}", c.name, c.arguments) for n, c in enumerate(calls)
        )
        return Reply(
            "end" * (self.turn > self._turns),
            numbered * (self.turn <= self._turns),
            usage=Usage(1, size, 9),
        )


@pytest.mark.parametrize("declared", [True, False])
async def test_skills_the_catalogue_todos_and_open_tasks_survive_compaction(tmp_path, declared):
    latch, seen = Latch(), []
    first = [
        call("activate_skill", skill_name="style"),
        call("TodoWrite", todos=[{"content": "FINISH", "status": "pending"}]),
        call("Task", prompt="wait", subagent_type="slow", run_in_background=True),
    ]

    def on_turn(turn):
        if turn == 50:
            seen.append(model.last)
            latch.opened.set()

    model = Reader(60, first, declared, on_turn)
    skills = Skills([Skill("style", "House style.", "Always  say\n\nSENTINEL.")])
    tasks = Tasks([scripted("slow", call("hold"), "late", tools=[latch.tool])])
    agent = Agent(
        "main", model=model, tools=[page, skills, tasks, Workspace(tmp_path)["TodoWrite"]]
    )
    session = Session(agent)
    assert (await session.send("THE REQUEST")).output == "end"
    events = await session.events()
    assert sum(isinstance(event, Compacted) for event in events) >= 2
    assert sum(isinstance(e, ModelReplied) and e.agent == "main" for e in events) >= 61
    for text in (
        "SUMMARY",
        "Always  say\n\nSENTINEL.",
        "[ ] FINISH",
        "t1 is unfinished: slow",
        "THE REQUEST",
    ):
        assert seen[0].messages[0].text.count(text) == 1
    assert "House style." in seen[0].system
    await Session(agent, id=session.id).send("more")
    assert "SENTINEL" in model.last.messages[0].text


async def test_2000_turns_stay_inside_a_small_window_at_nearly_flat_memory():
    memory = {}

    def on_turn(turn):
        if turn in (500, 2000):
            gc.collect()
            memory[turn] = tracemalloc.get_traced_memory()[0]

    agent = Agent("main", model=Reader(2000, on_turn=on_turn), tools=[page])
    tracemalloc.start()
    try:
        result = await Session(agent, limits=Limits(requests=5000)).send("go")
    finally:
        tracemalloc.stop()
    assert result.output == "end"
    assert (memory[2000] - memory[500]) / 1500 < 300  # Bytes a turn: its usage, not its 1 KB page.


@pytest.mark.parametrize("model", MODELS)
async def test_each_api_accepts_a_compacted_history(server, model):
    too_long = Raw(
        [json.dumps({"error": {"message": "prompt is too long"}})], 400, "application/json"
    )
    turns = iter([*(call("page", n=n) for n in range(12)), too_long, call("page", n=99), "end"])
    server.scripts = {"Summarise": ["SUMMARY"], "": lambda _: next(turns)}
    assert (await Session(Agent("main", tools=[page]), model=model).send("go")).output == "end"
    assert "SUMMARY" in server.requests[-1].prompts[0] and server.requests[-1].signed <= 1


async def test_a_long_conversations_window_is_asked_of_the_server(server):
    server.pages["/v1/models"] = {"data": [{"id": "test", "max_model_len": 30_000}]}
    server.scripts = {"Summarise": ["SUMMARY"], "": lambda _: "ok"}
    session = Session(Agent("main"))
    for text in ("word " * 20_000, "more"):
        await session.send(text)
    assert session.model.window == 30_000 and server.requests[-1].tokens < 1000


TRACED = """
import json, retinue
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from retinue.testing import ScriptedModel, call

spans, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)

def fail(word: str): raise ValueError(word)
child = retinue.Agent("child", model=ScriptedModel(call("fail", word="PRIVATE"), "a"), tools=[fail])
model = ScriptedModel(call("child", context="PRIVATE"), "b")
retinue.run(retinue.Agent("main", model=model, tools=[child]), "PRIVATE")
done = spans.get_finished_spans()
names = {span.context.span_id: span.name for span in done}
print(json.dumps([[s.parent and names[s.parent.span_id], s.name, s.to_json()] for s in done]))
"""


@pytest.mark.parametrize("content", [False, True])
def test_spans_nest_as_the_tree_does_and_hold_content_only_if_asked(monkeypatch, content):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", str(content))
    printed = subprocess.check_output([sys.executable, "-c", TRACED], text=True)
    assert {(parent, name) for parent, name, _ in json.loads(printed)} == {
        (None, "invoke_agent main"),
        ("invoke_agent main", "chat model"),
        ("invoke_agent main", "execute_tool child"),
        ("execute_tool child", "invoke_agent child"),
        ("invoke_agent child", "chat model"),
        ("invoke_agent child", "execute_tool fail"),
    }
    assert ("PRIVATE" in printed) == content and "gen_ai.usage.input_tokens" in printed


def test_a_plain_run_imports_nothing_heavy():
    program = """
import sys, retinue
from retinue.testing import ScriptedModel
retinue.run(retinue.Agent("main", model=ScriptedModel("hi")), "hi")
heavy = "opentelemetry genai_prices aiohttp yaml rich mcp a2a tree_sitter pydantic_ai".split()
print([name for name in heavy if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
