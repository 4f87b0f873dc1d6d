"""The tree of a session's calls, as a view of the fold over its events."""

from collections.abc import Iterable, Iterator
from itertools import islice

from retinue.events import Event, Outcome, Request
from retinue.messages import Json, Reply, Usage
from retinue.models.prices import price_of, total
from retinue.runtime.history.partial import PartialHistory
from retinue.runtime.history.records import CallRecord


class Node:
    """A user's turn, or a call."""

    def __init__(self, record: CallRecord, history: PartialHistory) -> None:
        self._record = record
        self._history = history
        self.path = record.path
        self.children: list[Node] = []

    @property
    def name(self) -> str:
        return self._record.tool

    @property
    def kind(self) -> str:
        """`turn`, or the kind of its tool once it has started."""
        return (self._record.kind or "") if self._record.parent else "turn"

    @property
    def arguments(self) -> Json:
        """The arguments that it runs with, else those that it was last shown or written with."""
        record = self._record
        if record.parent is None:
            return {"prompt": record.turn.message.prompt}
        if record.started_with is not None:
            return record.started_with
        for asking in reversed(self._history.asked.get(self.path, {}).values()):
            return asking.request.arguments
        return self.written

    @property
    def written(self) -> Json:
        """The arguments as its caller wrote them, before any hook or edit."""
        return self._record.arguments or {}

    @property
    def started(self) -> float:
        return self._record.started_at

    @property
    def finished(self) -> float | None:
        return self._record.ended_at if self.outcome else None

    @property
    def outcome(self) -> Outcome | None:
        return self._record.outcome

    @property
    def request(self) -> Request | None:
        """What it is waiting on."""
        requests = self._history.asked.get(self.path, {}).values()
        return next(
            (one.request for one in requests if one.request.id in self._history.pending), None
        )

    @property
    def status(self) -> str:
        if self.outcome:
            return self.outcome.status
        return "waiting" if self.request else "running"

    @property
    def background(self) -> bool:
        return self._record.background

    @property
    def speakers(self) -> list[str]:
        """The agents to which the conversation was handed, in order."""
        return [target for _, target in self._record.transfers]

    @property
    def spent(self) -> list[tuple[str, Usage]]:
        """The model and the usage of each of its own requests."""
        return [(model, usage) for _, model, usage in self._record.spent or ()]

    @property
    def model(self) -> str:
        return self._record.spent[-1][1] if self._record.spent else ""

    @property
    def usage(self) -> Usage:
        """The usage of its own model requests, without its children's."""
        return sum((usage for _, usage in self.spent), Usage())

    @property
    def said(self) -> list[str]:
        """The text of its agent's replies, as hooks have left them."""
        messages = self._record.thread.messages if self._record.thread else []
        return [one.text for one in messages if isinstance(one, Reply) and one.text]

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Node]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)

    def cost(self, *, below: bool = False) -> float | None:
        """Its own dollars, or with `below` its whole tree's. None if a price is unknown."""
        nodes = [node for _, node in self.walk()] if below else [self]
        return total([price_of(*request) for node in nodes for request in node.spent])

    def total_usage(self) -> Usage:
        return sum((node.usage for _, node in self.walk()), Usage())


class CallTree:
    """The calls that some events tell of. They need not be all of the session's."""

    def __init__(self, stored: Iterable[Event] = ()) -> None:
        self.turns: list[Node] = []
        self.nodes: dict[str, Node] = {}
        self._history = PartialHistory()
        for event in stored:
            self.apply(event)

    def apply(self, event: Event) -> None:
        self._history.apply(event)
        calls = self._history.calls
        new = list(islice(reversed(calls.values()), len(calls) - len(self.nodes)))
        for record in reversed(new):
            node = self.nodes[record.path] = Node(record, self._history)
            (self.nodes[record.parent.path].children if record.parent else self.turns).append(node)
