"""No session is a dead end: what fails for a passing cause goes on where it stopped."""

import asyncio
import json

import pytest
from support.agents import Latch, echo, fails_first, last, payer, scripted
from support.folders import cli, cli_json, markdown, write
from support.server import Raw

from retinue import (
    Agent,
    Callbacks,
    Context,
    Limits,
    Media,
    Session,
    Tasks,
    flow,
    parallel,
    sequence,
    tool,
)
from retinue.errors import CallFailed, ContextOverflow, InvalidAnswer, ModelError
from retinue.messages import Reply, Usage
from retinue.models import Model
from retinue.testing import call

PAY = call("pay", price=1)


def outage():
    return ModelError("HTTP 503", retryable=True)


@pytest.mark.parametrize("error", [outage(), ModelError("HTTP 404"), OSError("no network")])
@pytest.mark.parametrize("side_by_side", [False, True])
async def test_a_flows_step_is_resumed_and_no_earlier_step_runs_again(error, side_by_side):
    buyer = scripted("buyer", PAY, "paid", tools=[payer(log := [], approval=False)])
    writer = scripted("writer", fails_first(error, error, then="written"))
    job = (parallel if side_by_side else sequence)("job", [buyer, writer])
    for result in (await Session(job, id="s").send("go"), await Session(job, id="s").resume()):
        assert (result.status, str(error) in result.error) == ("failed", True)
    result = await Session(job, id="s").resume()
    assert (result.status, "written" in str(result.output), log) == ("done", True, [1])


async def test_a_flow_goes_on_after_a_raised_limit():
    buyer = scripted("buyer", PAY, "paid", tools=[payer(log := [], approval=False)])
    job = sequence("job", [buyer, scripted("writer", "written")])
    for name, limits in [("a", Limits(requests=2)), ("b", Limits(agents=1))]:
        assert (await Session(job, id=name, limits=limits).send("go")).status == "limited"
        assert (await Session(job, id=name).resume()).output == "written"
    assert log == [1, 1]


@pytest.mark.parametrize("how", ["tool", "task", "background"])
async def test_a_sub_agent_that_meets_an_outage_is_resumed(how):
    steps = [PAY, fails_first(outage(), then="FINISHED")]
    child = scripted("child", *steps, tools=[payer(log := [], approval=False)])
    start = call("Task", prompt="x", subagent_type="child", run_in_background=how == "background")
    calls = [call("child", context="x") if how == "tool" else start, call("other", context="x")]
    other = scripted("other", "fine", delay=0.02)
    main = scripted("main", calls, echo, last, tools=[child, other, Tasks([child])])
    result = await Session(main, id="s").send("go")
    assert (result.status, "HTTP 503" in result.error) == ("failed", True)
    await Session(main, id="s").resume()
    assert "FINISHED" in str(main.model.requests[-1].messages)
    assert (log, len(other.model.requests)) == ([1], 1)


async def test_an_outage_beside_a_request_is_reported_and_resumed():
    child = scripted("child", fails_first(outage(), then="FINISHED"))
    main = scripted("main", [call("child", context="x"), PAY], echo, tools=[child, payer([])])
    session = Session(main)
    result = await session.send("go")
    assert (result.status, "HTTP 503" in result.error) == ("paused", True)
    assert ((await session.resume()).error, len(child.model.requests)) == ("", 2)
    assert (await session.approve()).output == "FINISHED | paid 1.0"


async def test_a_flow_that_catches_an_outage_goes_on_without_that_call():
    primary, pay = scripted("primary", fails_first(outage(), then="late")), payer([])

    @flow
    async def job(ctx: Context, task: str) -> str:
        try:
            return await ctx.call(primary, task)
        except CallFailed:
            return await ctx.call(pay, price=1)

    await Session(job, id="s").send("go")
    assert (await Session(job, id="s").approve()).output == "paid 1.0"


