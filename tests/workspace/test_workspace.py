import asyncio
import json
import os
import shutil
import socket
import sys
import uuid

import pytest
from aiohttp import web
from support.agents import echo, results, scripted
from support.folders import cli, cli_json, markdown, wait_until, write
from support.workspaces import git, needs_sandbox, repository, running, use

from retinue import Agent, Session, Workspace, tool
from retinue.errors import ConfigError
from retinue.messages import Reply
from retinue.testing import ScriptedModel, call
from retinue.workspace import Sandbox
from retinue.workspace.tools import searching
from retinue.workspace.tools import web as web_tools
from retinue.workspace.tools.web import is_public


def read(path, **more):
    return call("Read", file_path=path, **more)


def edit(path, old, new, **more):
    return call("Edit", file_path=path, old_string=old, new_string=new, **more)


def bash(command, **more):
    return call("Bash", command=command, **more)


async def test_read_gives_pages_of_any_file(tmp_path):
    lines = "".join(f"line {n}\r\n" for n in range(1, 300_001))
    write(
        tmp_path,
        {
            "big": lines.encode(),
            "wide": "x" * 9000 + "\ny",
            "bin": b"\0\1",
            "u16": "é".encode("utf-16"),
        },
    )
    os.mkfifo(tmp_path / "pipe")
    paths = [
        read("big"),
        read("big", offset=299_999),
        read("wide"),
        read("wide", limit=1),
        read("u16"),
    ]
    first, last, cut, whole, utf16, *errors = await use(
        tmp_path, [*paths, *map(read, ["bin", "pipe", ".", "wdie"])]
    )
    assert first.startswith("1\tline 1\n") and first.endswith("Read on with offset=2001.]")
    assert last == "299999\tline 299999\n300000\tline 300000"
    assert len(cut) < 2100 and cut.endswith("2\ty") and "x" * 9000 in whole
    assert utf16 == "1\té"
    for error, told in zip(
        errors, ["binary", "not a regular", "a folder", "mean wide"], strict=True
    ):
        assert told in error


async def test_an_image_reaches_the_model_after_a_restart(tmp_path):
    write(tmp_path, {"a.png": b"\x89PNG data"})
    agent = scripted("main", read("a.png"), "seen", "again", tools=[Workspace(tmp_path)])
    await Session(agent, id="s").send("look")
    await Session(agent, id="s").send("more")
    (image,) = agent.model.requests[-1].messages[2].media
    assert (image.mime, image.data) == ("image/png", b"\x89PNG data")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nb\r\nc\n", b"x\r\ny\r\nc\n"),
        (b"\xef\xbb\xbfa\nb", b"\xef\xbb\xbfx\ny"),
        (b"a\nb \xe9", b"x\ny \xe9"),
        ("a\r\nb".encode("utf-16"), "x\r\ny".encode("utf-16")),
    ],
)
async def test_changes_keep_line_ends_encoding_and_mode(tmp_path, before, after):
    write(tmp_path, {"f": before, "g": b"\xef\xbb\xbfold\r\n"})
    (tmp_path / "f").chmod(0o751)
    await use(
        tmp_path,
        edit("f", "a\nb", "x\ny"),
        read("g"),
        call("Write", file_path="g", content="new\n"),
    )
    assert ((tmp_path / "f").read_bytes(), (tmp_path / "f").stat().st_mode & 0o777) == (
        after,
        0o751,
    )
    assert (tmp_path / "g").read_bytes() == b"\xef\xbb\xbfnew\r\n"
    assert sorted(os.listdir(tmp_path)) == ["f", "g"]


async def test_a_change_that_would_lose_something_is_refused(tmp_path):
    write(tmp_path, {"f": "a a", "latin": b"\xe9 a"})
    replace = call("Write", file_path="f", content="new")
    steps = [
        replace,
        read("f"),
        edit("f", "a", "b"),
        bash("echo c >> f"),
        replace,
        edit("latin", "a", "ü"),
    ]
    unread, _, twice, _, stale, mixed = await use(tmp_path, *steps, sandbox=False)
    assert "Read it before" in unread and "occurs 2 times" in twice
    assert "has changed since" in stale and "not UTF-8" in mixed
    assert (tmp_path / "f").read_text() == "a ac\n"


