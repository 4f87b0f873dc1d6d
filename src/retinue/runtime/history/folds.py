"""What each kind of event does to a `History`."""

from annotationlib import Format, get_annotations
from collections.abc import Callable
from typing import Any

from retinue import events
from retinue.events import Event, Outcome, Send
from retinue.messages import Json, Reply, Usage, UserMessage, json_object
from retinue.runtime.history.edits import edited, edits_in
from retinue.runtime.history.records import (
    DEFERRED,
    CallRecord,
    Change,
    Progress,
    RequestRecord,
    Thread,
    Turn,
)
from retinue.runtime.history.tables import Tables
from retinue.runtime.history.transcript import result_message, unsigned, with_texts

FOLDS: dict[type[Event], Callable[[Tables, Any], None]] = {}
WITHDRAWN = "It was withdrawn in a later turn."
MODEL_STAGE = "request"
"""The stage of model hooks, which run again only until their reply is stored."""


def flow_stage(position: str) -> str:
    """The stage of a flow's code that runs again until the read at this position is stored."""
    return f"flow {position}"


def _fold[E: Event](apply: Callable[[Tables, E], None]) -> None:
    kind: Any = get_annotations(apply, format=Format.FORWARDREF)["event"]
    FOLDS[kind] = apply


def _conversation(history: Tables, path: str) -> tuple[CallRecord, Thread, Progress]:
    record = history.calls[path]
    progress = history.progress_of(record)
    assert record.thread
    return record, record.thread, progress


@_fold
def _turn_started(history: Tables, event: events.TurnStarted) -> None:
    turn = Turn(Send(event.token, event.prompt, event.media), event.salt, event.seq)
    record = CallRecord(event.path, None, turn, event.agent, {}, kind="agent", thread=history.main)
    history.turn = history.calls[event.path] = history.turns[event.token] = record
    record.started_at = event.time
    history.progress_of(record)
    history.turn_count += 1
    history.has_media |= bool(event.media)
    history.queue.pop(event.token, None)
    if not history.open_turns:
        history.waited.clear()
    history.open_turns.append(record)
    for stalled in history.resumable:
        history.stalls.pop(stalled, None)
    history.resumable.clear()
    for task in history.background.values():  # In format 1, a turn's tasks passed to the next.
        if task.owner and task.owner.outcome:
            task.owner = record


@_fold
def _turn_finished(history: Tables, event: events.TurnFinished) -> None:
    record = _finish(history, event, event.outcome)
    history.open_turns.remove(record)
    if event.resumable:
        history.resumable.append(record)
    is_overtaken = record.brief and history.main.writer is not record
    has_nothing_new = event.outcome.status == "done" or event.outcome.note == WITHDRAWN
    if not (is_overtaken and has_nothing_new):
        history.turn = record


@_fold
def _turn_reopened(history: Tables, event: events.TurnReopened) -> None:
    record = history.calls[event.path]
    if record.outcome:
        record.outcome = None
        history.turn = record
        history.resumable.remove(record)
        history.open_turns.append(record)
    history.stalls = {call: why for call, why in history.stalls.items() if call.root is not record}


@_fold
def _message_queued(history: Tables, event: events.MessageQueued) -> None:
    history.queue[event.token] = Send(event.token, event.prompt, event.media)


@_fold
def _message_added(history: Tables, event: events.MessageAdded) -> None:
    record, thread, progress = _conversation(history, event.path)
    media = record.turn.message.media if event.source == "task" and not record.parent else ()
    if event.report_of and (reported := history.calls[event.report_of].outcome):
        media = reported.media
    _tell(record, UserMessage(event.text, media))
    if event.source == "task":
        record.brief = event.text
    if event.source == "correction":
        progress.corrections += 1
    else:
        progress.said = ""
    if event.mark:
        slot, _, key = event.mark.partition(":")
        thread.slots.setdefault(slot, {})[key] = event.path


def _tell(record: CallRecord, message: UserMessage) -> None:
    assert record.thread and record.progress
    record.thread.messages.append(message)
    record.thread.writer = record
    record.progress.due = True
    record.progress.answer = None


@_fold
def _prefix_set(history: Tables, event: events.PrefixSet) -> None:
    record, thread, _ = _conversation(history, event.path)
    if event.instructions is not None:
        record.instructions = (record.instructions or {}) | {event.agent: event.instructions}
    if thread.prefixes.get(event.agent, event.digest) != event.digest:
        thread.messages = unsigned(thread.messages, event.agent)
    thread.prefixes[event.agent] = event.digest


@_fold
def _content_dropped(history: Tables, event: events.ContentDropped) -> None:
    _, thread, _ = _conversation(history, event.path)
    thread.messages = with_texts(thread.messages, event.texts)


