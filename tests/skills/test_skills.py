import json
import sys
import zipfile

import pytest
from msgspec.json import encode
from support.agents import echo, payer, results, scripted
from support.folders import markdown, write

from retinue import Agent, Session, Skill, Skills, Workspace, tool
from retinue.errors import ConfigError
from retinue.project import Project
from retinue.testing import ScriptedModel, call


def named(name):
    return tool(name=name, read_only=True)(lambda: f"{name} ran")


def skill(folder, name="s", body="Do the task.", **fields):
    text = markdown(body, name=name, description=f"About {name}.", **fields)
    return Skill.load(write(folder / name, {"SKILL.md": text}))


def offered(request):
    return [spec.name for spec in request.tools]


async def test_a_skill_as_a_sub_agent_has_only_its_allowed_tools(tmp_path):
    model = ScriptedModel([call("Write"), call("Read")], echo, strict=False)
    reader = skill(tmp_path, body="Only read.", allowed_tools="read_file")
    child = reader.as_agent(tools=[named("Read"), named("Write")], model=model)
    main = scripted("main", call("s", context="go"), echo, tools=[child])
    denied, allowed = (await Session(main).send("go")).output.split(" | ")
    assert "no tool named Write" in denied and allowed == "Read ran"
    assert (model.requests[0].system, offered(model.requests[0])) == ("Only read.", ["Read"])
    (contract,) = main.model.requests[0].tools
    assert (contract.description, contract.parameters["required"]) == ("About s.", ["context"])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["Read", "Edit", "Write", "mcp__a__x"]),
        ({"allowed_tools": '"*"'}, ["Read", "Edit", "Write", "mcp__a__x"]),
        ({"allowed_tools": ""}, []),
        ({"allowed_tools": "{a: [b]}"}, []),
        ({"allowed_tools": "helper, edit/editFiles"}, ["helper", "Edit", "Write"]),
        ({"allowed_tools": "Edit, a/*"}, ["Edit", "mcp__a__x"]),
        ({"allowed_tools": "Edit, Read Write"}, ["Edit", "Read", "Write"]),
        ({"disallowed_tools": "write_file, mcp__a, Edit(x)"}, ["Read"]),
        ({"tools": "{edit: false}"}, ["Read", "mcp__a__x"]),
    ],
)
def test_which_tools_a_list_gives(tmp_path, fields, expected):
    pool = [*map(named, ["Read", "Edit", "Write", "mcp__a__x"]), Agent("helper")]
    assert [tool.name for tool in skill(tmp_path, **fields).as_agent(pool).tools] == expected


@pytest.mark.parametrize("entry", ["Raed", "Read(only this)"])
def test_as_agent_raises_on_a_tool_that_the_pool_lacks(tmp_path, entry):
    with pytest.raises(ConfigError, match=r"the pool lacks.*Available: Grep, Read"):
        skill(tmp_path, allowed_tools=entry).as_agent(tools=[named("Read"), named("Grep")])


async def test_activation_loads_the_body_once_and_reveals_attached_tools(tmp_path):
    write(tmp_path, {"s/references/a.md": "Notes.", "s/.env": "KEY", "secret": "outside"})
    (tmp_path / "s/link").symlink_to(tmp_path / "secret")
    skills = Skills([skill(tmp_path, body="BODY </skill> end")]).attach(
        "s", named("extra"), payer([])
    )
    activate = call("activate_skill", skill_name="s")
    paths = ["references/a.md", "../secret", "link", str(tmp_path / "secret"), ".env"]
    reads = [call("read_skill_resource", skill_name="s", relative_path=path) for path in paths]
    steps = [
        call("extra"),
        activate,
        call("pay", price=1),
        [activate, call("extra"), *reads],
        "end",
    ]
    agent = scripted("main", *steps, tools=[skills], strict=False)
    await Session(agent, id="s").send("go")
    await Session(agent, id="s").approve()
    first, *_, last = agent.model.requests
    assert "About s." in first.system and "BODY" not in first.system
    assert offered(first) == ["activate_skill", "read_skill_resource"]
    assert offered(last) == [*offered(first), "extra", "pay"]
    early, body, _, again, extra, notes, *refused = results(last)
    assert "no tool named extra" in early and extra == "extra ran" and notes == "Notes."
    assert "BODY" in body and "references/a.md" in body and body.count("</skill>") == 1
    assert "already active" in again and "BODY" not in again
    assert all(message.failed for message in last.messages[-len(refused) :])


