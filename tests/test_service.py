import subprocess
import sys
from dataclasses import dataclass

import pytest
from support.agents import echo, payer, scripted
from support.folders import ROOT, write

from retinue import Session, Skill, Skills
from retinue.errors import ConfigError
from retinue.service import Paused, Service, agent_of, service, skills
from retinue.testing import ScriptedModel, call

LIBRARY = Skills(Skill(name, f"About {name}.", "") for name in ("rhyme", "metre"))


@dataclass
class Poem:
    lines: int


@skills("rhyme")
@service(library=LIBRARY)
class Poet(Service):
    """You are a poet."""

    def write(self, topic: str, lines: int = 4) -> Poem:
        """Write a poem."""

    @skills()
    async def judge(self, poem: str) -> bool: ...

    def helper(self):
        return 7


async def test_bodiless_methods_become_model_calls():
    model = ScriptedModel('{"lines": 4}')
    assert Poet(model=model).write("sea") == Poem(4)
    (request,) = model.requests
    assert request.system.startswith("You are a poet.\n\nWrite a poem.")
    assert request.messages[0].text == "topic: sea\nlines: 4"
    assert "rhyme" in request.system and "metre" not in request.system
    model = ScriptedModel("true")
    assert await Poet(model=model).judge(poem="x") is True
    assert "metre" in model.requests[0].system
    assert Poet().helper() == 7
    with pytest.raises(TypeError, match="lines"):
        Poet().write("sea", "many")


def test_an_unknown_skill_fails_when_the_class_is_made():
    with pytest.raises(ConfigError, match="Did you mean rhyme"):

        @service(library=LIBRARY)
        class Bad:
            @skills("rime")
            def write(self) -> str: ...


async def test_a_pause_is_an_error_from_which_the_method_goes_on():
    log = []

    @service(model=ScriptedModel(call("pay", price=2), "2"), tools=[payer(log)])
    class Buyer:
        async def buy(self) -> int: ...

    with pytest.raises(Paused, match="approval of pay") as here:
        await Buyer().buy()
    assert await here.value.approve() == 2
    with pytest.raises(Paused) as elsewhere:
        await Buyer().buy()
    assert (await Session(agent_of(Buyer.buy), id=elsewhere.value.session.id).approve()).output == 2
    assert log == [2, 2]


async def test_a_method_serves_as_an_agent_and_saves_its_result():
    @service(model=ScriptedModel('{"lines": 2}'))
    class Writer:
        def write(self, topic: str) -> Poem: ...

    writer = agent_of(Writer().write, output_key="poem")
    session = Session(scripted("main", call("write", topic="x"), echo, tools=[writer]))
    await session.send("go")
    assert await session.state() == {"poem": {"lines": 2}}


def test_the_poems_example(server):
    server.scripts[""] = [call("activate_skill", skill_name="poem-writing"), lambda s: s.results[0]]
    command = [sys.executable, ROOT / "examples/poems/main.py", "rain"]
    assert "four short lines" in subprocess.check_output(command, text=True)
    assert server.requests[0].prompts == ["topic: rain"]


@pytest.mark.timeout(300)
def test_type_checkers_see_the_right_types(tmp_path):
    program = """
        from typing import assert_type
        from retinue import Agent, run, tool
        from retinue.service import Service, service, skills

        @service(model="local")
        @skills()
        class Poet(Service):
            @skills("a")
            def count(self, topic: str) -> list[int]:
                raise NotImplementedError

        @tool(read_only=True)
        def double(n: int) -> float:
            return n * 2

        assert_type(Poet(store=":memory:").count("x"), list[int])
        Poet().count(1)  # type: ignore[arg-type]
        assert_type(double(1), float)
        assert_type(run(Agent("a"), "x").output, str | None)
        assert_type(run(Agent("a", output=list[int]), "x").output, list[int] | None)
    """
    write(tmp_path, {"program.py": program})
    command = ["mypy", "--strict", "--cache-dir", ROOT / ".mypy_cache", tmp_path / "program.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