async def test_a_new_message_moves_on_from_an_outage_and_a_queued_one_waits():
    latch = Latch()
    child = scripted("child", call("hold"), fails_first(outage(), then="ok"), tools=[latch.tool])
    session = Session(scripted("main", call("child", context="x"), echo, "two", tools=[child]))
    first = asyncio.create_task(session.send("one"))
    await latch.reached.wait()
    asyncio.get_running_loop().call_later(0.15, latch.opened.set)
    assert "queued behind" in (await session.send("two")).error
    assert ((await first).status, (await session.resume()).output) == ("failed", "two")
    child = scripted("child", PAY, outage(), tools=[payer([], approval=False)])
    main = scripted(
        "main", call("child", context="x"), lambda r: r.messages[-2].text, tools=[child]
    )
    session = Session(main)
    await session.send("one")
    assert "HTTP 503 It had already called pay (done)" in (await session.send("two")).output


async def test_a_message_first_tries_again_what_a_person_has_approved():
    steps = [PAY, fails_first(outage(), then="FINISHED")]
    child = scripted("child", *steps, tools=[payer(log := [])])
    session = Session(scripted("main", call("child", context="x"), echo, "news", tools=[child]))
    await session.send("refund", key="k")
    assert (await session.approve()).status == "failed"
    assert (await session.send("any news?")).output == "news"
    assert ((await session.send("refund", key="k")).output, log) == ("FINISHED", [1])


async def test_a_hook_that_crashes_on_resume_does_not_use_up_the_approval():
    def lookup(ctx, call):
        if not up:
            raise ConnectionError("the database is down")

    agent = scripted("main", PAY, echo, tools=[payer(log := [])])
    session, up = Session(agent, hooks=[Callbacks(before_tool=lookup)]), True
    await session.send("go")
    up = False
    with pytest.raises(InvalidAnswer, match="database is down"):
        await session.approve()
    up = True
    assert ((await session.approve()).status, log) == ("done", [1])


TOOLS = """
    from retinue import tool

    @tool(approval=True)
    def submit_payment() -> str:
        open("effects", "a").write("x")
        return "PAID"
"""
GOOD = markdown("PAYER", description="Pays.", tools="submit_payment")
TYPOS = [
    GOOD.replace("submit_payment", "submit_paymnt"),
    GOOD.replace("tools: ", "tools: ["),
    GOOD.replace("description", "descripton"),
    GOOD.replace("description", "name: payr\ndescription"),
    GOOD.replace("tools:", "after-turn: sty\ntools:"),
    GOOD[1:],
]


@pytest.mark.parametrize(
    ("typo", "background"), [(typo, False) for typo in TYPOS] + [(typo, True) for typo in TYPOS[:3]]
)
def test_a_typo_in_a_sub_agents_file_does_not_use_up_the_approval(
    tmp_path, server, typo, background
):
    write(tmp_path, {"tools.py": TOOLS, "agents/payer.md": GOOD})
    start = call("Task", prompt="x", subagent_type="payer", run_in_background=background)
    server.scripts = {"PAYER": [call("submit_payment"), "paid"], "": [start, "end", "end"]}
    cli("run", "--trust", "--session", "s", "go", cwd=tmp_path, status=3)
    write(tmp_path, {"agents/payer.md": typo})
    refused = cli("approve", "s", status=None)
    if refused.returncode:  # Some slips are read as they were meant.
        assert refused.returncode == 2 and "payer.md" in refused.stderr.split("error:")[1]
        write(tmp_path, {"agents/payer.md": GOOD})
        assert cli_json("approve", "s")["status"] == "done"
    assert (tmp_path / "effects").read_text() == "x"


