"""An agent's background calls: its tasks, and the calls that were deferred while they waited.

An agent's call does not end while one of them is unfinished. So whichever process enters that call
again also restarts them, under the same hooks and limits.
"""

import re
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import MessageAdded, Outcome
from retinue.messages import json_copy, wrapped
from retinue.runtime.calls import spawn
from retinue.runtime.context import Context
from retinue.runtime.fields import shape_of
from retinue.runtime.history.folds import DEFERRED
from retinue.runtime.history.forgetting import bring_back
from retinue.runtime.history.records import CallRecord
from retinue.runtime.history.transcript import first_page
from retinue.runtime.names import choices
from retinue.runtime.speaking import await_thread, what_it_needs
from retinue.runtime.tool import Call, Tool, Toolset, Unusable

if TYPE_CHECKING:
    from retinue.runtime.schema import Shape

NOTICE = "A background task has ended. This is its report, not a message from the user."
GO_ON = (
    "This is not a message from the user. The earlier request below no longer waits. Repeat "
    "nothing that has since been done or withdrawn. Do what is still wanted, if anything, and "
    "reply briefly."
)


def restart(ctx: Context) -> None:
    """Start the calls that `ctx.agent` left in the background, and that are not running here."""
    history = ctx.run.history
    for task in history.tasks_of(ctx.record):
        is_idle = task not in ctx.run.strands and task not in history.stalls
        if is_idle and task.starter == ctx.agent.name:
            spawn(ctx, task, _call_of(ctx, task))


def stop_orphans(ctx: Context) -> None:
    """End those that no agent has restarted."""
    history = ctx.run.history
    for task in history.tasks_of(ctx.record):
        if task not in ctx.run.strands and task not in history.stalls:
            ctx.run.stop(task, f"{task.starter}, which started it, is gone")


def _call_of(ctx: Context, task: CallRecord) -> Call:
    if task.call:
        return ctx.agent.toolbox.given(ctx.thread.marks).call(task.call.name, task.arguments)
    found = (kit.task_tool(task.tool) for kit in ctx.agent.tools if isinstance(kit, Toolset))
    tool = next(filter(None, found), Unusable(task.tool, f"{task.tool} is gone."))
    return Call(tool, json_copy(task.arguments or {}))


async def catch_up(ctx: Context) -> bool:
    """Bring the agent whatever is new, and say whether the model has something to reply to."""
    record, thread, progress = ctx.record, ctx.thread, ctx.progress
    if not (progress.due or progress.answer):  # Its last calls were deferred.
        deferred = [call for call in progress.steps[-1] if call.placeholder]
        if not await await_news(ctx) and all(
            f"stopped:{c.task_id}" in thread.marks for c in deferred
        ):
            return False
    if record.parent is None and ctx.run.speaker is not record:
        await await_thread(ctx)
    if thread.tasks and (not progress.answer or _has_news(ctx)):
        for task in _unreported(ctx):
            await _give_notice(ctx, task)
    if not progress.answer and (thread.writer is not record or not progress.due):
        asked = wrapped("request", "", (record.brief or "")[:500])
        ctx.run.record(MessageAdded(f"{GO_ON}\n{asked}", "notice", path=ctx.path))
    return progress.due


def tell_of_waiting(ctx: Context) -> None:
    """Before a new message: say which tasks wait for a person, since their calls did not."""
    history, thread = ctx.run.history, ctx.thread
    for task in list(history.background.values()):
        requests = history.pending_in(task) if thread.tasks.get(task.task_id) is task else []
        if (
            requests
            and not task.placeholder
            and (mark := f"told:{requests[-1].id}") not in thread.marks
        ):
            text = f"This is not a message from the user. {what_it_needs(ctx.run, task)}"
            ctx.run.record(MessageAdded(text, "notice", mark, path=ctx.path))


async def await_news(ctx: Context) -> bool:
    """Wait until one of the agent's own tasks has a result to give. False once none is left."""
    while not _has_news(ctx):
        if not ctx.run.history.tasks_of(ctx.record):
            return False
        await ctx.wait("background")
    return True


async def outlast(ctx: Context) -> None:
    """For an agent that has failed. The main agent's tasks go on, as do any that have asked."""
    history, record = ctx.run.history, ctx.record
    while history.tasks_of(record) and (record.parent is None or history.pending_in(record)):
        await ctx.wait("background")


def _unreported(ctx: Context) -> list[CallRecord]:
    thread = ctx.thread
    return [
        task
        for task in thread.tasks.values()
        if task.background and task.outcome and f"result:{task.task_id}" not in thread.marks
    ]


def _has_news(ctx: Context) -> bool:
    return any(task.owner is ctx.record for task in _unreported(ctx))


async def _give_notice(ctx: Context, task: CallRecord) -> None:
    assert task.outcome
    is_stored_apart = task.outcome.blob and not task.outcome.shown
    result = (await ctx.run.outcome_of(task)).text if is_stored_apart else first_page(task)
    attributes = f'task_id="{task.task_id}" status="{task.outcome.status}"'
    text = f"{NOTICE}\n{wrapped('task_result', attributes, result)}"
    ctx.run.record(MessageAdded(text, "notice", f"result:{task.task_id}", task.path, path=ctx.path))


async def find_task(ctx: Context, task_id: str) -> CallRecord:
    """A task of this conversation, which is read back if its turn has been forgotten."""
    run, tasks = ctx.run, ctx.thread.tasks
    is_known = task_id in tasks and tasks[task_id].path in run.history.calls
    if not is_known and run.history.forgotten and re.fullmatch(r"t[0-9]+", task_id):
        await run.lease.commit()
        whole = await run.reader.replay()
        task = whole.calls[ctx.path].nearest_thread().tasks.get(task_id)
        if task and task.path not in run.history.calls:
            bring_back(run.history, ctx.thread, task, whole)
    if task_id not in tasks:
        raise ToolError(f"You started no task {task_id}. {choices(task_id, tasks)}")
    return tasks[task_id]


async def give_result(ctx: Context, task: CallRecord) -> Outcome:
    """A finished task's result, as that of a call which asks for it. It is given once."""
    outcome = task.outcome
    assert outcome
    if task.background and ctx.mark(f"result:{task.task_id}"):
        note = f"Task {task.task_id} is {outcome.status}. {outcome.note}".strip()
        return replace(await ctx.run.outcome_of(task), note=note)
    return Outcome(f"Task {task.task_id} is {outcome.status}, and you already have its result.")


class TaskStop(Tool):
    name, kind = "TaskStop", "flow"
    description = "Stop a background task."

    @cached_property
    def shape(self) -> Shape:
        return shape_of({"task_id": str}, self.name)

    async def run(self, ctx: Context, values: Any) -> Outcome:
        run, task = ctx.run, await find_task(ctx, values["task_id"])
        if not task.background:
            raise ToolError(f"Task {task.task_id} is not in the background.")
        if any(request.kind == "unknown-outcome" for request in run.history.pending_in(task)):
            raise ToolError(
                f"Not stopped: task {task.task_id} may already have taken effect, and only a "
                "person can settle that."
            )
        if task.outcome is None:
            ctx.mark(f"stopped:{task.task_id}")
        run.stop(task, "its parent stopped it")
        run.rouse(task.root)
        outcome = await give_result(ctx, task)
        return replace(outcome, status="done") if outcome.status == "cancelled" else outcome


TASK_STOP = TaskStop()
WITHDRAW = copy(TASK_STOP)
"""The same, for an agent that has no tasks until one of its calls is deferred."""
WITHDRAW.requires = frozenset([DEFERRED])
