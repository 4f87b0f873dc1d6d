"""Bash, and the tools for its background shells."""

import os
import re
import shutil
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.permissions.policy import Policy
from retinue.permissions.rules import Access
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.functions import in_thread
from retinue.runtime.run import at_cancel
from retinue.runtime.slots import Slot
from retinue.workspace.sandbox import confining
from retinue.workspace.sandbox.environment import clean_environment
from retinue.workspace.sandbox.plan import plan_for
from retinue.workspace.sandbox.processes import Process
from retinue.workspace.sandbox.tripwire import Tripwire
from retinue.workspace.tools.base import WorkspaceTool, optional

DEFAULT_TIMEOUT, LONGEST_TIMEOUT = 120_000, 600_000
MAX_SHELLS = 20
KEPT_SHELLS = 100
"""How many shells that have ended unread are kept, over all sessions.

Older ones lose their output.
"""

_shells: dict[tuple[str, str], tuple[Process, Tripwire]] = {}
"""The background shells, by session and the path of the call that started each.

They end with this process.
"""
SHELLS = Slot("shell", str)
"""The path of the call that started each background shell, by the shell's id."""


class Bash(WorkspaceTool):
    """The tool that runs a shell command, in the sandbox if that is on."""

    description = (
        "Run a shell command, starting in the workspace. Keep to plain syntax: $(...), variables "
        "and here-documents need the user's approval."
    )
    timeout = LONGEST_TIMEOUT / 1000 + 60
    fields = {
        "command": str,
        "description": optional(str),
        "timeout": optional(int, "Milliseconds, up to 600000."),
        "run_in_background": optional(bool),
    }

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        from retinue.permissions.shell import parse

        parsed = parse(values["command"])
        places = self.workspace.places(ctx)
        commands = parsed.commands
        if obstacle := self._obstacle():
            why = f"It would run with no sandbox: {obstacle}. Mend that, or pass --sandbox off."
            commands = [replace(command, insist=True, why=why) for command in commands]
        return [*commands, *(places.access(kind, path) for kind, path in parsed.redirects)]

    async def run(self, ctx: Context, values: Any) -> Outcome:
        background = values["run_in_background"]
        if background and "BashOutput" not in Conversation(ctx).tools:
            raise ToolError("You have no BashOutput tool, so run it in the foreground.")
        if background and sum(session == ctx.session for session, _ in _shells) >= MAX_SHELLS:
            raise ToolError(f"There are {MAX_SHELLS} background shells. End one with KillShell.")
        process, tripwire = await self._start(ctx, values["command"])
        if background:
            shell_id = f"b{len(SHELLS.keys(ctx)) + 1}"
            SHELLS.set(ctx, ctx.path, shell_id)
            _shells[ctx.session, ctx.path] = process, tripwire
            ended = [key for key, (shell, _) in _shells.items() if shell.status.done()]
            for key in ended[:-KEPT_SHELLS]:
                del _shells[key]
            forget = at_cancel(ctx.session, ctx.path, process.kill)
            process.status.add_done_callback(lambda _: forget())
            return Outcome(f"Started. bash_id: {shell_id}")
        seconds = min(max(values["timeout"] or DEFAULT_TIMEOUT, 1), LONGEST_TIMEOUT) / 1000
        status = await process.wait(seconds)
        note = f"Exit status {status}." if status else ""
        if status is None:
            note = f"It timed out after {seconds:g} s, and was killed. It may have taken effect."
        note = f"{note} {_tripwire_note(tripwire)}".strip()
        output = process.take_output().rstrip("\n")
        if status is None:
            return Outcome(output, "unknown", note)
        return Outcome(
            output or ("" if note else "(no output)"), "failed" if note else "done", note
        )

    def _obstacle(self) -> str:
        enabled = self.workspace.sandbox.enabled
        return confining.obstacle(os.environ.get("PATH", "")) if enabled else ""

    async def _start(self, ctx: Context, command: str) -> tuple[Process, Tripwire]:
        places = self.workspace.places(ctx)
        settings = self.workspace.sandbox
        environment = clean_environment(settings.env)
        words = [shutil.which("bash") or "/bin/bash", "--noprofile", "--norc", "-c", command]
        if not settings.enabled or self._obstacle():
            return Process(words, places.root, environment), Tripwire([])
        policy = Policy.at(ctx)
        rules = [
            rule
            for rule in (*policy.deny, *policy.ask)
            if rule.specifier and rule.name in ("Read", "Edit", "Write")
        ]
        plan = await in_thread(lambda: plan_for(places, rules))
        tripwire = Tripwire(plan.read_only, places.agent_files)
        prefix, descriptors = confining.wrap(plan, settings.network, places.root)
        environment |= {"TMPDIR": "/tmp", "XDG_CACHE_HOME": "/tmp/cache"}
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # Bytecode beside a tool module is protected.
        process = Process(
            [*prefix, *words],
            places.root,
            environment,
            descriptors=descriptors,
            watch=tripwire.check,
        )
        return process, tripwire


def _tripwire_note(tripwire: Tripwire) -> str:
    if not tripwire.tripped:
        return ""
    paths = ", ".join(dict.fromkeys(tripwire.tripped))
    return f"A command may not create {paths}, so that was moved aside. Use Write, which asks."


def _shell_key(ctx: Context, shell_id: str) -> tuple[str, str]:
    key = ctx.session, SHELLS.get(ctx, shell_id) or ""
    if key not in _shells:
        raise ToolError(f"You have no shell {shell_id}. One is gone once it ends, or at a restart.")
    return key


class BashOutput(WorkspaceTool):
    """The tool that reads a background shell's new output."""

    description = "Get a background shell's new output."
    kind = "read"
    read_only = True
    polling = True
    fields = {"bash_id": str, "filter": optional(str, "Keep lines that match this regex.")}

    async def run(self, ctx: Context, values: Any) -> Outcome:
        key = _shell_key(ctx, values["bash_id"])
        process, tripwire = _shells[key]
        wanted = re.compile(values["filter"] or "")
        note = "It is running."
        if process.status.done():
            del _shells[key]
            note = f"It has ended, with exit status {process.status.result()}."
        lines = filter(wanted.search, process.take_output().splitlines())
        return Outcome("\n".join(lines), note=f"{note} {_tripwire_note(tripwire)}".strip())


class KillShell(WorkspaceTool):
    """The tool that ends a background shell."""

    description = "End a background shell."
    kind = "read"
    read_only = True
    fields = {"bash_id": str}

    def validate(self, arguments: Any) -> Any:
        return super().validate({k.replace("shell_id", "bash_id"): v for k, v in arguments.items()})

    async def run(self, ctx: Context, values: Any) -> Outcome:
        process, _ = _shells.pop(_shell_key(ctx, values["bash_id"]))
        await process.wait(0)
        return Outcome(process.take_output(), note="It has been ended.")
