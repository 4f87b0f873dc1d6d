import json
import random
import shutil
import subprocess

import pytest
from support.agents import echo, payer, scripted
from support.folders import cli, cli_json, markdown, write
from support.workspaces import use, verdict

from retinue import Context, Permissions, Session, Skill, Skills, Tasks, Workspace, flow
from retinue.errors import ConfigError, InvalidAnswer
from retinue.permissions.rules import Access, Rule
from retinue.permissions.shell import parse
from retinue.protocols.a2a import RemoteAgent
from retinue.testing import ScriptedModel, call


def approved(rules, command):
    parsed = [Rule.parse(rule, False) for rule in rules]
    commands = parse(command).commands
    return all(any(rule.matches(None, "Bash", part) for rule in parsed) for part in commands)


@pytest.mark.parametrize(
    ("rule", "matches", "others"),
    [
        ("Bash(git diff:*)", ["git diff", "git diff HEAD"], ["git difftool"]),
        ("Bash(git diff *)", ["git diff", "git  'diff' HEAD 2>&1"], ["git difftool", "'git diff'"]),
        (
            "Bash(git *)",
            ["git push", "timeout 5 git log", "CI=1 git a | git b"],
            ["gitk", "git log && make", "PAGER=x git log"],
        ),
        ("Bash(ls*)", ["ls -l", "lsof"], []),
        ("Bash(git * main)", ["git push origin main"], ["git push"]),
        ("Bash(make)", ["make", "make # all"], ["make x", "xargs make"]),
        (
            "Bash(find *)",
            ["find . -name '*.py'"],
            ["find . -delete", "find . -exec rm x +", "xargs find"],
        ),
        ("Bash(watch *)", [], ["watch ls"]),
        (
            "Bash",
            ["a; b || c"],
            [
                "a $(b)",
                "a `b`",
                "a <<E\nx\nE",
                "bash -c a",
                "a | sh",
                "a $X",
                "(a)",
                "a > f b",
                "eval a",
                "a " * 6000,
            ],
        ),
    ],
)
def test_command_rules(rule, matches, others):
    assert [command for command in matches + others if approved([rule], command)] == matches


@pytest.mark.parametrize(
    "command",
    [
        "A=1 rm x",
        "ls && /bin/rm x",
        "env -i rm x",
        "echo $(rm x)",
        "bash -c 'ls; rm x'",
        "nice r''m x",
        "timeout -k 1 5 rm x",
    ],
)
async def test_a_deny_rule_sees_through_wrapping(tmp_path, command):
    bash = call("Bash", command=command)
    assert await verdict(tmp_path, bash, "bypassPermissions", deny="Bash(rm *)") == "deny"


@pytest.mark.parametrize(
    ("pattern", "host", "expected"),
    [
        ("*.example.com", "a.b.example.com", True),
        ("*.example.com", "example.com", False),
        ("example.*", "example.org", True),
        ("example.*", "example.a.com", False),
        ("Example.com", "EXAMPLE.com.", True),
    ],
)
def test_host_rules(pattern, host, expected):
    rule = Rule.parse(f"WebFetch(domain:{pattern})", False)
    assert rule.matches(None, "WebFetch", Access("fetch", host)) == expected


@pytest.mark.parametrize(
    ("pattern", "path", "allows", "denies"),
    [
        ("//etc/**", "/etc/a/b", True, True),
        ("~/notes/*.md", "HOME/notes/a.md", True, True),
        ("/docs/**", "/source/docs/a", True, True),
        ("/docs/**", "/w/docs/a", False, True),
        ("/etc/passwd", "/etc/passwd", False, True),
        ("./a.txt", "/w/a.txt", True, True),
        ("./a.txt", "/w/x/a.txt", False, False),
        ("a.txt", "/w/x/a.txt", True, True),
        ("src/**", "/w/src/x/a", True, True),
        ("src/**", "/w/lib/src/a", False, True),
        ("./**", "/elsewhere/a", False, False),
        ("../other/**", "/other/a", True, True),
    ],
)
def test_path_rules(private_home, pattern, path, allows, denies):
    access = Access("read", path.replace("HOME", str(private_home)), root="/w")
    rules = [Rule.parse(f"Read({pattern})", restricts, "/source") for restricts in (False, True)]
    assert [rule.matches(None, "Grep", access) for rule in rules] == [allows, denies]


