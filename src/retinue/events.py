"""The one stream of a session: what the journal stores, and the deltas that it does not.

These classes are the journal's format. A field may be added with a default; any other change
needs a new format version and a migration.
"""

from typing import Any, Literal

from msgspec import Struct

from retinue.messages import Json, Media, Reply, Usage, as_text

Status = Literal["done", "paused", "limited", "failed", "cancelled"]
RequestKind = Literal["approval", "question", "unknown-outcome"]


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How a call ended."""

    value: Any = ""
    """What it gave, as JSON data. For an agent that did not finish, its partial text."""
    status: Literal["done", "failed", "denied", "refused", "limited", "cancelled", "unknown"] = (
        "done"
    )
    note: str = ""
    """What the caller is told ahead of the value, such as the cause of a failure."""
    media: tuple[Media, ...] = ()
    speaker: str = ""
    """The agent to which it hands the conversation."""
    shown: int = 0
    """How many characters of it a model is given, if it is cut."""
    footer: str = ""
    """What the model is told after those characters."""
    command: bool = False
    """Whether it reports on a command such as `/compact`, and is not the agent's answer."""
    blob: str = ""
    """Inside the journal, the digest under which a long value is stored. `value` is its start."""

    @property
    def text(self) -> str:
        value = "Done." if self.value is None else as_text(self.value)
        return f"{self.note}\n\n{value}" if self.note and value else self.note or value


class Request(Struct, frozen=True, omit_defaults=True):
    """Something that only the operator can settle."""

    id: str
    kind: RequestKind
    agent: str
    tool: str
    arguments: Json
    path: str
    message: str = ""
    """The question, or why approval is needed, with any diff."""
    target: str = ""
    """What the arguments resolved to, such as a path behind a link. An approval binds to it too."""
    grant: tuple[str, ...] = ()
    """The rules that allowing it for the session would add."""


class Answer(Struct, frozen=True, omit_defaults=True, tag=True):
    """The operator's word on a request."""

    token: str
    """An id that tells its sender whether this answer counted. Empty if nobody could be asked."""
    request: str
    verdict: Literal["approve", "deny", "answer"]
    text: str = ""
    arguments: Json | None = None
    grant: tuple[str, ...] = ()
    always: bool = False
    """Whether to grant whatever the edited call needs, which is known only once it is judged."""
    by: str = ""
    """Who gave it, if that is known."""


class Event(Struct, tag=True, omit_defaults=True, kw_only=True, gc=False):
    """Something that happened in the call at `path`, such as `turn.3/payment.1/pay.1`."""

    path: str
    seq: int = 0
    """Its place in the journal, from 1. A delta is not stored, and has 0."""
    time: float = 0.0

    @property
    def parent(self) -> str:
        """The path of the call that started this one; empty for a turn."""
        return self.path.rpartition("/")[0]


class TurnStarted(Event):
    """A user's message began a turn."""

    agent: str
    prompt: str
    token: str
    media: tuple[Media, ...] = ()
    salt: str = ""
    """Random text in its calls' idempotency keys.

    It keeps them apart from those of any other session with this id.
    """


class TurnFinished(Event):
    """A turn ended, or stalled."""

    outcome: Outcome
    resumable: bool = False
    """Whether it stalled.

    Its unfinished calls then stay open, so `resume` goes on where they stopped.
    """


class TurnReopened(Event):
    """A turn goes on, after a crash, a suspend or an end that was resumable."""


class MessageQueued(Event):
    """A message came while a turn ran. It starts a turn of its own when that one ends."""

    prompt: str
    token: str
    media: tuple[Media, ...] = ()


class CallMade(Event):
    """Python code made a call. A model's calls are in its reply instead."""

    tool: str
    arguments: Json
    task: Literal["", "foreground", "background"] = ""
    """Whether it is a task, and of which kind.

    A task gets an id, and one in the background outlives the call that made it.
    """
    thread: str = ""
    """The path of a finished call whose conversation it continues."""
    agent: str = ""


class CallStarted(Event):
    """A call passed its hooks, and its body is about to run with these arguments."""

    tool: str
    arguments: Json
    kind: Literal["read", "effect", "agent", "flow"]
    """The kind of its tool. Only an `effect` is unsafe to run again."""
    has_thread: bool = False
    """Whether it has a conversation of its own, as every agent has."""


class CallFinished(Event):
    """A call ended with this outcome."""

    tool: str
    outcome: Outcome
    unknown: bool = False
    """True if nobody knows whether it took effect, whatever hooks have made of its outcome."""


class CallStalled(Event):
    """A call stopped for a cause that may pass, such as an outage, and stays open for `resume`."""

    outcome: Outcome


class CallDeferred(Event):
    """A model's call that waits goes on as a background task, so that the conversation can."""

    task_id: str
    text: str
    """What the model is told in place of its result."""


class MessageAdded(Event):
    """Text for an agent to read: its task, a correction of its last answer, or some news."""

    text: str
    source: Literal["task", "correction", "notice"] = "task"
    mark: str = ""
    """A `SLOT:KEY` that is set to this path in the same append."""
    report_of: str = ""
    """The path of the task whose result it gives. That result's attachments go with it."""


