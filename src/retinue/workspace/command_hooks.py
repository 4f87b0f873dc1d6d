"""Claude-style command hooks. They run outside the sandbox, so only trusted files may set them."""

import asyncio
import logging
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from retinue.errors import ConfigError, ToolError
from retinue.events import Outcome
from retinue.messages import Json, json_object
from retinue.permissions.policy import Policy
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Call, Hook, NextCall, NextTurn
from retinue.runtime.frame import frame_of
from retinue.runtime.slots import Slot
from retinue.skills.active import ACTIVE
from retinue.workspace.sandbox.environment import clean_environment
from retinue.workspace.sandbox.processes import Process

log = logging.getLogger("retinue")

EVENTS = ("PreToolUse", "PostToolUse", "UserPromptSubmit", "Stop", "SubagentStop")
MAX_TEXT, MAX_STOPS = 10_000, 8
STOPS = Slot("stops", int, "turn")
"""How often a hook has kept an agent from stopping, by the agent's path."""


class _Handler(Struct):
    """One entry of a group's `hooks`: a command and its timeout."""

    type: str = "command"
    command: str = ""
    args: list[str] | None = None
    timeout: float = 600


class _Group(Struct):
    """Handlers, with the pattern for the names that they apply to."""

    hooks: list[_Handler]
    matcher: str | None = None

    def matches(self, names: Sequence[str]) -> bool:
        if self.matcher in (None, "", "*") or not names:
            return True
        assert self.matcher
        if re.fullmatch(r"[\w |,-]+", self.matcher):
            return any(name.strip() in names for name in re.split("[|,]", self.matcher))
        return any(re.search(self.matcher, name) for name in names)


class _Said(Struct):
    """What one command said."""

    block: str | None = None
    details: Json = {}
    context: str = ""