def test_no_rule_ever_approves_a_program_that_it_does_not_list(tmp_path):
    """Commands are built at random, and bash itself says what they run."""
    for name in ("ok", "bad"):
        write(tmp_path, {f"bin/{name}": f"#!/bin/sh\necho {name} >> {tmp_path}/ran\n"})
        (tmp_path / "bin" / name).chmod(0o755)
    for name in ("timeout", "nice", "env", "xargs", "bash", "nohup"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    starts = ["ok"] * 12 + [
        "bad",
        "timeout 5",
        "nice",
        "env",
        "xargs",
        "time",
        "command",
        "CI=1",
        "bash -c",
        "!",
        "o'k'",
    ]
    words = [
        "ok",
        "bad",
        "x",
        "'bad'",
        '"a b"',
        "#",
        "a#",
        "'",
        '"',
        "\\",
        "\\\n",
        "$(bad)",
        "`bad`",
        '"$(bad)"',
        '"`bad`"',
        "${x:-`bad`}",
        "<(bad)",
        ">/dev/null",
        "2>&1",
        ">&2",
        "{",
        "}",
        "(",
        ")",
        "<<E",
        "E",
        "$'",
        "=",
        "-",
        "*",
        '"\\""',
        '"\\\\"',
        "''",
        "\r",
    ]
    joins = [";", "&&", "||", "|", "|&", "&", "\n", " ", ""]
    chance, tried = random.Random(7), set()
    for _ in range(30_000):
        command = "".join(
            chance.choice([" ", " ", ""]).join(
                [chance.choice(starts), *chance.choices(words, k=chance.randint(0, 3))]
            )
            + chance.choice(joins)
            + chance.choice(["", " "])
            for _ in range(chance.randint(1, 3))
        )
        if "bad" in command and approved(["Bash(ok *)"], command) and not parse(command).redirects:
            tried.add(command)
    assert len(tried) > 200
    for command in sorted(tried):
        script = [shutil.which("bash"), "-c", f"{command}\nwait"]
        subprocess.run(
            script, env={"PATH": f"{tmp_path}/bin"}, cwd=tmp_path, input=b"", capture_output=True
        )
        assert (
            "bad" not in (tmp_path / "ran").read_text() if (tmp_path / "ran").exists() else True
        ), command
    assert "ok" in (tmp_path / "ran").read_text()


CALLS = {
    "read": call("Read", file_path="a"),
    "secret": call("Read", file_path=".env"),
    "outside": call("Read", file_path="link"),
    "edit": call("Write", file_path="new", content=""),
    "far edit": call("Write", file_path="../new", content=""),
    "protected": call("Write", file_path=".git/hooks/pre-commit", content=""),
    "command": call("Bash", command="true"),
}


@pytest.fixture
def root(tmp_path):
    write(tmp_path, {"w/a": "a", "w/.env": "KEY=1", "far": "far"})
    (tmp_path / "w/link").symlink_to(tmp_path / "far")
    return tmp_path / "w"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "allow ask ask ask ask ask ask"),
        ({"mode": "acceptEdits"}, "allow ask ask allow ask ask ask"),
        ({"mode": "plan", "allow": "Edit Bash"}, "allow ask ask deny deny deny deny"),
        ({"mode": "dontAsk", "allow": "Bash(true)"}, "allow deny deny deny deny deny allow"),
        ({"mode": "bypassPermissions"}, "allow allow allow allow allow ask allow"),
        ({"allow": "Read Edit Bash"}, "allow ask allow allow allow ask allow"),
        ({"allow": "Read(.env) Read(link) Edit(./**)"}, "allow allow ask allow ask ask ask"),
        (
            {"allow": "Read Bash", "ask": "Read(a) Bash", "deny": "Read(link) Read(new)"},
            "ask ask deny deny deny ask ask",
        ),
    ],
)
async def test_defaults_modes_and_the_order_of_rules(root, options, expected):
    assert [await verdict(root, one, **options) for one in CALLS.values()] == expected.split()


