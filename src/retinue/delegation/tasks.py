"""Task and TaskOutput."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

from msgspec.structs import replace

from retinue.delegation.registry import LazyAgent, SubAgent, TaskCall
from retinue.errors import ConfigError, ToolError
from retinue.events import Outcome
from retinue.runtime.agent import Agent
from retinue.runtime.background import TASK_STOP, find_task, give_result
from retinue.runtime.calls import enter, place_call, spawn
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Tool, Toolset
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.functions import FunctionTool
from retinue.runtime.history.records import CallRecord
from retinue.runtime.names import choices
from retinue.runtime.speaking import what_it_needs
from retinue.search.index import Document, Index
from retinue.search.listing import Listing, listing_of

LONGEST_WAIT = 600_000


class Tasks(Toolset):
    """The `Task` tool over a registry of sub-agents. Put it in an agent's `tools`."""

    name = "Task"

    def __init__(self, agents: Iterable[Agent[Any] | SubAgent | LazyAgent] = ()) -> None:
        self.entries: dict[str, LazyAgent] = {}
        for agent in agents:
            if agent.name in self.entries:
                raise ConfigError(f"Two sub-agents are named {agent.name!r}. Rename one.")
            self.entries[agent.name] = agent if isinstance(agent, LazyAgent) else _entry(agent)

    def __iter__(self) -> Iterator[LazyAgent]:
        return iter(self.entries.values())

    def narrowed(self, specifiers: Sequence[str]) -> Self:
        patterns = [name.strip() for listed in specifiers for name in listed.split(",")]
        other = object.__new__(type(self))
        other.entries = {
            name: entry
            for name, entry in self.entries.items()
            if any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
        }
        return other

    def tools(self) -> Sequence[Tool]:
        description = (
            "Hand a task to a sub-agent, which sees only your prompt and returns only its result. "
            "Several calls in one reply run side by side.\n"
            f"{self._listing.as_xml('agents', 'agent')}"
        )
        if self._listing.partial:
            description += (
                f"\nThere are {len(self.entries)} in all. Find others with search_agents."
            )
        tools: list[Tool] = [
            FunctionTool(self._start, name="Task", description=description),
            FunctionTool(_task_output, name="TaskOutput", polling=True),
        ]
        for tool in tools:
            tool.kind = "flow"
        tools.append(TASK_STOP)
        if self._listing.partial:
            tools.append(FunctionTool(self._search, name="search_agents", read_only=True))
        return tools

    def task_tool(self, name: str) -> Tool | None:
        return TaskCall(self.entries[name].get(), relayed=True) if name in self.entries else None

    async def _start(
        self,
        ctx: Context,
        prompt: str,
        subagent_type: str = "general-purpose",
        description: str = "",
        model: str = "",
        run_in_background: bool = False,
        resume: str = "",
    ) -> Outcome:
        """Start a task.

        Args:
            description: A few words, for the user.
            model: haiku, sonnet or opus, in place of its own.
            resume: The task_id of a finished task, to go on with its history.
        """
        frame = frame_of(ctx)
        if subagent_type not in self.entries:
            raise ToolError(
                f"There is no agent {subagent_type}. {choices(subagent_type, self.entries)}"
            )
        entry = self.entries[subagent_type]
        tool = TaskCall(entry.get(), relayed=True)
        if not frame.record.made and model and not frame.run.setup.models.may_choose(model):
            raise ToolError(
                f"{model} is not a model that the user chose. Use haiku, sonnet or opus."
            )
        earlier = ""
        if resume and not frame.record.made:
            earlier = (await _task_to_resume(frame, resume, entry.name)).path
        arguments = {"prompt": prompt} | ({"model": model} if model else {})
        how: Any = "background" if run_in_background or entry.background else "foreground"
        task = await place_call(frame, tool, arguments, how, earlier)
        if task.background:
            spawn(frame, task, Call(tool, arguments))
            return Outcome(
                f"task_id: {task.task_id}\nIt runs in the background. Its result will come to you."
            )
        outcome = await enter(frame, task, Call(tool, arguments))
        return replace(outcome, note=f"task_id: {task.task_id}\n{outcome.note}".strip())

    def _search(self, query: str) -> str:
        """Find sub-agents. Describe the task in a few words."""
        found = {name: self.entries[name].description for name in self._index.search(query, 8)}
        return listing_of(found).as_xml("agents", "agent") if found else "No agent matches."

    @cached_property
    def _listing(self) -> Listing:
        return listing_of({entry.name: entry.description for entry in self})

    @cached_property
    def _index(self) -> Index:
        return Index(Document(entry.name, entry.description, "", "") for entry in self)


def _entry(agent: Agent[Any] | SubAgent) -> LazyAgent:
    return LazyAgent(agent.name, agent.description, lambda: agent)


async def _task_to_resume(frame: Frame, task_id: str, agent: str) -> CallRecord:
    task = await find_task(frame, task_id)
    if task.tool != agent:
        raise ToolError(f"Task {task_id} was given to {task.tool}, so use that as subagent_type.")
    sharing = [t for t in frame.thread.tasks.values() if task.thread and t.thread is task.thread]
    if any(other.outcome is None for other in (task, *sharing)):
        raise ToolError(f"Task {task_id} is still running. Wait for it, or stop it.")
    if task.thread is None:
        raise ToolError(f"Task {task_id} has no history to go on with. Start a new one.")
    return task


async def _task_output(
    ctx: Context, task_id: str, block: bool = True, timeout: int = 30_000
) -> Outcome:
    """Get a background task's result, waiting up to `timeout` milliseconds."""
    frame = frame_of(ctx)
    task = await find_task(frame, task_id)
    needs_person = bool(frame.run.history.pending_in(task))
    if needs_person and (not block or task.root is not frame.record.root):  # A later message waits.
        return Outcome(what_it_needs(frame.run, task))
    if block and task.outcome is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, LONGEST_WAIT) / 1000):
                await frame.wait(task.path)
    if task.outcome is None:
        return Outcome(f"Task {task_id} is still running.")
    return await give_result(frame, task)
