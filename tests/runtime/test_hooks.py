"""What hooks make of answers and requests, and the rules that follow a delegation."""

import asyncio
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from support.agents import echo, last, payer, results, scripted
from support.teams import transfer

from retinue import (
    Callbacks,
    Context,
    Hook,
    Limits,
    Permissions,
    Session,
    Skill,
    Skills,
    Tasks,
    ToolError,
    flow,
    tool,
)
from retinue.callbacks import hand_to, refuse
from retinue.errors import ModelError
from retinue.messages import Reply, ToolCall
from retinue.testing import ScriptedModel, call


class Count(BaseModel):
    n: int


def raising(error):
    def check():
        raise error

    return check


@pytest.mark.parametrize(
    "verdict", [lambda: refuse("a card"), lambda: "Sorry.", raising(ToolError("a card"))]
)
async def test_an_answer_that_a_hook_refuses_is_kept_nowhere(verdict):
    guard = Callbacks(after_turn=lambda ctx, p, done: verdict() if "4111" in done.text else None)
    agent = scripted("main", "fine", "card 4111", "next", output_key="answer", hooks=[guard])
    session = Session(agent)
    await session.send("one")
    result = await session.send("two")
    assert "4111" not in repr([result, await session.state()])
    await Session(agent, id=session.id).send("three")
    assert "4111" not in str(agent.model.requests[-1].messages)


async def test_an_answer_on_which_a_hook_crashed_is_checked_again_on_resume():
    crashes = [OSError("no network")]
    guard = Callbacks(after_turn=lambda *_: raising(crashes.pop())() if crashes else None)
    session = Session(scripted("main", "the answer", "next", hooks=[guard]))
    assert (await session.send("go")).output is None
    assert (await session.resume()).output == "the answer"
    await session.send("more")
    assert session.agent.model.requests[-1].messages[1].text == "the answer"


@pytest.mark.parametrize("on_session", [False, True])
async def test_hand_to_leaves_a_sub_agents_result_alone(on_session):
    back = [Callbacks(after_turn=lambda *_: hand_to("root"))]
    helper = scripted("helper", "FOUND")
    expert = scripted(
        "expert", call("helper", context="x"), echo, tools=[helper], hooks=back * (not on_session)
    )
    root = scripted("root", transfer("expert"), "thanks", transfers=[expert])
    assert (await Session(root, hooks=back * on_session).send("go")).output == "thanks"
    assert results(expert.model.requests[-1]) == ["FOUND"]


async def test_hand_to_an_agent_that_is_not_in_the_team_is_an_error():
    lost = Callbacks(after_turn=lambda *_: hand_to("nobody"))
    result = await Session(scripted("main", "x", hooks=[lost])).send("go")
    assert (result.status, "no agent nobody" in result.error) == ("failed", True)


async def test_compact_is_no_answer_of_a_typed_agent():
    session = Session(scripted("main", '{"n": 1}', output=Count, output_key="count"))
    await session.send("go")
    result = await session.send("/compact")
    assert (result.status, result.output, "summary" in result.note) == ("done", None, True)
    assert (await session.result(), await session.state()) == (result, {"count": {"n": 1}})


async def test_a_hooks_text_is_no_typed_result():
    later = Callbacks(on_turn_error=lambda *_: "Please try later.")
    agent = scripted("main", ModelError("down"), output=Count, output_key="count", hooks=[later])
    session = Session(agent)
    result = await session.send("go")
    assert (result.status, result.output, await session.state()) == ("failed", None, {})
    assert result.error.startswith("Please try later.")


@pytest.mark.parametrize(("limit", "status", "made"), [(2, "limited", 2), (9, "done", 5)])
async def test_every_request_that_a_hook_makes_is_counted(limit, status, made):
    class BestOfFive(Hook):
        async def model(self, ctx, request, proceed):
            texts = [(await proceed(ctx, request)).text for _ in range(5)]
            return Reply(max(texts))

    agent = scripted("main", "hi", hooks=[BestOfFive()])
    result = await Session(agent, limits=Limits(requests=limit)).send("go")
    assert (result.status, result.usage.requests, len(agent.model.requests)) == (status, made, made)


