"""Calling workspace tools as an agent would."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from retinue import Session, Workspace
from support.agents import results, scripted

needs_sandbox = pytest.mark.skipif(
    not shutil.which("bwrap") and not os.environ.get("CI"), reason="bubblewrap is not installed"
)


async def use(root, *steps, mode="bypassPermissions", session=None, **options):
    """The result of every call; or the session's result, if it did not get to the end."""
    workspace = Workspace(root, mode=mode, **options)
    agent = scripted("main", *steps, "end", tools=[workspace], strict=False)
    result = await Session(agent, **session or {}).send("go")
    return results(agent.model.requests[-1]) if result.status == "done" else result


async def verdict(root, one_call, mode="default", sandbox=False, **options):
    found = await use(root, one_call, mode=mode, sandbox=sandbox, **options)
    if not isinstance(found, list):
        assert found.status == "paused", found
        return "ask"
    return "deny" if found[0].startswith("Not run") else "allow"


def running(marker):
    """Whether any process has this word in its command line."""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if marker.encode() in path.read_bytes():
                return True
        except OSError:
            continue
    return False


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, "-C", folder, *words], text=True).strip()


def repository(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "Start")
    return folder
