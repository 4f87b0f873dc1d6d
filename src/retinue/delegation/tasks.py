"""Task, TaskOutput and TaskStop.

An agent's turn does not end while a task that it started is unfinished. So whichever process enters
that turn again also restarts its background tasks, under the same hooks and limits.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

from msgspec.structs import replace

from retinue.delegation.registry import Assignment, Entry, SubAgent
from retinue.errors import ConfigError, ToolError
from retinue.events import MessageAdded, Outcome
from retinue.messages import Reply, wrapped
from retinue.models import ModelRequest
from retinue.runtime.agent import Agent
from retinue.runtime.calls import enter, place_call, spawn
from retinue.runtime.context import Context
from retinue.runtime.functions import FunctionTool
from retinue.runtime.history import first_page
from retinue.runtime.hooks import Hook, NextRequest, NextTurn
from retinue.runtime.names import choices
from retinue.runtime.records import CallRecord
from retinue.runtime.tool import Call, Tool, Toolset
from retinue.skills.listing import Listing, listing_of
from retinue.skills.search import Document, Index

LONGEST_WAIT = 600_000


class Tasks(Toolset):
    """The `Task` tool over a registry of sub-agents. Put it in an agent's `tools`."""

    name = "Task"

    def __init__(self, agents: Iterable[Agent[Any] | SubAgent | Entry] = ()) -> None:
        self.entries: dict[str, Entry] = {}
        for agent in agents:
            if agent.name in self.entries:
                raise ConfigError(f"Two sub-agents are named {agent.name!r}. Rename one.")
            self.entries[agent.name] = agent if isinstance(agent, Entry) else _entry(agent)

    def __iter__(self) -> Iterator[Entry]:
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
            FunctionTool(_task_stop, name="TaskStop"),
        ]
        for tool in tools:
            tool.kind = "flow"
        if self._listing.partial:
            tools.append(FunctionTool(self._search, name="search_agents", read_only=True))
        return tools

    def hooks(self) -> Sequence[Hook]:
        return [self._keeper]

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
        if subagent_type not in self.entries:
            raise ToolError(
                f"There is no agent {subagent_type}. {choices(subagent_type, self.entries)}"
            )
        entry = self.entries[subagent_type]
        tool = Assignment(entry.get(), relayed=True)
        if not ctx.record.made and model and not ctx.run.setup.models.may_choose(model):
            raise ToolError(
                f"{model} is not a model that the user chose. Use haiku, sonnet or opus."
            )
        earlier = (
            _task_to_resume(ctx, resume, entry.name).path if resume and not ctx.record.made else ""
        )
        arguments = {"prompt": prompt} | ({"model": model} if model else {})
        how: Any = "background" if run_in_background or entry.background else "foreground"
        task = await place_call(ctx, tool, arguments, how, earlier)
        if task.background:
            spawn(ctx, task, Call(tool, arguments))
            return Outcome(
                f"task_id: {task.task_id}\nIt runs in the background. Its result will come to you."
            )
        outcome = await enter(ctx, task, Call(tool, arguments))
        return replace(outcome, note=f"task_id: {task.task_id}\n{outcome.note}".strip())

    def _search(self, query: str) -> str:
        """Find sub-agents. Describe the task in a few words."""
        found = {name: self.entries[name].description for name in self._index.search(query, 8)}
        return listing_of(found).as_xml("agents", "agent") if found else "No agent matches."

    @cached_property
    def _keeper(self) -> "Keeper":
        return Keeper(self)

    @cached_property
    def _listing(self) -> Listing:
        return listing_of({entry.name: entry.description for entry in self})

    @cached_property
    def _index(self) -> Index:
        return Index(Document(entry.name, entry.description, "", "") for entry in self)


def _entry(agent: Agent[Any] | SubAgent) -> Entry:
    return Entry(agent.name, agent.description, lambda: agent)


def _own_task(ctx: Context, task_id: str) -> CallRecord:
    tasks = ctx.thread.tasks
    if task_id not in tasks:
        raise ToolError(f"You started no task {task_id}. {choices(task_id, tasks)}")
    return tasks[task_id]


def _task_to_resume(ctx: Context, task_id: str, agent: str) -> CallRecord:
    task = _own_task(ctx, task_id)
    if task.tool != agent:
        raise ToolError(f"Task {task_id} was given to {task.tool}, so use that as subagent_type.")
    sharing = [t for t in ctx.thread.tasks.values() if task.thread and t.thread is task.thread]
    if any(other.outcome is None for other in (task, *sharing)):
        raise ToolError(f"Task {task_id} is still running. Wait for it, or stop it.")
    if task.thread is None:
        raise ToolError(f"Task {task_id} has no history to go on with. Start a new one.")
    return task


