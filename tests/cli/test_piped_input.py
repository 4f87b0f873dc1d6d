"""What `retinue run` does with its standard input."""

import socket
import subprocess
import time

import pytest
from support.folders import cli


@pytest.fixture(autouse=True)
def folder(server, tmp_path, monkeypatch):
    server.scripts[""] = ["ok"]
    monkeypatch.chdir(tmp_path)


def started(*words, stdin):
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(["retinue", "run", *words], text=True, **pipes)


@pytest.mark.parametrize(
    ("line", "sent"),
    [
        ("echo DIFF | retinue run 'Review this'", "Review this\n\nDIFF"),
        ("printf ' M a\\n M b\\n' >file; retinue run Review <file", "Review\n\n M a\n M b"),
        ("(sleep 6; echo late) | retinue run Review", "Review\n\nlate"),
        ("(echo a; sleep 5; echo b) | retinue run Review", "Review\n\na\nb"),
        ("printf '\\357\\273\\277a\\377' | retinue run Review", "Review\n\na\ufffd"),
        ("echo DIFF | retinue run Review -", "Review\n\nDIFF"),
        ("echo DIFF | retinue run - Review", "Review\n\nDIFF"),
        ("echo DIFF | retinue run -", "DIFF"),
        ("retinue run what is 5 - 3 </dev/null", "what is 5 - 3"),
        ("echo | retinue run Review", "Review"),
        ("true | retinue run Review", "Review"),
        ("retinue run Review <&-", "Review"),
        ("retinue run Review 0>/dev/null", "Review"),  # As nohup leaves it.
    ],
)
def test_the_prompt_comes_first_and_then_what_is_piped(server, line, sent):
    done = subprocess.run(["sh", "-c", line], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert server.requests[0].prompts == [sent]


def test_too_much_is_refused(server, tmp_path):
    assert "16 MB" in cli("run", "Review", stdin="x" * (2**24 + 1), cwd=tmp_path, status=2).stderr
    assert not server.requests


@pytest.mark.parametrize("kind", ["pipe", "grandparent's pipe", "socket"])
def test_a_caller_that_never_writes_is_not_waited_for(server, kind):
    ours, theirs = socket.socketpair()
    command = ["retinue", "run", "Review"]
    if kind == "grandparent's pipe":
        command = ["sh", "-c", "retinue run Review; exit $?"]
    stdin = theirs if kind == "socket" else subprocess.PIPE
    with ours, theirs, subprocess.Popen(command, stdin=stdin, stderr=subprocess.PIPE) as process:
        assert process.wait(30) == 0
        assert b"standard input" in process.stderr.read()
    assert server.requests[0].prompts == ["Review"]


@pytest.mark.parametrize(("words", "sent"), [(["Review", "-"], "Review\n\nlate"), ([], "late")])
def test_a_dash_or_no_prompt_waits_for_any_caller(server, words, sent):
    with started(*words, stdin=subprocess.PIPE) as process:
        time.sleep(6)
        process.communicate("late", timeout=30)
    assert server.requests[0].prompts == [sent]


def test_a_pipeline_that_a_program_built_is_waited_for(server):
    """The program holds the pipe too, but only the end that is read."""
    with (
        subprocess.Popen(["sh", "-c", "sleep 6; echo late"], stdout=subprocess.PIPE) as producer,
        started("Review", stdin=producer.stdout) as process,
    ):
        assert process.wait(30) == 0
    assert server.requests[0].prompts == ["Review\n\nlate"]


def test_a_long_wait_is_explained():
    with started("Review", "-", stdin=subprocess.PIPE) as process:
        assert "Waiting for standard input" in process.stderr.readline()
        assert process.communicate("", timeout=30)[0] == "ok\n"