async def test_parallel_children_cannot_lose_each_others_edits(tmp_path):
    write(tmp_path, {"f": "start"})
    workspace = Workspace(tmp_path, mode="acceptEdits")
    children = [
        scripted(
            name,
            read("f"),
            call("Write", file_path="f", content=name),
            echo,
            tools=[workspace],
            delay=0.1,
        )
        for name in "ab"
    ]
    main = scripted("main", [call(name, context="x") for name in "ab"], echo, tools=children)
    told = (await Session(main).send("go")).output
    assert told.count("Updated") == told.count("has changed since") == 1


async def test_any_tools_oversized_output_is_cut_and_can_be_read_on():
    text = "".join(f"{n:09}," for n in range(12_000))
    more = [call("read_output", call="turn.1/big.1", offset=offset) for offset in (50_000, 100_000)]
    agent = scripted("main", call("big"), more, "end", tools=[tool(name="big")(lambda: text)])
    await Session(agent).send("go")
    pages = results(agent.model.requests[-1])
    assert 'read_output with call="turn.1/big.1" and offset=50000' in pages[0]
    assert "".join(page.split("\n[")[0] for page in pages) == text


@pytest.fixture(params=["ripgrep", "fallback"])
def tree(request, tmp_path, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(searching.shutil, "which", lambda _: None)
    elif not shutil.which("rg") and not os.environ.get("CI"):
        pytest.skip("ripgrep is not installed")
    files = dict.fromkeys(
        ["built/x.py", "src/gen.py", ".env", "keys/a.pem", "private/p.py", ".git/x"],
        "needle HIDDEN",
    )
    files |= {
        ".gitignore": "built/",
        "src/.gitignore": "gen.py",
        "top.txt": "Needle",
        "src/a.py": "one\nneedle two\nthree\n",
        "src/deep/b.ts": "needle\nneedle",
    }
    write(tmp_path / "w", files)
    write(tmp_path, {"outside.py": "needle HIDDEN"})
    (tmp_path / "w/link.py").symlink_to(tmp_path / "outside.py")
    os.utime(tmp_path / "w/src/a.py", (0, 0))
    return tmp_path / "w"


async def test_glob_and_grep_honour_gitignore_and_reveal_nothing_unreadable(tree):
    def grep(pattern="needle", **more):
        return call("Grep", pattern=pattern, **more)

    expected = {
        call("Glob", pattern="**/*.{py,ts}"): "src/deep/b.ts\nsrc/a.py",
        call("Glob", pattern="src/[a-c]*"): "src/a.py",
        call("Glob", pattern="src/*.py"): "src/a.py",
        call("Glob", pattern=f"{tree}/*.txt"): "top.txt",
        call("Glob", pattern="*.pem"): "Nothing matches.",
        grep(): "src/a.py\nsrc/deep/b.ts",
        grep("HIDDEN", output_mode="content", glob="*"): "Nothing matches.",
        grep(glob="*.txt", **{"-i": True}): "top.txt",
        grep(
            type="py", output_mode="content", context=1
        ): "src/a.py-1-one\nsrc/a.py:2:needle two\nsrc/a.py-3-three",
        grep(output_mode="count"): "src/a.py:1\nsrc/deep/b.ts:2",
        grep(
            output_mode="content", head_limit=1, offset=1
        ): "src/deep/b.ts:1:needle\n[More follow. Go on with offset=2.]",
        grep("one.needle", multiline=True, path="src"): "src/a.py",
        grep(
            "t\\w+", path="src/a.py", output_mode="content", **{"-o": True, "-n": False}
        ): "src/a.py:two\nsrc/a.py:three",
    }
    *found, broken = await use(
        tree, [*expected, grep("(")], mode="default", deny="Read(private/**)"
    )
    assert found == list(expected.values())
    assert "regex parse error" in broken


@pytest.mark.parametrize("sandbox", [pytest.param(True, marks=needs_sandbox), False])
@pytest.mark.parametrize("ending", ["timeout", "exit", "cancel", "kill", "cancel later"])
async def test_a_commands_whole_process_group_ends(tmp_path, sandbox, ending):
    marker = f"900.{uuid.uuid4().int % 10**9}"
    command = f"sleep {marker} & touch up; " + ("true" if ending == "exit" else f"sleep {marker}")
    steps = {
        "timeout": [bash(command, timeout=500)],
        "kill": [bash(command, run_in_background=True), call("KillShell", shell_id="b1")],
        "cancel later": [bash(command, run_in_background=True)],
    }.get(ending, [bash(command)])
    workspace = Workspace(tmp_path, mode="bypassPermissions", sandbox=sandbox)
    session = Session(scripted("main", *steps, echo, tools=[workspace]))
    sending = asyncio.create_task(session.send("go"))
    if ending.startswith("cancel"):
        await asyncio.to_thread(wait_until, (tmp_path / "up").exists)
        assert running(marker)
        await session.cancel()
    await sending
    wait_until(lambda: not running(marker), 5)


def test_background_shells_end_with_the_process(tmp_path, server):
    marker = f"900.{uuid.uuid4().int % 10**9}"
    server.scripts[""] = [
        bash(f"sleep {marker}", run_in_background=True),
        lambda _: str(wait_until(lambda: running(marker))),
    ]
    assert cli("run", "go", "--allow", "Bash", "--sandbox", "off", cwd=tmp_path).stdout == "True\n"
    wait_until(lambda: not running(marker), 5)


async def test_the_oldest_shells_that_ended_unread_are_let_go(tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.workspace.tools.commands.KEPT_SHELLS", 1)
    steps = [
        step
        for n in "123"
        for step in (bash(f"echo {n}", run_in_background=True), bash(f"sleep 0.3; : {n}"))
    ]
    steps += [call("BashOutput", bash_id=shell) for shell in ("b1", "b3")]
    *_, first, last = await use(tmp_path, *steps, sandbox=False)
    assert "no shell b1" in first and last.endswith("3")


async def test_output_status_and_background_shells(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hush")
    steps = [
        bash("echo out $MY_TOKEN; echo err >&2; exit 3"),
        bash("head -c 30000000 /dev/zero | tr '\\0' x; echo END"),
        bash("echo keep; echo drop; touch done", run_in_background=True),
        bash("until [ -e done ]; do sleep 0.01; done; sleep 0.3"),
        call("BashOutput", bash_id="b1", filter="^k"),
        call("read_output", call="turn.1/Bash.2", offset=2**21 + 2**16 - 100),
    ]
    failed, big, _, _, later, tail = await use(tmp_path, *steps, sandbox=False)
    assert failed == "Exit status 3.\n\nout\nerr"
    assert len(big) < 51_000 and tail.endswith("xEND")
    assert later == "It has ended, with exit status 0.\n\nkeep"


@needs_sandbox
async def test_the_sandbox(tmp_path, private_home, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "HUSH")
    root = write(
        tmp_path / "w",
        {
            ".env": "HUSH",
            "sub/id_rsa": "HUSH",
            "private/a": "HUSH",
            "retinue.toml": "",
            "sub/.claude/x": "",
        },
    )
    repository(root)
    write(private_home, {".ssh/id_rsa": "HUSH", "notes": "HUSH"})
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(root / "s"))
        unix.listen()
        to_tcp = f"echo > /dev/tcp/127.0.0.1/{tcp.getsockname()[1]}"
        failing = [
            f"touch {private_home}/x",
            "touch /usr/x",
            "echo x >> .git/config",
            "touch .git/hooks/pre-commit",
            "mv .git moved",
            "mv sub moved",
            "echo x | tee retinue.toml",
            "echo x | tee .mcp.json",
            "grep -r HUSH . ~ /proc/*/environ",
            "grep -a Turn store*",
            to_tcp,
            f"{sys.executable} -c \"import socket; socket.socket(socket.AF_UNIX).connect('s')\"",
        ]
        commands = [f"bash -c {json.dumps(command)}" for command in failing]
        works = f"touch ok {tmp_path}/lost; git add ok && "
        works += "git -c user.name=a -c user.email=a@example.com commit -qm ok"
        options = {"session": {"store": root / "store"}, "deny": "Read(private/**)"}
        *failed, worked = await use(root, *map(bash, [*commands, works]), **options)
        for command, told in zip(failing, failed, strict=True):
            assert told.startswith(("Exit status", "A command may not")) and "HUSH" not in told, (
                command
            )
        assert worked == "(no output)" and git(root, "log", "-1", "--format=%s") == "ok"
        assert not (root / ".mcp.json").exists() and not (tmp_path / "lost").exists()
        opened = {"sandbox": Sandbox(network=True, env=["OPENAI_API_KEY"]), "writable": [tmp_path]}
        command = f"bash -c '{to_tcp}; echo $OPENAI_API_KEY > {tmp_path}/kept'"
        assert await use(root, bash(command), **opened) == ["(no output)"]
        assert (tmp_path / "kept").read_text() == "HUSH\n"


@needs_sandbox
def test_a_skill_with_a_bundled_script_and_a_snippet_runs_end_to_end(
    tmp_path, private_home, server
):
    body = "Files: !`ls $ARGUMENTS`\nRun `python3 ${CLAUDE_SKILL_DIR}/scripts/count.py FILE`."
    tools = "Bash(ls *) Bash(python3 ${CLAUDE_SKILL_DIR}/scripts/count.py *)"
    skill = write(
        private_home / ".claude/skills/count",
        {
            "SKILL.md": markdown(body, description="Counts words.", allowed_tools=tools),
            "scripts/count.py": "import sys\nwords = open(sys.argv[1]).read().split()\n"
            "open('n', 'w').write(str(len(words)))",
        },
    )
    write(tmp_path, {"docs/a.txt": "one two three"})
    server.scripts[""] = [
        bash(f"python3 {skill}/scripts/count.py docs/a.txt"),
        lambda seen: seen.prompts[0],
    ]
    assert cli_json("run", "/count docs", cwd=tmp_path, status=3)["pending"][0]["arguments"] == {
        "command": "ls docs"
    }
    assert "Files: a.txt" in cli("run", "--trust", "/count docs", cwd=tmp_path).stdout
    assert (tmp_path / "n").read_text() == "3"
    cli("run", "--trust", "/count docs; touch pwned", cwd=tmp_path)
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
        "::1",
        "fe80::1%eth0",
        "fd00::1",
        "::ffff:10.0.0.1",
        "64:ff9b::7f00:1",
        "2002:7f00:1::",
    ],
)
def test_private_addresses_are_told_from_public_ones(address):
    assert not is_public(address)
    assert is_public("93.184.216.34") and is_public("2606:4700::1")