class CommandHooks(Hook):
    """The `hooks` table of a settings file, a plugin or a header.

    Args:
        skill: If given, they act only in a conversation that has activated this skill.
    """

    def __init__(
        self,
        table: Any,
        source: str,
        folder: str,
        variables: Mapping[str, str] | None = None,
        skill: str = "",
    ) -> None:
        try:
            groups = msgspec.convert(table, dict[str, list[_Group]], strict=False)
            for group in (group for listed in groups.values() for group in listed):
                group.matches(["x"])
        except (msgspec.ValidationError, re.error) as error:
            raise ConfigError(f"{source}: its hooks cannot be read: {error}") from None
        skipped = {event for event in groups if event not in EVENTS}
        skipped |= {h.type for gs in groups.values() for g in gs for h in g.hooks} - {"command"}
        if skipped:
            log.warning(
                f"{source}: hooks of these kinds are ignored: {', '.join(sorted(skipped))}."
            )
        self._groups = groups
        self._folder = folder
        self._skill = skill
        self.follows_thread = bool(skill)
        self._variables = {"CLAUDE_PROJECT_DIR": folder, **(variables or {})}

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        if call.tool.relayed:
            return await proceed(ctx, call)
        name = call.tool.name
        names = [name, *{"Task": ["Agent"], "activate_skill": ["Skill"]}.get(name, ())]
        given = {"tool_name": name, "tool_input": call.arguments, "tool_use_id": ctx.path}
        said = (
            [] if frame_of(ctx).record.kind else await self._fire(ctx, "PreToolUse", names, given)
        )
        if frame_of(ctx).record.kind:  # It passed once, and has started.
            call = Call(call.tool, frame_of(ctx).record.started_with or {}, "allow")
        for word in said:
            decision = word.details.get("permissionDecision")
            if word.block is not None or decision == "deny":
                why = word.block or word.details.get("permissionDecisionReason", "")
                return Outcome(status="denied", note=f"Not run: a hook blocked it. {why}".strip())
            advice = decision if decision in ("allow", "ask") else call.advice
            arguments = word.details.get("updatedInput", call.arguments)
            call = Call(call.tool, arguments, "ask" if call.advice == "ask" else advice)
        outcome = await proceed(ctx, call)
        if outcome.status == "done":
            given |= {"tool_input": call.arguments, "tool_response": outcome.value}
            said += await self._fire(ctx, "PostToolUse", names, given)
        notes = [f"A hook says: {text}" for word in said if (text := word.block or word.context)]
        for word in said:
            outcome = replace(outcome, value=word.details.get("updatedToolOutput", outcome.value))
        return replace(outcome, note="\n".join(filter(None, [outcome.note, *notes])))

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        conversation = Conversation(ctx)
        is_child = not conversation.is_main
        if not is_child and not conversation.task:
            for word in await self._fire(ctx, "UserPromptSubmit", [], {"prompt": prompt}):
                if word.block is not None:
                    raise ToolError(f"A hook refused the message. {word.block}")
                prompt = f"{prompt}\n\n{word.context}".strip()
        while (outcome := await proceed(ctx, prompt)).status == "done" and not outcome.speaker:
            stops = STOPS.get(ctx, ctx.path) or 0
            given = {"stop_hook_active": stops > 0, "last_assistant_message": outcome.text}
            said = (
                await self._fire(ctx, "SubagentStop", [ctx.agent.name], given) if is_child else []
            )
            if not is_child or self in frame_of(ctx).agent.own_hooks:
                said += await self._fire(ctx, "Stop", [], given)
            reasons = [word.block or "Go on." for word in said if word.block is not None]
            if not reasons or stops >= MAX_STOPS:
                break
            await conversation.take()
            STOPS.set(ctx, stops + 1, ctx.path)
            conversation.tell("\n".join(reasons))
        return outcome

    async def _fire(self, ctx: Context, event: str, names: list[str], given: Json) -> list[_Said]:
        handlers = [
            handler
            for group in self._groups.get(event, ())
            if group.matches(names) and (not self._skill or ACTIVE.get(ctx, self._skill))
            for handler in group.hooks
            if handler.type == "command"
        ]
        if not handlers:
            return []
        common = {
            "session_id": ctx.session,
            "transcript_path": "",
            "cwd": self._folder,
            "permission_mode": Policy.at(ctx).modes[-1],
            "hook_event_name": event,
            "agent_type": ctx.agent.name,
        }
        data = msgspec.json.encode(common | given)
        return await asyncio.gather(*(self._run(handler, event, data) for handler in handlers))

    async def _run(self, handler: _Handler, event: str, given: bytes) -> _Said:
        words = ["bash", "-c", handler.command]
        if handler.args is not None:
            words = [
                Template(w).safe_substitute(self._variables)
                for w in (handler.command, *handler.args)
            ]
        environment = clean_environment() | self._variables
        with tempfile.TemporaryFile() as errors:
            process = Process(words, self._folder, environment, given=given, errors=errors)
            try:
                status = await process.wait(handler.timeout)
            except OSError as error:
                status = 127
                errors.write(str(error).encode())
            errors.seek(0)
            complaint = errors.read(MAX_TEXT).decode(errors="replace").strip()
        if status == 2:
            return _Said(complaint)
        if status != 0:
            ending = "timed out" if status is None else f"failed with status {status}"
            problem = f"The {event} hook `{handler.command[:100]}` {ending}. {complaint}".strip()
            log.warning(problem)
            return _Said(problem if event == "PreToolUse" else None)
        return _interpret(process.take_output().strip(), event)


def _interpret(output: str, event: str) -> _Said:
    reply = json_object(output)
    if reply is None:
        return _Said(context=output[:MAX_TEXT] if event == "UserPromptSubmit" else "")
    details = reply.get("hookSpecificOutput") or {}
    halts = reply.get("continue") is False and not event.endswith("Stop")
    blocks = halts or reply.get("decision") == "block"
    reason = str(reply.get("reason") or reply.get("stopReason") or "")[:MAX_TEXT]
    return _Said(
        reason if blocks else None, details, str(details.get("additionalContext", ""))[:MAX_TEXT]
    )


def scripts_in(table: Any, folder: str) -> list[str]:
    """The folder's files that these hooks name, and which so run outside the sandbox."""
    text = re.sub(r"\$\{?CLAUDE_\w+\}?[\\\"']*/", " ", str(table))
    paths = (os.path.join(folder, word) for word in re.findall(r"[\w./-]*[./][\w./-]+", text))
    return list(filter(os.path.isfile, paths))