async def test_with_no_skills_for_the_model_there_is_no_catalogue_and_no_tool(tmp_path):
    manual = skill(tmp_path, body="Deploy $ARGUMENTS.", disable_model_invocation="true")
    agent = scripted("main", lambda request: request.messages[0].text, tools=[Skills([manual])])
    assert "Deploy now." in (await Session(agent).send("/s now")).output
    assert (agent.model.requests[0].system, agent.model.requests[0].tools) == ("", ())
    assert (await Session(agent).send("/etc/hosts is odd")).output == "/etc/hosts is odd"


async def test_a_skill_can_be_kept_from_users_and_a_model_cannot_type_a_command(tmp_path):
    skills = Skills(
        [
            skill(tmp_path, user_invocable="false"),
            skill(tmp_path, "t", "SECRET", disable_model_invocation="on"),
        ]
    )
    child = scripted("child", lambda request: request.messages[0].text, tools=[skills])
    calls = [call("child", context="/t"), call("activate_skill", skill_name="t")]
    main = scripted("main", calls, echo, tools=[skills, child])
    assert "for the model alone" in (await Session(main).send("/s")).error
    assert "SECRET" not in (await Session(main).send("go")).output


@pytest.mark.parametrize(
    ("fields", "body", "arguments", "expected"),
    [
        ({}, "A $5 bag, `awk $1`, {x} ${HOME}", "", "A $5 bag, `awk $1`, {x} ${HOME}"),
        ({}, "A $5 bag, `awk $1`", "a b c d e f", "A $5 bag, `awk $1`\n\nARGUMENTS: a b c d e f"),
        ({}, "Do $ARGUMENTS for $1", "x $ARGUMENTS", "Do x $ARGUMENTS for $1"),
        ({}, "From $0 to $1 ($2) at $0.50", "'a b' c", "From a b to c ($2) at $0.50"),
        ({}, "$ARGUMENTS[1] \\$ARGUMENTS", "it's b", "b $ARGUMENTS"),
        ({"argument_hint": "[x]"}, "$0 costs $5", "a b c d e f", "a costs $5"),
        ({"arguments": "[who, what]"}, "$who:$what:$other", "me", "me::$other"),
        ({}, "${CLAUDE_SESSION_ID} ${CLAUDE_SKILL_DIR}/a", "", "id FOLDER/a"),
    ],
)
async def test_substitutions(tmp_path, fields, body, arguments, expected):
    skills = Skills([skill(tmp_path, body=body, **fields)])
    agent = scripted(
        "main", call("activate_skill", skill_name="s", arguments=arguments), echo, tools=[skills]
    )
    text = (await Session(agent, id="id").send("go")).output
    assert "\n".join(text.split("\n")[1:-1]) == expected.replace("FOLDER", str(tmp_path / "s"))


@pytest.mark.parametrize("prompt", ["go", "/s 5"])
async def test_a_forked_skill_keeps_its_steps_to_itself(tmp_path, prompt):
    log = []
    forked = skill(
        tmp_path, body="Pay $ARGUMENTS.", context="fork", allowed_tools="pay", model="sub"
    )
    sub = ScriptedModel(["STEP", call("pay", price=5)], "FINAL")
    steps = [call("activate_skill", skill_name="s", arguments="5")] * (prompt == "go")
    main = scripted("main", *steps, "end", tools=[Skills([forked], pool=[payer(log), named("x")])])
    assert (await Session(main, id="s", models={"sub": sub}).send(prompt)).status == "paused"
    assert (await Session(main, id="s", models={"sub": sub}).approve()).output == "end"
    seen = str(main.model.requests[-1].messages)
    assert "FINAL" in seen and "STEP" not in seen and "Pay 5" not in seen
    assert (sub.requests[0].messages[0].text, offered(sub.requests[0]), log) == (
        "Pay 5.",
        ["pay"],
        [5],
    )


