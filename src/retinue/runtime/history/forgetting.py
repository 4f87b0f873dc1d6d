"""Dropping finished turns from a history, so that its size does not grow with the session's age."""

from retinue.events import Send
from retinue.journal import PastTurn
from retinue.runtime.history.history import History
from retinue.runtime.history.records import (
    REPORTED,
    STOPPED,
    TOLD,
    CallRecord,
    Thread,
    Turn,
    turn_number,
    turn_path,
)

RECENT = 5
"""How many of the latest turns stay, since a retry or a follow-up most often refers to them."""


def old_turns(history: History, ended_by: int) -> list[CallRecord]:
    """The turns that had ended by an event, and that nothing still depends on."""
    needed = {record.path for record in (*history.resumable, history.turn) if record}
    for record in (*history.background.values(), *history.stalls):
        needed |= {turn_path(record.path), record.root.path}
    for task in history.main.tasks.values():
        if task.background and not history.main.has(REPORTED, task.task_id):
            needed.add(turn_path(task.path))
    beginnings = [record.turn.began for record in history.open_turns]
    return [
        record
        for record in list(history.turns.values())[:-RECENT]
        if record.outcome
        and record.ended <= ended_by
        and record.path not in needed
        and record.turn.began < history.main.speaker_since  # The model has replied since.
        # An open turn that overlapped it may yet join one of its calls.
        and not any(record.turn.began < began < record.ended for began in beginnings)
    ]


def forget(history: History, turns: list[CallRecord]) -> list[PastTurn]:
    """Drop these turns and their calls. Returns what the journal needs to find them again."""
    past = [past_turn(record) for record in turns]
    for record in turns:
        del history.turns[record.turn.message.token]
    kept = {record.path for record in history.turns.values()}
    gone = {path for path in history.calls if turn_path(path) not in kept}
    doubted = {call.path for calls in history.unknown.values() for call in calls}
    for path in gone:
        _hollow(history.calls.pop(path))
        if path not in doubted:
            for asking in history.asked.pop(path, {}).values():
                del history.requests[asking.request.id]
                history.main.slots.get(TOLD, {}).pop(asking.request.id, None)
    for task in [task for task in history.main.tasks.values() if turn_path(task.path) not in kept]:
        del history.main.tasks[task.task_id]
        for slot in (REPORTED, STOPPED):
            history.main.slots.get(slot, {}).pop(task.task_id, None)
    history.reads = {place: read for place, read in history.reads.items() if place[0] not in gone}
    for tool, calls in history.waited.items():
        history.waited[tool] = {call: None for call in calls if call.path not in gone}
    return past


def past_turn(record: CallRecord) -> PastTurn:
    number = turn_number(record.path)
    return PastTurn(number, record.turn.message.token, record.turn.began, record.ended)


def bring_back(history: History, thread: Thread, task: CallRecord, whole: History) -> CallRecord:
    """Put a forgotten task back on its thread, from a fold that has forgotten nothing."""
    own = task.thread
    for path, record in history.calls.items():  # A later task may have gone on with its thread.
        if own and path in whole.calls and whole.calls[path].thread is task.thread:
            own = record.thread
    if own and own is task.thread:
        own.tasks = {}
        own.writer = None
    shell = CallRecord(task.path, None, Turn(Send("", ""), "", 0), task.tool, task.arguments)
    shell.kind = task.kind
    shell.outcome = task.outcome
    shell.thread = own
    shell.task_id = task.task_id
    shell.background = task.background
    history.calls[task.path] = thread.tasks[task.task_id] = shell
    if task.background:
        thread.slots.setdefault(REPORTED, {})[task.task_id] = task.path
    return shell


def _hollow(record: CallRecord) -> None:
    """Clear a forgotten call's references.

    Something may still refer to it, and must not thereby keep its whole turn.
    """
    record.thread = record.progress = record.joined = None
    record.open_calls = record.made = record.changes = record.instructions = record.spent = None
    record.effects = ()
    record.turn.denied = []
    record.turn.spent = []
