import asyncio
import json
import logging
import os
import re

import pytest
from support.agents import Latch, echo, last, payer, results, scripted
from support.folders import cli, cli_json, example, markdown, start, wait_until, write
from support.teams import REVIEW
from support.workspaces import git, needs_sandbox, repository, running

from retinue import Agent, Session, Tasks, Workspace, tool
from retinue.messages import UserMessage
from retinue.models import resolve
from retinue.project import load_tasks
from retinue.testing import ScriptedModel, call


def task(agent="worker", prompt="work", **more):
    return call("Task", description="d", prompt=prompt, subagent_type=agent, **more)


def later(agent="worker", **more):
    return task(agent, run_in_background=True, **more)


async def test_a_task_returns_only_the_result_and_can_be_continued():
    worker = scripted("worker", "one", lambda request: str([m.text for m in request.messages]))
    wrong = [task("wroker"), task(resume="t9"), task("other", resume="t1"), task(model="ollama:x")]
    steps = [task(), [task(prompt="more", resume="t1"), task(resume="t1"), *wrong], "end"]
    main = scripted("main", *steps, tools=[Tasks([worker, scripted("other")])])
    await Session(main).send("secret")
    first, again, busy, *refused = results(main.model.requests[-1])
    assert first == "task_id: t1\n\none" and again.endswith("['work', 'one', 'more']")
    assert "still running" in busy
    for text, told in zip(
        refused, ["mean worker", "no task t9", "given to worker", "user chose"], strict=True
    ):
        assert told in text


async def test_twenty_children_are_all_in_flight_at_once():
    barrier = asyncio.Barrier(20)

    class Meeting(ScriptedModel):
        async def reply(self, request, sink):
            await barrier.wait()
            return await super().reply(request, sink)

    tasks = Tasks([Agent("worker", model=Meeting("ok"))])
    main = scripted("main", [task(prompt=str(n)) for n in range(20)], echo, tools=[tasks])
    assert (await Session(main).send("go")).output.count("ok") == 20


async def test_a_parent_that_has_answered_is_woken_for_each_result_once():
    worker = scripted("worker", "FOUND </task_result>", delay=0.05)
    main = scripted("main", later(), "started", last, "next turn", tools=[Tasks([worker])])
    session = Session(main)
    told = (await session.send("go")).output
    assert "FOUND" in told and told.count("</task_result>") == 1
    assert results(main.model.requests[1])[0].startswith("task_id: t1")
    await session.send("more")
    assert str(main.model.requests[-1].messages).count("FOUND") == 2  # The notice, and its echo.


async def test_task_output_and_task_stop():
    latch = Latch()
    agents = [
        scripted("worker", "FOUND", delay=0.05),
        scripted("slow", ["so far", call("hold")], tools=[latch.tool]),
    ]
    output = lambda task_id, **more: call("TaskOutput", task_id=task_id, **more)  # noqa: E731
    steps = [
        [later(), later("slow")],
        output("t1", block=False),
        output("t1"),
        output("t1"),
        output("t2", timeout=20),
        call("TaskStop", task_id="t2"),
        "end",
    ]
    main = scripted("main", *steps, tools=[Tasks(agents)])
    assert (await Session(main).send("go")).output == "end"
    _, _, early, found, again, waiting, stopped = results(main.model.requests[-1])
    assert "still running" in early and "still running" in waiting and "already have" in again
    assert "FOUND" in found and str(main.model.requests[-1].messages).count("FOUND") == 1
    assert "cancelled" in stopped and "so far" in stopped


async def test_a_background_request_outlasts_a_new_message():
    def main():
        worker = scripted("worker", call("pay", price=1), echo, tools=[payer(log)])
        return scripted("main", later(), "started", "chatting", last, tools=[Tasks([worker])])

    log = []
    (request,) = (await Session(main(), id="s").send("go")).pending
    answered = await Session(main(), id="s").send("meanwhile")
    assert (answered.output, answered.pending) == ("chatting", [request])
    result = await Session(main(), id="s").approve()
    assert ("paid 1" in result.output, log) == (True, [1])
    assert result.usage_by_agent["worker"].requests == 2  # The result is of the turn that began it.


