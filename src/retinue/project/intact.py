"""Stopping the waiting work of a file that has broken. A file that is removed ends its work."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from retinue.definitions import Definition
from retinue.definitions.discovery import Finder
from retinue.errors import ConfigError
from retinue.events import Outcome
from retinue.project.team import Team
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, NextTurn, Toolset
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.records import CallRecord


class Intact(Hook):
    """Raises `ConfigError` for an open call that a mistake in a file has put out of reach.

    The call then stays open, with any approval unspent, until the file is mended.
    """

    def __init__(self, files: Finder, team: Team) -> None:
        self._files = files
        self._team = team

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        frame = frame_of(ctx)
        for call in _begun_calls(frame, frame.record):
            if not _is_denied(frame, call) and (mistake := self._mistake(frame, call)):
                raise ConfigError(f"{call.tool} cannot go on. {mistake}")
        return await proceed(frame, prompt)

    def _mistake(self, frame: Frame, call: CallRecord) -> str | None:
        if call.starter not in ("", frame.agent.name) or self._is_in_reach(frame, call):
            return None
        for file in self._files.found:
            if not file.shadowed and (mistake := _mistake_in(file, call)):
                return mistake
        caller = self._team.agent_files.get(frame.agent.name)
        caller = caller or self._team.skill_files.get(frame.agent.name)
        if caller is None:
            return None
        unresolved = [
            name for name in self._team.unresolved.get(caller.path, ()) if name != call.tool
        ]
        near = get_close_matches(call.tool, unresolved) or [n for n in unresolved if call.tool in n]
        if near:
            return f"{caller.path} lists {near[0]!r}, which is no tool. Did you mean {call.tool}?"
        warnings = (problem for problem in caller.problems if problem.severity == "warning")
        return next(map(caller.describe, warnings), None)

    def _is_in_reach(self, frame: Frame, call: CallRecord) -> bool:
        if call.call:
            return call.tool in frame.toolbox.all
        if call.task_id:
            kits = (kit for kit in frame.agent.tools if isinstance(kit, Toolset))
            return any(kit.task_tool(call.tool) for kit in kits)
        skill = self._team.skill_files.get(call.tool)  # One that forks.
        return not (skill and skill.error)


def _begun_calls(frame: Frame, record: CallRecord) -> Iterator[CallRecord]:
    """An agent's open calls that have started or asked, down to its sub-agents."""
    history = frame.run.history
    for call in history.unfinished_in(record):
        if call.kind or call.path in history.asked:
            yield call
        if call.thread is None:
            yield from _begun_calls(frame, call)


def _is_denied(frame: Frame, call: CallRecord) -> bool:
    """Whether the operator has just turned down all that it waited for."""
    history = frame.run.history
    fresh = (history.requests[request] for request in frame.run.untaken)
    verdicts = {
        asking.answer.verdict
        for asking in fresh
        if asking.answer and f"{asking.request.path}/".startswith(f"{call.path}/")
    }
    return verdicts == {"deny"} and not history.pending_in(call)


def _mistake_in(file: Definition, call: CallRecord) -> str | None:
    path = Path(file.path)
    by_path = path.parent.name if path.name.upper() == "SKILL.MD" else path.name.partition(".")[0]
    if call.tool not in (file.name, by_path):
        return None
    if file.error:
        return file.describe(file.error)
    if file.name != call.tool:
        return f"{file.path} now has the name {file.name!r}. Put the old one back."
    if call.task_id and not file.description:
        return f"{file.path} has no description, so it takes no tasks. Give it one."
    return None