class AnswerReplaced(Event):
    """Hooks changed or refused the agent's answer. From here on the thread has this text."""

    text: str


class ContentDropped(Event):
    """A provider refused some of the thread's messages, which from here on are sent as these."""

    texts: dict[int, str]
    """The new texts, by place in the thread. They have no attachments."""


class PrefixSet(Event):
    """The system prompt and tools of an agent's requests from here on."""

    agent: str
    digest: int
    instructions: str | None = None
    """The text of computed instructions, which stands for the rest of the turn."""


class Transferred(Event):
    """One agent handed the conversation to another."""

    source: str
    target: str


class Compacted(Event):
    """From here on, a summary stands for the thread's first `cut` messages."""

    cut: int
    summary: str
    media: bool = False
    """Whether the attachments of the turn's message go with the summary."""


class Spent(Event):
    """A model request whose reply is not in the conversation, such as one for a summary."""

    agent: str
    model: str
    usage: Usage


class ModelReplied(Event):
    """A model's whole reply. This is also when it asks for its calls."""

    reply: Reply
    message_id: str = ""
    """The reply's id, as on its deltas. Empty in format 1, as `paths` is."""
    paths: tuple[str, ...] = ()
    """The path of each of `reply.calls`."""

    @property
    def agent(self) -> str:
        return self.reply.agent


class Asked(Event):
    """A call opened a request, and waits for the operator."""

    request: Request
    key: str
    """Which of its call's questions this is."""
    deadline: float | None = None
    """When it stops waiting, if ever."""


class Answered(Event):
    """A request got its answer."""

    answer: Answer


class AnswerRejected(Event):
    """The answer did not fit, so the request is open again."""

    request: str
    reason: str


class OutcomeSettled(Event):
    """The operator has dealt with these calls' unknown outcomes, so a repeat need not ask."""

    tool: str
    calls: tuple[str, ...]


class Joined(Event):
    """This call is identical to one that waits, and gets that one's outcome."""

    call: str


class SlotSet(Event):
    """A feature has stored a value for the conversation or the turn that this call is in."""

    slot: str
    key: str
    value: Any
    scope: Literal["conversation", "turn"] = "conversation"


class Claimed(Event):
    """Format 1's spelling of a turn's `SlotSet`, as which it is read."""

    key: str


class Marked(Event):
    """Format 1's spelling of a conversation's `SlotSet`, as which it is read."""

    key: str
    value: str = ""


class Granted(Event):
    """These calls need no approval for the rest of the turn."""

    rules: tuple[str, ...]
    lasting: bool = False
    """Whether the rules also hold for the rest of the session."""


class Edit(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A change to the state. Its path is a key of the state, and then keys and indexes within."""

    action: Literal["set", "delete", "extend", "splice"]
    """The kind of change.

    `extend` adds to a list or a string. `splice` replaces `count` items of a list.
    """
    path: tuple[str | int, ...]
    value: Any = None
    count: int = 0


class StateChanged(Event):
    """The state was changed. Format 1 has `values` and `removed` in place of `edits`."""

    values: Json = {}
    removed: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    stage: str = ""
    """Which of its call's code made the change, if that code runs again on resume."""


class StateRead(Event):
    """What a flow saw change in the state, so that it sees the same when it runs again."""

    position: str
    values: Json = {}
    removed: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    news: dict[str, tuple[Edit, ...]] = {}
    """What it saw change since its last read, by the count and the key of the use that saw it."""


class TextDelta(Event):
    """The next piece of a reply's text."""

    text: str
    message_id: str = ""
    """The id of that reply within the session."""


class ReasoningDelta(Event):
    """The next piece of a reply's reasoning."""

    text: str
    message_id: str = ""


class Retrying(Event):
    """A model request failed and will be made again. Discard the deltas that it sent."""

    reason: str
    delay: float


class Submitted(Event):
    """What was asked of the session is stored, and waits for one of the pool's workers."""


StoredEvent = (
    TurnStarted
    | TurnFinished
    | TurnReopened
    | MessageQueued
    | CallMade
    | CallStarted
    | CallFinished
    | CallStalled
    | CallDeferred
    | AnswerReplaced
    | ContentDropped
    | MessageAdded
    | PrefixSet
    | ModelReplied
    | Asked
    | Answered
    | AnswerRejected
    | OutcomeSettled
    | Joined
    | SlotSet
    | Claimed
    | Marked
    | Granted
    | StateRead
    | Transferred
    | Compacted
    | Spent
    | StateChanged
)


class Send(Struct, frozen=True, tag=True):
    """A command that gives the session a user's message."""

    token: str
    prompt: str
    media: tuple[Media, ...] = ()


class Cancel(Struct, frozen=True, tag=True):
    """A command to stop the session's open turns, background tasks and queued messages."""


class Resume(Struct, frozen=True, tag=True):
    """A command to go on with what has stalled."""


Command = Send | Answer | Cancel | Resume
"""What anyone may put in a session's inbox."""