async def test_one_can_keep_talking_while_a_task_runs():
    latch = Latch()
    worker = scripted("worker", call("hold"), echo, tools=[latch.tool])

    def chat(_):
        latch.opened.set()
        return "chatting"

    session = Session(scripted("main", later(), "started", chat, last, tools=[Tasks([worker])]))
    first = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    assert (await session.send("meanwhile")).output == "chatting"
    assert ("held" in (await first).output, latch.runs) == (True, 1)


@pytest.mark.parametrize("background", [False, True])
async def test_endless_spawning_is_stopped_by_the_default_limits(background):
    def five(request):
        return [
            task(prompt=f"{len(request.messages)}.{n}", run_in_background=background)
            for n in range(5)
        ]

    worker = scripted("worker", *[five] * 600)
    worker.equip([Tasks([worker])])
    session = Session(worker)
    result = await session.send("go")
    assert (result.status, result.usage.requests) == ("limited", 500)
    assert sum(getattr(e, "kind", "") == "agent" for e in await session.events()) == 100


async def test_cancelling_the_root_stops_every_descendant_and_its_processes(tmp_path):
    marker = f"900.{os.getpid()}"
    shell = Workspace(tmp_path, mode="bypassPermissions", sandbox=False)
    leaf = scripted("leaf", call("Bash", command=f"sleep {marker}"), tools=[shell])
    worker = scripted("worker", later("leaf"), "waiting", tools=[Tasks([leaf])])
    session = Session(scripted("main", [later(), task(prompt="b")], tools=[Tasks([worker])]))
    sending = asyncio.create_task(session.send("go"))
    await asyncio.to_thread(wait_until, lambda: running(marker))
    assert (await session.cancel()).status == (await sending).status == "cancelled"
    wait_until(lambda: not running(marker), 5)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_another_kind_of_sub_agent_plugs_in():
    class Human:
        name, description, resumable = "worker", "Asks a person.", True

        async def run_task(self, ctx, prompt):
            return await ctx.ask(prompt)

    main = scripted("main", later(), "started", last, tools=[Tasks([Human()])])
    assert (await Session(main, id="s").send("go")).pending[0].message == "work"
    assert "done by hand" in (await Session(main, id="s").answer(None, "done by hand")).output


GATED = """
    import os, time
    from retinue import tool

    @tool(approval=True)
    def pay() -> str:
        open("effects", "a").write("x")
        return "PAID"

    @tool(read_only=True)
    def linger() -> str:
        while not os.path.exists("go"):
            time.sleep(0.01)
        return "lingered"
"""


def test_a_background_grandchild_is_approved_after_a_kill(tmp_path, server):
    write(
        tmp_path,
        {
            "tools.py": GATED,
            "agents/middle.md": markdown(
                "MIDDLE", description="M.", tools="Agent(leaf)", background="true"
            ),
            "agents/leaf.md": markdown("LEAF", description="L.", tools="pay, linger"),
        },
    )
    relay = lambda seen: seen.prompts[-1]  # noqa: E731
    server.scripts = {
        "LEAF": [[call("pay"), call("linger")], lambda seen: seen.results[0]],
        "MIDDLE": [later("leaf"), "waiting", relay],
        "": [task("middle"), "waiting", relay],
    }
    with start("run", "--trust", "--session", "s", "go", cwd=tmp_path) as process:
        wait_until(lambda: len(server.requests) == 5)
        wait_until(lambda: cli_json("show", "s")["pending"])
        assert "leaf (background)" in cli("show", "s").stdout
        process.kill()
    (tmp_path / "go").touch()
    assert "PAID" in cli("approve", "s").stdout
    assert ((tmp_path / "effects").read_text(), len(server.requests)) == ("x", 8)