@pytest.fixture
async def site():
    hits = []

    async def handle(request):
        hits.append(request)
        if target := request.query.get("to"):
            raise web.HTTPFound(target)
        if request.path == "/search":
            found = [
                {"title": "T", "url": f"https://{h}/", "content": "C"} for h in ("a.test", "b.test")
            ]
            return web.json_response(
                {"web": {"results": found}} if "count" in request.query else {"results": found}
            )
        if request.path == "/huge":
            return web.Response(body=b"x" * 2**23, content_type="text/plain")
        return web.Response(
            text="<h1>Hé</h1><script>x()</script><a href='/a'>link</a>", content_type="text/html"
        )

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"127.0.0.1:{runner.addresses[0][1]}", hits
    await runner.cleanup()


async def test_web_fetch_opens_only_a_private_address_that_a_rule_names(tmp_path, site):
    place, hits = site
    by_name = f"http://localhost:{place.partition(':')[2]}/"
    fetch = lambda url: call("WebFetch", url=url, prompt="x")  # noqa: E731
    for told in await use(tmp_path, [fetch(f"http://{place}/"), fetch(by_name)], allow="WebFetch"):
        assert "private address" in told
    assert not hits
    urls = [
        f"http://{place}/?to=/page",
        f"http://{place}/?to={by_name}",
        f"http://{place}/huge",
        "file:///x",
    ]
    page, moved, huge, local = await use(
        tmp_path, list(map(fetch, urls)), allow="WebFetch(domain:127.0.0.1)"
    )
    assert page == "# Hé\n\n[link](/a)"
    assert "private address" in moved and "first 5 MB" in huge and "not an http" in local


