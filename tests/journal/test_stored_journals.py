"""Journals that released versions wrote. Never rewrite one: for a new format, add another.

To write one: `python tests/journal/test_stored_journals.py tests/journals/format-N.sqlite`.
"""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import pytest

from retinue import Agent, Session, Store, Tasks, tool
from retinue.journal.sqlite.connection import FORMAT
from retinue.testing import ScriptedModel, call

JOURNALS = Path(__file__).parents[1] / "journals"


def team(effects):
    @tool
    def reserve(item: str) -> str:
        effects.append(f"reserved {item}")
        return "reserved"

    @tool(approval=True)
    def pay(price: float) -> str:
        effects.append(f"paid {price}")
        return "paid"

    steps = ScriptedModel(call("reserve", item="lamp"), call("pay", price=24.9), "bought")
    buyer = Agent("buyer", model=steps, tools=[reserve, pay])
    main = ScriptedModel("hello", call("buyer", context="a lamp"), "done")
    return Agent("main", model=main, tools=[buyer])


def test_the_present_format_has_a_journal():
    assert (JOURNALS / f"format-{FORMAT}.sqlite").exists()


@pytest.mark.parametrize(
    "stored", sorted(JOURNALS.glob("format-?.sqlite")), ids=lambda path: path.stem
)
async def test_a_paused_nested_run_opens_and_finishes(stored, tmp_path):
    effects = []
    main = team(effects)
    session = Session(main, id="s", store=shutil.copy(stored, tmp_path))
    (request,) = await session.pending()
    assert (request.agent, request.arguments) == ("buyer", {"price": 24.9})
    assert (await session.approve()).output == "done" and effects == ["paid 24.9"]
    said = [message.text for message in main.model.requests[-1].messages]
    assert said == ["hi", "hello", "buy", "", "bought"]


async def test_rows_that_format_1_took_unchecked_open_again(tmp_path):
    """Its sessions are named for what was passed, such as `send(key=42)` and `owner=7`."""
    store = Store(shutil.copy(JOURNALS / "format-1-oddities.sqlite", tmp_path))
    assert [info.id for info in await store.sessions(owner=7)] == ["owner"]
    for name, kept in [("key", "hi"), ("owner", "hi"), ("media", "hi"), ("outcome", "no stock")]:
        model = ScriptedModel(*["again"] * 3)
        session = Session(Agent("main", model=model), id=name, store=store)
        assert (await session.send("more")).output == "again"
        assert kept in [message.text for message in model.requests[0].messages]
    repeat = await Session(Agent("main", model=ScriptedModel()), id="key", store=store).send(
        "hi", key=42
    )
    assert repeat.output == "hello"
    (deep,) = await store.pending("deep")
    assert 200 < json.dumps(deep.arguments).count("[") < 300


async def test_a_task_that_format_1_passed_to_a_later_turn_goes_on(tmp_path):
    paid = []
    pay = tool(name="pay", approval=True)(lambda: paid.append(1))
    worker = Agent("worker", model=ScriptedModel(call("pay"), "paid"), tools=[pay])
    steps = ScriptedModel("", "", "", lambda request: request.messages[-1].text)
    store = shutil.copy(JOURNALS / "format-1-oddities.sqlite", tmp_path)
    session = Session(Agent("main", model=steps, tools=[Tasks([worker])]), id="task", store=store)
    result = await session.approve()
    assert (result.status, "paid" in result.output, paid) == ("done", True, [1])


if __name__ == "__main__":
    writing = Session(team([]), id="s", store=sys.argv[1])
    for prompt in ("hi", "buy"):
        asyncio.run(writing.send(prompt))