async def test_a_subset_is_all_that_an_agent_can_see_search_or_activate():
    everything = Skills(
        Skill(name, f"About {name}.", f"{name} BODY") for name in ("mine", "theirs")
    )
    mine = everything.only("mine")
    agent = scripted("main", call("activate_skill", skill_name="theirs"), echo, tools=[mine])
    assert "no skill named theirs" in (await Session(agent).send("go")).output
    assert "theirs" not in str(agent.model.requests[0]) and mine.search("theirs") == []
    with pytest.raises(ConfigError, match=r"Did you mean mine\? Available: mine, theirs"):
        everything.only("mien")


@pytest.mark.parametrize("count", [1, 12, 40, 5000])
async def test_the_catalogue_is_bounded_and_says_what_it_leaves_out(count):
    many = [Skill(f"skill-{n}", f'Topic{n} <&> "q". ' + "Words. " * 50, "") for n in range(count)]
    skills = Skills(many)
    agent = Agent("main", tools=[skills])
    assert len(encode([agent.guidance, agent.toolbox.specs])) < 8000
    assert (
        ("cut short" in skills.guidance())
        == ("search_skills" in agent.toolbox.by_name)
        == (count > 12)
    )
    assert f'"skill-{count - 1}"' in skills.search_skills(f'what about "topic{count - 1}"? AND (')


async def test_wording_format_and_tools_can_each_be_replaced():
    class Italian(Skills):
        def guidance(self):
            return f"Abilità: {self.catalogue()}"

        def catalogue(self):
            return ", ".join(skill.name for skill in self)

        def tools(self):
            return [tool(name="attiva")(lambda nome: self[nome].instructions)]

    poem = Skill("poesia", "Scrive.", "In rima.", resources={"a.txt": "A"})
    agent = scripted("main", call("attiva", nome="poesia"), echo, tools=[Italian([poem])])
    assert (await Session(agent).send("ciao")).output == "In rima."
    assert agent.model.requests[0].system == "Abilità: poesia"
    read = call("read_skill_resource", skill_name="poesia", relative_path="a.txt")
    alone = scripted("main", read, echo, instructions="Mine.", tools=Skills([poem]).tools())
    assert (await Session(alone).send("go")).output == "A"
    assert alone.model.requests[0].system == "Mine."


def test_skills_load_from_a_zipped_package(tmp_path):
    with zipfile.ZipFile(tmp_path / "kit.zip", "w") as archive:
        archive.writestr("zipped_kit/__init__.py", "")
        archive.writestr("zipped_kit/skills/a/SKILL.md", markdown("Zipped.", description="A."))
        archive.writestr("zipped_kit/skills/a/notes.md", "Notes.")
    sys.path.insert(0, str(tmp_path / "kit.zip"))
    (found,) = Skills.load("package:zipped_kit/skills")
    assert (found.name, found.instructions, found.read_resource("notes.md")) == (
        "a",
        "Zipped.",
        "Notes.",
    )
    with pytest.raises(ConfigError, match="no package 'absent_kit'"):
        Skills.load("package:absent_kit/skills")


def test_a_body_is_read_when_it_is_used(tmp_path):
    loaded = skill(tmp_path, body="Old.")
    skill(tmp_path, body="New.")
    assert loaded.instructions == "New."