@_fold
def _answer_replaced(history: Tables, event: events.AnswerReplaced) -> None:
    _, thread, progress = _conversation(history, event.path)
    assert progress.answer
    shown = progress.answer.text if progress.replacement is None else progress.replacement
    for place in reversed(range(len(thread.messages))):
        message = thread.messages[place]
        if isinstance(message, Reply) and message.text == shown and not message.calls:
            thread.messages = with_texts(thread.messages, {place: event.text})
            break
    progress.replacement = None if event.text == progress.answer.text else event.text
    progress.said = ""


@_fold
def _transferred(history: Tables, event: events.Transferred) -> None:
    record, _, _ = _conversation(history, event.path)
    record.transfers += ((event.source, event.target),)
    record.progress = Progress()
    _tell(record, UserMessage(f"[{event.source} has handed the conversation to {event.target}.]"))


@_fold
def _compacted(history: Tables, event: events.Compacted) -> None:
    record, thread, progress = _conversation(history, event.path)
    summary = UserMessage(event.summary, record.turn.message.media if event.media else ())
    thread.messages = [summary, *unsigned(thread.messages[event.cut :])]
    thread.measured = len(thread.messages)
    old = progress.steps[:-6]
    progress.steps = progress.steps[-6:]
    progress.forgotten_steps += len(old)
    for call in (call for step in old for call in step):  # So that memory stays flat.
        is_needed = call.made or call.task_id or call.is_kept
        if call.outcome and not (call.outcome.shown or is_needed):
            del history.calls[call.path]


@_fold
def _spent(history: Tables, event: events.Spent) -> None:
    _spend(history.calls[event.path], event.agent, event.model, event.usage)


def _spend(record: CallRecord, agent: str, model: str, usage: Usage) -> None:
    turn = record.turn
    request = (agent, model, usage)
    if record.spent is None:
        record.spent = []
    record.spent.append(request)
    turn.model_requests += usage.requests
    turn.spent.append(request)
    used = turn.usage.get(agent)
    turn.usage[agent] = used + usage if used else usage


@_fold
def _model_replied(history: Tables, event: events.ModelReplied) -> None:
    record, thread, progress = _conversation(history, event.path)
    reply = event.reply
    record.agent = reply.agent
    if record.turn.began >= thread.speaker_since:
        thread.speaker = reply.agent
        thread.speaker_since = record.turn.began
    record.replies += 1
    _spend(record, reply.agent, reply.model, reply.usage)
    thread.messages.append(reply)
    progress.due = False
    progress.said = reply.text or progress.said
    if record.changes:
        record.changes.pop(MODEL_STAGE, None)
    if not reply.calls:
        progress.answer = reply
        progress.replacement = None
        return
    if record.counts is None or record.open_calls is None:
        record.counts = {}
        record.open_calls = record.open_calls or {}
    step = []
    for place, path in enumerate(event.paths or record.paths_for(reply)):
        call = reply.calls[place]
        name, _, count = path.rpartition("/")[2].rpartition(".")
        record.counts[name] = int(count)
        child = CallRecord(path, record, record.turn, call.name, _arguments(reply, place), call)
        history.calls[path] = record.open_calls[path] = child
        child.started_at = event.time
        step.append(child)
    progress.steps.append(step)
    progress.unanswered = len(step)


def _arguments(reply: Reply, place: int) -> Json | None:
    """Parse a call's arguments, or return None unless they were seen to end.

    A server may close a cut-off call's brackets.
    """
    written = reply.calls[place].arguments
    if reply.stop != "end" and (place == len(reply.calls) - 1 or not written.strip()):
        return None
    return json_object(written)


@_fold
def _call_made(history: Tables, event: events.CallMade) -> None:
    parent = history.calls[event.parent]
    child = CallRecord(event.path, parent, parent.turn, event.tool, event.arguments)
    if parent.made is None or parent.open_calls is None:
        parent.made = {}
        parent.open_calls = parent.open_calls or {}
    history.calls[event.path] = parent.made[event.path.rpartition("@")[2]] = child
    child.started_at = event.time
    child.began = event.seq
    child.background = event.task == "background"
    (history.background if child.background else parent.open_calls)[event.path] = child
    if event.task:
        _add_task(history, child, f"t{history.tasks + 1}", event.agent)
    if event.thread:
        child.thread = history.calls[event.thread].thread


def _add_task(history: Tables, task: CallRecord, task_id: str, starter: str) -> None:
    assert task.parent
    history.tasks += 1
    task.task_id = task_id
    task.starter = starter
    task.parent.nearest_thread().tasks[task_id] = task
    if task.background:
        task.owner = task.parent.nearest_agent()


@_fold
def _call_deferred(history: Tables, event: events.CallDeferred) -> None:
    record = history.calls[event.path]
    parent = record.parent
    assert parent and parent.open_calls and parent.thread
    history.background[record.path] = parent.open_calls.pop(record.path)
    record.background = True
    record.placeholder = event.text
    history.waited.setdefault(record.tool, {})[record] = None
    _add_task(history, record, event.task_id, parent.agent)
    parent.thread.slots[DEFERRED] = {"": True}
    _count_result(parent)


