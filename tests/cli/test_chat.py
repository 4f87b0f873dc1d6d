"""`retinue chat`, in tmux."""

import asyncio
import os
import re
import shlex
import shutil
import subprocess

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from support.folders import (
    PAYMENT,
    PURCHASE,
    cli,
    cli_json,
    example,
    ledger,
    markdown,
    wait_until,
    write,
)
from support.server import Raw

from retinue.cli.chat.editor import Editor
from retinue.testing import call


class Terminal:
    def __init__(self, name):
        self._command = ["tmux", "-u", "-f", os.devnull, "-L", name]

    def tmux(self, *words):
        return subprocess.run([*self._command, *map(str, words)], capture_output=True, text=True)

    def open(self, folder, *flags, width=100):
        self.tmux("kill-session", "-t", "chat")
        self.tmux("new-session", "-d", "-s", "keep", "sleep 300")
        command = f"retinue chat --trust {shlex.join(flags)}; echo EXIT $?; sleep 300"
        size = ["-x", width, "-y", 40]
        self.tmux("new-session", "-d", "-s", "chat", *size, "-c", folder, "sh", "-c", command)
        self.sees("\n>\n")

    def screen(self, *flags):
        return self.tmux("capture-pane", "-t", "chat", "-p", "-S", "-500", *flags).stdout

    def sees(self, text):
        try:
            wait_until(lambda: text in self.screen(), 20)
        except AssertionError:
            pytest.fail(f"{text!r} is not in:\n{self.screen()}")

    def press(self, *keys):
        self.tmux("send-keys", "-t", "chat", *keys)

    def enter(self, line, then):
        self.press("-l", line)
        self.press("Enter")
        self.sees(then)


@pytest.fixture
def terminal(server):
    if not shutil.which("tmux") and not os.environ.get("CI"):
        pytest.skip("tmux is not installed")
    terminal = Terminal(f"retinue-{os.urandom(4).hex()}")
    yield terminal
    terminal.tmux("kill-server")


def test_a_purchase_is_edited_approved_and_reopened(terminal, server, tmp_path):
    shop, server.scripts = example("purchase", tmp_path), dict(PURCHASE)
    terminal.open(shop)
    terminal.enter("Buy a lamp", "Approve?")
    assert PAYMENT["iban"] in terminal.screen()
    terminal.enter("l", "/requests puts it again")
    terminal.enter("/requests", "Approve?")
    terminal.enter("e", "as JSON")
    terminal.enter('{"price": 20}', "✓ assistant")
    assert ledger(shop) == [PAYMENT | {"price": 20}]
    terminal.enter("/cost", "model requests; tokens")
    terminal.enter("/exit", "EXIT 0")
    terminal.open(shop, "--continue")
    terminal.sees("> Buy a lamp")
    assert len(cli_json("sessions")) == 1


def test_a_request_that_is_settled_elsewhere_closes(terminal, server, tmp_path):
    shop, server.scripts = example("purchase", tmp_path), dict(PURCHASE)
    terminal.open(shop, "--session", "s")
    terminal.enter("Buy a lamp", "Approve?")
    cli("approve", "s")
    terminal.sees("settled elsewhere")
    terminal.sees("Paid 24.90")
    assert ledger(shop) == [PAYMENT]


def test_talking_goes_on_beside_a_task_and_ctrl_c_keeps_the_conversation(
    terminal, server, tmp_path
):
    write(tmp_path, {"agents/slow.md": markdown("SLOW", description="Takes long.")})
    task = call("Task", prompt="dig", subagent_type="slow", run_in_background=True)
    options = [{"label": "Red"}, {"label": "Blue"}]
    ask = call("AskUserQuestion", questions=[{"question": "Colour?", "options": options}])
    server.scripts = {
        "SLOW": [Raw([], stall=60)],
        "": [task, "Started.", ask, lambda seen: seen.results[-1], "Still here."],
    }
    terminal.open(tmp_path)
    terminal.press("-l", "ask @sl")
    terminal.sees("Takes long.")
    terminal.press("Tab")
    terminal.enter("", "Started.")
    terminal.enter("and a colour", "Your answer")
    wait_until(lambda: terminal.screen().count("Blue") == 2)
    terminal.press("Down", "Down", "Enter")
    terminal.sees("The user answered: Blue")
    terminal.sees("(background)")
    assert cli_json("sessions")[0]["status"] == "running"
    terminal.press("C-c")
    wait_until(lambda: cli_json("sessions")[0]["status"] == "cancelled")
    terminal.press("one", "C-j")
    terminal.enter("two", "Still here.")
    prompts = [
        e["prompt"]
        for e in cli_json("show", cli_json("sessions")[0]["id"])["events"]
        if e["type"] == "TurnStarted"
    ]
    assert prompts == ["ask @slow", "and a colour", "one\ntwo"]


def test_escapes_stay_text_in_a_narrow_terminal_without_colour(
    terminal, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("NO_COLOR", "1")
    server.scripts = {
        "Summarise": ["THE GIST"],
        "": lambda _: "**Bold** \x1b[31mred\x1b]2;title\x07 &#x202e; `end`",
    }
    terminal.open(tmp_path, width=30)
    terminal.enter("hello", "end")
    styled = terminal.screen("-e")
    assert "\\x1b[31mred" in styled and "\u202e" not in styled and "**" not in styled
    assert not re.search(r"\x1b\[[\d;]*3[0-8]", styled)
    terminal.enter("/compact", "summary.")
    terminal.enter("/model openai-chat:other", "now")
    terminal.enter("again", "> again")
    wait_until(lambda: len(server.requests) == 3)
    sent = str(server.requests[-1].body)
    assert "THE GIST" in sent and "hello" not in sent and "'other'" in sent


def test_a_chat_needs_a_terminal():
    assert "retinue run" in cli("chat", status=2).stderr


async def test_a_hang_up_between_two_prompts_still_ends_the_chat():
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        editor = Editor({}, [])
        editor.close()
        with pytest.raises(EOFError):
            await asyncio.wait_for(editor.read(lambda: "> "), 5)