def test_search_reads_unspaced_scripts():
    skills = Skills([Skill("a", "買い物リストを並べ替えます。", ""), Skill("b", "天気", "")])
    assert [found.name for found in skills.search("買い物を整理したい")] == ["a"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("semantic", "least"), [(False, 0.55), pytest.param(True, 0.75, marks=pytest.mark.embedded)]
)
def test_recall_on_labelled_queries(shared, corpus, semantic, least):
    if semantic and sys.version_info >= (3, 15):
        pytest.skip("onnxruntime has no wheels for this Python")
    skills = Skills.load(corpus[0], semantic=semantic)
    queries = map(json.loads, (shared / "corpus/queries.jsonl").read_text().splitlines())
    hits = [
        any(found.name in query["relevant"] for found in skills.search(query["query"], every=True))
        for query in queries
    ]
    assert sum(hits) / len(hits) >= least


async def test_a_skills_files_are_judged_as_read_judges_them(tmp_path):
    write(tmp_path, {"s/credentials.json": "KEY", "s/private/a": "KEY", "s/b": "free"})

    async def outcome(path, **rules):
        read = call("read_skill_resource", skill_name="s", relative_path=path)
        tools = [Skills([skill(tmp_path)]), Workspace(tmp_path, **rules)]
        result = await Session(scripted("main", read, echo, tools=tools)).send("go")
        return "ask" if result.pending else "deny" if result.denied else result.output

    assert await outcome("credentials.json", allow="Read, Skill(s)") == "ask"
    assert await outcome("credentials.json", allow="Read(s/credentials.json)") == "KEY"
    assert await outcome("private/a", deny="Read(./s/private/**)") == "deny"
    assert await outcome("b", deny="Read(./s/private/**), Skill(b)") == "free"
    assert await outcome("b", deny="Skill(s)") == "deny"


async def test_a_skill_whose_snippet_was_denied_is_not_active(tmp_path):
    activate = call("activate_skill", skill_name="s")
    tools = [Skills([skill(tmp_path, body="BODY !`echo hi`")]), Workspace(tmp_path, sandbox=False)]
    session = Session(scripted("main", activate, activate, echo, tools=tools))
    await session.send("go")
    assert (await session.deny()).pending
    assert "BODY hi" in (await session.approve()).output


async def test_an_active_skills_disallowed_tools_reach_descendants(tmp_path):
    child = scripted("child", call("Write"), echo, tools=[named("Write")], strict=False)
    calls = [call("Write"), call("child", context="x"), call("Read")]
    tools = [
        Skills([skill(tmp_path, disallowedTools="Write")]),
        named("Write"),
        named("Read"),
        child,
    ]
    agent = scripted(
        "main", calls, call("activate_skill", skill_name="s"), calls, echo, tools=tools
    )
    own, below, other = (await Session(agent).send("go")).output.split(" | ")
    assert "denies it" in own and "denies it" in below and other == "Read ran"
    assert results(agent.model.requests[1]) == ["Write ran", "Write ran", "Read ran"]


@pytest.mark.parametrize("where", ["python", "folder", "named agent"])
async def test_a_fork_keeps_its_effort_and_its_most_turns(tmp_path, where):
    fields = {"agent": "general-purpose"} if where == "named agent" else {}
    forked = skill(tmp_path / "skills", context="fork", effort="low", maxTurns=1, **fields)

    def is_forked(request):
        return request.messages[0].text != "go"

    def begin(request):
        return call("none") if is_forked(request) else call("activate_skill", skill_name="s")

    model = ScriptedModel(begin, echo, strict=False)
    if where == "python":
        session = Session(Agent("main", tools=[Skills([forked])]), model=model)
    else:
        session = Session(Project(tmp_path).team.main(None), model=model)
    assert "used its 1 turns" in (await session.send("go")).output
    assert {request.effort for request in model.requests if is_forked(request)} == {"low"}


async def test_hooks_that_cannot_run_are_reported(tmp_path, caplog):
    hooked = skill(tmp_path, hooks="{Stop: [{hooks: [{command: 'true'}]}]}")
    hooked.as_agent()
    await Session(scripted("main", "end", tools=[Skills([hooked])])).send("/s")
    assert caplog.text.count("`hooks` is ignored") == 2
