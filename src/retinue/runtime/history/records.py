"""What the fold builds: threads, turns and calls."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from retinue.events import Answer, Outcome, Request, Send, Status
from retinue.messages import Json, Message, Reply, ToolCall, Usage, as_text
from retinue.runtime.names import legal_name

Slots = dict[str, dict[str, Any]]
"""Features' data as JSON, by slot and then by key."""
# The runtime's own slots of a conversation.
PINNED = "pinned"
"""The slot of texts that outlast a summary."""
REMARK = "remark"
"""The slot of what an agent's caller is told if the agent is cut short."""
DEFERRED = "deferred"
"""The slot that is set once a call has been deferred."""
REPORTED = "result"
"""The slot that maps a task to the call in which the model was given its result."""
STOPPED = "stopped"
"""The slot that maps a task to the call that stopped it."""
TOLD = "told"
"""The slot that maps a request to the turn in which the model was told that it waits."""


def turn_path(path: str) -> str:
    """The path of the turn in which a call was made."""
    return path.partition("/")[0]


def turn_number(path: str) -> int:
    return int(turn_path(path).partition(".")[2])


class Change(NamedTuple):
    """One key of the state, as JSON before and after. None means that it is absent."""

    key: str
    before: bytes | None
    after: bytes | None
    seq: int = 0
    """The number of the event that stored it, if one has."""


@dataclass(slots=True, eq=False)
class Thread:
    """One conversation."""

    messages: list[Message] = field(default_factory=list)
    speaker: str = ""
    """The last agent to reply, in the latest turn that has had a reply."""
    speaker_since: int = 0
    """When that turn began."""
    prefixes: dict[str, int] = field(default_factory=dict)
    slots: Slots = field(default_factory=dict)
    tasks: dict[str, CallRecord] = field(default_factory=dict)
    """The tasks that were started from it, by id."""
    measured: int = 0
    """The index of the first message after the last compaction.

    Earlier replies were made on a longer thread, so their usage tells nothing.
    """
    writer: CallRecord | None = None
    """The call that last added to it."""

    def has(self, slot: str, key: str = "") -> bool:
        return key in self.slots.get(slot, ())


@dataclass(slots=True, eq=False)
class Progress:
    """How far an agent has got with its task. Several turns can be open on one thread."""

    steps: list[list[CallRecord]] = field(default_factory=list)
    """The calls of each reply since the task or the last transfer."""
    forgotten_steps: int = 0
    """How many steps compaction took out of `steps`."""
    unanswered: int = 0
    """How many calls of the last step have no result yet."""
    corrections: int = 0
    due: bool = False
    """Whether the agent has been given something that the model has not replied to."""
    answer: Reply | None = None
    """The last reply, if that made no calls and nothing has come since."""
    replacement: str | None = None
    """What stands in the thread in place of the answer."""
    said: str = ""
    """What the agent last said about the task."""


@dataclass(slots=True, eq=False)
class Turn:
    """A user's message and all that is spent on it."""

    message: Send
    salt: str
    began: int
    """The number of its first event."""
    agents: int = 0
    model_requests: int = 0
    seconds: float = 0
    """The time spent running, which leaves pauses out."""
    clock: float = 0
    """The time up to which `seconds` has been counted."""
    usage: dict[str, Usage] = field(default_factory=dict)
    """The usage of each agent."""
    spent: list[tuple[str, str, Usage]] = field(default_factory=list)
    """Each request's agent, model and usage."""
    slots: Slots = field(default_factory=dict)
    grants: tuple[str, ...] = ()
    denied: list[CallRecord] = field(default_factory=list)
    declined: list[Request] = field(default_factory=list)
    """The questions that nobody could be asked."""
    has_asked: bool = False
    has_joined: bool = False