async def test_requests_that_a_hook_leaves_in_flight_are_counted():
    class Race(Hook):
        async def model(self, ctx, request, proceed):
            return (await asyncio.gather(*(proceed(ctx, request) for _ in range(5))))[0]

    agent = scripted("main", "hi", hooks=[Race()], delay=0.02)
    session = Session(agent, limits=Limits(requests=2))
    for result in (await session.send("go"), await session.resume()):
        assert (result.status, result.usage.requests) == ("limited", 2)
    assert len(agent.model.requests) == 2


async def test_a_reply_that_a_hook_rejects_is_counted():
    guard = Callbacks(after_model=lambda *_: raising(ToolError("blocked"))())
    result = await Session(scripted("main", "hi", hooks=[guard])).send("go")
    assert (result.status, result.usage.requests) == ("failed", 1)


async def test_a_dataclass_is_a_hook_and_equal_ones_both_run():
    @dataclass
    class Suffix(Hook):
        text: str

        async def turn(self, ctx, prompt, proceed):
            return await proceed(ctx, prompt + self.text)

    agent = scripted("main", last, hooks=[Suffix("!")])
    assert (await Session(agent, hooks=[Suffix("!")]).send("go")).output == "go!!"


async def test_a_tool_may_have_the_name_of_the_one_that_reads_on():
    own = tool(name="read_output")(lambda: "x" * 200 + "THE REST")
    more = call("read_cut_output", call="turn.1/read_output.1", offset=200)
    agent = scripted("main", call("read_output"), more, last, tools=[own])
    result = await Session(agent, limits=Limits(result_characters=200)).send("go")
    assert result.output == "THE REST"
    assert "call read_cut_output with" in agent.model.requests[1].messages[-1].text


@pytest.mark.parametrize("stop", ["length", "refusal"])
@pytest.mark.parametrize("written", ["", "{}", '{"customer": "bob"}', '{"cust'])
async def test_the_call_at_which_a_reply_was_cut_off_never_runs(stop, written):
    runs = []

    def purge(customer: str = "*", older_than_days: int = 0) -> None:
        runs.append(customer)

    calls = (ToolCall("a", "purge", '{"customer": "ann"}'), ToolCall("b", "purge", written))
    result = await Session(scripted("main", Reply("", calls, stop), echo, tools=[purge])).send("go")
    if stop == "length":
        assert runs == ["ann"] and "cut off" in result.output
    else:
        assert (runs, result.status) == ([], "failed")


@pytest.mark.parametrize("rule", ["Skill(a)", "Task(a)", "Task", "a"])
@pytest.mark.parametrize("background", [False, True])
async def test_an_ask_rule_asks_once_for_a_task(rule, background):
    skill = Skill("a", "A.", "Do it.").as_agent(model=ScriptedModel("did it"))
    start = call("Task", prompt="x", subagent_type="a", run_in_background=background)
    agent = scripted("main", start, "end", "end", tools=[Tasks([skill])])
    session = Session(agent, hooks=[Permissions(ask=rule)])
    assert (len((await session.send("go")).pending), skill.model.requests) == (1, [])
    assert (await session.approve()).status == "done"


@pytest.mark.parametrize("onward", [True, False])
async def test_an_active_skills_disallowed_tools_follow_the_conversation(tmp_path, onward):
    (tmp_path / "careful").mkdir()
    header = "---\nname: careful\ndescription: C.\ndisallowedTools: pay\n---\nBe careful."
    (tmp_path / "careful/SKILL.md").write_text(header)
    pay, paying = payer(log := [], approval=False), [call("pay", price=1), echo]
    third = scripted("third", *paying, tools=[pay])
    steps = [call("activate_skill", skill_name="careful"), transfer("third") if onward else "done"]
    middle = scripted(
        "middle", *steps, tools=[Skills.load(tmp_path)], transfers=[third], after_turn="report"
    )
    root = scripted("root", transfer("middle"), *paying, tools=[pay], transfers=[middle])
    assert ("denies it" in (await Session(root).send("go")).output, log) == (True, [])


async def test_under_dont_ask_a_question_is_declined():
    @flow
    async def job(ctx: Context, task: str) -> str:
        return repr(await ctx.ask("Which one?"))

    result = await Session(job, hooks=[Permissions(mode="dontAsk")]).send("go")
    assert (result.status, result.output) == ("done", "None")
    assert "Which one?" in result.denied[0].reason