async def test_web_search(tmp_path, site, monkeypatch, caplog):
    place, hits = site
    agent = scripted("main", "end", tools=[Workspace(tmp_path)["WebSearch"]])
    await Session(agent).send("go")
    assert "WebSearch" not in [spec.name for spec in agent.model.requests[0].tools]
    assert "BRAVE_API_KEY or SEARXNG_URL" in caplog.text
    search = call("WebSearch", query="a&b", blocked_domains=["b.test"])
    monkeypatch.setattr(web_tools, "BRAVE", f"http://{place}/search")
    for name, value in [("BRAVE_API_KEY", "k"), ("SEARXNG_URL", f"http://{place}")]:
        monkeypatch.setenv(name, value)
        assert await use(tmp_path, search) == ["T\nhttps://a.test/\nC"]
    assert [(hit.query["q"], hit.headers.get("X-Subscription-Token")) for hit in hits] == [
        ("a&b", "k"),
        ("a&b", None),
    ]


async def test_a_question_pauses_from_any_depth_and_todos_are_checked(tmp_path):
    questions = [{"question": "Which?", "options": [{"label": "Red"}, {"label": "Blue"}]}]
    todos = [{"content": "a", "status": "in_progress"}]
    calls = [
        call("AskUserQuestion", questions=questions),
        call("TodoWrite", todos=todos),
        call("TodoWrite", todos=todos * 2),
    ]
    child = scripted("child", calls, echo, tools=[Workspace(tmp_path)])
    main = scripted("main", call("child", context="x"), echo, tools=[child])
    (request,) = (await Session(main, id="s").send("go")).pending
    assert (request.kind, request.message) == ("question", "Which?\n  1. Red\n  2. Blue")
    told = (await Session(main, id="s").answer(request.id, "2")).output
    assert told == "The user answered: Blue | [>] a | Only one item can be in_progress."