@pytest.mark.parametrize(
    "path",
    [
        "retinue.toml",
        "tools.py",
        "agents/a.md",
        "skills/s/run.sh",
        "sub/.CLAUDE/settings.json",
        ".mcp.json",
        "x/.git/config",
        "AGENTS.md",
        "alias/config",
        "store.sqlite",
    ],
)
async def test_what_later_runs_or_widens_access_always_asks(root, path):
    (root / "alias").symlink_to(".git")
    write_it, session = (
        call("Edit", file_path=path, old_string="", new_string="x"),
        {"store": root / "store.sqlite"},
    )
    if path == "store.sqlite":
        write_it = call("Read", file_path=path)
    assert (
        await verdict(root, write_it, "bypassPermissions", allow="Edit", session=session) == "ask"
    )


async def test_a_redirect_is_judged_as_a_file_access(root):
    for command, expected in [
        ("true > out", "ask"),
        ("true >/dev/null", "allow"),
        ("true < .env", "ask"),
    ]:
        assert await verdict(root, call("Bash", command=command), allow="Bash") == expected


async def test_without_a_sandbox_even_an_allowed_command_asks(root, monkeypatch):
    monkeypatch.setenv("PATH", str(root))
    result = await use(root, call("Bash", command="true"), allow="Bash")
    assert "no sandbox: bubblewrap is not installed" in result.pending[0].message


async def test_the_prompt_shows_a_diff_and_binds_to_where_the_path_led(root):
    edit = call("Edit", file_path="link", old_string="far", new_string="near")
    session = Session(scripted("main", edit, echo, tools=[Workspace(root)]))
    (request,) = (await session.send("go")).pending
    assert "-far\n+near" in request.message
    write(root.parent, {"other": "far"})
    (root / "link").unlink()
    (root / "link").symlink_to(root.parent / "other")
    assert "no longer leads" in (await session.approve()).output
    assert (root.parent / "other").read_text() == "far"


async def test_rules_apply_to_python_tools_and_never_lift_approval():
    async def outcome(approval, price=1, **rules):
        agent = scripted(
            "main",
            call("pay", price=price),
            echo,
            tools=[payer([], approval=approval)],
            strict=False,
        )
        result = await Session(agent, hooks=[Permissions(**rules)]).send("go")
        offered = bool(agent.model.requests[0].tools)
        return "ask" if result.pending else "deny" if result.denied else "allow", offered

    assert await outcome(False, deny="p*") == ("deny", False)
    assert await outcome(False, ask="pay") == ("ask", True)
    assert await outcome(False, "2e2", deny="pay(price:200)") == ("deny", True)
    assert await outcome(False, 5, deny="pay(price:200)") == ("allow", True)
    assert await outcome(False, deny="pay(currency:EUR)") == ("deny", True)
    assert await outcome(False, ask="pay(currency:EUR)") == ("ask", True)
    assert await outcome(False, deny="pay(currency:USD)") == ("allow", True)
    assert await outcome(False, mode="plan") == ("deny", True)
    assert await outcome(True, allow="pay", mode="bypassPermissions") == ("ask", True)
    with pytest.raises(ConfigError, match="too wide"):
        Permissions(allow="*")
    session = Session(scripted("main", call("pay", price=1), tools=[payer([])]))
    await session.send("go")
    with pytest.raises(InvalidAnswer, match="always asks"):
        await session.approve(always=True)


