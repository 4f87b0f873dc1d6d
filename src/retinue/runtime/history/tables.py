"""What is known of a session, and questions about it."""

from msgspec.json import decode

from retinue import events
from retinue.events import Outcome, Request, Send, Status
from retinue.journal import Cursor, StoredStatus
from retinue.messages import Json
from retinue.runtime.history.records import CallRecord, Progress, RequestRecord, Thread, Turn


class Tables:
    """The data of a `History`, which the folds change."""

    def __init__(self) -> None:
        self.length = 0
        self.time = 0.0
        self.woke = 0.0
        """The time when the session last went on. Before it, the session may have been at rest."""
        self.calls: dict[str, CallRecord] = {}
        self.main = Thread()
        self.turns: dict[str, CallRecord] = {}
        """The turns, by the token of the message that began each.

        Old ones may have been forgotten.
        """
        self.turn_count = 0
        self.request_count = 0
        self.snapshot_at = 0
        """Its length when it was last stored as a snapshot."""
        self.has_media = False
        """Whether any message or result has had an attachment."""
        self.turn: CallRecord | None = None
        """The turn that last began or ended."""
        self.open_turns: list[CallRecord] = []
        """The unfinished turns, the oldest first.

        A turn that waits stays open while later messages are answered.
        """
        self.resumable: list[CallRecord] = []
        """The turns that ended on a stall since the last message."""
        self.stalls: dict[CallRecord, Outcome] = {}
        """The open calls that have stalled, each with how it would end."""
        self.queue: dict[str, Send] = {}
        self.tasks = 0
        self.background: dict[str, CallRecord] = {}
        """The unfinished background calls, by path."""
        self.requests: dict[str, RequestRecord] = {}
        self.asked: dict[str, dict[str, RequestRecord]] = {}
        """The requests of each call, by path and then by key."""
        self.pending: dict[str, Request] = {}
        self.waited: dict[str, dict[CallRecord, None]] = {}
        """By tool: the calls that have asked or been deferred since no turn was last open."""
        self.unknown: dict[str, list[CallRecord]] = {}
        """By tool: the effects that may or may not have happened."""
        self.grants: dict[str, tuple[str, ...]] = {}
        """What the operator allowed for the session, by request or by path."""
        self.rejections: dict[str, str] = {}
        """Why an answer was rejected, by its token."""
        self.state: dict[str, bytes] = {}
        """The session's state, with each value as JSON."""
        self.reads: dict[tuple[str, str], events.StateRead] = {}

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.length, self.time) if self.length else Cursor()

    @property
    def forgotten(self) -> int:
        """How many turns it no longer holds."""
        return self.turn_count - len(self.turns)

    @property
    def latest(self) -> CallRecord | None:
        """The turn whose result is the session's."""
        return self.resumable[-1] if self.resumable else self.turn

    @property
    def status(self) -> Status:
        """The session's status when it is at rest."""
        if self.pending or (self.open_turns and not self.resumable):
            return "paused"
        return self.latest.status if self.latest else "failed"

    @property
    def status_if_stopped(self) -> StoredStatus:
        """The session's status if its holder lets go before it is at rest."""
        return "interrupted" if self.open_turns or self.next_message else self.status

    @property
    def is_stalled(self) -> bool:
        return bool(self.resumable or self.stalls)

    @property
    def next_message(self) -> Send | None:
        """The queued message that may start a turn now, if any.

        It would end a stalled turn's calls, so it waits for them to be resumed.
        """
        if not self.queue or any(map(self.unfinished_in, self.resumable)):
            return None
        return next(iter(self.queue.values()))

    def message(self, token: str) -> Send | None:
        turn = self.turns.get(token)
        return turn.turn.message if turn else self.queue.get(token)

    def tasks_of(self, owner: CallRecord) -> list[CallRecord]:
        """The unfinished background calls that an agent's call waits for."""
        return [task for task in self.background.values() if task.owner is owner]

    def unfinished_in(self, record: CallRecord) -> list[CallRecord]:
        return [*(record.open_calls or {}).values(), *self.tasks_of(record)]

    def pending_in(self, record: CallRecord) -> list[Request]:
        """The open requests of a call, and of all that it waits for."""
        return [one for one in self.pending.values() if self.calls[one.path].is_within(record)]

    def stall_in(self, turn: CallRecord) -> Outcome | None:
        """How a turn would end, if it has stalled at any depth."""
        if turn in self.stalls:
            return self.stalls[turn]
        for record, stall in reversed(self.stalls.items()):
            if record.root is turn:
                return turn.cut_short(
                    "limited" if stall.status == "limited" else "failed", stall.note
                )
        return None

    def seconds_run(self, turn: Turn, now: float) -> float:
        since = turn.clock if turn.clock > self.woke else self.woke
        return turn.seconds + now - since

    def progress_of(self, record: CallRecord) -> Progress:
        """Return a call's progress, creating that and its thread when they are first needed."""
        if record.progress is None:
            record.progress = Progress()
            record.thread = record.thread or Thread()
        return record.progress

    def state_values(self) -> Json:
        return {key: decode(value) for key, value in self.state.items()}