class Strict(Model):
    """Like a provider, it refuses a request that is too long, a bad attachment or a banned word."""

    def __init__(self, window=None, first=None):
        self.window, self._first, self.requests = window, first, []

    async def reply(self, request, sink):
        self.requests.append(request)
        text = "".join(message.text for message in request.messages)
        if len(text) // 4 > 128_000:
            raise ContextOverflow("prompt is too long.")
        media = [one.data for message in request.messages for one in message.media]
        if b"bad" in media or "BANNED" in text:
            raise ModelError("HTTP 400: invalid request")
        calls, self._first = (self._first,) if self._first else (), None
        said = "A summary." if request.aside else f"saw {media}"
        return Reply(said, calls, usage=Usage(1, len(text) // 4, 1), model=self.name)


BAD, FINE = Media("image/png", b"bad"), Media("application/pdf", b"fine")


@pytest.mark.parametrize("window", [None, 128_000])
@pytest.mark.parametrize("size", [600_000, 6_000_000])
@pytest.mark.parametrize("earlier", [[], ["hello"]])
@pytest.mark.parametrize("then", ["next", "/compact"])
async def test_a_message_that_is_too_long_fails_alone(window, size, earlier, then):
    session = Session(Agent("main", model=Strict(window)))
    for text in earlier:
        await session.send(text)
    result = await session.send("x" * size)
    assert (result.status, "Send less" in result.error) == ("failed", True)
    assert "nothing to compact" not in (await session.send(then)).output
    assert (await session.send("more")).output == "saw []"


@pytest.mark.parametrize("poison", [("look", [BAD]), ("BANNED", [])])
@pytest.mark.parametrize("hooks", [[], [Callbacks(on_model_error=lambda *_: "Try later.")]])
async def test_a_message_that_the_provider_refuses_fails_alone(poison, hooks):
    model = Strict()
    session = Session(Agent("main", model=model, hooks=hooks))
    await session.send("first", [FINE])
    assert (await session.send(*poison)).output == ("Try later." if hooks else None)
    assert (await session.send("next", [FINE])).output == "saw [b'fine', b'fine']"
    asked = len(model.requests)
    assert (await Session(session.agent, id=session.id).send("more")).status == "done"
    assert len(model.requests) == asked + 1


async def test_a_tools_attachment_that_is_refused_is_left_out_and_the_model_told():
    model = Strict(first=call("shoot"))
    session = Session(Agent("main", model=model, tools=[tool(name="shoot")(lambda: BAD)]))
    assert (await session.send("go", [FINE])).output == "saw [b'fine']"
    assert "provider refused" in model.requests[-1].messages[-1].text


async def test_a_refused_attachment_over_http(server):
    def respond(seen):
        error = json.dumps({"error": {"message": "image dimensions exceed 8000 pixels"}})
        return Raw([error], 400, "application/json") if BAD.base64 in seen.text else "ok"

    server.scripts = {"": respond}
    session = Session(Agent("main"))
    assert "8000 pixels" in (await session.send("look", [BAD])).error
    assert (await session.send("next")).output == "ok"


async def test_compaction_keeps_the_present_requests_attachments_and_names_the_others():
    model = Strict(4000)
    page = tool(name="page")(lambda: "word " * 4000)
    session = Session(Agent("main", model=model, tools=[page]))
    await session.send("earlier", [Media("image/gif", b"old")])
    model._first = call("page")
    assert (await session.send("read this", [FINE])).output == "saw [b'fine']"
    assert "attachments (image/gif) are no longer shown" in model.requests[-1].messages[0].text


async def test_a_flow_that_notes_an_outage_in_the_state_can_still_be_resumed():
    writer = scripted("writer", fails_first(outage(), then="written"), output_key="text")

    @flow
    async def job(ctx: Context, task: str) -> str:
        try:
            await ctx.call(writer, task)
        except CallFailed as error:
            ctx.state["error"] = error.status
            raise
        return ctx.state["text"]

    await Session(job, id="s").send("go")
    assert (await Session(job, id="s").resume()).output == "written"
    assert await Session(job, id="s").state() == {"error": "failed", "text": "written"}


async def test_a_refused_message_does_not_break_the_turn_that_waits():
    model = Strict(first=PAY)
    session = Session(Agent("main", model=model, tools=[payer([])]))
    await session.send("refund")
    assert (await session.send("BANNED")).status == "failed"
    assert (await session.approve()).status == "done"
    assert (await session.resume()).status == "failed"
    assert (await session.send("any news?")).status == "done"
    assert "paid 1.0" in str(model.requests[-1].messages)


async def test_a_reply_that_the_provider_refuses_as_input_is_left_out():
    model = Strict()
    session = Session(Agent("main", model=model))
    for text in ("KEEP", "hello"):
        await session.send(text)
    rude = Callbacks(after_model=lambda *_: "BANNED")
    await Session(session.agent, id=session.id, hooks=[rude]).send("translate")
    assert [(await session.send(text)).status for text in "ab"] == ["failed", "done"]
    assert model.requests[-1].messages[0].text == "KEEP"