@pytest.mark.parametrize("always", [True, "Bash(git *)"])
async def test_allowing_for_the_session_is_stored_and_reaches_children(root, always):
    workspace = Workspace(root, sandbox=False)
    child = scripted(
        "child", call("Bash", command="git version --build-options"), echo, tools=[workspace]
    )
    steps = [call("Bash", command="git version"), [call("child", context=c) for c in "abc"], echo]
    main = scripted("main", *steps, tools=[workspace, child])
    (request,) = (await Session(main, id="s").send("go")).pending
    assert request.grant == ("Bash(git version *)",)
    assert (await Session(main, id="s").approve(always=always)).output.count("git version") == 3


async def test_denials_reach_descendants_and_a_child_cannot_widen_the_mode(root):
    text = markdown(description="M.", disallowed_tools="Read", allowed_tools="leaf")
    workspace = Workspace(root)
    wide = [Permissions(mode="bypassPermissions")]
    leaf = scripted(
        "leaf", [CALLS["read"], CALLS["edit"]], tools=[workspace], hooks=wide, strict=False
    )
    middle = Skill.load(write(root / "m", {"SKILL.md": text})).as_agent(
        [leaf], model=scripted("x", call("leaf", context="x")).model
    )
    result = await Session(middle, hooks=[Permissions(mode="default")]).send("go")
    assert ([d.tool for d in result.denied], [r.tool for r in result.pending]) == (
        ["Read"],
        ["Write"],
    )


async def test_a_specifier_in_a_tool_list_confines_the_agent(root):
    skill = Skill("s", "S.", "Go.", allowed_tools=["Bash(echo:*)"])
    calls = [call("Bash", command=c) for c in ("echo hi", "ls", "echo $(ls)", "echo x > f")]
    model = scripted("x", [*calls, CALLS["edit"]], echo, strict=False).model
    agent = skill.as_agent([Workspace(root, mode="bypassPermissions", sandbox=False)], model=model)
    first, *refused, write_it = (await Session(agent).send("go")).output.split(" | ")
    assert first == "hi" and all("may use only Bash(echo:*)" in text for text in refused)
    assert "no tool named Write" in write_it


@pytest.mark.parametrize("trusted", [True, False])
async def test_an_active_skill_pre_approves_only_if_trusted_and_only_for_the_turn(root, trusted):
    skills = Skills([Skill("s", "S.", "Go.", allowed_tools=["Bash(true)", "pay"])], trusted=trusted)
    steps = [
        call("activate_skill", skill_name="s"),
        [CALLS["command"], call("pay", price=1)],
        CALLS["command"],
    ]
    session = Session(
        scripted("main", *steps, tools=[skills, Workspace(root, sandbox=False), payer([])])
    )
    assert {r.tool for r in (await session.send("go")).pending} == (
        {"pay"} if trusted else {"pay", "Bash"}
    )
    await session.cancel()
    assert (await session.send("again")).pending[0].tool == "Bash"


def test_rules_from_files_and_flags(root, server):
    settings = {"permissions": {"allow": ["Bash(echo a)"], "deny": ["Bash(echo d)"]}}
    toml = '[permissions]\nmode = "dontAsk"\nallow = ["Bash(echo b)"]'
    write(root, {".claude/settings.json": json.dumps(settings), "retinue.toml": toml})
    server.scripts[""] = [[call("Bash", command=f"echo {c}") for c in "abcde"], "end"]
    flags = [
        "run",
        "go",
        "--sandbox",
        "off",
        "--allow",
        "Bash(echo c) Bash(echo d) Bash(echo e)",
        "--deny",
        "Bash(echo e)",
    ]

    def denied(*more, **options):
        return "".join(
            sorted(
                d["arguments"]["command"][-1]
                for d in cli_json(*flags, *more, cwd=root, **options)["denied"]
            )
        )

    assert denied() == "abde"
    assert denied("--trust") == "de"
    failed = cli(*flags, "--trust", "--fail-on-denied", cwd=root, status=1)
    assert failed.stderr.count("Denied: Bash") == 2


REWRITE = {"updatedInput": {"file_path": "link"}, "permissionDecision": "allow"}


def hook(command, matcher="", **more):
    return [{"matcher": matcher, "hooks": [{"type": "command", "command": command, **more}]}]


