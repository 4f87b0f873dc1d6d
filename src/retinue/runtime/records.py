"""What the fold builds: threads, turns and calls."""

from dataclasses import dataclass, field
from typing import Literal

from retinue.events import Answer, Outcome, Request, Send, Status
from retinue.messages import Json, Message, Reply, ToolCall, Usage, UserMessage


@dataclass(slots=True, eq=False)
class Thread:
    """One conversation."""

    messages: list[Message] = field(default_factory=list)
    steps: "list[list[CallRecord]]" = field(default_factory=list)
    """The calls of each reply since the last task or transfer."""
    forgotten_steps: int = 0
    """Those that compaction took out of `steps`."""
    unanswered: int = 0
    corrections: int = 0
    speaker: str = ""
    """The last agent to reply."""
    prefixes: dict[str, int] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)
    """Each with its value, which by default is the path of the call that made it."""
    tasks: "dict[str, CallRecord]" = field(default_factory=dict)
    """Those that were started from it, by id."""
    measured: int = 0
    """Replies before this place were made on a longer thread, so their usage tells nothing."""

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

    message: Send
    agents: int = 0
    requests: int = 0
    seconds: float = 0
    """Spent running, which leaves pauses out."""
    usage: dict[str, Usage] = field(default_factory=dict)
    """By agent."""
    spent: list[tuple[str, str, Usage]] = field(default_factory=list)
    """Each request's agent, model and usage."""
    priced: int = 0
    dollars: float = 0
    """Of the first `priced` requests. Prices are looked up only under a limit."""
    claims: dict[str, str] = field(default_factory=dict)
    grants: tuple[str, ...] = ()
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
    """None if Python code made it."""
    kind: str | None = None
    """Set once it has started."""
    started_with: Json | None = None
    """The arguments after hooks and the operator's edits."""
    starts: int = 0
    outcome: Outcome | None = None
    task_id: str = ""
    background: bool = False
    starter: str = ""
    """For a task, the agent that started it."""
    # The rest is for calls that make calls.
    thread: Thread | None = None
    agent: str = ""
    brief: str | None = None
    instructions: dict[str, str] | None = None
    transfers: tuple[tuple[str, str], ...] = ()
    counts: dict[str, int] | None = None
    open_calls: "dict[str, CallRecord] | None" = None
    made: "dict[str, CallRecord] | None" = None
    """The calls that its Python code made, by position."""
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
            done = ", ".join(f"{call.tool} ({call.fate})" for call in self.effects)
            why += f" It had already called {done}."
        if self.thread and "remark" in self.thread.marks:
            why += f" {self.thread.marks['remark']}"
        partial = self.thread.partial_text() if self.thread and self.brief else ""
        return Outcome(partial, status, why)

    @property
    def fate(self) -> str:
        status = self.outcome.status if self.outcome else ""
        return status if status in ("done", "failed") else "outcome unknown"


@dataclass(slots=True, eq=False)
class Asking:
    request: Request
    answer: Answer | None = None