async def _task_output(
    ctx: Context, task_id: str, block: bool = True, timeout: int = 30_000
) -> Outcome:
    """Get a background task's result, waiting up to `timeout` milliseconds."""
    task = _own_task(ctx, task_id)
    if block and task.outcome is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, LONGEST_WAIT) / 1000):
                await ctx.wait(task.path)
    if task.outcome is None:
        return Outcome(f"Task {task_id} is still running.")
    return _give_result(ctx, task, task.outcome)


async def _task_stop(ctx: Context, task_id: str) -> Outcome:
    """Stop a background task."""
    task = _own_task(ctx, task_id)
    if not task.background:
        raise ToolError(f"Task {task_id} is not in the background.")
    ctx.run.stop(task, "its parent stopped it")
    assert task.outcome
    outcome = _give_result(ctx, task, task.outcome)
    return replace(outcome, status="done") if outcome.status == "cancelled" else outcome


def _give_result(ctx: Context, task: CallRecord, outcome: Outcome) -> Outcome:
    if task.background and ctx.mark(f"result:{task.task_id}"):
        return replace(
            outcome, note=f"Task {task.task_id} is {outcome.status}. {outcome.note}".strip()
        )
    return Outcome(f"Task {task.task_id} is {outcome.status}, and you already have its result.")


class Keeper(Hook):
    """Keeps an agent's background tasks running, and brings it each result once."""

    def __init__(self, tasks: Tasks) -> None:
        self.tasks = tasks

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        messages = ctx.thread.messages
        known = len(messages)
        if ctx.thread.tasks and not request.aside and _give_notices(ctx):
            request = replace(request, messages=(*request.messages, *messages[known:]))
        return await proceed(ctx, request)

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        if self is not ctx.hooks.of(Keeper)[0]:  # The outermost acts for all.
            return await proceed(ctx, prompt)
        restart_tasks(ctx)
        for task in _unfinished(ctx):
            if task not in ctx.run.strands and task.outcome is None:
                ctx.run.stop(task, f"{task.tool}, or the agent that gave it the task, is gone")
        try:
            while (outcome := await proceed(ctx, prompt)).status == "done" and not outcome.speaker:
                while not (news := _give_notices(ctx)) and _running(ctx):
                    await ctx.wait("background")
                if not news:
                    break
        except Exception:
            await _outlast(ctx)
            raise
        if not outcome.speaker:
            await _outlast(ctx)
        return outcome


def restart_tasks(ctx: Context) -> None:
    """Those that this agent started, and that are not running in this process."""
    keepers = [hook for hook in ctx.agent.hooks if isinstance(hook, Keeper)]
    for task in _unfinished(ctx):
        entry = next(
            (k.tasks.entries[task.tool] for k in keepers if task.tool in k.tasks.entries), None
        )
        if entry and task.starter == ctx.agent.name and task not in ctx.run.strands:
            try:
                spawn(ctx, task, Call(Assignment(entry.get(), relayed=True), task.arguments or {}))
            except ConfigError as error:
                ctx.run.stop(task, f"its agent cannot be rebuilt ({error})")


def _unfinished(ctx: Context) -> list[CallRecord]:
    tasks = ctx.thread.tasks
    return [t for t in ctx.run.history.background.values() if tasks.get(t.task_id) is t]


def _running(ctx: Context) -> bool:
    return any(task in ctx.run.strands for task in _unfinished(ctx))


async def _outlast(ctx: Context) -> None:
    """The main agent's tasks go on though it has failed. A sub-agent's end with it."""
    while ctx.record.parent is None and _running(ctx):
        await ctx.wait("background")


def _give_notices(ctx: Context) -> bool:
    thread, given = ctx.thread, False
    for task_id, task in thread.tasks.items():
        if task.background and task.outcome and f"result:{task_id}" not in thread.marks:
            attributes = f'task_id="{task_id}" status="{task.outcome.status}"'
            notice = "A background task has ended. This is its report, not a message from the user."
            notice += f"\n{wrapped('task_result', attributes, first_page(task))}"
            ctx.run.record(MessageAdded(notice, "notice", f"result:{task_id}", path=ctx.path))
            given = True
    return given
