"""A session's state, as a fold over its events. Live runs and recovery use the same fold."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.json import decode, encode
from msgspec.structs import replace

from retinue import events
from retinue.events import Event, Outcome, Request, Send, Status
from retinue.journal.base import damaged
from retinue.messages import Json, Message, Reply, ToolMessage, Usage, UserMessage, json_object
from retinue.runtime.names import legal_name
from retinue.runtime.records import Asking, CallRecord, Thread, Turn

E = TypeVar("E", bound=Event)
_AFTER_REST = {events.TurnStarted, events.TurnReopened, events.Answered}


class History:
    def __init__(self) -> None:
        self.length = 0
        self.time = 0.0
        self.calls: dict[str, CallRecord] = {}
        self.main = Thread()
        self.turns: dict[str, CallRecord] = {}
        """By the token of the message that began each."""
        self.turn: CallRecord | None = None
        """The latest."""
        self.queue: dict[str, Send] = {}
        self.tasks = 0
        self.background: dict[str, CallRecord] = {}
        """The unfinished ones."""
        self.askings: dict[str, Asking] = {}
        self.asked: dict[str, dict[str, Asking]] = {}
        """By path, then by key."""
        self.pending: dict[str, Request] = {}
        self.grants: dict[str, tuple[str, ...]] = {}
        """What the operator allowed for the session, by request."""
        self.rejections: dict[str, str] = {}
        """Why an answer was rejected, by its token."""
        self.state: Json = {}
        self.stored_state: dict[str, bytes] = {}
        self.reads: dict[tuple[str, str], events.StateRead] = {}

    def apply(self, event: Event) -> None:
        if self.turn and type(event) not in _AFTER_REST:
            self.turn.turn.seconds += event.time - self.time
        self.length, self.time = event.seq, event.time
        _FOLDS[type(event)](self, event)

    def extend(self, stored: Iterable[Event]) -> None:
        for event in stored:
            try:
                self.apply(event)
            except (LookupError, AssertionError):
                raise damaged(
                    "This session", f"event {event.seq} does not fit the others"
                ) from None

    @property
    def open_turn(self) -> CallRecord | None:
        return self.turn if self.turn and self.turn.outcome is None else None

    @property
    def resumable_turn(self) -> CallRecord | None:
        return self.turn if self.turn and self.turn.outcome and self.turn.turn.resumable else None

    @property
    def status(self) -> Status:
        return "paused" if self.pending else self.turn.status if self.turn else "failed"

    def forget_unsaved_state(self) -> None:
        """Undo what calls changed and never stored, as a new process would not see it."""
        self.state = {key: decode(value) for key, value in self.stored_state.items()}

    def thread_of(self, path: str) -> Thread:
        record = self.calls[path]
        if record.thread is None:
            record.thread = Thread()
        return record.thread


_FOLDS: dict[type[Event], Callable[[History, Any], None]] = {}


def _fold(apply: Callable[[History, E], None]) -> None:
    _FOLDS[apply.__annotations__["event"]] = apply


@_fold
def _turn_started(history: History, event: events.TurnStarted) -> None:
    turn = Turn(Send(event.token, event.prompt, event.media))
    record = CallRecord(event.path, None, turn, event.agent, {}, kind="agent", thread=history.main)
    history.turn = history.calls[event.path] = history.turns[event.token] = record
    history.queue.pop(event.token, None)


@_fold
def _turn_finished(history: History, event: events.TurnFinished) -> None:
    _finish(history, event.path, event.outcome).turn.resumable = event.resumable


@_fold
def _turn_reopened(history: History, event: events.TurnReopened) -> None:
    history.calls[event.path].outcome = None


@_fold
def _message_queued(history: History, event: events.MessageQueued) -> None:
    history.queue[event.token] = Send(event.token, event.prompt, event.media)


@_fold
def _message_added(history: History, event: events.MessageAdded) -> None:
    record, thread = history.calls[event.path], history.thread_of(event.path)
    from_user = event.source == "task" and record.parent is None
    thread.messages.append(UserMessage(event.text, record.turn.message.media if from_user else ()))
    if event.source == "task":
        record.brief, thread.steps, thread.corrections = event.text, [], 0
        thread.forgotten_steps = 0
    elif event.source == "correction":
        thread.corrections += 1
    if event.mark:
        thread.marks[event.mark] = event.path


@_fold
def _prefix_set(history: History, event: events.PrefixSet) -> None:
    record, thread = history.calls[event.path], history.thread_of(event.path)
    if event.instructions is not None:
        record.instructions = (record.instructions or {}) | {event.agent: event.instructions}
    if thread.prefixes.get(event.agent, event.digest) != event.digest:
        thread.messages = _unsigned(thread.messages, event.agent)
    thread.prefixes[event.agent] = event.digest


def _unsigned(messages: list[Message], agent: str = "") -> list[Message]:
    """Signed reasoning is bound to all that came before it, and is void once that changes."""
    return [
        replace(message, opaque=None)
        if isinstance(message, Reply) and message.opaque and agent in ("", message.agent)
        else message
        for message in messages
    ]


@_fold
def _transferred(history: History, event: events.Transferred) -> None:
    record, thread = history.calls[event.path], history.thread_of(event.path)
    record.transfers += ((event.source, event.target),)
    thread.steps, thread.forgotten_steps = [], 0
    thread.messages.append(
        UserMessage(f"[{event.source} has handed the conversation to {event.target}.]")
    )


@_fold
def _compacted(history: History, event: events.Compacted) -> None:
    thread = history.thread_of(event.path)
    thread.messages = [UserMessage(event.summary), *_unsigned(thread.messages[event.cut :])]
    thread.measured = len(thread.messages)
    claimed = set(history.calls[event.path].turn.claims.values())
    old, thread.steps = thread.steps[:-6], thread.steps[-6:]
    thread.forgotten_steps += len(old)
    for record in (record for step in old for record in step):  # So that memory stays flat.
        if record.outcome and not (record.outcome.shown or record.made or record.path in claimed):
            del history.calls[record.path]


@_fold
def _spent(history: History, event: events.Spent) -> None:
    _spend(history.calls[event.path].turn, event.agent, event.model, event.usage)


def _spend(turn: Turn, agent: str, model: str, usage: Usage) -> None:
    turn.requests += usage.requests
    turn.spent.append((agent, model, usage))
    used = turn.usage.get(agent)
    turn.usage[agent] = used + usage if used else usage


@_fold
def _model_replied(history: History, event: events.ModelReplied) -> None:
    record, thread, reply = history.calls[event.path], history.thread_of(event.path), event.reply
    record.agent = thread.speaker = reply.agent
    _spend(record.turn, reply.agent, reply.model, reply.usage)
    thread.messages.append(reply)
    if not reply.calls:
        return
    if record.counts is None or record.open_calls is None:
        record.counts, record.open_calls = {}, record.open_calls or {}
    step = []
    for call in reply.calls:
        name = legal_name(call.name)
        count = record.counts[name] = record.counts.get(name, 0) + 1
        path = f"{record.path}/{name}.{count}"
        child = CallRecord(path, record, record.turn, call.name, json_object(call.arguments), call)
        history.calls[path] = record.open_calls[path] = child
        step.append(child)
    thread.steps.append(step)
    thread.unanswered = len(step)


@_fold
def _call_made(history: History, event: events.CallMade) -> None:
    parent = history.calls[event.parent]
    child = CallRecord(event.path, parent, parent.turn, event.tool, event.arguments)
    if parent.made is None or parent.open_calls is None:
        parent.made, parent.open_calls = {}, parent.open_calls or {}
    history.calls[event.path] = parent.made[event.path.rpartition("@")[2]] = child
    child.background = event.task == "background"
    (history.background if child.background else parent.open_calls)[event.path] = child
    if event.task:
        history.tasks += 1
        child.task_id, child.starter = f"t{history.tasks}", event.agent
        parent.nearest_thread().tasks[child.task_id] = child
    if event.thread:
        child.thread = history.calls[event.thread].thread


@_fold
def _call_started(history: History, event: events.CallStarted) -> None:
    record = history.calls[event.path]
    record.tool, record.kind, record.started_with = event.tool, event.kind, event.arguments
    record.starts += 1
    if event.kind == "agent":
        record.turn.agents += 1
    elif event.kind == "effect" and record.starts == 1:
        above = record.parent
        while above:
            above.effects, above = (*above.effects[-9:], record), above.parent


@_fold
def _call_finished(history: History, event: events.CallFinished) -> None:
    record = _finish(history, event.path, event.outcome)
    record.tool, parent = event.tool, record.parent
    if event.outcome.status == "denied":
        record.turn.denied.append(record)
    assert parent and parent.open_calls is not None
    del (history.background if record.background else parent.open_calls)[record.path]
    if record.call is None:
        return
    thread = parent.nearest_thread()
    thread.unanswered -= 1
    if not thread.unanswered:  # Results reach the model in call order.
        thread.messages += map(_result_message, thread.steps[-1])


def _result_message(record: CallRecord) -> ToolMessage:
    outcome = record.outcome
    assert record.call and outcome
    return ToolMessage(record.call, first_page(record), outcome.status != "done", outcome.media)


def first_page(record: CallRecord) -> str:
    outcome = record.outcome
    assert outcome
    text = outcome.text
    if outcome.shown:
        text = (
            f"{text[: outcome.shown]}\n[Cut at {outcome.shown} of {len(text)} characters. "
            f'For more, call read_output with call="{record.path}" and offset={outcome.shown}.]'
        )
    return text


def _finish(history: History, path: str, outcome: Outcome) -> CallRecord:
    record = history.calls[path]
    record.outcome = outcome
    if path in history.asked:
        for asking in history.asked[path].values():
            history.pending.pop(asking.request.id, None)
    return record


@_fold
def _asked(history: History, event: events.Asked) -> None:
    request = event.request
    history.askings[request.id] = asking = Asking(request)
    history.asked.setdefault(event.path, {})[event.key] = asking
    history.pending[request.id] = request


@_fold
def _answered(history: History, event: events.Answered) -> None:
    answer = history.askings[event.answer.request].answer = event.answer
    del history.pending[answer.request]
    if answer.grant:
        history.grants[answer.request] = answer.grant


@_fold
def _answer_rejected(history: History, event: events.AnswerRejected) -> None:
    asking = history.askings[event.request]
    assert asking.answer
    history.rejections[asking.answer.token] = event.reason
    history.pending[event.request], asking.answer = asking.request, None
    history.grants.pop(event.request, None)


@_fold
def _granted(history: History, event: events.Granted) -> None:
    history.calls[event.path].turn.grants += event.rules


@_fold
def _claimed(history: History, event: events.Claimed) -> None:
    history.calls[event.path].turn.claims[event.key] = event.path


@_fold
def _marked(history: History, event: events.Marked) -> None:
    history.calls[event.path].nearest_thread().marks[event.key] = event.value or event.path


@_fold
def _state_read(history: History, event: events.StateRead) -> None:
    history.reads[event.path, event.position] = event


@_fold
def _state_changed(history: History, event: events.StateChanged) -> None:
    for key, value in event.values.items():
        stored = history.stored_state[key] = encode(value)
        if key not in history.state or history.state[key] != value:
            history.state[key] = decode(stored)  # A copy, since tools change state in place.
    for key in event.removed:
        history.state.pop(key, None)
        del history.stored_state[key]
