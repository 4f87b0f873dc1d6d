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
from retinue.runtime.extension import Call, Tool, Toolset
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.forgetting import bring_back
from retinue.runtime.history.records import DEFERRED, REPORTED, STOPPED, TOLD, CallRecord
from retinue.runtime.history.transcript import first_page
from retinue.runtime.shapes.fields import shape_of
from retinue.runtime.speaking import await_thread, what_it_needs
from retinue.runtime.toolbox import Unusable

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

NOTICE = "A background task has ended. This is its report, not a message from the user."
GO_ON = (
    "This is not a message from the user. The earlier request below no longer waits. Repeat "
    "nothing that has since been done or withdrawn. Do what is still wanted, if anything, and "
    "reply briefly."
)


def restart(frame: Frame) -> None:
    """Start the calls that `ctx.agent` left in the background, and that are not running here."""
    history = frame.run.history
    for task in history.tasks_of(frame.record):
        is_idle = task not in frame.run.groups and task not in history.stalls
        if is_idle and task.starter == frame.agent.name:
            spawn(frame, task, _call_of(frame, task))


def stop_orphans(frame: Frame) -> None:
    """Stop the background calls that no agent has restarted."""
    history = frame.run.history
    for task in history.tasks_of(frame.record):
        if task not in frame.run.groups and task not in history.stalls:
            frame.run.stop(task, f"{task.starter}, which started it, is gone")


def _call_of(frame: Frame, task: CallRecord) -> Call:
    if task.call:
        return frame.toolbox.call(task.call.name, task.arguments)
    found = (kit.task_tool(task.tool) for kit in frame.agent.tools if isinstance(kit, Toolset))
    tool = next(filter(None, found), Unusable(task.tool, f"{task.tool} is gone."))
    return Call(tool, json_copy(task.arguments or {}))


async def catch_up(frame: Frame) -> bool:
    """Bring the agent whatever is new, and say whether the model has something to reply to."""
    record = frame.record
    thread = frame.thread
    progress = frame.progress
    if not (progress.due or progress.answer):  # Its last calls were deferred.
        deferred = [call for call in progress.steps[-1] if call.placeholder]
        if not await await_news(frame) and all(thread.has(STOPPED, c.task_id) for c in deferred):
            return False
    if record.parent is None and frame.run.speaker is not record:
        await await_thread(frame)
    if thread.tasks and (not progress.answer or _has_news(frame)):
        for task in _unreported(frame):
            if not _is_for_another_turn(frame, task):
                await _give_notice(frame, task)
    if not progress.answer and (thread.writer is not record or not progress.due):
        asked = wrapped("request", "", (record.brief or "")[:500])
        frame.run.record(MessageAdded(f"{GO_ON}\n{asked}", "notice", path=frame.path))
    return progress.due


def tell_of_waiting(frame: Frame) -> None:
    """Tell the model which tasks wait for a person, since their calls did not say so.

    This runs before a new message.
    """
    history = frame.run.history
    thread = frame.thread
    for task in list(history.background.values()):
        requests = history.pending_in(task) if thread.tasks.get(task.task_id) is task else []
        if requests and not task.placeholder and not thread.has(TOLD, requests[-1].id):
            mark = f"{TOLD}:{requests[-1].id}"
            text = f"This is not a message from the user. {what_it_needs(frame.run, task)}"
            frame.run.record(MessageAdded(text, "notice", mark, path=frame.path))


async def await_news(frame: Frame) -> bool:
    """Wait until one of the agent's own tasks has a result to give. False once none is left."""
    while not _has_news(frame):
        if not frame.run.history.tasks_of(frame.record):
            return False
        await frame.wait("background")
    return True


async def outlast(frame: Frame) -> None:
    """Keep an agent's call open for its background tasks, even if the agent has failed.

    It waits for all the main agent's tasks, and for a sub-agent's while any has an open request.
    """
    history = frame.run.history
    record = frame.record
    while history.tasks_of(record) and (record.parent is None or history.pending_in(record)):
        await frame.wait("background")