@dataclass(slots=True, eq=False)
class CallRecord:
    """What is known of one call or turn: its arguments, its progress and its outcome."""

    path: str
    parent: CallRecord | None
    turn: Turn
    tool: str
    arguments: Json | None
    """The arguments as given, or None if the model wrote something that is not a JSON object."""
    call: ToolCall | None = None
    """The model's tool call, or None if Python code made the call."""
    kind: str | None = None
    """The kind of its tool, set once it has started."""
    started_with: Json | None = None
    """The arguments after hooks and the operator's edits."""
    starts: int = 0
    outcome: Outcome | None = None
    began: int = 0
    """If Python code made it, the number of the event that did so."""
    ended: int = 0
    """The number of the event that finished it."""
    started_at: float = 0
    """The time when it last started, or else when it was made."""
    ended_at: float = 0
    changes: dict[str, list[Change]] | None = None
    """What its code has stored in the state, by stage, while it is unfinished."""
    is_kept: bool = False
    """Whether it outlasts a summary, because it has set a slot of its turn, which may name it."""
    task_id: str = ""
    background: bool = False
    starter: str = ""
    """For a task, the agent that started it."""
    owner: CallRecord | None = None
    """For a task, the agent's call that waits for it."""
    joined: CallRecord | None = None
    """The identical call whose outcome it gets."""
    placeholder: str = ""
    """For a deferred call, what the model was told in place of its result."""
    # The rest is for calls that make calls.
    thread: Thread | None = None
    progress: Progress | None = None
    agent: str = ""
    replies: int = 0
    spent: list[tuple[str, str, Usage]] | None = None
    """Its own share of its turn's `spent`."""
    brief: str | None = None
    instructions: dict[str, str] | None = None
    transfers: tuple[tuple[str, str], ...] = ()
    counts: dict[str, int] | None = None
    open_calls: dict[str, CallRecord] | None = None
    made: dict[str, CallRecord] | None = None
    """The calls that its Python code made, by position."""
    effects: tuple[CallRecord, ...] = ()
    """The latest effects that were started anywhere below it."""

    @property
    def status(self) -> Status:
        """Its outcome as the status of a turn that is at rest."""
        match self.outcome and self.outcome.status:
            case None:
                return "paused"
            case "done" | "limited" | "cancelled" as status:
                return status
        return "failed"

    @property
    def next_message_id(self) -> str:
        """The id of the reply that its model writes next."""
        return f"{self.path}#{self.replies + 1}"

    def paths_for(self, reply: Reply) -> tuple[str, ...]:
        """The paths of the calls in its model's next reply."""
        counts = dict(self.counts or ())
        paths = []
        for call in reply.calls:
            name = legal_name(call.name)
            counts[name] = counts.get(name, 0) + 1
            paths.append(f"{self.path}/{name}.{counts[name]}")
        return tuple(paths)

    def nearest_thread(self) -> Thread:
        """Its own conversation, or else that of the agent above it."""
        thread = self.thread or self.nearest_agent().thread
        assert thread
        return thread

    def nearest_agent(self) -> CallRecord:
        """The nearest call that has a conversation: this one, or else one above it."""
        record = self
        while record.thread is None and record.parent:
            record = record.parent
        return record

    @property
    def root(self) -> CallRecord:
        """The turn that waits for it."""
        above = self.owner or self.parent
        return above.root if above else self

    def is_within(self, other: CallRecord) -> bool:
        """Whether it is that call, or one that the call waits for."""
        above = self.owner or self.parent
        return self is other or bool(above and above.is_within(other))

    def cut_short(self, status: Literal["failed", "limited", "cancelled"], why: str) -> Outcome:
        """Build the outcome of a call that ended early.

        It has the partial text, and lists the effects already started, so that they are not redone.
        """
        if self.parent and self.effects:
            done = ", ".join(call.summary for call in self.effects)
            why += f" It had already called {done}."
        if self.thread and self.thread.has(REMARK):
            why += f" {self.thread.slots[REMARK]['']}"
        return Outcome(self.progress.said if self.progress else "", status, why)

    @property
    def summary(self) -> str:
        """An effect in a few words, with the arguments that it really ran with."""
        status = self.outcome.status if self.outcome else ""
        fate = status if status in ("done", "failed") else "outcome unknown"
        given = f" with {as_text(self.started_with)[:200]}" if self.started_with else ""
        return f"{self.tool} ({fate}){given}"


@dataclass(slots=True, eq=False)
class RequestRecord:
    """A request to the operator, with its answer once there is one."""

    request: Request
    began: int
    """The number of the event that opened it."""
    answer: Answer | None = None
