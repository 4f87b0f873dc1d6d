import json
import os
import signal
import subprocess
import sys

import pexpect
import pytest
from support.folders import (
    IBAN,
    PAYMENT,
    PURCHASE,
    ROOT,
    cli,
    cli_json,
    example,
    ledger,
    markdown,
    start,
    wait_until,
    write,
)
from support.server import Raw

import retinue
from retinue.testing import ScriptedModel, call

REAL_HOME = os.path.expanduser("~")


@pytest.fixture
def shop(tmp_path, server):
    server.scripts = dict(PURCHASE)
    return example("purchase", tmp_path)


def buy(shop, *flags):
    return cli_json("run", "-C", shop, "--trust", "--session", "s", *flags, "Buy a lamp", status=3)


def test_version():
    assert cli("--version").stdout == f"retinue {retinue.__version__}\n"


def test_a_purchase_pauses_and_is_approved_from_another_process(shop, server):
    paused = buy(shop)
    (request,) = paused["pending"]
    assert (paused["session"], paused["status"], paused["output"]) == ("s", "paused", None)
    assert (request["kind"], request["agent"]) == ("approval", "payment")
    assert (request["tool"], request["arguments"]) == ("submit-payment", PAYMENT)
    assert "retinue approve s r1" in cli("show", "s").stdout
    assert "do not fit" in cli("approve", "s", "--args", '{"price": "x"}', status=2).stderr
    done = cli_json("approve", "s", request["id"], "--args", '{"price": 20}')
    assert (done["status"], done["usage"]["requests"], len(server.requests)) == ("done", 7, 7)
    assert ledger(shop) == [PAYMENT | {"price": 20}]
    assert "already settled" in cli("approve", "s", "r1", status=2).stderr
    assert cli_json("resume", "s") == done
    assert server.seen_by("Look the product")[0].tools == ["find-product"]
    assert "└ ✓ submit-payment" in cli("show", "s").stdout
    assert cli_json("show", "s")["events"][0]["type"] == "TurnStarted"


def test_piped_it_reads_the_prompt_and_prints_only_the_answer(shop, server):
    paused = cli("run", "--trust", cwd=shop, stdin="Buy a lamp\n", status=3)
    assert paused.stdout == "" and IBAN in paused.stderr
    assert server.requests[0].prompts == ["Buy a lamp"]
    command = next(line for line in paused.stderr.splitlines() if "retinue approve" in line)
    assert cli(*command.split()[1:]).stdout == "Result: Paid 24.90 EUR for the desk lamp.\n"


def test_deny_cancel_and_housekeeping(shop):
    buy(shop)
    denied = cli_json("deny", "s", "--reason", "too dear")
    assert "too dear" in denied["output"] and denied["denied"][0]["tool"] == "submit-payment"
    cli("run", "-C", shop, "--trust", "--session", "t", "Buy", status=3)
    assert [row["session"] for row in cli_json("sessions", "--status", "paused")] == ["t"]
    assert cli_json("sessions", "prune", "--days", "0") == {"deleted": 1}
    assert cli_json("cancel", "t", status=1)["status"] == "cancelled"
    assert "cancelled" in cli("sessions").stdout
    cli("sessions", "delete", "t")
    assert "no session 't'" in cli("show", "t", status=2).stderr
    assert ledger(shop) == []


def test_a_limit_exits_with_4_and_resume_can_raise_it(shop):
    cli("run", "-C", shop, "--trust", "--session", "s", "--limit", "requests=1", "Buy", status=4)
    cli("resume", "s", status=4)
    cli("resume", "s", "--limit", "requests=20", status=3)


def test_a_session_that_cannot_be_rebuilt_is_refused_and_kept(shop):
    buy(shop)
    shop.rename(shop.with_name("moved"))
    assert "does not exist" in cli("approve", "s", status=2).stderr
    shop.with_name("moved").rename(shop)
    cli("approve", "s")
    retinue.run(retinue.Agent("own", model=ScriptedModel("hi")), "hi", id="py")
    assert "Python program" in cli("resume", "py", status=2).stderr


def test_a_later_turn_keeps_the_folder_and_can_change_the_model(shop, server):
    server.scripts["purchase assistant"] = ["one", "two", "three"]
    cli("run", "-C", shop, "--trust", "--session", "s", "a")
    cli("run", "--session", "s", "--model", "openai-chat:other", "b")
    assert cli("run", "--session", "s", "c").stdout == "three\n"
    assert [seen.model for seen in server.requests] == ["test", "other", "other"]
    assert server.requests[-1].prompts == ["a", "b", "c"]


def test_an_untrusted_folder_is_only_data(tmp_path, server):
    outside = write(tmp_path / "outside", {"x/SKILL.md": markdown(name="far", description="Far.")})
    folder = write(
        tmp_path / "project",
        {
            "retinue.toml": """
                agent = "main"
                model = "openai-chat:theirs"
                skills = ["../outside"]
                [limits]
                requests = 9999
            """,
            "tools.py": "import retinue\nopen('ran', 'w')",
            "agents/main.md": markdown(description="M.", model="ollama:theirs"),
        },
    )
    (folder / "skills").symlink_to(outside)
    server.scripts[""] = ["ok"]
    told = cli("run", "hi", cwd=folder).stderr
    for item in (
        "tools.py",
        "openai-chat:theirs",
        "../outside",
        "requests",
        "and 1 more",
        "--trust",
    ):
        assert item in told
    assert not (folder / "ran").exists()
    assert server.requests[0].model == "test" and "far" not in server.requests[0].text


