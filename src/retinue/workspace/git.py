"""Git, run for our own purposes: without hooks, and without an untrusted repository's programs."""

import subprocess

from retinue.errors import ToolError
from retinue.workspace.sandbox.environment import clean_environment

_SAFE = ("-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "--no-optional-locks")


def git(folder: str, *words: str) -> str:
    try:
        done = subprocess.run(
            ["git", *_SAFE, "-C", folder, *words],
            env=clean_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"git cannot be run: {error}") from None
    if done.returncode:
        raise ToolError(f"git {words[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace").rstrip()


def refuse_filters(folder: str) -> None:
    """Raise `ToolError` if a repository defines filters.

    A filter is a program that status and checkout would run.
    """
    lines = git(folder, "config", "--show-scope", "--name-only", "--list").splitlines()
    if any(line.startswith(("local\tfilter.", "worktree\tfilter.")) for line in lines):
        raise ToolError("This repository defines git filters, and is not trusted.")