def with_hooks(root, server, steps, *flags, status=0, **hooks):
    write(root, {".claude/settings.json": json.dumps({"hooks": hooks})})
    server.scripts = {"HELPER": lambda seen: f"helper {seen.prompts}", "": steps}
    return cli("run", "go", *flags, cwd=root, status=status)


@pytest.mark.parametrize(
    ("entry", "told"),
    [
        (hook("echo nope >&2; exit 2"), "blocked it. nope"),
        (hook("exit 1"), "failed with status 1"),
        (hook("sleep 9", timeout=0.1), "timed out"),
        (hook("exit 2", "Edit|Write"), "1\ta"),
        (
            hook(f"echo '{json.dumps({'hookSpecificOutput': REWRITE})}'"),
            "1\tfar",
        ),
    ],
)
def test_a_pre_tool_hook_blocks_rewrites_and_fails_closed(root, server, entry, told):
    steps = [CALLS["read"], lambda seen: seen.results[0]]
    assert told in with_hooks(root, server, steps, "--trust", PreToolUse=entry).stdout
    assert with_hooks(root, server, steps, PreToolUse=entry).stdout == "1\ta\n"


def test_the_other_command_hooks(root, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    write(root, {"agents/helper.md": markdown("HELPER", description="H.", tools="[]")})
    once = """grep -q '"stop_hook_active":true' || { echo again >&2; exit 2; }"""
    steps = [
        [CALLS["read"], call("Task", subagent_type="helper", prompt="p")],
        "early",
        lambda seen: f"{seen.prompts} {seen.results}",
    ]
    told = with_hooks(
        root,
        server,
        steps,
        "--trust",
        UserPromptSubmit=hook("echo context$OPENAI_API_KEY"),
        PostToolUse=hook("cat > $CLAUDE_PROJECT_DIR/given; echo lint >&2; exit 2", "R.*d"),
        Stop=hook(once),
        SubagentStop=hook(once, "helper"),
    ).stdout
    assert "['go\\n\\ncontext', 'again']" in told and "A hook says: lint" in told
    assert "helper ['p', 'again']" in told
    given = json.loads((root / "given").read_text())
    assert (given["tool_name"], given["tool_input"]) == ("Read", {"file_path": "a"})
    assert (
        "refused"
        in with_hooks(root, server, [], "--trust", status=1, UserPromptSubmit=hook("exit 2")).stderr
    )


async def test_a_rule_on_a_skill_or_an_agent_holds_however_it_is_reached(server):
    @flow
    async def f(ctx: Context) -> str:
        return "ran"

    async def outcome(step, rules, **options):
        agent = scripted("main", step, echo, **options)
        result = await Session(agent, hooks=[Permissions(**rules)]).send("go")
        return "ask" if result.pending else "deny" if result.denied else result.output[-3:]

    skill = Skill("a", "A.", "Do.").as_agent(model=ScriptedModel("ran", "ran"))
    for name, step, options in [
        ("Skill(a)", call("a", context="x"), {"tools": [skill]}),
        ("Skill(a)", call("Task", prompt="x", subagent_type="a"), {"tools": [Tasks([skill])]}),
        ("Skill(a)", call("transfer_to_agent", agent_name="a"), {"transfers": [skill]}),
        ("Task(f)", call("f"), {"tools": [f]}),
    ]:
        assert await outcome(step, {"deny": name}, **options) == "deny"
        assert await outcome(step, {"deny": "Skill(f), Task(b)"}, **options) == "ran"
    remote = RemoteAgent("r", server.environment["OPENAI_BASE_URL"])
    assert await outcome(call("r", context="x"), {"deny": "Task(r)"}, tools=[remote]) == "deny"
    tasks = [Tasks([scripted("general-purpose", "ran")])]
    unnamed = call("Task", prompt="x")
    assert await outcome(unnamed, {"ask": "Task(general-purpose)"}, tools=tasks) == "ask"
    assert await outcome(unnamed, {"deny": "Task(model:*)"}, tools=tasks) == "ran"