def test_project_instructions_and_an_agents_memory(tmp_path, server):
    keeper = markdown("KEEPER", description="K.", tools="Grep", memory="project")
    write(tmp_path, {"CLAUDE.md": "HOUSE RULES", "agents/keeper.md": keeper})
    notes = ".claude/agent-memory/keeper/MEMORY.md"
    server.scripts[""] = [
        [call("Write", file_path=p, content="REMEMBERED") for p in (notes, "other")],
        "end",
    ]
    assert len(cli_json("run", "--agent", "keeper", "go", cwd=tmp_path)["denied"]) == 1
    cli("run", "--agent", "keeper", "go", cwd=tmp_path)
    assert server.requests[0].system.count("HOUSE RULES") == 1
    assert (
        "REMEMBERED" not in server.requests[0].system and "REMEMBERED" in server.requests[-1].system
    )


@needs_sandbox
async def test_git_in_the_sandbox_neither_drops_hidden_files_nor_gains_hooks(tmp_path):
    root = repository(write(tmp_path / "repo", {"private/p": "x", "a": "a"}))
    commit = "touch b; git add b; git -c user.name=a -c user.email=a@example.com commit -qam b"
    await use(root, bash(commit), deny="Read(private/**)")
    assert "private/p" in git(root, "ls-tree", "-r", "HEAD")
    plain = write(tmp_path / "plain", {"a": "a"})
    assert "moved aside" in (await use(plain, bash("git init -q")))[0]
    assert not (plain / ".git").exists()


