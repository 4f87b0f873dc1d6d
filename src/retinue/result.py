"""What a session reports when it comes to rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from msgspec import Struct
from msgspec.structs import asdict

from retinue.events import Request, Status
from retinue.messages import Json, Usage, as_text
from retinue.runtime.agent import Output
from retinue.runtime.history import History
from retinue.runtime.records import CallRecord


class Denial(Struct, frozen=True):
    agent: str
    tool: str
    arguments: Json
    reason: str


@dataclass(frozen=True, slots=True)
class Result(Generic[Output]):
    """How one user turn stands."""

    session: str
    status: Status
    output: Output | None = None
    """The answer, once `done`. An untyped agent that was stopped gives its partial text."""
    pending: list[Request] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    """Over the whole tree, for this turn, across its resumes."""
    usage_by_agent: dict[str, Usage] = field(default_factory=dict)
    denied: list[Denial] = field(default_factory=list)
    error: str = ""
    """Why it is `failed`, `limited` or `cancelled`."""
    _value: Any = field(default=None, repr=False)

    def to_json(self) -> Json:
        return {
            "session": self.session,
            "status": self.status,
            "output": self._value,
            "usage": asdict(self.usage),
            "usage_by_agent": {name: asdict(used) for name, used in self.usage_by_agent.items()},
            "denied": [asdict(denial) for denial in self.denied],
            "pending": [asdict(request) for request in self.pending],
            "error": self.error or None,
        }


def result_of(
    session: str,
    history: History,
    record: CallRecord | None = None,
    load: Callable[[Any], Any] | None = None,
) -> Result[Any]:
    """The result of a turn, by default the latest. `load` turns a typed output into its type."""
    record = record or history.turn
    if record is None:
        return Result(session, "failed", error="Its process died before its message was stored.")
    turn, outcome = record.turn, record.outcome
    status = history.status if record is history.turn else record.status
    by_agent: dict[str, Usage] = {}
    for (agent, _), used in turn.usage.items():
        by_agent[agent] = by_agent.get(agent, Usage()) + used
    value = output = None
    if outcome and status == "done":
        value = outcome.value
        output = load(value) if load else value
    elif outcome and not load:
        value = output = outcome.value or None
    denied = {
        (call.tool, as_text(call.arguments)): Denial(
            call.parent.agent, call.tool, call.arguments or {}, call.outcome.note
        )
        for call in reversed(turn.denied)
        if call.parent and call.outcome
    }
    return Result(
        session,
        status,
        output,
        list(history.pending.values()),
        sum(turn.usage.values(), Usage()),
        by_agent,
        list(reversed(denied.values())),
        outcome.note if outcome and status != "done" else "",
        value,
    )
