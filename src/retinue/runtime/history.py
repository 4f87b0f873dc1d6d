"""A session's state, as a fold over its events. Live runs and recovery use the same fold."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from msgspec.json import decode, encode
from msgspec.structs import replace

from retinue import events
from retinue.events import Answer, Event, Outcome, Request, Status
from retinue.messages import (
    Json,
    Message,
    Reply,
    ToolCall,
    ToolMessage,
    Usage,
    UserMessage,
    json_object,
)
from retinue.runtime.names import legal_name

E = TypeVar("E", bound=Event)


@dataclass(slots=True, eq=False)
class Thread:
    """One conversation."""

    messages: list[Message] = field(default_factory=list)
    steps: "list[list[CallRecord]]" = field(default_factory=list)
    """The calls of each reply since the last task."""
    unanswered: int = 0
    corrections: int = 0
    prefix: int | None = None
    marks: dict[str, str] = field(default_factory=dict)
    """Each with the path of the call that made it."""

    def partial_text(self) -> str:
        """What the agent last said about its present task."""
        for message in reversed(self.messages):
            if isinstance(message, UserMessage) and not self.corrections:
                break
            if isinstance(message, Reply) and message.text:
                return message.text
        return ""


@dataclass(slots=True, eq=False)
class Turn:
    """A user's message and all that is spent on it."""

    path: str
    prompt: str
    agents: int = 0
    requests: int = 0
    usage: dict[str, Usage] = field(default_factory=dict)
    claims: dict[str, str] = field(default_factory=dict)
    denied: "list[CallRecord]" = field(default_factory=list)
    resumable: bool = False


@dataclass(slots=True, eq=False)
class CallRecord:
    path: str
    parent: "CallRecord | None"
    turn: Turn
    tool: str
    arguments: Json | None
    """None if the model wrote something that is not a JSON object."""
    call: ToolCall | None = None
    kind: str | None = None
    """Set once it has started."""
    started_with: Json | None = None
    """The arguments after hooks and the operator's edits."""
    starts: int = 0
    outcome: Outcome | None = None
    # The rest is for calls that make calls.
    thread: Thread | None = None
    agent: str = ""
    briefed: bool = False
    instructions: str | None = None
    counts: dict[str, int] | None = None
    open_calls: "dict[str, CallRecord] | None" = None
    effects: "tuple[CallRecord, ...]" = ()
    """The latest effects that were started anywhere below it."""

    @property
    def status(self) -> Status:
        """As the status of a turn that is at rest."""
        match self.outcome and self.outcome.status:
            case None:
                return "paused"
            case "done" | "limited" | "cancelled" as status:
                return status
        return "failed"

    def nearest_thread(self) -> Thread:
        """Its own conversation, or else that of the agent above it."""
        if self.thread is None and self.parent:
            return self.parent.nearest_thread()
        assert self.thread
        return self.thread

    def cut_short(self, status: Literal["failed", "limited", "cancelled"], why: str) -> Outcome:
        """A truthful end: its partial text, and what it did all the same, lest that be redone."""
        if self.parent and self.effects:
            done = ", ".join(
                f"{call.tool} ({_FATES.get(call.outcome.status, 'outcome unknown')})"
                for call in self.effects
                if call.outcome
            )
            why += f" It had already called {done}." if done else ""
        partial = self.thread.partial_text() if self.thread and self.briefed else ""
        return Outcome(partial, status, why)


_FATES = {"done": "done", "failed": "failed"}


@dataclass(slots=True, eq=False)
class Asking:
    request: Request
    answer: Answer | None = None


class History:
    def __init__(self) -> None:
        self.length = 0
        self.calls: dict[str, CallRecord] = {}
        self.main = Thread()
        self.turns: dict[str, CallRecord] = {}
        """By the token of the message that began each."""
        self.turn: CallRecord | None = None
        """The latest."""
        self.queue: dict[str, str] = {}
        self.askings: dict[str, Asking] = {}
        self.asked: dict[str, dict[str, Asking]] = {}
        """By path, then by key."""
        self.pending: dict[str, Request] = {}
        self.rejections: dict[str, str] = {}
        """Why an answer was rejected, by its token."""
        self.state: Json = {}
        self.stored_state: dict[str, bytes] = {}

    def apply(self, event: Event) -> None:
        self.length = event.seq
        _FOLDS[type(event)](self, event)

    def extend(self, stored: Iterable[Event]) -> None:
        for event in stored:
            self.apply(event)

    @property
    def open_turn(self) -> CallRecord | None:
        return self.turn if self.turn and self.turn.outcome is None else None

    @property
    def status(self) -> Status:
        return self.turn.status if self.turn else "failed"

    def forget_unsaved_state(self) -> None:
        """Undo what calls changed and never stored, as a new process would not see it."""
        self.state = {key: decode(value) for key, value in self.stored_state.items()}

    def thread_of(self, record: CallRecord) -> Thread:
        if record.thread is None:
            record.thread = Thread()
        return record.thread