@_fold
def _call_started(history: Tables, event: events.CallStarted) -> None:
    record = history.calls[event.path]
    record.tool = event.tool
    record.kind = event.kind
    record.started_with = event.arguments
    record.starts += 1
    record.started_at = event.time
    if event.has_thread or event.kind == "agent":
        history.progress_of(record)
    if event.kind == "agent":
        record.turn.agents += 1
    elif event.kind == "effect" and record.starts == 1:
        above = record.parent
        while above:
            above.effects = (*above.effects[-9:], record)
            above = above.parent


@_fold
def _call_stalled(history: Tables, event: events.CallStalled) -> None:
    history.stalls[history.calls[event.path]] = event.outcome


@_fold
def _call_finished(history: Tables, event: events.CallFinished) -> None:
    record = _finish(history, event, event.outcome)
    record.tool = event.tool
    record.changes = None
    parent = record.parent
    if event.outcome.status == "denied":
        record.turn.denied.append(record)
    if record.kind == "effect" and (event.unknown or event.outcome.status == "unknown"):
        history.unknown.setdefault(record.tool, []).append(record)
    assert parent and parent.open_calls is not None
    del (history.background if record.background else parent.open_calls)[record.path]
    if record.call and not record.background:
        _count_result(parent)


def _count_result(record: CallRecord) -> None:
    """Count one result of the last step.

    Results reach the model in call order, once every call of the step has one.
    """
    thread = record.thread
    progress = record.progress
    assert thread and progress
    progress.unanswered -= 1
    if not progress.unanswered:
        step = progress.steps[-1]
        thread.messages += map(result_message, step)
        progress.due = not any(call.placeholder for call in step)


def _finish(history: Tables, event: Event, outcome: Outcome) -> CallRecord:
    record = history.calls[event.path]
    record.outcome = outcome
    record.ended = event.seq
    record.ended_at = event.time
    if outcome.media:
        history.has_media = True
    if history.stalls:
        history.stalls.pop(record, None)
    if event.path in history.asked:
        for asking in history.asked[event.path].values():
            history.pending.pop(asking.request.id, None)
    return record


@_fold
def _asked(history: Tables, event: events.Asked) -> None:
    request = event.request
    history.requests[request.id] = asking = RequestRecord(request, event.seq)
    history.request_count += 1
    history.asked.setdefault(event.path, {})[event.key] = asking
    history.pending[request.id] = request
    record = history.calls[event.path]
    record.tool = request.tool
    record.root.turn.has_asked = True
    while record.parent:
        if record.outcome is None:
            history.waited.setdefault(record.tool, {})[record] = None
        record = record.parent


@_fold
def _answered(history: Tables, event: events.Answered) -> None:
    answer = history.requests[event.answer.request].answer = event.answer
    request = history.pending.pop(answer.request)
    history.rejections.pop(answer.token, None)
    if answer.grant:
        history.grants[answer.request] = answer.grant
    if not answer.token:
        history.calls[event.path].turn.declined.append(request)


@_fold
def _answer_rejected(history: Tables, event: events.AnswerRejected) -> None:
    asking = history.requests[event.request]
    assert asking.answer
    history.rejections[asking.answer.token] = event.reason
    history.pending[event.request] = asking.request
    asking.answer = None
    history.grants.pop(event.request, None)


@_fold
def _outcome_settled(history: Tables, event: events.OutcomeSettled) -> None:
    unknown = history.unknown[event.tool]
    unknown[:] = [record for record in unknown if record.path not in event.calls]


@_fold
def _granted(history: Tables, event: events.Granted) -> None:
    if event.lasting:
        history.grants[event.path] = event.rules
    else:
        history.calls[event.path].turn.grants += event.rules


@_fold
def _joined(history: Tables, event: events.Joined) -> None:
    record = history.calls[event.path]
    record.joined = history.calls[event.call]
    record.root.turn.has_joined = True


@_fold
def _slot_set(history: Tables, event: events.SlotSet) -> None:
    record = history.calls[event.path]
    holder = record.turn if event.scope == "turn" else record.nearest_thread()
    holder.slots.setdefault(event.slot, {})[event.key] = event.value
    record.is_kept |= event.scope == "turn"


@_fold
def _state_read(history: Tables, event: events.StateRead) -> None:
    history.reads[event.path, event.position] = event
    if changes := history.calls[event.path].changes:
        changes.pop(flow_stage(event.position), None)


@_fold
def _state_changed(history: Tables, event: events.StateChanged) -> None:
    state = history.state
    changed = edited(state, edits_in(event))
    changes = [Change(key, state.get(key), after, event.seq) for key, after in changed.items()]
    for key, after in changed.items():
        if after is None:
            del state[key]
        else:
            state[key] = after
    record = history.calls.get(event.path)
    if event.stage and record:
        record.changes = record.changes or {}
        record.changes.setdefault(event.stage, []).extend(changes)