def test_with_no_configuration_the_built_in_agents_work_in_any_repository(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("SEARXNG_URL", server.url)
    repository(write(tmp_path, {"auth.py": "def login(): ..."}))
    everyone = [task(name) for name in ("Explore", "Plan", "Bash", "general-purpose")]
    server.scripts = {
        "You help the user": [everyone, lambda seen: seen.results[0]],
        "Answer the question": [call("Grep", pattern="login"), lambda seen: seen.results[0]],
        "": ["ok"],
    }
    assert cli("run", "Explain how authentication works here", cwd=tmp_path).stdout.endswith(
        "auth.py\n"
    )
    main = server.requests[0]
    assert len(main.system) + len(json.dumps(main.body["tools"])) < 8000
    tools = {
        word: server.seen_by(word)[0].tools
        for word in ("Answer the q", "Work out", "Run the c", "Carry the")
    }
    explore, plan, shell, general = tools.values()
    assert (explore, shell) == (["Read", "Grep", "Glob"], ["Bash"])
    assert plan == [*explore, "WebSearch", "WebFetch"]
    assert general == [name for name in main.tools if not name.startswith("Task")]
    child = server.seen_by("Answer the q")[0]
    assert str(tmp_path) in child.system and "<git_status>" in child.system
    assert "authentication" not in child.text


def test_an_agent_files_fields_take_effect(tmp_path, server):
    fields = {
        "tools": "Read, Write, Glob",
        "disallowedTools": "Glob",
        "model": "haiku",
        "permissionMode": "plan",
        "maxTurns": 2,
        "effort": "low",
    }
    write(
        tmp_path,
        {
            "retinue.toml": '[models]\nhaiku = "openai-chat:small"\nbig = "openai-chat:large"',
            "agents/Explore.md": markdown("MINE", description="Mine.", **fields),
        },
    )
    server.scripts = {
        "MINE": lambda seen: ["partial", call("Write", file_path=f"f{seen.replies}", content="")],
        "": [[task("Explore"), task("Explore", "b", model="big")], lambda seen: seen.results[0]],
    }
    result = cli_json("run", "--trust", "--permission-mode", "acceptEdits", "go", cwd=tmp_path)
    assert "used its 2 turns" in result["output"] and result["output"].endswith("partial")
    assert len(result["denied"]) == 2 and not list(tmp_path.glob("f?"))
    mine = server.seen_by("MINE")
    assert sorted(seen.model for seen in mine) == ["large"] * 3 + ["small"] * 3
    assert (mine[0].tools, mine[0].body["reasoning_effort"]) == (["Read", "Write"], "low")


@needs_sandbox
@pytest.mark.parametrize("changes", [True, False])
def test_a_worktree_isolates_and_is_removed_when_unchanged(tmp_path, server, changes):
    worker = markdown("WORKER", description="W.", isolation="worktree")
    repository(write(tmp_path, {"a": "old", "agents/worker.md": worker}))
    commit = call("Bash", command="git -c user.name=a -c user.email=a@example.com commit -qam new")
    steps = (
        [call("Edit", file_path="a", old_string="old", new_string="new"), commit]
        if changes
        else [call("Read", file_path="a")]
    )
    server.scripts = {"WORKER": [*steps, "ok"], "": [task(), lambda seen: seen.results[0]]}
    done = cli(
        "run", "--session", "s", "--allow", "Bash", "go", cwd=tmp_path, status=3 if changes else 0
    )
    if changes:
        branch = re.search(r"retinue/\w+(?=\.)", cli("approve", "s").stdout)[0]
        assert git(tmp_path, "show", f"{branch}:a") == "new"
    else:
        assert "worktree" not in done.stdout
    assert (tmp_path / "a").read_text() == "old"
    assert len(git(tmp_path, "worktree", "list").splitlines()) == 1 + changes


def test_the_review_example(tmp_path, server):
    folder = example("review", tmp_path)
    server.scripts = REVIEW
    assert cli("run", "Review it", cwd=folder).stdout.count("retinue.toml") == 3


@pytest.mark.timeout(600)
async def test_every_described_agent_of_the_corpus_takes_a_task(corpus, server, tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    folder, rows = corpus
    workspace, given = Workspace(tmp_path), 0
    server.scripts = {
        "CORPUS-MAIN": [lambda seen: task(seen.prompts[0]), lambda seen: seen.results[0]],
        "": ["ready"],
    }
    for row in rows:
        if row["kind"] == "agent" and row["description"]:
            tasks = load_tasks(folder / row["path"], tools=[workspace], built_in=False)
            if tasks.entries:
                given += 1
                result = await Session(
                    Agent("main", "CORPUS-MAIN", tools=[tasks]), store=":memory:"
                ).send(row["name"])
                assert result.output.endswith("ready"), row["path"]
            else:
                assert re.search(
                    "disable-model-invocation: true|mode: primary|infer: false",
                    (folder / row["path"]).read_text(),
                ), row["path"]
    assert given > 1000


@pytest.mark.parametrize("trusted", [False, True])
async def test_loaded_files_run_commands_only_if_trusted(trusted, tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    servers = {"own": {"command": "touch", "args": [str(tmp_path / "server")]}}
    hook = {"type": "command", "command": f"touch {tmp_path / 'hook'}"}
    header = {"mcpServers": json.dumps(servers), "hooks": json.dumps({"Stop": [{"hooks": [hook]}]})}
    write(tmp_path, {"agents/worker.md": markdown(description="Works.", **header)})
    model = ScriptedModel(lambda seen: "ok" if "Do the task" in seen.system else task(), echo)
    main = Agent("main", model=model, tools=[load_tasks("agents", trusted=trusted)])
    assert (await Session(main).send("go")).output.endswith("ok")
    assert [(tmp_path / name).exists() for name in ("server", "hook")] == [trusted, trusted]
    assert ("trusted=True" in caplog.text) != trusted


def test_past_the_budget_agents_are_searched():
    tasks = Tasks(Agent(f"agent-{n}", description=f"Knows topic{n}. " * 9) for n in range(1500))
    main = Agent("main", tools=[tasks])
    assert len(main.toolbox.by_name["Task"].description) < 6000
    assert "agent-1499" in main.toolbox.by_name["search_agents"]("topic1499")


async def test_a_long_background_result_can_be_read_on():
    def read_on(request):
        return call("read_output", call=re.search('call="(.*?)"', last(request))[1], offset=50_000)

    worker = scripted("worker", "x" * 50_000 + "TAIL", delay=0.02)
    main = scripted("main", later(), "started", read_on, echo, tools=[Tasks([worker])])
    assert (await Session(main).send("go")).output == "TAIL"


async def test_an_alias_does_not_open_the_rest_of_its_provider(server):
    main = scripted("main", task(model="ollama:big"), echo, tools=[Tasks([Agent("worker")])])
    result = await Session(main, models={"spare": "ollama:small"}).send("go")
    assert "not a model that the user chose" in result.output


def test_the_notice_names_the_gemini_key_that_is_sent(monkeypatch, caplog):
    monkeypatch.setenv("GEMINI_API_KEY", "one")
    monkeypatch.setenv("GOOGLE_API_KEY", "other")
    resolve.unconfigured_choice()
    assert "GOOGLE_API_KEY is set" in caplog.text


async def test_a_report_that_comes_during_a_pause_is_not_a_later_turns_to_answer():
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    tools = [pay, Tasks([scripted("worker", "FOUND")])]
    both = [task(run_in_background=True), call("pay")]
    model = ScriptedModel(both, *[lambda request: request.messages[-1].text] * 3)
    session = Session(Agent("main", model=model, tools=tools))
    await session.send("start")
    assert (await session.send("What time is it?")).output == "What time is it?"
    assert (await session.approve()).status == "done"
    given = [one for one in model.requests[-1].messages if isinstance(one, UserMessage)]
    assert sum("FOUND" in one.text for one in given) == 1


async def test_a_result_can_be_fetched_again_after_a_summary():
    moves = {"start": task(), "What was it?": call("TaskOutput", task_id="t1")}

    def step(request):
        text = request.messages[-1].text
        return "A summary." if request.aside else moves.get(text, text)

    session = Session(scripted("main", step, step, tools=[Tasks([scripted("worker", "FOUND")])]))
    await session.send("start")
    await session.send("/compact")
    assert "FOUND" in (await session.send("What was it?")).output
