"""The tree of calls, rebuilt from events alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from retinue import events
from retinue.events import Event, Outcome, Request
from retinue.messages import Json, Usage
from retinue.models.prices import price_of, total


@dataclass(slots=True, eq=False)
class Node:
    """A user's turn, or a call."""

    path: str
    name: str
    started: float
    kind: str = ""
    """`turn`, or the kind of its tool once it has started."""
    arguments: Json = field(default_factory=dict)
    finished: float | None = None
    outcome: Outcome | None = None
    request: Request | None = None
    """What it is waiting on."""
    model: str = ""
    usage: Usage = field(default_factory=Usage)
    """Its own model requests, without its children's."""
    spent: list[tuple[str, Usage]] = field(default_factory=list)
    background: bool = False
    speakers: list[str] = field(default_factory=list)
    """The agents to which the conversation was handed, in order."""
    children: list[Node] = field(default_factory=list)

    @property
    def status(self) -> str:
        if self.outcome:
            return self.outcome.status
        return "waiting" if self.request else "running"

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Node]]:
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)

    def spend(self, model: str, usage: Usage) -> None:
        self.usage += usage
        self.spent.append((model, usage))

    def cost(self, *, below: bool = False) -> float | None:
        """Its own dollars, or with `below` its whole tree's. None if a price is unknown."""
        nodes = [node for _, node in self.walk()] if below else [self]
        return total([price_of(*request) for node in nodes for request in node.spent])

    def total_usage(self) -> Usage:
        return sum((node.usage for _, node in self.walk()), Usage())


class CallTree:
    def __init__(self, stored: Iterable[Event] = ()) -> None:
        self.turns: list[Node] = []
        self.nodes: dict[str, Node] = {}
        self._requests: dict[str, Request] = {}
        for event in stored:
            self.apply(event)

    def apply(self, event: Event) -> None:
        match event:
            case events.ModelReplied():
                node = self._node(event, event.agent)
                node.model = event.reply.model
                node.spend(event.reply.model, event.reply.usage)
            case events.Spent():
                self._node(event, event.agent).spend(event.model, event.usage)
            case events.Transferred():
                self._node(event, event.source).speakers.append(event.target)
            case events.CallMade():
                self._node(event, event.tool).background = event.task == "background"
            case events.CallDeferred():
                self._node(event, "").background = True
            case events.CallStarted():
                node = self._node(event, event.tool)
                node.kind, node.arguments, node.started = event.kind, event.arguments, event.time
            case events.CallFinished() | events.TurnFinished():
                node = self._node(event, getattr(event, "tool", ""))
                node.outcome, node.finished, node.request = event.outcome, event.time, None
            case events.TurnStarted():
                node = self._node(event, event.agent)
                node.kind, node.arguments = "turn", {"prompt": event.prompt}
            case events.TurnReopened():
                node = self._node(event, "")
                node.outcome = node.finished = None
            case events.Asked():
                node = self._node(event, event.request.tool)
                node.request = self._requests[event.request.id] = event.request
                if node.kind != "turn":
                    node.arguments = event.request.arguments
            case events.Answered():
                self._node(event, "").request = None
            case events.AnswerRejected():
                self._node(event, "").request = self._requests.get(event.request)

    def _node(self, event: Event, name: str) -> Node:
        return self.nodes.get(event.path) or self._add(event.path, name, event.time)

    def _add(self, path: str, name: str, time: float) -> Node:
        """A reader that joined late makes up the calls above from the path."""
        parent, _, last = path.rpartition("/")
        node = self.nodes[path] = Node(path, name or re.sub(r"[.@][\d-]+$", "", last), time)
        above = (self.nodes.get(parent) or self._add(parent, "", time)) if parent else None
        (above.children if above else self.turns).append(node)
        return node