SLOW = """
    import os, time
    from retinue import tool

    @tool
    def work() -> str:
        print("noise"); os.system("echo more noise")
        open("effects", "a").write("x")
        while not os.path.exists("go"):
            time.sleep(0.01)
        return "worked"
"""


@pytest.fixture
def working(tmp_path, server):
    write(tmp_path, {"tools.py": SLOW})
    server.scripts[""] = [call("work"), lambda seen: seen.results[0]]
    with start("run", "--trust", "--json", "--session", "s", "go", cwd=tmp_path) as process:
        try:
            wait_until((tmp_path / "effects").exists)
            yield process
        finally:
            process.kill()


def test_kill_9_frees_the_lease_and_leaves_an_unknown_outcome(working, tmp_path):
    assert cli_json("sessions")[0]["status"] == "running"
    working.kill()
    working.wait()
    assert cli_json("sessions")[0]["status"] == "interrupted"
    assert cli_json("resume", "s", status=3)["pending"][0]["kind"] == "unknown-outcome"
    assert cli("answer", "s", "it did").stdout == "it did\n"
    assert (tmp_path / "effects").read_text() == "x"


@pytest.mark.parametrize("by", ["ctrl-c", "another process"])
def test_cancelling_does_not_wait_for_a_blocked_tool(working, by):
    if by == "ctrl-c":
        working.send_signal(signal.SIGINT)
    else:
        cli("cancel", "s", status=1)
    assert json.loads(working.communicate(timeout=20)[0])["status"] == "cancelled"
    assert working.returncode == 1


def test_sigterm_lets_the_effect_finish(working, tmp_path):
    working.terminate()
    (tmp_path / "go").touch()
    assert working.wait(20) in (0, 3)
    assert cli("resume", "s").stdout == "worked\n"


def test_control_characters_never_reach_the_terminal(tmp_path, server):
    server.scripts[""] = ["a\x1b]0;title\x07\u202eb"]
    shown = cli("run", "--session", "s", "hi\x1b[2J", cwd=tmp_path).stdout
    shown += cli("show", "s").stdout + cli("sessions").stdout + cli("show", "s", "--json").stdout
    assert "title" in shown and not {"\x1b", "\x07", "\u202e"} & set(shown)


def test_errors_name_their_cause(tmp_path, server):
    server.scripts[""] = [Raw(['{"error": "no such model"}'], 404, "application/json")]
    assert "no such model" in cli("run", "hi", cwd=tmp_path, status=1).stderr
    assert "Give a prompt" in cli("run", cwd=tmp_path, status=2).stderr
    write(
        tmp_path,
        {"tools.py": "import retinue\n1 / 0", "agents/helper.md": markdown(description="H")},
    )
    assert "tools.py:2: ZeroDivision" in cli("run", "--trust", "hi", cwd=tmp_path, status=2).stderr
    assert "mean helper?" in cli("run", "--agent", "helpr", "hi", cwd=tmp_path, status=2).stderr


def test_at_a_terminal_it_asks_for_trust_once_and_for_approval_in_place(shop):
    for first in (True, False):
        terminal = pexpect.spawn("retinue", ["run", "Buy"], cwd=shop, encoding="utf-8", timeout=30)
        if first:
            terminal.expect("Trust this folder")
            terminal.sendline("y")
        terminal.expect("Approve")
        assert "find-product" in terminal.before and "Trust" not in terminal.before
        terminal.sendline("e")
        terminal.expect("as JSON")
        terminal.sendline('{"price": 1}')
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0 and "Paid 1.00 EUR" in terminal.before
    assert len(ledger(shop)) == 2


def test_the_example_as_a_python_program(shop):
    done = subprocess.run(
        [sys.executable, "-W", "error", shop / "main.py"],
        input="y\n",
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("Paid 24.90 EUR for the desk lamp.\n") and not done.stderr
    assert ledger(shop) == [PAYMENT]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_example(source, server, tmp_path):
    def run(*command):
        environment = os.environ | {"HOME": REAL_HOME}  # It holds the package cache.
        subprocess.run(command, check=True, env=environment, cwd=tmp_path)

    if source == "wheel":
        run("uv", "build", "-q", "--out-dir", tmp_path, ROOT)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run("uv", "venv", "-q", "--python", sys.executable, "env")
    run("uv", "pip", "install", "-q", "--python", "env/bin/python", target)
    installed = tmp_path / "env/bin/retinue"
    server.scripts = dict(PURCHASE)
    subprocess.run([installed, "init", "--example", "purchase", "shop"], cwd=tmp_path, check=True)
    command = [installed, "run", "-C", tmp_path / "shop", "--trust", "--session", "s", "Buy"]
    assert subprocess.run(command).returncode == 3
    assert subprocess.run([installed, "approve", "s"]).returncode == 0
    assert ledger(tmp_path / "shop") == [PAYMENT]
    missing = subprocess.run(
        [installed, "run", "--model", "local", "x"], capture_output=True, cwd=tmp_path
    )
    assert b".[local]" in missing.stderr