async def test_an_edit_tells_nothing_of_a_secret_unasked(tmp_path):
    write(tmp_path, {".env": "KEY=1"})
    assert (await use(tmp_path, edit(".env", "KEY=2", "x"), mode="default")).status == "paused"


async def test_write_needs_every_line_to_have_been_seen(tmp_path):
    async def replaced(*steps):
        write(tmp_path, {"f": f"a\nb\n{'c' * 3000}\n"})
        await use(tmp_path, *steps, call("Write", file_path="f", content="new"))
        return (tmp_path / "f").read_text() == "new"

    first, long = read("f", limit=1), read("f", offset=3, limit=1)
    assert not await replaced(first)
    assert not await replaced(first, long)
    assert not await replaced(read("f"))
    assert not await replaced(first, edit("f", "a", "x"))
    assert await replaced([long, read("f", limit=2)])
    assert await replaced(read("f"), long, first, edit("f", "a", "x"))


async def test_under_dont_ask_a_question_is_denied(tmp_path):
    question = call("AskUserQuestion", questions=[{"question": "Which?"}])
    (told,) = await use(tmp_path, question, mode="dontAsk")
    assert "Nobody can be asked" in told


@pytest.mark.parametrize(
    ("limits", "other", "reported"),
    [
        ({}, "b.test", True),
        ({"allowed_domains": ["a.test"]}, "www.a.test", True),
        ({"allowed_domains": ["a.test"]}, "b.test", False),
        ({"blocked_domains": ["b.test"]}, "b.test", False),
        ({"blocked_domains": ["b.test"]}, "vertexaisearch.cloud.google.com", False),
    ],
)
async def test_a_providers_search_is_held_to_the_domains(tmp_path, limits, other, reported):
    found = Reply("REPORT", sources=("https://a.test/", f"https://{other}/"))
    search = call("WebSearch", query="q", **limits)
    model = ScriptedModel(lambda request: found if request.web_search else search, echo)
    model.searches = True
    agent = Agent("main", model=model, tools=[Workspace(tmp_path, allow="WebSearch")])
    told = (await Session(agent).send("go")).output
    assert "https://a.test/" in told and ("REPORT" in told) == (other in told) == reported


@needs_sandbox
async def test_the_sandbox_beyond_the_workspace(tmp_path, private_home, monkeypatch):
    hushed = ["app/.env", "app/notes", ".docker/config.json", "app/share/a.db", "app/include/a"]
    shown = ["app/bin/a", "app/lib/a", ".docker/bin/a", ".docker/plugins/a", "app/share/a"]
    write(private_home, dict.fromkeys(hushed, "HUSH") | dict.fromkeys(shown, "shown "))
    write(tmp_path, {".docker/config.json": "HUSH"})
    bins = f"{private_home}/app/bin:{private_home}/.docker/bin"
    monkeypatch.setenv("PATH", f"{bins}:{os.environ['PATH']}")
    paths = [".docker/config.json", "/etc/passwd", *(f"~/{path}" for path in hushed + shown)]
    deny = "Read(//etc/passwd), Read(~/app/share/*.db), Read(~/app/include/**), Read(/bin/**)"
    (told,) = await use(tmp_path, bash(f"cat {' '.join(paths)}"), deny=deny)
    assert "HUSH" not in told and "root:" not in told and told.count("shown") == len(shown)


@needs_sandbox
async def test_a_command_cannot_write_the_agent_files_of_a_python_package(tmp_path):
    write(tmp_path, {"agents/__init__.py": "", "agents/a.md": "kept"})
    await use(tmp_path, bash("echo x | tee agents/a.md agents/new.md agents/code.py"))
    assert (tmp_path / "agents/a.md").read_text() == "kept"
    assert not (tmp_path / "agents/new.md").exists() and (tmp_path / "agents/code.py").exists()


def test_text_does_not_open_a_sandboxs_network():
    with pytest.raises(ConfigError, match="True or False"):
        Sandbox(network="false")
