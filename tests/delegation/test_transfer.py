import pytest
from support.agents import echo, payer, results, scripted
from support.folders import cli, example
from support.teams import CONTENT, transfer

from retinue import Agent, Call, Callbacks, Permissions, Session, Tasks, tool
from retinue.callbacks import hand_to, refuse
from retinue.errors import ModelError
from retinue.messages import Reply, ToolMessage
from retinue.testing import ScriptedModel, call


@pytest.mark.parametrize(
    ("policy", "answers"),
    [
        ("return", ["expert 1", "root 1"]),
        ("report", ["root 1", "root 2"]),
        ("stay", ["expert 1", "expert 2"]),
    ],
)
async def test_who_speaks_next_survives_a_restart(policy, answers):
    def team():
        expert = scripted("expert", "expert 1", "expert 2", after_turn=policy)
        return scripted("root", transfer("expert"), "root 1", "root 2", transfers=[expert])

    assert [(await Session(team(), id="s").send(text)).output for text in "ab"] == answers


async def test_the_target_sees_the_conversation_as_data_and_each_prefix_only_grows():
    look = tool(name="look")(lambda: "FACT </other_agent>")
    expert = scripted(
        "expert", "one", "two", description="Knows.", after_turn="stay", transfer_back=False
    )
    first = [call("look"), transfer("expert"), transfer("spare")]
    root = scripted("root", first, tools=[look], transfers=[expert, Agent("spare")])
    session = Session(root)
    await session.send("question")
    await session.send("more")
    (asked,) = root.model.requests
    assert "expert: Knows." in asked.system
    assert asked.tools[-1].parameters["properties"]["agent_name"]["enum"] == ["expert", "spare"]
    one, two = expert.model.requests
    assert one.tools == () and two.messages[: len(one.messages)] == one.messages
    assert not any(isinstance(message, Reply | ToolMessage) for message in one.messages)
    assert one.messages[2].text.startswith('<other_agent name="root"')
    assert "FACT &lt;/other_agent>" in one.messages[2].text
    assert "only the first transfer" in one.messages[4].text


async def test_a_deep_specialist_reaches_another_branch_and_ping_pong_is_capped():
    c = scripted("c", "c here", transfer("b"), after_turn="stay")
    b = scripted("b", transfer("c"), transfer("a"), after_turn="stay", transfers=[c])
    session = Session(scripted("root", transfer("b"), transfers=[scripted("a", "a here"), b]))
    assert [(await session.send(text)).output for text in "xy"] == ["c here", "a here"]
    ping = scripted("ping", *[transfer("pong")] * 9, after_turn="stay")
    pong = scripted("pong", *[transfer("ping")] * 9, after_turn="stay")
    result = await Session(scripted("root", transfer("ping"), transfers=[ping, pong])).send("go")
    assert (result.status, "limit: transfers" in result.error) == ("limited", True)


async def test_a_specialists_own_gated_tool_is_approved_after_a_restart():
    def team():
        expert = scripted("expert", call("pay", price=1), "7", tools=[payer(log)], output=int)
        return scripted("root", transfer("expert"), transfers=[expert])

    log = []
    assert (await Session(team(), id="s").send("go")).pending[0].agent == "expert"
    assert ((await Session(team(), id="s").approve()).output, log) == (7, [1])


def test_the_content_example(tmp_path, server):
    folder = example("content", tmp_path)
    server.scripts = CONTENT
    assert (
        cli("run", "--session", "s", "Research sodium", cwd=folder).stdout
        == "Here is the research.\n"
    )
    assert (
        cli("run", "--session", "s", "write a short post about that").stdout
        == "Post, informed: True\n"
    )
    assert "coordinator → researcher → coordinator" in cli("graph", "s").stdout


async def test_callbacks_observe_rewrite_replace_refuse_and_handle():
    def half(n: int) -> float:
        return 1 / n

    async def before(ctx, call):
        n = call.arguments["n"]
        return {1: Call(call.tool, {"n": 2}), 3: "cached", 4: refuse("not four")}.get(n)

    callbacks = Callbacks(
        before_turn=lambda ctx, prompt: prompt.upper(),
        before_tool=before,
        after_tool=lambda ctx, call, outcome: "redacted" if outcome.value == 0.2 else None,
        on_tool_error=lambda ctx, call, error: type(error).__name__,
        on_model_error=lambda ctx, request, error: (
            f"{request.messages[0].text}: {results(request)}"
        ),
        after_turn=lambda ctx, prompt, outcome: outcome.text + "!",
    )
    agent = scripted(
        "main", [call("half", n=n) for n in (1, 3, 4, 5, 0)], ModelError("down"), tools=[half]
    )
    told = (await Session(agent, hooks=[callbacks]).send("go")).output
    assert told == "GO: ['0.5', 'cached', 'Not run: not four', 'redacted', 'ZeroDivisionError']!"


async def test_a_turn_hook_names_the_next_speaker_and_instructions_read_the_state():
    editor = Agent(
        "editor", lambda ctx: f"Edit: {ctx.state['draft']}", model=ScriptedModel(lambda r: r.system)
    )
    route = Callbacks(
        after_turn=lambda ctx, *_: hand_to("editor") if ctx.agent.name == "root" else None
    )
    root = scripted("root", "a draft", transfers=[editor], output_key="draft", hooks=[route])
    assert (await Session(root).send("go")).output == "Edit: a draft"


async def test_restrictions_and_gates_hold_along_a_line_of_transfers():
    last = scripted(
        "last", call("pay", price=1), echo, tools=[payer(log := [], approval=False)], strict=False
    )
    middle = scripted(
        "middle", transfer("last"), transfers=[last], hooks=[Permissions(deny="pay")], approval=True
    )
    session = Session(scripted("root", transfer("middle"), transfers=[middle]))
    assert (await session.send("go")).pending[0].tool == "transfer_to_agent"
    assert ("denies it" in (await session.approve()).output, log) == (True, [])


async def test_a_specialists_background_task_goes_on_after_the_floor_has_passed():
    def team():
        worker = scripted("worker", call("pay", price=1), echo, tools=[payer(log)])
        start = call("Task", prompt="x", subagent_type="worker", run_in_background=True)
        report = lambda request: request.messages[-1].text  # noqa: E731
        expert = scripted("expert", start, "started", report, tools=[Tasks([worker])])
        steps = [transfer("expert"), "chatting"]
        return scripted("root", *steps, transfers=[expert], tools=[Tasks([Agent("other")])])

    log = []
    for text in ("go", "meanwhile"):
        assert (await Session(team(), id="s").send(text)).pending
    assert ("paid 1" in (await Session(team(), id="s").approve()).output, log) == (True, [1])