def _unreported(frame: Frame) -> list[CallRecord]:
    thread = frame.thread
    return [
        task
        for task in thread.tasks.values()
        if task.background and task.outcome and not thread.has(REPORTED, task.task_id)
    ]


def _is_for_another_turn(frame: Frame, task: CallRecord) -> bool:
    """Whether an open turn will answer this report. A deferred call's is news for any turn."""
    is_elsewhere = task.root is not frame.record.root and task.root in frame.run.history.open_turns
    return is_elsewhere and not task.placeholder


def _has_news(frame: Frame) -> bool:
    return any(task.owner is frame.record for task in _unreported(frame))


async def _give_notice(frame: Frame, task: CallRecord) -> None:
    assert task.outcome
    is_stored_apart = task.outcome.blob and not task.outcome.shown
    result = (await frame.run.outcome_of(task)).text if is_stored_apart else first_page(task)
    attributes = f'task_id="{task.task_id}" status="{task.outcome.status}"'
    text = f"{NOTICE}\n{wrapped('task_result', attributes, result)}"
    frame.run.record(
        MessageAdded(text, "notice", f"{REPORTED}:{task.task_id}", task.path, path=frame.path)
    )


async def find_task(frame: Frame, task_id: str) -> CallRecord:
    """Find a task of this conversation, reading it back if its turn has been forgotten."""
    run = frame.run
    tasks = frame.thread.tasks
    is_known = task_id in tasks and tasks[task_id].path in run.history.calls
    numbered = re.fullmatch(r"t([0-9]{1,9})", task_id)
    was_given = numbered and int(numbered[1]) <= run.history.tasks
    if was_given and not is_known and run.history.forgotten:
        await run.lease.commit()
        whole = await run.reader.replay()
        task = whole.calls[frame.path].nearest_thread().tasks.get(task_id)
        if task and task.path not in run.history.calls:
            bring_back(run.history, frame.thread, task, whole)
    if task_id not in tasks:
        unfinished = ", ".join(one.task_id for one in tasks.values() if not one.outcome) or "none"
        raise ToolError(
            f"You started no task {task_id}. Use the id that you were given. "
            f"Unfinished tasks: {unfinished}."
        )
    return tasks[task_id]


async def give_result(frame: Frame, task: CallRecord) -> Outcome:
    """Return a finished task's result to a call that asks for it.

    It is given only once, unless a summary may have replaced it.
    """
    outcome = task.outcome
    assert outcome
    if task.background and not frame.thread.has(REPORTED, task.task_id):
        frame.set_slot(REPORTED, task.task_id, frame.path)
    is_first = task.background and frame.thread.slots[REPORTED][task.task_id] == frame.path
    if is_first or frame.thread.measured:
        note = f"Task {task.task_id} is {outcome.status}. {outcome.note}".strip()
        return replace(await frame.run.outcome_of(task), note=note)
    return Outcome(f"Task {task.task_id} is {outcome.status}, and you already have its result.")


class TaskStop(Tool):
    """The tool with which a model stops one of its background tasks."""

    name = "TaskStop"
    kind = "flow"
    description = "Stop a background task."

    @cached_property
    def shape(self) -> Shape:
        return shape_of({"task_id": str}, self.name)

    async def run(self, ctx: Context, values: Any) -> Outcome:
        frame = frame_of(ctx)
        run = frame.run
        task = await find_task(frame, values["task_id"])
        if not task.background:
            raise ToolError(f"Task {task.task_id} is not in the background.")
        if any(request.kind == "unknown-outcome" for request in run.history.pending_in(task)):
            raise ToolError(
                f"Not stopped: task {task.task_id} may already have taken effect, and only a "
                "person can settle that."
            )
        if task.outcome is None:
            frame.set_slot(STOPPED, task.task_id, frame.path)
        run.stop(task, "its parent stopped it")
        run.rouse(task.root)
        outcome = await give_result(frame, task)
        return replace(outcome, status="done") if outcome.status == "cancelled" else outcome


TASK_STOP = TaskStop()
WITHDRAW = copy(TASK_STOP)
"""`TaskStop` for an agent that has no tasks until one of its calls is deferred."""
WITHDRAW.requires = frozenset([(DEFERRED, "")])
