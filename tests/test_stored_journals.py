"""Journals that released versions wrote. Never rewrite one: for a new format, add another.

To write one: `python tests/test_stored_journals.py tests/journals/format-N.sqlite`.
"""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from retinue import Agent, Session, tool
from retinue.journal.database import FORMAT
from retinue.testing import ScriptedModel, call

JOURNALS = Path(__file__).parent / "journals"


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


@pytest.mark.parametrize("stored", sorted(JOURNALS.glob("*.sqlite")), ids=lambda path: path.stem)
async def test_a_paused_nested_run_opens_and_finishes(stored, tmp_path):
    effects = []
    main = team(effects)
    session = Session(main, id="s", store=shutil.copy(stored, tmp_path))
    (request,) = await session.pending()
    assert (request.agent, request.arguments) == ("buyer", {"price": 24.9})
    assert (await session.approve()).output == "done" and effects == ["paid 24.9"]
    said = [message.text for message in main.model.requests[-1].messages]
    assert said == ["hi", "hello", "buy", "", "bought"]


if __name__ == "__main__":
    writing = Session(team([]), id="s", store=sys.argv[1])
    for prompt in ("hi", "buy"):
        asyncio.run(writing.send(prompt))
