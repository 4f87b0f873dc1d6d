"""What a session reports when it comes to rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from msgspec import Struct
from msgspec.structs import asdict

from retinue.events import Request, Status
from retinue.messages import Json, Usage, as_text
from retinue.models.prices import price_of, total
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
    note: str = ""
    """What else there is to say of an answer, such as where a worktree's changes are."""
    _value: Any = field(default=None, repr=False)
    _spent: tuple[tuple[str, str, Usage], ...] = field(default=(), repr=False)

    @property
    def cost(self) -> float | None:
        """In dollars, at list prices. None if the price of any model is unknown."""
        return total(list(self.cost_by_agent.values()))

    @property
    def cost_by_agent(self) -> dict[str, float | None]:
        prices: dict[str, list[float | None]] = {}
        for agent, model, usage in self._spent:
            prices.setdefault(agent, []).append(price_of(model, usage))
        return {agent: total(own) for agent, own in prices.items()}

    def to_json(self) -> Json:
        costs = self.cost_by_agent
        return {
            "session": self.session,
            "status": self.status,
            "output": self._value,
            "usage": asdict(self.usage) | {"cost": total(list(costs.values()))},
            "usage_by_agent": {
                name: asdict(used) | {"cost": costs[name]}
                for name, used in self.usage_by_agent.items()
            },
            "denied": [asdict(denial) for denial in self.denied],
            "pending": [asdict(request) for request in self.pending],
            "note": self.note or None,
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
        dict(turn.usage),
        list(reversed(denied.values())),
        outcome.note if outcome and status != "done" else "",
        outcome.note if outcome and status == "done" else "",
        value,
        tuple(turn.spent),
    )