_FOLDS: dict[type[Event], Callable[[History, Any], None]] = {}


def _fold(apply: Callable[[History, E], None]) -> None:
    _FOLDS[apply.__annotations__["event"]] = apply


@_fold
def _turn_started(history: History, event: events.TurnStarted) -> None:
    turn = Turn(event.path, event.prompt)
    record = CallRecord(event.path, None, turn, event.agent, {}, kind="agent", thread=history.main)
    history.turn = history.calls[event.path] = history.turns[event.token] = record
    history.queue.pop(event.token, None)


@_fold
def _turn_finished(history: History, event: events.TurnFinished) -> None:
    record = _finish(history, event.path, event.outcome)
    record.turn.resumable = event.resumable


@_fold
def _turn_reopened(history: History, event: events.TurnReopened) -> None:
    history.calls[event.path].outcome = None


@_fold
def _message_queued(history: History, event: events.MessageQueued) -> None:
    history.queue[event.token] = event.prompt


@_fold
def _message_added(history: History, event: events.MessageAdded) -> None:
    record = history.calls[event.path]
    thread = history.thread_of(record)
    thread.messages.append(UserMessage(event.text))
    if event.source == "task":
        record.briefed, thread.steps, thread.corrections = True, [], 0
    else:
        thread.corrections += 1


@_fold
def _prefix_set(history: History, event: events.PrefixSet) -> None:
    record = history.calls[event.path]
    thread = history.thread_of(record)
    record.instructions = event.instructions
    if thread.prefix not in (None, event.digest):  # Signed reasoning is bound to its prefix.
        thread.messages = [
            replace(message, opaque=None) if isinstance(message, Reply) else message
            for message in thread.messages
        ]
    thread.prefix = event.digest


@_fold
def _model_replied(history: History, event: events.ModelReplied) -> None:
    record, reply = history.calls[event.path], event.reply
    turn, thread = record.turn, history.thread_of(record)
    record.agent = event.agent
    turn.requests += 1
    used = turn.usage.get(event.agent)
    turn.usage[event.agent] = used + reply.usage if used else reply.usage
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
        child = CallRecord(path, record, turn, call.name, json_object(call.arguments), call)
        history.calls[path] = record.open_calls[path] = child
        step.append(child)
    thread.steps.append(step)
    thread.unanswered = len(step)


@_fold
def _call_made(history: History, event: events.CallMade) -> None:
    parent = history.calls[event.parent]
    if parent.open_calls is None:
        parent.open_calls = {}
    child = CallRecord(event.path, parent, parent.turn, event.tool, event.arguments)
    history.calls[event.path] = parent.open_calls[event.path] = child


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
    record.tool = event.tool
    if event.outcome.status == "denied":
        record.turn.denied.append(record)
    parent = record.parent
    assert parent and parent.open_calls
    del parent.open_calls[record.path]
    if record.call is None:
        return
    thread = parent.nearest_thread()
    thread.unanswered -= 1
    if not thread.unanswered:  # Results reach the model in call order.
        for done in thread.steps[-1]:
            assert done.call and done.outcome
            failed = done.outcome.status != "done"
            thread.messages.append(ToolMessage(done.call, done.outcome.text, failed))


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
    history.askings[event.answer.request].answer = event.answer
    del history.pending[event.answer.request]


@_fold
def _answer_rejected(history: History, event: events.AnswerRejected) -> None:
    asking = history.askings[event.request]
    assert asking.answer
    history.rejections[asking.answer.token] = event.reason
    history.pending[event.request], asking.answer = asking.request, None


@_fold
def _claimed(history: History, event: events.Claimed) -> None:
    history.calls[event.path].turn.claims[event.key] = event.path


@_fold
def _marked(history: History, event: events.Marked) -> None:
    history.calls[event.path].nearest_thread().marks[event.key] = event.path


@_fold
def _state_changed(history: History, event: events.StateChanged) -> None:
    for key, value in event.values.items():
        stored = history.stored_state[key] = encode(value)
        if key not in history.state or history.state[key] != value:
            history.state[key] = decode(stored)  # A copy, since tools change state in place.
    for key in event.removed:
        history.state.pop(key, None)
        del history.stored_state[key]
